#!/usr/bin/env python3
"""Trains GPT-2 with Shardwire, DDP, FSDP2 and DeepSpeed in turn, and compares time and memory."""

import argparse
import importlib.metadata
import importlib.util
import math
import os
import re
import sys
from pathlib import Path

import job
import report
import torch
from contenders import CONTENDERS

LOSS_TOLERANCE = 1e-3
DOCS = Path(__file__).parents[2] / "docs"


def parse_shape(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"([1-9]\d*)x([1-9]\d*)", text)
    if not match or not 2 <= int(match[1]) <= 1024:
        raise argparse.ArgumentTypeError(f"{text!r} is not TOKENSxPASSES with 2 to 1024 tokens")
    return int(match[1]), int(match[2])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument(
        "--work",
        nargs="+",
        type=parse_shape,
        default=[(128, 1), (128, 4), (512, 1)],
        help="tokens a rank by backward passes a step, such as 128x4",
    )
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's, for each rank")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--steps", type=int, default=3, help="timed steps in each round")
    parser.add_argument("--rounds", type=int, help="by default 3, and 1 for long steps on CPUs")
    parser.add_argument("--write", action="store_true", help="update docs/performance.md")
    arguments = parser.parse_args()
    for flag in ("ranks", "threads", "layers", "steps", "rounds"):
        if (count := getattr(arguments, flag)) is not None and count < 1:
            parser.error(f"--{flag} must be at least 1")
    arguments.deepspeed = any(name.startswith("ds") for name in arguments.only)
    for package, needed in {
        "deepspeed": arguments.deepspeed,
        "matplotlib": arguments.write,
    }.items():
        if needed and not importlib.util.find_spec(package):
            parser.error(f"this run needs the {package} package")
    return arguments


def run_in_turn(names: list[str], work: job.Work, rounds: int) -> report.Results:
    """Several rounds spread a machine's slow spells over all contenders."""
    results = dict.fromkeys(names, job.Result([], 0, []))
    for _ in range(rounds):
        for name, before in results.items():
            new = job.run(name, work)
            print(f"{report.title(work)}, {name}: {new}", file=sys.stderr)
            peak = max(before.peak_bytes, new.peak_bytes)
            results[name] = job.Result(
                before.seconds + new.seconds, peak, before.losses + new.losses
            )
    return results


def check_losses(results: report.Results) -> float:
    """The largest difference between the contenders that train."""
    curves = {name: result.losses for name, result in results.items() if name != "alone"}
    gap = max((max(step) - min(step) for step in zip(*curves.values(), strict=True)), default=0.0)
    if gap > LOSS_TOLERANCE or not math.isfinite(sum(map(sum, curves.values()))):
        sys.exit(f"the losses differ by {gap:.1e}:\n" + "\n".join(map(str, curves.items())))
    return gap


def describe_run(arguments: argparse.Namespace, gap: float) -> str:
    cpu = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()) or ["unknown CPU"]
    hardware = f"{len(os.sched_getaffinity(0))} cores of an {cpu[0]}"
    if arguments.device == "cuda":
        hardware = f"{torch.cuda.get_device_name()} and {hardware}"
    versions = [
        f"{package} {importlib.metadata.version(package)}"
        for package in ("torch", "transformers", "deepspeed")
        if importlib.util.find_spec(package)
    ]
    return (
        f"{arguments.ranks} ranks of {arguments.threads} thread, {arguments.layers} layers, on "
        f"{hardware}; {', '.join(versions)}.\nAll losses agree within {gap:.0e}."
    )


def main() -> None:
    a = parse_arguments()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"DS_ACCELERATOR": a.device, "OMP_NUM_THREADS": str(a.threads)}
    if a.deepspeed and a.device == "cpu":
        # Before the fork, so that its pages are shared as those of the other libraries are.
        importlib.import_module("deepspeed")
    runs: dict[job.Work, report.Results] = {}
    gap = 0.0
    for tokens, passes in a.work:
        rounds = a.rounds or (3 if tokens * passes <= 128 or a.device == "cuda" else 1)
        work = job.Work(a.device, a.ranks, a.threads, a.layers, tokens, passes, a.steps)
        runs[work] = run_in_turn(a.only, work, rounds)
        gap = max(gap, check_losses(runs[work]))

    tables = [report.table(work, results) for work, results in runs.items()]
    text = "\n\n".join([describe_run(a, gap), report.ratios(runs), *tables])
    print(text)
    if a.write:
        report.plot(runs, DOCS / f"training-{a.device}.svg")
        text += f"\n\n![Step time and memory](training-{a.device}.svg)"
        report.replace_section(DOCS / "performance.md", a.device, text)


if __name__ == "__main__":
    main()
