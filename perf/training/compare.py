#!/usr/bin/env python3
"""Trains a model with Shardwire, DDP, FSDP2 and DeepSpeed in turn; compares time and memory."""

import argparse
import dataclasses
import gc
import importlib.metadata
import importlib.util
import itertools
import json
import math
import os
import re
import sys
import time
from pathlib import Path

import tunables

if __name__ == "__main__":
    tunables.restart_with_tunables()

# Libraries ask whether there is a GPU as they are imported, which must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import graphs
import losses
import models
import report
import rounds
import torch
from contenders import CONTENDERS, WITHOUT_OFFLOAD
from trainer import MODES, Result, Work

# The default comparison on CPUs: a workload, those who run beside stage 3, and their seconds. The
# contenders that are closest need the most rounds.
PLAN = [
    ((16, 1), ["alone", "ddp"], 50),
    ((16, 1), ["fsdp2"], 35),
    ((16, 1), ["ds3"], 35),
    ((16, 1), ["ds2", "sw2"], 40),
    ((16, 1), ["ds1", "sw1"], 40),
    ((128, 1), ["alone", "ddp"], 60),
    ((128, 4), ["alone", "ddp"], 130),
    ((512, 1), ["fsdp2"], 90),
    ((512, 1), ["ds3"], 70),
    ((512, 1), ["alone", "ddp"], 310),
]
# These need the memory of two others.
LARGEST = ("fsdp2", "ds3")
PLANNED_ROUNDS, ROUNDS = 3, 6
SHORT_TOKENS = 16
DOCS = Path(__file__).parents[2] / "docs" / "figures"


def parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKENSxPASSES with 2 or more tokens")
    return int(match[1]), int(match[2])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS)
    parser.add_argument(
        "--work",
        nargs="+",
        type=parse_shape,
        help="tokens a sequence by backward passes a step, such as 128x4",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's, for each rank")
    parser.add_argument("--model", choices=("gpt2", "llama"), default="gpt2")
    parser.add_argument("--layers", type=int, help="by default 12 for GPT-2, and 22 for Llama")
    parser.add_argument("--width", type=int, default=2048, help="Llama's")
    parser.add_argument("--batch", type=int, default=1, help="sequences a rank and pass")
    parser.add_argument("--bf16", action="store_true", help="with float32 master weights")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=["eager"])
    parser.add_argument("--backend", choices=graphs.BACKENDS, default="inductor")
    parser.add_argument("--rounds", type=int, help="of one timed step for each contender")
    parser.add_argument("--steps", type=int, help="multiplies the rounds")
    parser.add_argument("--apart", action="store_true", help="one contender at a time, as on GPUs")
    parser.add_argument("--write", action="store_true", help="update docs/figures/training.md")
    parser.add_argument("--json", type=Path, help="append a line to this file after each run")
    parser.add_argument("--seconds", type=int, help="a limit for all runs together")
    parser.add_argument("--profile", action="store_true", help="show where a further step goes")
    arguments = parser.parse_args()
    # The driver's figure for a GPU's memory would count all who are alive.
    arguments.apart |= arguments.device == "cuda"
    choices = ("only", "work", "rounds", "steps", "apart")
    arguments.planned = arguments.modes == ["eager"] and not any(map(vars(arguments).get, choices))
    arguments.only = list(dict.fromkeys(arguments.only or CONTENDERS))
    arguments.work = arguments.work or list({shape: None for shape, _, _ in PLAN})
    for flag in ("ranks", "threads", "layers", "width", "batch", "steps", "rounds", "seconds"):
        if (count := getattr(arguments, flag)) is not None and count < 1:
            parser.error(f"--{flag} must be at least 1")
    if arguments.width % models.HEAD_WIDTH:
        parser.error(f"--width must be a multiple of {models.HEAD_WIDTH}")
    if arguments.model == "gpt2" and max(arguments.work)[0] > 1024:
        parser.error("GPT-2 takes at most 1024 tokens")
    arguments.layers = arguments.layers or (12 if arguments.model == "gpt2" else 22)
    arguments.deepspeed = any(name.startswith("ds") for name in arguments.only)
    for package, needed in {
        "deepspeed": arguments.deepspeed,
        "matplotlib": arguments.write,
    }.items():
        if needed and not importlib.util.find_spec(package):
            parser.error(f"this run needs the {package} package")
    return arguments


def schedule(a: argparse.Namespace) -> list[rounds.Group]:
    """A group is the reference, and at most two others."""
    fields = {field.name for field in dataclasses.fields(Work)}
    shared = {name: value for name, value in vars(a).items() if name in fields}
    # A compiler would have to start again for another shape.
    short_start = not a.apart and not any("compiled" in mode for mode in a.modes)

    def work(tokens: int, passes: int, mode: str) -> Work:
        first = min(tokens, SHORT_TOKENS) if short_start else tokens
        return Work(**shared, mode=mode, tokens=tokens, first_tokens=first, passes=passes)

    groups = []
    if a.planned:
        end = time.monotonic()
        for shape, names, seconds in PLAN:
            end += seconds
            groups.append(rounds.Group(work(*shape, "eager"), [*names, "sw3"], PLANNED_ROUNDS, end))
        return groups
    count = (a.rounds or (1 if a.steps else ROUNDS)) * (a.steps or 1)
    for (tokens, passes), mode in itertools.product(a.work, a.modes):
        names = [name for name in a.only if "offload" not in mode or name not in WITHOUT_OFFLOAD]
        parts = [names] if names else []
        if len(names) > 1 and not a.apart:
            base = report.reference(names)
            small = [name for name in names if name not in (base, *LARGEST)]
            parts = [[*small[index : index + 2], base] for index in range(0, len(small), 2)]
            parts += [[name, base] for name in names if name in LARGEST and name != base]
        groups += [rounds.Group(work(tokens, passes, mode), part, count) for part in parts]
    return groups


