import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Descends to the minimum of (w - 3)^2.
PROGRAM = """
import shardwire as sw
model = sw.Model()
unit = model.add_unit("layer")
w = model.add_tensor(unit, "w", 2)
with sw.Communicator.from_env() as comm, sw.Optimizer(comm, model) as optimizer:
    optimizer.set_group(0, sw.GroupSettings(lr=0.1))
    for _ in range(300):
        optimizer.begin_pass("backward")
        optimizer.enter(unit)
        optimizer.add_gradient(w, 2 * (optimizer.partition.data(w) - 3))
        optimizer.end_pass()
        optimizer.step()
    with optimizer.partition.gathered([unit]):
        print(f"{optimizer.partition.data(w)[1]:.2f}")
"""


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("source", ["wheel", f"git+{ROOT.as_uri()}"], ids=["wheel", "git"])
def test_pip_builds_a_package_that_trains_outside_the_checkout(source, tmp_path):
    environment = {
        key: value
        for key, value in os.environ.items()
        if key not in ("PYTHONPATH", "SHARDWIRE_LIBRARY")
    }

    def run(*command):
        options = {"cwd": tmp_path, "env": environment, "stdout": subprocess.PIPE, "text": True}
        return subprocess.run(command, check=True, timeout=1500, **options).stdout

    run(sys.executable, "-m", "venv", "venv")
    if source == "wheel":
        run("venv/bin/pip", "wheel", "--quiet", "--no-deps", ROOT)
        (source,) = tmp_path.glob("shardwire-*.whl")
    run("venv/bin/pip", "install", "--quiet", source)
    info = json.loads(run("venv/bin/shardwire", "info", "--json"))
    assert Path(info["library"]).is_relative_to(tmp_path.resolve()) and info["torch"] is None
    assert run("venv/bin/python", "-c", PROGRAM) == "3.00\n"
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert "stage 3" in run("venv/bin/shardwire", "plan", "ds.json", "--params", "7e9")
