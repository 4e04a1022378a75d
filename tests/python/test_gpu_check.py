"""scripts/gpu-check: its bundle, unpacked outside the checkout and run with no GPU."""

import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import time
from pathlib import Path

import pytest

from shardwire._library import library_path

ROOT = Path(__file__).parents[2]
BUILD = Path(library_path()).parents[1]
# Nothing may lead back to the checkout.
OUTSIDE = {name: os.environ[name] for name in ("PATH", "HOME", "TMPDIR") if name in os.environ}

pytestmark = pytest.mark.skipif(
    not (BUILD / "tests/bin/gpu_test").exists(), reason="the bundle needs a build with CUDA"
)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    file = tmp_path_factory.mktemp("bundle") / "gpu-check.tar.gz"
    command = [ROOT / "scripts/gpu-check", "--built", BUILD, "--bundle", file]
    subprocess.run(command, check=True, timeout=120)
    return file


@pytest.fixture
def bundle(archive, tmp_path):
    subprocess.run(["tar", "-C", tmp_path, "-xf", archive], check=True, timeout=60)
    yield tmp_path / "gpu-check"
    shutil.rmtree(tmp_path / "gpu-check")


def command(bundle, *options):
    return [sys.executable, bundle / "gpu-check", "--logs", bundle.parent / "logs", *options]


def check(bundle, *options, **variables):
    """Returns the finished process, and each row's other cells by its name."""
    result = subprocess.run(
        command(bundle, *options),
        cwd=bundle.parent,
        env=OUTSIDE | variables,
        capture_output=True,
        text=True,
        timeout=580,
    )
    print(result.stdout, result.stderr)
    cells = (re.split(" {2,}", line) for line in result.stdout.splitlines())
    return result, {name: rest for name, *rest in cells if rest}


def stand_in(bundle, program, script):
    (bundle / "bin" / program).write_text(f"#!/bin/sh\n{script}\n")


def test_the_bundle_is_small_and_has_only_real_files(archive):
    with tarfile.open(archive) as file:
        members = file.getmembers()
    assert [member.name for member in members if not (member.isfile() or member.isdir())] == []
    assert sum(member.size for member in members) < 64 << 20


def test_every_row_that_needs_no_gpu_passes_a_rehearsal(bundle):
    result, rows = check(bundle, "--rehearse")
    (log,) = (bundle.parent / "logs").iterdir()
    assert result.returncode == 0, log.read_text()

    for mode in ("eager", "compiled", "offload", "compiled-offload"):
        for name in ["FSDP2", "Shardwire"] + ["plain PyTorch"] * ("offload" not in mode):
            figures, _, verdict = rows[f"{mode}: {name}"]
            assert re.fullmatch(r"[\d.]+ ms, [\d.]+ GiB, loss [\d.]+ within [\d.]+", figures)
            assert verdict == "ok"
        for measure, target in {"speed": ">= 1.05", "memory": "<= 1"}.items():
            assert rows[f"{mode}: Shardwire / FSDP2, {measure}"][1:] == [target, "not judged"]
    for ranks in ("one rank", "several ranks"):
        assert rows[f"conformance and back-end tests, {ranks}"][0].startswith("2 of 2")
        assert rows[f"PyTorch tests, {ranks}"][0].startswith("2 passed")
    assert rows["finetune.py at stage 3, eager and compiled"][-1] == "ok"
    assert rows["two ranks on one GPU"][-1] == "ok"
    for start, count in {"staging ": 3, "step / slowest": 5, "all_": 2, "PyTorch fused": 1}.items():
        assert sum(name.startswith(start) for name in rows) == count
    skipped = {name for name, cells in rows.items() if cells[-1] == "skipped"}
    assert skipped - {"training with DeepSpeed"} == {"kernel_perf", "compute-sanitizer"}
    assert [rows[f"part {part}"][-1] for part in "1234"] == ["ok"] * 4
    assert set(result.stdout.splitlines()[1:]) <= set(log.read_text().splitlines())
    assert str(ROOT) + "/" not in log.read_text().replace(sys.prefix, "")


