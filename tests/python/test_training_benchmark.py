import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.mark.large
def test_the_comparison_trains_each_contender_to_the_same_losses():
    command = [sys.executable, ROOT / "perf/training/compare.py", "--only", "ddp", "sw3"]
    command += ["--layers", "1", "--work", "4x2", "--steps", "1", "--rounds", "2"]
    environment = os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")}
    output = subprocess.check_output(command, env=environment, text=True, timeout=500)
    assert float(re.search(r"losses agree within (\S+)\.", output)[1]) < 1e-4
    assert re.search(r"\| Speed of stage 3 over DDP's \| \d+\.\d\dx \|", output)
