#!/usr/bin/env python3
"""Times the optimizer's step and the whole training step on CPUs, with contenders in turn."""

import argparse
import gc
import importlib
import math
import os
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tunables

if __name__ == "__main__":
    tunables.restart_with_tunables()

import contenders
import losses
import rounds
import torch
from contenders import CLIP, CONTENDERS, DECAY, Setting, Step
from estimate import estimate
from torch.distributed.optim import ZeroRedundancyOptimizer
from trainer import Result, Work, barrier

Recipe = Callable[[Any, Setting], list[Any]]
Contender = Callable[[Any, Setting], Step]


def adamw(model: Any, setting: Setting) -> list[Any]:
    return [contenders.adamw(model.parameters(), setting)]


def rmsprop(model: Any, setting: Setting) -> list[Any]:
    return [torch.optim.RMSprop(model.parameters(), setting.rate / 10, weight_decay=DECAY)]


def nadam(model: Any, setting: Setting) -> list[Any]:
    return [torch.optim.NAdam(model.parameters(), setting.rate, weight_decay=DECAY)]


def lion(model: Any, setting: Setting) -> list[Any]:
    from shardwire.torch.deepspeed.ops.lion import FusedLion

    return [FusedLion(model.parameters(), setting.rate / 3, weight_decay=DECAY)]


def muon(model: Any, setting: Setting, spread: bool = False) -> list[Any]:
    """The DeepSpeed config's. torch.optim's iterates in bf16, which takes most CPUs minutes."""
    from shardwire.torch.deepspeed.ops._muon import Muon

    measures = setting.measures

    class TimedMuon(Muon):
        def step(self, closure: Any = None) -> Any:
            start = time.process_time()
            super().step(closure)
            measures["muon"] = measures.get("muon", 0) + time.process_time() - start

    matrices = {w: None for block in setting.blocks for w in block.parameters() if w.ndim == 2}
    others = [weight for weight in model.parameters() if weight not in matrices]
    make: Any = partial(ZeroRedundancyOptimizer, optimizer_class=TimedMuon) if spread else TimedMuon
    rule = make(list(matrices), lr=10 * setting.rate, weight_decay=DECAY)
    return [rule, contenders.adamw(others, setting)]


def timed(
    optimizers: list[Any], setting: Setting, first: Callable[[], object] = lambda: None
) -> Callable[[], None]:
    def update() -> None:
        barrier()  # Or a rank that ends its backward pass early would count the wait.
        start = time.perf_counter()
        first()
        for optimizer in optimizers:
            optimizer.step()
        setting.measures["update"] = time.perf_counter() - start

    return update


def peer(library: Callable[..., Step], recipe: Recipe, model: Any, setting: Setting) -> Step:
    return library(model, setting, updater=lambda *_: timed(recipe(model, setting), setting))


def shardwire(stage: int, recipe: Recipe, model: Any, setting: Setting, clip: str = "") -> Step:
    import shardwire.torch as swt

    optimizers = recipe(model, setting)
    given = optimizers if len(optimizers) > 1 else optimizers[0]
    swt.shard(model, given, stage=stage, clip_norm=CLIP if clip == "clip_norm=" else None)
    parameters = list(model.parameters())

    def first() -> None:
        if clip == "clip_grad_norm_":
            torch.nn.utils.clip_grad_norm_(parameters, CLIP)

    return contenders.plain_loop(model, timed(optimizers, setting, first))


def in_checkout(checkout: Path, contender: Contender, model: Any, setting: Setting) -> Step:
    assert "shardwire" not in sys.modules, "this rank has imported the present build"
    sys.path.insert(0, str(checkout / "bindings/python"))
    os.environ["SHARDWIRE_LIBRARY"] = str(checkout / "build/lib/libshardwire.so")
    step = contender(model, setting)
    assert checkout in Path(str(sys.modules["shardwire"].__file__)).parents
    return step


ELEMENTWISE: dict[str, Recipe] = {"rmsprop": rmsprop, "nadam": nadam, "lion": lion}


def contenders_of(case: str, a: argparse.Namespace) -> dict[str, Contender]:
    """The first is the one that the others are divided by."""
    if recipe := ELEMENTWISE.get(case):
        ours = partial(shardwire, a.stage, recipe)
        return {"Shardwire": ours, "FSDP2": partial(peer, contenders.fsdp2, recipe)}
    if case == "muon":
        return {
            "Shardwire": partial(shardwire, a.stage, muon),
            "DDP": partial(peer, contenders.ddp, muon),
            "DDP, ZeroRedundancyOptimizer": partial(
                peer, contenders.ddp, partial(muon, spread=True)
            ),
        }
    fused = partial(shardwire, a.stage, adamw, clip="clip_norm=")
    if case == "clip":
        return {"clip_norm=": fused, "clip_grad_norm_": partial(fused, clip="clip_grad_norm_")}
    return {"this build": fused, "the other build": partial(in_checkout, a.other_build, fused)}


