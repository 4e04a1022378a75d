#!/usr/bin/env python3
"""Trains a model with Shardwire, DDP, FSDP2 and DeepSpeed in turn; compares time and memory."""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import math
import os
import re
import sys
import time
from pathlib import Path

# Libraries ask whether there is a GPU as they are imported, which must not start CUDA.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"

import graphs
import job
import losses
import models
import report
import torch
from contenders import CONTENDERS, WITHOUT_OFFLOAD

RUN_SECONDS = 1800
DOCS = Path(__file__).parents[2] / "docs"


def parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or int(match[1]) < 2:
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKENSxPASSES with 2 or more tokens")
    return int(match[1]), int(match[2])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--work",
        nargs="+",
        type=parse_shape,
        default=[(128, 1), (128, 4), (512, 1)],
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
    parser.add_argument("--modes", nargs="+", choices=job.MODES, default=["eager"])
    parser.add_argument("--backend", choices=graphs.BACKENDS, default="inductor")
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, help="by default 3, and 1 for long steps on CPUs")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    parser.add_argument("--json", type=Path, help="append a line to this file after each run")
    parser.add_argument("--seconds", type=int, help="a limit for all runs together")
    parser.add_argument("--profile", action="store_true", help="show where a further step goes")
    arguments = parser.parse_args()
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("this PyTorch finds no GPU")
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


def schedule(a: argparse.Namespace) -> list[tuple[job.Work, str]]:
    """Several rounds spread a machine's slow spells over all contenders."""
    fields = {field.name for field in dataclasses.fields(job.Work)}
    shared = {name: value for name, value in vars(a).items() if name in fields}
    turns = []
    for tokens, passes in a.work:
        rounds = a.rounds or (3 if tokens * passes <= 128 or a.device == "cuda" else 1)
        for mode in a.modes:
            work = job.Work(**shared, mode=mode, tokens=tokens, passes=passes)
            names = [n for n in a.only if "offload" not in mode or n not in WITHOUT_OFFLOAD]
            turns += [(work, name) for name in names] * rounds
    return turns


class Comparison:
    """Gathers the runs. One that fails or hangs costs the others nothing but time."""

    def __init__(self) -> None:
        self.runs: dict[job.Work, report.Results] = {}
        self.problems: list[str] = []
        self.largest_gap = 0.0
        self._curves: dict[tuple[int, int], list[list[float]]] = {}

    def run(self, work: job.Work, name: str, limit: float) -> dict[str, object]:
        """Returns what --json records."""
        heading = f"{report.title(work)}, {name}"
        try:
            new = job.run(name, work, limit)
        except (job.Failure, TimeoutError) as error:
            self.problems.append(f"{heading}: {error}")
            return {"error": str(error), "timed_out": isinstance(error, TimeoutError)}
        print(f"{heading}: {new}", file=sys.stderr)
        results = self.runs.setdefault(work, {})
        old = results.get(name, job.Result([], 0, []))
        peak = max(old.peak_bytes, new.peak_bytes)
        results[name] = job.Result(old.seconds + new.seconds, peak, new.losses)
        if name == "alone":
            return dataclasses.asdict(new)

        # Every mode trains the same thing. A run that is wrong is no measure for later ones.
        curves = self._curves.setdefault((work.tokens, work.passes), [])
        gap = max(losses.gap(new.losses, curve) for curve in (*curves, new.losses))
        tolerance = losses.tolerance(curves[0] if curves else new.losses, work.bf16)
        self.largest_gap = max(self.largest_gap, gap)
        if gap <= tolerance:
            curves.append(new.losses)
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
    if a.deepspeed and a.device == "cpu":
        # Before the fork, so that its pages are shared as those of the other libraries are.
        importlib.import_module("deepspeed")
    if any("compiled" in mode for mode in a.modes):
        importlib.import_module("torch._inductor.compile_fx")  # Or each contender would.
    comparison = Comparison()
    turns = schedule(a)
    deadline = time.monotonic() + (a.seconds or math.inf)
    for index, (work, name) in enumerate(turns, 1):
        left = max(deadline - time.monotonic(), 0.1)
        # A run that hangs leaves half of the time to those after it.
        limit = min(RUN_SECONDS, left if index == len(turns) else left / 2)
        record = dataclasses.asdict(work) | {"name": name} | comparison.run(work, name, limit)
        if a.json:
            with a.json.open("a") as file:
                print(json.dumps(record), file=file)

    runs = comparison.runs
    tables = [report.ratios(runs), *(report.table(*run) for run in runs.items())]
    if comparison.problems:
        print("\n\n".join(tables))
        sys.exit("\n".join(comparison.problems))
    agreement = f"All losses agree within {comparison.largest_gap:.0e}."
    text = "\n\n".join([f"{describe_run(a)}\n{agreement}", *tables])
    print(text)
    if a.write:
        report.plot(runs, DOCS / f"training-{a.device}.svg")
        text += f"\n\n![Step time and memory](training-{a.device}.svg)"
        report.replace_section(DOCS / "performance.md", a.device, text)


if __name__ == "__main__":
    main()