class Comparison:
    """Gathers the runs. One that fails or hangs costs the others nothing but time."""

    def __init__(self, a: argparse.Namespace) -> None:
        self.runs: report.Runs = {}
        self.problems: list[str] = []
        self.largest_gap = 0.0
        self._arguments = a
        self.runner = rounds.Runner(a.seconds or math.inf, a.profile)
        self._curves: dict[tuple[int, int], list[list[float]]] = {}

    def run(self, group: rounds.Group) -> None:
        a, results = self._arguments, {}
        for names in [[name] for name in group.names] if a.apart else [group.names]:
            part = dataclasses.replace(group, names=names)
            for name, outcome in self.runner.run(part).items():
                record = dataclasses.asdict(group.work) | {"name": name}
                record |= self._judge(group.work, name, outcome)
                if isinstance(outcome, Result):
                    results[name] = outcome
                if a.json:
                    with a.json.open("a") as file:
                        print(json.dumps(record), file=file)
        if results:
            self.runs.setdefault(group.work, []).append(results)
            print(report.table(group.work, [results]), end="\n\n", file=sys.stderr)

    def _judge(self, work: Work, name: str, new: Result | Exception) -> dict[str, object]:
        """Returns what --json records."""
        heading = f"{report.title(work)}, {name}"
        if isinstance(new, Exception):
            self.problems.append(f"{heading}: {new}")
            return {"error": str(new), "timed_out": isinstance(new, TimeoutError)}
        if name == "alone":
            return dataclasses.asdict(new)

        # Every mode trains the same thing, though groups stop after different numbers of steps.
        curves = self._curves.setdefault((work.tokens, work.passes), [])
        gap = max(
            losses.gap(new.losses[: len(curve)], curve[: len(new.losses)])
            for curve in (*curves, new.losses)
        )
        first = curves[0] if curves else new.losses
        tolerance = losses.tolerance(first[: len(new.losses)], work.bf16)
        self.largest_gap = max(self.largest_gap, gap)
        if gap <= tolerance:
            curves.append(new.losses)  # A run that is wrong is no measure for later ones.
        else:
            self.problems.append(f"{heading}: the losses differ by {gap:.1e}")
        return dataclasses.asdict(new) | {"loss_gap": gap, "loss_tolerance": tolerance}


def describe_run(arguments: argparse.Namespace) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["unknown CPU"]
    hardware = f"{len(os.sched_getaffinity(0))} cores of an {cpu[0]}"
    if arguments.device == "cuda":
        hardware = f"{torch.cuda.get_device_name()} and {hardware}"
    versions = [
        f"{package} {importlib.metadata.version(package)}"
        for package in ("torch", "transformers", "deepspeed")
        if importlib.util.find_spec(package)
    ]
    model = f"{arguments.layers} layers"
    if arguments.model == "llama":
        model += f" of a Llama {arguments.width} wide"
    if arguments.bf16:
        model += " in bf16"
    return (
        f"{arguments.ranks} ranks of {arguments.threads} thread, {model}, on "
        f"{hardware}; {', '.join(versions)}."
    )


def main() -> None:
    a = parse_arguments()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"DS_ACCELERATOR": a.device, "OMP_NUM_THREADS": str(a.threads)}
    # Before the fork, so that contenders share these imports as they do the others.
    importlib.import_module("shardwire.torch")
    if a.deepspeed and a.device == "cpu":
        importlib.import_module("deepspeed")
    if a.device == "cpu" and any("compiled" in mode for mode in a.modes):
        importlib.import_module("torch._inductor.compile_fx")  # On a GPU it might start CUDA.
    gc.freeze()  # Or a collection that walks all the imports would land in someone's step.
    comparison = Comparison(a)
    try:
        for group in schedule(a):
            comparison.run(group)
    finally:
        comparison.runner.clear()

    runs = comparison.runs
    ratios, tables = report.ratios(runs), [report.table(*run) for run in runs.items()]
    if comparison.problems:
        print("\n\n".join([ratios, *tables]))
        sys.exit("\n".join(comparison.problems))
    agreement = f"All losses agree within {comparison.largest_gap:.0e}."
    heading = f"{describe_run(a)}\n{agreement}"
    print("\n\n".join([heading, ratios, *tables]))
    if a.write:
        report.plot(runs, DOCS / f"training-{a.device}.svg")
        text = "\n\n".join([heading, *tables, f"![Step time and memory](training-{a.device}.svg)"])
        report.replace_section(DOCS / "training.md", a.device, text)


if __name__ == "__main__":
    main()
