"""perf/training: its programs, and that each of their checks can fail."""

import dataclasses
import json
import math
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "perf/training"))

import compare  # noqa: E402
import contenders  # noqa: E402
import graphs  # noqa: E402
import losses  # noqa: E402

from ranks import run_ranks  # noqa: E402

TINY = "--model llama --width 128 --layers 2 --bf16 --batch 2 --work 32x1 --steps 4 --rounds 1"


def run_program(name, *options):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")}
    command = [sys.executable, ROOT / "perf/training" / name, *options]
    return subprocess.check_output(command, env=environment, text=True, timeout=500)


@pytest.mark.large
def test_the_comparison_trains_each_contender_to_the_same_losses():
    options = ["--layers", "1", "--work", "4x2", "--steps", "1", "--rounds", "2"]
    output = run_program("compare.py", "--only", "ddp", "sw3", *options)
    assert float(re.search(r"losses agree within (\S+)\.", output)[1]) < 1e-4
    assert re.search(r"\| Speed of stage 3 over DDP's \| \d+\.\d\dx \|", output)


def test_the_compiled_example_learns_real_text_with_the_eager_losses():
    options = ["--steps", "10", "--batch", "2", "--tokens", "32", "--lr", "1e-3", "--device", "cpu"]
    output = run_program("example.py", ROOT / "docs/pytorch.md", "--backend", "aot_eager", *options)
    summary = re.search(r"loss (\S+) to (\S+); compiled within (\S+)", output)
    first, last, gap = map(float, summary.groups())
    assert last < first - 0.3
    assert gap < 1e-4


@pytest.fixture
def compare_with(monkeypatch, tmp_path):
    """Puts a faulty contender between two sound ones. Returns the complaint, and its record."""

    def run(faulty, *options):
        file = tmp_path / "runs.json"
        monkeypatch.setitem(contenders.CONTENDERS, "faulty", ("Faulty", faulty))
        only = ["--only", "ddp", "faulty", "sw3", "--json", str(file)]
        monkeypatch.setattr(sys, "argv", ["compare.py", *TINY.split(), *only, *options])
        with pytest.raises(SystemExit) as exit:
            compare.main()
        _, record, after = map(json.loads, file.read_text().splitlines())
        assert after["loss_gap"] < after["loss_tolerance"]
        return exit.value.code, record

    return run


def test_a_rate_that_is_a_tenth_too_high_shows_in_bf16(compare_with):
    def hasty(model, setting):
        setting = dataclasses.replace(setting, rate=1.1 * setting.rate)
        return contenders.shardwire(3, model, setting)

    complaint, record = compare_with(hasty)
    assert re.fullmatch(r".*faulty: the losses differ by \S+", complaint)
    assert record["loss_gap"] > record["loss_tolerance"]


@pytest.mark.parametrize(
    ("faulty", "error"),
    [(lambda *_: 1 // 0, "ZeroDivisionError"), (lambda *_: os._exit(0), "rank 0 died")],
)
def test_a_contender_that_fails_is_named_and_the_next_one_runs(compare_with, faulty, error):
    complaint, record = compare_with(faulty, "--ranks", "1")
    assert f"faulty: {error}" in complaint
    assert not record["timed_out"]


def test_a_contender_that_hangs_is_stopped_and_the_next_one_runs(compare_with, monkeypatch):
    run = compare.job.run
    monkeypatch.setattr(
        compare.job,
        "run",
        lambda name, work, limit: run(name, work, 1 if name == "faulty" else limit),
    )
    complaint, record = compare_with(lambda *_: time.sleep(600), "--ranks", "1")
    assert "faulty: no result in 1 s" in complaint
    assert record["timed_out"]


def test_losses_that_are_not_finite_never_agree():
    for bad in (math.nan, math.inf):
        assert losses.gap([1.0, bad], [1.0, bad]) > losses.tolerance([bad, 1.0], bf16=True)


def test_blocks_that_run_eagerly_or_recompile_are_found_out():
    def body(_rank):
        backend = graphs.WatchedBackend("eager")
        block = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
        compiled = torch.compile(block, backend=backend)
        for _ in range(3):
            compiled(torch.ones(2, 4))
            backend.end_step(2)
        compiled(torch.ones(3, 4))
        with pytest.raises(RuntimeError, match="step 4 compiled 1 graphs anew"):
            backend.end_step(2)

        backend = graphs.WatchedBackend("eager")
        torch.compile(lambda x: x.tanh(), backend=backend)(block(torch.ones(2, 4)).detach())
        with pytest.raises(RuntimeError, match="took 0 of the blocks' 2 weights"):
            backend.end_step(2)

    run_ranks(1, body)
