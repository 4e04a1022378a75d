import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LIBRARY = Path(os.environ.get("SHARDWIRE_LIBRARY", ROOT / "build/lib/libshardwire.so"))
DEMO = LIBRARY.parents[1] / "bin/byte_lm"


def checksum(*launcher):
    command = [*launcher, DEMO, "--steps", "2", "--json"]
    run = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=300)
    return json.loads(run.stdout)["checksum"]


@pytest.mark.skipif(not DEMO.exists(), reason="the examples are not built")
def test_torchrun_gives_the_same_bits_as_forked_ranks():
    flags = "--nproc-per-node 2 --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0"
    flags += " --local-addr 127.0.0.1 --no-python"
    assert checksum(sys.executable, "-m", "torch.distributed.run", *flags.split()) == checksum()
