"""The tutorials show their programs whole, and their commands print what the pages say."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import shardwire as sw
from ranks import host_only, launcher_environments

ROOT = Path(__file__).parents[2]
DECIMAL = r"\d+\.\d+"
pytestmark = host_only


def blocks(page, language):
    text = (ROOT / "docs/tutorials" / page).read_text()
    return re.findall(f"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run(command, folder):
    launchers = {
        "PET_MASTER_ADDR": "127.0.0.1",
        "PET_MASTER_PORT": launcher_environments(1)[0]["MASTER_PORT"],
        "PYTHONPATH": str(Path(sw.__file__).parents[1]),
        "SHARDWIRE_LIBRARY": str(sw.library_path()),
    }
    python = shlex.quote(sys.executable)
    programs = f"""
        python() {{ {python} "$@"; }}
        torchrun() {{ python -m torch.distributed.run "$@"; }}
        shardwire() {{ python -m shardwire "$@"; }}
        mpirun() {{
          mpirun.openmpi --allow-run-as-root --oversubscribe \\
            --mca oob_tcp_if_include 127.0.0.1/32 "$@"
        }}
    """
    with subprocess.Popen(
        ["bash", "-c", programs + command],
        cwd=folder,
        env=os.environ | launchers,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=200)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGTERM)  # A launcher passes it on to its ranks.
            raise
    assert process.returncode == 0, command
    return output


def follow(page, folder):
    """Runs the page's commands in a stand-in for a checkout, and returns how many there were."""
    for name in ("examples", "include"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "build").mkdir()
    (folder / "build/lib").symlink_to(Path(sw.library_path()).parent)
    session = "".join(blocks(page, "console")).replace("\\\n", "")
    steps = re.findall(r"^\$ (.*)\n((?:[^$].*\n)*)", session, re.MULTILINE)
    for command, shown in steps:
        printed = run(command, folder)
        assert re.split(DECIMAL, printed) == re.split(DECIMAL, shown), command
        got, wanted = ([*map(float, re.findall(DECIMAL, text))] for text in (printed, shown))
        assert got == pytest.approx(wanted, abs=1.5e-4), command  # The last digit may differ.
    return len(steps)


@pytest.mark.parametrize(
    ("page", "language", "program"),
    [("c.md", "c", "train.c"), ("pytorch.md", "python", "train.py")],
)
def test_the_listings_make_up_the_program(page, language, program):
    _comment, source = (ROOT / "examples/tutorial" / program).read_text().split("\n", 1)
    assert "\n".join(blocks(page, language)) == source.lstrip()


@pytest.mark.skipif(not shutil.which("mpirun.openmpi"), reason="Open MPI is not installed")
def test_the_c_tutorial_prints_what_it_shows(tmp_path):
    assert follow("c.md", tmp_path) == 7


def test_the_pytorch_tutorial_prints_what_it_shows(tmp_path):
    assert follow("pytorch.md", tmp_path) == 5
    weights = load_file(tmp_path / "model.safetensors")
    assert sum(tensor.size for tensor in weights.values()) == 8 * (500 * 500 + 3 * 500)
