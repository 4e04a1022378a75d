"""Finds out what the machine has."""

import functools
import re
import shutil
import sys
from pathlib import Path

from .session import Session

NO_GPU = 77
WITHOUT_A_GPU = "With no GPU, use --rehearse, or --bundle to pack the check for another machine."
FIND_NCCL = "import nvidia.nccl as n; print(list(n.__path__)[0])"
ABSENT = "import importlib.util as u, sys; print(*(m for m in sys.argv[1:] if not u.find_spec(m)))"


def start(session: Session) -> str:
    """Counts the GPUs, and describes them. Exits unless a communicator starts on one."""
    # A machine with PyTorch has an NCCL in its Python packages, which goes before the system's.
    wheel = session.run([session.python, "-c", FIND_NCCL], 30)
    if wheel.status == 0:
        paths = session.environment["LD_LIBRARY_PATH"]
        session.environment["LD_LIBRARY_PATH"] = f"{paths}:{Path(wheel.last_line, 'lib')}"

    test = session.run(["bin/gpu_test", "--gtest_filter=Hardware.HasAGpuThatStarts"], 60)
    found = re.search(r"^GPUs: (\d+)\n(NCCL: \d+)", test.output, re.MULTILINE)
    if test.status != 0 or not found:
        absent = re.search(r"(CUDA|NCCL) is not available.*", test.output)
        print(f"{absent[0]}\n{WITHOUT_A_GPU}" if absent else test.output, file=sys.stderr)
        sys.exit(NO_GPU if absent else 1)
    session.gpus = int(found[1])
    if session.options.rehearse:
        return "a rehearsal on the CPU"
    name = ""
    if shutil.which("nvidia-smi"):
        query = ["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"]
        name = session.run(query, 10).last_line
    return f"GPUs: {session.gpus} {name}, {found[2]}"


@functools.cache
def absent_modules(session: Session, *names: str) -> list[str]:
    words = session.run([session.python, "-c", ABSENT, *names], 30).last_line.split()
    return [name for name in names if name in words]


@functools.cache
def _pytorch_lacks_cuda(session: Session) -> bool:
    question = "import torch; print(torch.cuda.is_available())"
    return session.run([session.python, "-c", question], 60).last_line == "False"


def skip_without_pytorch(session: Session, check: str, *modules: str) -> bool:
    """Skips the check unless PyTorch and the modules are there. No answer skips nothing."""
    if absent := absent_modules(session, "torch", *modules):
        session.skip(check, f"no {' or '.join(absent)} in {session.python}; see SHARDWIRE_PYTHON")
    elif not session.options.rehearse and _pytorch_lacks_cuda(session):
        session.skip(check, "no PyTorch with CUDA")
    else:
        return False
    return True
