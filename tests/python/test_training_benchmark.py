"""perf/training: its programs, and that each of their checks can fail."""

import dataclasses
import json
import math
import os
import random
import re
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
sys.path.insert(0, str(ROOT / "perf/training"))

import compare  # noqa: E402
import contenders  # noqa: E402
import graphs  # noqa: E402
import losses  # noqa: E402
import report  # noqa: E402
import rounds  # noqa: E402
from estimate import estimate  # noqa: E402
from trainer import Result  # noqa: E402

from ranks import run_ranks  # noqa: E402
from shardwire._library import library_path  # noqa: E402

TINY = "--model llama --width 128 --layers 2 --bf16 --batch 2 --work 32x1 --steps 4 --rounds 1"


def run_program(name, *options):
    environment = os.environ | {"PYTHONPATH": str(ROOT / "bindings/python")}
    command = [sys.executable, ROOT / "perf/training" / name, *options]
    return subprocess.check_output(command, env=environment, text=True, timeout=500)


@pytest.mark.large
def test_the_comparison_trains_each_contender_to_the_same_losses(tmp_path):
    file = tmp_path / "runs.json"
    options = ["--layers", "1", "--work", "4x2", "--steps", "1", "--rounds", "3", "--json", file]
    output = run_program("compare.py", "--only", "alone", "ddp", "sw3", *options)
    for record in map(json.loads, file.read_text().splitlines()):
        assert min(record["page_faults"]) < 3000  # The embedding's gradient alone has 37,000 pages.
    assert float(re.search(r"losses agree within (\S+)\.", output)[1]) < 1e-4
    assert re.search(r"\| Speed of stage 3 over DDP's \| [\d.]+ \([\d.]+-[\d.]+\) \|", output)


@pytest.mark.parametrize(
    ("cases", "names"),
    [
        (["lion", "muon", "clip"], ["FSDP2", "DDP", "clip_grad_norm_"]),
        pytest.param(["fused", "nadam", "rmsprop"], ["the other build"], marks=pytest.mark.large),
    ],
)
def test_the_optimizers_comparison_trains_contenders_to_the_same_losses(tmp_path, cases, names):
    (tmp_path / "build/lib").mkdir(parents=True)
    (tmp_path / "build/lib/libshardwire.so").symlink_to(Path(library_path()).resolve())
    (tmp_path / "bindings").symlink_to(ROOT / "bindings")
    options = ["--model", "llama", "--width", "64", "--layers", "2", "--rounds", "2"]
    output = run_program("optimizers.py", *cases, *options, "--other-build", tmp_path)
    for name in names:
        assert re.search(rf"\| {name}( \| [\d.]+ \([\d.]+-[\d.]+\)){{4}} \| [\d.]+ \|", output)
    assert ("Shardwire: the ranks spend" in output) == ("muon" in cases)


def test_the_compiled_example_learns_real_text_with_the_eager_losses():
    options = ["--steps", "10", "--batch", "2", "--tokens", "32", "--lr", "1e-3", "--device", "cpu"]
    output = run_program(
        "example.py", ROOT / "docs/how-to/pytorch.md", "--backend", "aot_eager", *options
    )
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
    monkeypatch.setattr(rounds.Runner, "time_limit", lambda _, name: 1 if name == "faulty" else 200)
    complaint, record = compare_with(lambda *_: time.sleep(600), "--ranks", "1")
    assert "faulty: no result in 1 s" in complaint
    assert record["timed_out"]


def test_a_contender_that_fails_between_rounds_costs_the_others_nothing(compare_with):
    def tiring(model, setting):
        steps = [contenders.ddp(model, setting)] * 3
        return lambda batches: steps.pop()(batches)

    complaint, _ = compare_with(tiring, "--ranks", "1")
    assert "faulty: IndexError" in complaint


def test_contenders_take_turns_and_each_has_its_own_peak(monkeypatch, tmp_path):
    turns, file, size = tmp_path / "turns", tmp_path / "runs.json", 128 << 20

    def noting(name, _model, _setting):
        def step(_batches):
            with turns.open("a") as notes:
                notes.write(name)
            torch.ones(size * (name == "b"), dtype=torch.uint8)
            return torch.zeros(())

        return step

    for name in "abcd":
        monkeypatch.setitem(contenders.CONTENDERS, name, (name, partial(noting, name)))
    options = ["--only", *"abcd", "--ranks", "1", "--steps", "1", "--rounds", "3"]
    monkeypatch.setattr(sys, "argv", ["compare.py", *TINY.split(), *options, "--json", str(file)])
    compare.main()
    # Each warms up twice. The reference, a, is in both groups and starts once.
    assert turns.read_text() == "bbccaa" + "bca" + "cab" + "abc" + "dd" + "da" + "ad" + "da"
    b, c, a, d, a_again = map(json.loads, file.read_text().splitlines())
    assert len(a["seconds"]) == len(a_again["seconds"]) == 3
    assert b["peak_bytes"] - c["peak_bytes"] == pytest.approx(size, rel=0.1)
    assert d["peak_bytes"] == pytest.approx(c["peak_bytes"], abs=size / 10)


def test_the_floor_makes_every_gradient_and_holds_none():
    def body(_rank):
        model, held = compare.models.llama(layers=1, width=64).module, []
        setting = contenders.Setting(torch.device("cpu"), [], 0, 1, 1, torch.float32, False)
        step = contenders.alone(model, setting)
        parameters = list(model.parameters())
        for parameter in parameters:
            parameter.register_hook(lambda _: held.append([p.grad for p in parameters]))
        step([torch.ones(1, 4, dtype=torch.long)])
        assert held == [[None] * len(parameters)] * len(parameters)

    run_ranks(1, body)


def test_ratios_are_taken_within_a_round_so_that_drift_cancels():
    def group(speeds, **costs):
        return {name: Result(seconds=[cost * s for s in speeds]) for name, cost in costs.items()}

    groups = [group([1, 2, 4], alone=1, sw3=1.25), group([8, 16], ds3=5, sw3=1.25)]
    assert report.time_ratios(groups, "sw3", "alone") == [1.25] * 3
    assert report.time_ratios(groups, "ds3", "sw3") == [4] * 2
    assert report.time_ratios(groups, "ds3", "alone") == []


@pytest.mark.parametrize("count", [2, 3, 8, 12, 40])
def test_the_interval_holds_the_true_ratio_19_times_in_20(count):
    draw = partial(random.Random(count).lognormvariate, math.log(3), 0.2)
    estimates = [estimate([draw() for _ in range(count)]) for _ in range(2000)]
    assert sum(low < 3 < high for _, low, high in estimates) / 2000 == pytest.approx(
        0.95, abs=0.015
    )


@pytest.mark.parametrize(
    ("samples", "text"),
    [
        ([1.02, 1.03, 1.04], "1.03 (1.00-1.06)"),
        ([3.3, 3.4, 3.5], "3.4 (3.1-3.7)"),
        ([2.0, 3.0, 4.0], "3 (1-7)"),
        ([0.12341, 0.12342], "0.123 (0.123-0.124)"),
        ([27.3], "about 30"),
    ],
)
def test_an_estimate_shows_only_the_digits_that_hold(samples, text):
    assert str(estimate(samples)) == text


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
