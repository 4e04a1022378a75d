"""Lays out all that the check needs in one folder, which holds only real files."""

import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from .benchmarks import COLLECTIVES

# A checkout's scripts/, or the top of a bundle.
HOME = Path(__file__).resolve().parents[1]
PROGRAMS = [
    *(f"bin/{name}_perf" for name in (*COLLECTIVES, "kernel", "offload")),
    "tests/bin/gpu_test",
]
SOURCES = [
    "bindings/python",
    "docs",
    "examples/pytorch",
    "perf/cuda",
    "perf/net",
    "perf/training",
    "tests/checkpoint/fixtures",
    "tests/python",
]
# The C and C++ runtimes stay the machine's own, which its driver and NCCL need.
RUNTIME = re.compile(r"lib(c|m|dl|rt|pthread|gcc_s|stdc\+\+)\.so")
BUILD = """set -e
source "$1"
shift
install_packages "${build_packages[@]}"
configure -DSHARDWIRE_CUDA=ON -DSHARDWIRE_TESTS=ON -DSHARDWIRE_PROGRAMS=ON
cmake --build "$build" -j "$jobs" --target shardwire "$@" >&2
"""


def is_unpacked() -> bool:
    return (HOME / "bin").is_dir()


def build() -> Path:
    targets = [Path(program).name for program in PROGRAMS]
    if subprocess.call(["bash", "-c", BUILD, "gpu-check", HOME / "lib/setup.sh", *targets]):
        sys.exit("gpu-check: the build failed")
    return HOME.parent / "build"


def assemble(root: Path, built: Path) -> None:
    programs = [built / program for program in PROGRAMS]
    if absent := [str(program) for program in programs if not program.is_file()]:
        sys.exit(f"gpu-check: a build with CUDA would have {', '.join(absent)}")
    for folder in ("bin", "lib"):
        (root / folder).mkdir(parents=True)
    for program in programs:
        shutil.copy(program, root / "bin")
    needs = subprocess.check_output(["ldd", *programs], text=True)
    for name, path in set(re.findall(r"(\S+) => (/.*) \(0x", needs)):
        if not RUNTIME.match(name):
            shutil.copy(path, root / "lib" / name)
    subprocess.check_call(["strip", *root.glob("bin/*"), *root.glob("lib/libshardwire.so*")])

    caches = shutil.ignore_patterns("__pycache__", ".*_cache")
    for folder in SOURCES:
        shutil.copytree(HOME.parent / folder, root / folder, ignore=caches)
    shutil.copytree(HOME / "gpu_check", root / "gpu_check", ignore=caches)
    shutil.copy(HOME / "gpu-check", root)
    shutil.copy(HOME.parent / "pyproject.toml", root)


def pack(root: Path, file: Path) -> None:
    try:
        with tarfile.open(file, "w:gz", compresslevel=6) as archive:
            archive.add(root, root.name)
    except OSError as error:
        sys.exit(f"gpu-check: can't write the bundle: {error}")
    print(f"{file.stat().st_size / 2**20:.1f} MiB {file}")