def test_without_a_gpu_it_says_why_and_returns_77(bundle):
    result, _ = check(bundle, CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 77
    assert "is not available" in result.stderr


@pytest.mark.parametrize(
    "options",
    [
        "--checks suite,nothing",
        "--modes eager,lazy",
        "--seconds 0",
        "--jobs",
        "--parts 1 --checks suite",
        "--elements x",
        "--sizes 1M-16K",
    ],
)
def test_bad_options_return_2(bundle, options):
    result, _ = check(bundle, *options.split())
    assert result.returncode == 2
    assert "usage" in result.stderr


def test_an_interpreter_that_does_not_exist_is_named(bundle):
    result, _ = check(bundle, "--rehearse", SHARDWIRE_PYTHON="no-such-python")
    assert result.returncode == 2
    assert "SHARDWIRE_PYTHON is 'no-such-python'" in result.stderr


def test_a_program_that_fails_or_hangs_costs_no_other_row(bundle):
    stand_in(bundle, "offload_perf", "echo waiting; sleep 600")
    stand_in(bundle, "all_gather_perf", "echo broken; exit 1")
    result, rows = check(bundle, "--rehearse", "--checks", "offload,collectives", "--seconds", "15")
    assert result.returncode == 1
    assert rows["offload_perf"] == ["waiting", "UNFINISHED"]
    assert rows["all_gather_perf"] == ["broken", "FAILED"]
    assert "broadcast, time" in rows
    assert rows["part 2"][-1] == "FAILED"


def test_a_check_that_is_terminated_still_gives_its_table(bundle):
    stand_in(bundle, "offload_perf", "touch started; sleep 600")
    options = ["--rehearse", "--checks", "offload"]
    with subprocess.Popen(command(bundle, *options), env=OUTSIDE, stdout=subprocess.PIPE) as run:
        deadline = time.monotonic() + 60
        while not (bundle / "started").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
        run.send_signal(signal.SIGTERM)
        assert re.search(rb"offload_perf +UNFINISHED", run.communicate(timeout=60)[0])
    assert run.returncode == 1


def test_the_rows_that_only_a_gpu_gives_are_read_and_judged(bundle):
    """No rehearsal reaches this code, so stand-ins print what those programs would."""
    stand_in(bundle, "gpu_test", r"printf 'GPUs: 2\nNCCL: 22809\n'")
    kernels = [("copy", 1), ("adamw_bf16", 0.85), ("adamw_200_tensors", 0.9), ("norm", 0.95)]
    table = [f"# {'kernel':<18} {'ms':>10} {'GB/s':>10} {'of copy':>10}"]
    others = ["accumulate_bf16", "round_to_bf16", "stage_200_tensors", "sum_2_ranks", "sum_8_ranks"]
    for name, share in [*kernels, *((other, 0.8) for other in others)]:
        table += [f"{name:<20} {2:10.3f} {3000 * share:10.1f} {share:10.3f}"]
    stand_in(bundle, "kernel_perf", "\n".join(f"echo '{line}'" for line in table))
    times = [("shardwire", 102), ("nccl", 100), ("shardwire", 404), ("nccl", 400)]
    results = ",".join(f'{{"backend": "{b}", "out_of_place": {{"time": {t}}}}}' for b, t in times)
    script = f"""for file; do :; done; echo '{{"results": [{results}]}}' >"$file" """
    for program in bundle.glob("bin/*_perf"):
        if program.name != "kernel_perf":
            stand_in(bundle, program.name, script)

    result, rows = check(bundle, "--checks", "kernels,collectives", CUDA_VISIBLE_DEVICES="")
    assert result.returncode == 1
    assert rows["fused update / copy, bandwidth"] == ["0.850", ">= 0.9", "MISSED"]
    assert rows["norm / copy, bandwidth"] == ["0.950"]
    assert rows["fused update / PyTorch fused AdamW, time"] == ["no PyTorch with CUDA", "skipped"]
    assert rows["all_reduce / plain NCCL, time, 2 GPUs"] == ["1.020", "<= 1.03", "ok"]
    assert sum(" / plain NCCL" in name for name in rows) == 10
    assert rows["part 2"][-1] == "MISSED"
