"""Compares hybrid and flat stage 3, and FSDP2's hybrid, on two machines with a slow link.

The machines are network namespaces with two ranks each, so it takes root. The contenders live in
the same processes, and take single steps in turn.
"""

import argparse
import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

sys.path.append(str(Path(__file__).parents[1] / "net"))

import contenders
import models
from estimate import median_ratio

import machines

MACHINES, RANKS_EACH = 2, 2
WARM_UP_STEPS = 3
SECONDS = 1800


def set_ups() -> dict[str, Callable[[Any, contenders.Setting], contenders.Step]]:
    mesh = init_device_mesh("cpu", (MACHINES, RANKS_EACH), mesh_dim_names=("replicate", "shard"))
    fsdp2 = partial(contenders.fsdp2, mesh=mesh)
    return {
        "Shardwire, hybrid": partial(contenders.shardwire, 3, shard_size="machine"),
        "Shardwire, flat": partial(contenders.shardwire, 3),
        "FSDP2, hybrid": partial(fsdp2, switch="set_requires_all_reduce"),
        "FSDP2, hybrid, whole gradients": fsdp2,
    }


def bytes_sent() -> int:
    return int(Path("/sys/class/net/eth0/statistics/tx_bytes").read_text())


def run_rank(args: argparse.Namespace) -> None:
    dist.init_process_group("gloo")
    steps = {}
    for name, set_up in set_ups().items():
        torch.manual_seed(0)
        model = models.llama(args.layers, args.width)
        count = sum(parameter.numel() for parameter in model.module.parameters())
        setting = contenders.Setting(
            torch.device("cpu"), model.blocks, model.rate, 1, args.passes, torch.float32, False
        )
        steps[name] = set_up(model.module, setting)
    samples: dict[str, list[tuple[float, int, float]]] = {name: [] for name in steps}
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(WARM_UP_STEPS + args.rounds):
        batches = list(torch.randint(model.tokens_in_use, (args.passes, 1, args.tokens)))
        for name, step in steps.items():
            dist.barrier()
            before, start = bytes_sent(), time.perf_counter()
            loss = step(batches).item()
            dist.barrier()
            samples[name].append((time.perf_counter() - start, bytes_sent() - before, loss))
    if dist.get_rank() == 0:
        args.result.write_text(json.dumps([count, samples]))
    dist.destroy_process_group()


def run_job(rate: str, result: Path) -> None:
    script = [os.path.abspath(__file__), *sys.argv[1:], f"--result={result}"]
    with machines.make(MACHINES, rate) as hosts:
        if any(hosts.torchrun(RANKS_EACH, *script, seconds=SECONDS)):
            sys.exit("the job failed")


def report(count: int, samples: dict[str, list[tuple[float, int, float]]]) -> None:
    print(f"{count:,} parameters\n")
    print("| | Step, s | Against the first (range) | Bytes sent per parameter | Last loss |")
    print("|---|--:|--:|--:|--:|")
    first = [sample[0] for sample in next(iter(samples.values()))[WARM_UP_STEPS:]]
    for name, rounds in samples.items():
        seconds, sent, losses = zip(*rounds[WARM_UP_STEPS:], strict=True)
        print(
            f"| {name} | {statistics.median(seconds):.2f}"
            f" | {median_ratio(seconds, first)}"
            f" | {statistics.median(sent) / count:.2f} | {losses[-1]:.4f} |"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rate", default="1gbit", help="of the link, as tc takes it")
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=16, help="in a rank's pass")
    parser.add_argument("--passes", type=int, default=4, help="in a step")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--result", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.result:
        return run_rank(args)
    with tempfile.TemporaryDirectory() as folder:
        result = Path(folder) / "result.json"
        run_job(args.rate, result)
        return report(*json.loads(result.read_text()))


if __name__ == "__main__":
    main()