def row(name: str, result: Result, base: Result) -> str:
    def updates(of: Result) -> list[float]:
        return [max(rank["update"] for rank in step) for step in of.measures]

    cells = [name]
    for own, theirs in ((updates(result), updates(base)), (result.seconds, base.seconds)):
        ratios = [above / below for above, below in zip(own, theirs, strict=True)]
        cells += [str(estimate(own)), "1" if result is base else str(estimate(ratios))]
    return f"| {' | '.join(cells)} | {result.peak_bytes / (1 << 30):.2f} |"


def shares(name: str, result: Result) -> str:
    """By each rank's CPU time, so that it also holds for more ranks than cores."""
    ranks = zip(*result.measures, strict=True)
    work = [statistics.mean(step.get("muon", 0) for step in rank) for rank in ranks]
    seconds, largest = ", ".join(f"{own:.3g}" for own in work), max(work) / statistics.mean(work)
    return f"{name}: the ranks spend {seconds} s in Muon, the busiest {largest:.2f} of their mean."


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    cases = [*ELEMENTWISE, "muon", "clip", "fused"]
    parser.add_argument("cases", nargs="+", choices=cases, metavar="CASE", help=", ".join(cases))
    parser.add_argument("--alone", action="store_true", help="only each case's first contender")
    parser.add_argument("--other-build", type=Path, help="for fused: a checkout that is built")
    parser.add_argument("--model", choices=("gpt2", "llama"), default="gpt2")
    parser.add_argument("--stage", type=int, choices=(1, 2, 3), default=3)
    counts = {"ranks": 2, "layers": 12, "width": 2048, "tokens": 16, "rounds": 8}
    for flag, default in counts.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    a = parser.parse_args()
    if min(getattr(a, flag) for flag in counts) < 1 or a.tokens < 2:
        parser.error("a count is at least 1, and --tokens at least 2")
    if "fused" in a.cases:
        if not (a.other_build and (a.other_build / "build/lib/libshardwire.so").exists()):
            parser.error("fused needs --other-build, a checkout with build/lib/libshardwire.so")
        a.other_build = a.other_build.resolve()
    return a


def compare(case: str, a: argparse.Namespace, work: Work) -> list[str]:
    """Prints the case's table, and returns what went wrong."""
    entries = dict(list(contenders_of(case, a).items())[: 1 if a.alone else None])
    CONTENDERS.update({name: (name, set_up) for name, set_up in entries.items()})
    runner = rounds.Runner(math.inf, profile=False)
    try:
        outcomes = runner.run(rounds.Group(work, list(entries), a.rounds))
    finally:
        runner.clear()
    results = {name: result for name, result in outcomes.items() if isinstance(result, Result)}
    problems = [f"{case}, {name}: {outcomes[name]}" for name in outcomes if name not in results]
    if not results:
        return problems
    first, base = next(iter(results.items()))
    print(f"| {case} | update, s | over {first} | whole step, s | over {first} | GiB a rank |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, result in results.items():
        print(row(name, result, base))
        gap = losses.gap(result.losses, base.losses)
        if gap > losses.tolerance(base.losses, bf16=False):
            problems.append(f"{case}, {name}: the losses differ by {gap:.1e}")
    if case == "muon":
        print("", *(shares(*item) for item in results.items()), sep="\n")
    print(flush=True)
    return problems


def main() -> None:
    a = parse_arguments()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    if "fused" not in a.cases:
        importlib.import_module("shardwire.torch")  # Once, for all ranks.
    gc.freeze()  # Or a collection that walks all the imports would land in someone's step.
    work = Work(
        **{key: getattr(a, key) for key in ("ranks", "model", "layers", "width", "tokens")},
        device="cpu",
        threads=1,
        bf16=False,
        mode="eager",
        backend="",
        batch=1,
        first_tokens=a.tokens,
        passes=1,
    )
    print(
        f"{a.ranks} ranks at stage {a.stage}, {a.layers} layers of {a.model}, {a.tokens} tokens, "
        f"{a.rounds} rounds, torch {torch.__version__}. Ranges are 95% confidence intervals.\n",
        flush=True,
    )
    if problems := [problem for case in a.cases for problem in compare(case, a, work)]:
        sys.exit("\n".join(problems))


if __name__ == "__main__":
    main()
