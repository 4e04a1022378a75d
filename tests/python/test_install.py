"""The ways to install: pip, the portable wheel, and CMake with or without the system's packages."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import zipfile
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
# A project in C with no version and no build type. WITH_US adds Shardwire to it.
PARENT = """
cmake_minimum_required(VERSION 3.25)
project(Parent LANGUAGES C)
if(WITH_US)
  add_subdirectory([[{root}]] shardwire)
  foreach(library shardwire shardwire_static)
    add_executable(with_${{library}} [[{root}/examples/quickstart.c]])
    target_link_libraries(with_${{library}} PRIVATE Shardwire::${{library}})
  endforeach()
endif()
add_executable(own own.c)
install(TARGETS own)
"""
PACKAGES = ["libhwy-dev", "nlohmann-json3-dev", "libxxhash-dev", "libsodium-dev"]
NO_PACKAGES = "-DSHARDWIRE_SYSTEM_PACKAGES=OFF"
needs_sources = pytest.mark.skipif(
    not os.environ.get("SHARDWIRE_SOURCES"),
    reason="SHARDWIRE_SOURCES must name a folder with the pinned source releases",
)
needs_toolkit = pytest.mark.skipif(not shutil.which("nvcc"), reason="there is no CUDA Toolkit")


@pytest.fixture
def run(tmp_path):
    """Runs a command outside the checkout, and gives all that it printed, unwrapped."""
    hidden = ("PYTHONPATH", "SHARDWIRE_LIBRARY", "NCCL_ROOT")
    inherited = {key: value for key, value in os.environ.items() if key not in hidden}

    def run(*command, fails=False, **variables):
        done = subprocess.run(
            command,
            cwd=tmp_path,
            env=inherited | {key: str(value) for key, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=1500,
        )
        assert bool(done.returncode) == fails, done.stdout
        return " ".join(done.stdout.split())

    return run


def configure(run, *options, **variables):
    library_alone = ["-DSHARDWIRE_TESTS=OFF", "-DSHARDWIRE_PROGRAMS=OFF"]
    return run("cmake", "-GNinja", "-S", ROOT, "-B", "out", *library_alone, *options, **variables)


def write_parent(folder):
    folder.mkdir()
    (folder / "CMakeLists.txt").write_text(PARENT.format(root=ROOT))
    (folder / "own.c").write_text("int main(void) { return 0; }\n")


def read_cache(folder):
    return dict(re.findall(r"^(\w+):\w+=(.*)$", (folder / "CMakeCache.txt").read_text(), re.M))


def test_a_parent_project_keeps_its_settings_its_flags_and_what_it_installs(run, tmp_path):
    write_parent(tmp_path / "parent")
    seen = []
    for with_us in ("OFF", "ON"):
        shutil.rmtree(tmp_path / "out", ignore_errors=True)
        run("cmake", "-GNinja", "-S", "parent", "-B", "out", f"-DWITH_US={with_us}")
        run("cmake", "--build", "out", "--target", "own")
        installed = run("cmake", "--install", "out", "--prefix", f"prefix-{with_us}")
        assert installed.count("Installing") == 1
        seen.append(
            (run("ninja", "-C", "out", "-t", "commands", "own"), read_cache(tmp_path / "out"))
        )
    (commands, cache), (commands_with_us, cache_with_us) = seen
    assert commands_with_us == commands
    changed = {key for key in cache if cache_with_us[key] != cache[key]}
    assert changed == {"WITH_US", "CMAKE_NUMBER_OF_MAKEFILES"}
    # A project in C can't have C++ built without the entries of that compiler.
    added = cache_with_us.keys() - cache
    assert [key for key in added if not re.search("(?i)shardwire_|^_?CMAKE_CXX_", key)] == []
    assert not (tmp_path / "out/compile_commands.json").exists()
    ours = run("ninja", "-C", "out", "-t", "commands", "shardwire_core")
    assert ours.count(" -O2 ") == ours.count(" -c ") > 0
    run("cmake", "out")
    assert run("ninja", "-C", "out", "-t", "commands", "shardwire_core") == ours
    assert read_cache(tmp_path / "out").keys() == cache_with_us.keys()


def test_every_package_that_can_be_neither_found_nor_downloaded_is_named(run):
    with socket.socket() as nobody:
        nobody.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{nobody.getsockname()[1]}"
        offline = {"https_proxy": proxy, "no_proxy": "", "NO_PROXY": "", "SHARDWIRE_SOURCES": ""}
        said = configure(run, NO_PACKAGES, fails=True, **offline)
    assert all(name in said for name in [*PACKAGES, "SHARDWIRE_SOURCES", "connect"]), said


def test_an_archive_with_other_contents_is_not_used(run, tmp_path):
    (tmp_path / "highway-1.2.0.tar.gz").write_text("something else")
    said = configure(run, NO_PACKAGES, fails=True, SHARDWIRE_SOURCES=tmp_path)
    assert said.count(f"no archive in {tmp_path} has its SHA-256") == len(PACKAGES)


@pytest.fixture
def toolkit_without_nccl(run, tmp_path):
    """Options under which CMake finds nccl.h only in the packages of a new Python environment."""
    configure(run)
    run(sys.executable, "-m", "venv", "--without-pip", "venv")
    return [
        "-UNCCL_INCLUDE_DIR",
        f"-DPython_EXECUTABLE={tmp_path}/venv/bin/python",
        f"-DCMAKE_FIND_ROOT_PATH={tmp_path}",
        "-DCMAKE_FIND_ROOT_PATH_MODE_INCLUDE=ONLY",
    ]


@needs_toolkit
def test_a_toolkit_that_goes_unused_is_reported_until_nvidias_wheel_brings_the_header(
    run, tmp_path, toolkit_without_nccl
):
    said = configure(run, *toolkit_without_nccl)
    assert re.search("CMake Warning.*has a CUDA Toolkit.*pip install nvidia-nccl-cu1", said)
    assert "nccl.h was not found" in (tmp_path / "out/generated/base/config.hpp").read_text()
    # pip hides a build's output, but not the terminal.
    hidden = "cmake out -DSKBUILD=2 >/dev/null 2>&1"
    assert "has a CUDA Toolkit" in run("script", "-qec", hidden, "/dev/null")
    assert "nccl.h was not found" in configure(run, "-DSHARDWIRE_CUDA=ON", fails=True)

    (packages,) = tmp_path.glob("venv/lib/python3*/site-packages")
    (packages / "nvidia/nccl/include").mkdir(parents=True)
    (packages / "nvidia/nccl/include/nccl.h").touch()
    assert "CUDA and NCCL back end: ON" in configure(run)
    assert read_cache(tmp_path / "out")["NCCL_INCLUDE_DIR"] == f"{packages}/nvidia/nccl/include"


@needs_toolkit
def test_the_kernels_follow_cmakes_settings_for_cuda_and_stay_exact(run):
    settings = {"CUDAARCHS": "80-real;90", "CUDAFLAGS": "-std=c++17 --use_fast_math -lineinfo"}
    if "CUDA and NCCL back end: ON" not in configure(run, **settings):
        pytest.skip("the toolkit can't be used")
    configure(run)
    command = run("ninja", "-C", "out", "-t", "commands", "shardwire_kernels")
    assert re.findall(r",code=(\w+)", command) == ["sm_80", "sm_90", "compute_90"]
    assert re.findall(r"-std=(\S+)", command)[-1] == "c++20"
    assert "-lineinfo" in command and "fast_math" not in command


def test_the_library_that_pip_builds_never_searches_the_working_folder(run):
    configure(run, "-DSKBUILD=2")
    link = run("ninja", "-C", "out", "-t", "commands", "shardwire")
    (search,) = set(re.findall(r'-rpath,"?([^" ]*)', link))
    assert "ORIGIN/../nvidia/nccl/lib" in search and all(search.split(":"))


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
@needs_sources
def test_the_pinned_sources_give_libraries_that_train_in_a_parent_and_once_installed(run, tmp_path):
    write_parent(tmp_path / "parent")
    out = "a folder"
    options = ["-DWITH_US=ON", "-DSHARDWIRE_INSTALL=ON", NO_PACKAGES]
    run("cmake", "-GNinja", "-S", "parent", "-B", out, *options)
    run("cmake", "--build", out)
    for program in (f"{out}/with_shardwire", f"{out}/with_shardwire_static"):
        assert run(program) == "y = 3.00x + 1.00"
        assert not re.search("hwy|sodium|hwloc", run("ldd", program))
    run(ROOT / "tests/release/install.sh", "cmake", tmp_path / out, "cc", CMAKE_GENERATOR="Ninja")


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("source", "options"),
    [
        pytest.param(ROOT, [], id="checkout"),
        pytest.param(
            f"git+{ROOT.as_uri()}",
            ["--config-settings=cmake.define.SHARDWIRE_SYSTEM_PACKAGES=OFF"],
            id="git-with-pinned-sources",
            marks=needs_sources,
        ),
    ],
)
def test_pip_builds_a_package_that_trains_outside_the_checkout(source, options, run, tmp_path):
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--quiet", source, *options)
    info = json.loads(run("venv/bin/shardwire", "info", "--json"))
    assert Path(info["library"]).is_relative_to(tmp_path.resolve()) and info["torch"] is None
    assert run("venv/bin/python", "-c", PROGRAM) == "3.00"
    (tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 3}}')
    assert "stage 3" in run("venv/bin/shardwire", "plan", "ds.json", "--params", "7e9")


@pytest.mark.opt_in
@pytest.mark.timeout(3600)
@needs_sources
@pytest.mark.skipif(
    os.geteuid() != 0 or not shutil.which("debootstrap") or not shutil.which("micromamba"),
    reason="it needs root, debootstrap and micromamba",
)
def test_the_portable_wheel_trains_in_a_bare_debian_11(run, tmp_path):
    system = tmp_path / "bullseye"
    run(ROOT / "scripts/wheel", system / "wheels")
    (wheel,) = system.glob("wheels/shardwire-*-py3-none-manylinux_2_28_x86_64.whl")
    notices = {Path(n).stem for n in zipfile.ZipFile(wheel).namelist() if "/notices/" in n}
    assert notices >= {
        "highway",
        "libsodium",
        "nlohmann-json",
        "xxhash",
        "cuda-runtime",
        "libstdc++",
    }

    # Debian 11's own Python is too old.
    run(
        "micromamba",
        "create",
        "-qy",
        "-p",
        system / "python",
        "-c",
        "conda-forge",
        "python=3.10",
        "pip",
    )
    run(system / "python/bin/python", "-m", "pip", "install", "--quiet", wheel)
    inside = [ROOT / "tests/release/bare-root", "bullseye", system]
    run(*inside, "true")
    info = json.loads(run(*inside, "/python/bin/python", "-m", "shardwire", "info", "--json"))
    for part in ("cuda", "ucx", "hwloc"):
        assert info["backends"][part]["built"] and not info["backends"][part]["available"]
    needs = set(
        re.findall(r"(lib\S+)\.so\S* => /(?:usr/)?lib", run(*inside, "ldd", info["library"]))
    )
    assert {"libc"} <= needs <= {"libc", "libm", "libdl", "librt", "libpthread", "libgcc_s"}
    two_ranks = """
        export WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT=29517
        RANK=1 /python/bin/python -c "$0" & RANK=0 /python/bin/python -c "$0" && wait $!
    """
    assert run(*inside, "sh", "-c", two_ranks, PROGRAM) == "3.00 3.00"
