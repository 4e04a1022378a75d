import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
PROGRAM = """
import shardwire as sw
with sw.Communicator.from_env() as comm:
    x = comm.empty(3)
    x[:] = 2
    comm.all_reduce(x)
print(x.sum())
"""


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", [str(ROOT), f"git+{ROOT.as_uri()}"], ids=["folder", "git"])
def test_pip_builds_a_package_that_works_outside_the_checkout(source, tmp_path):
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in ("PYTHONPATH", "SHARDWIRE_LIBRARY")
    }

    def run(*command):
        options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, timeout=1500, **options).stdout

    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", source)
    info = json.loads(run("venv/bin/shardwire", "info", "--json"))
    assert Path(info["library"]).is_relative_to(tmp_path.resolve()) and info["torch"] is None
    assert run("venv/bin/python", "-c", PROGRAM) == "6.0\n"
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert "stage 3" in run("venv/bin/shardwire", "plan", "ds.json", "--params", "7e9")
