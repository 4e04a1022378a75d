#!/usr/bin/env python3
"""Times FSDP2's GPT-2 step on Shardwire and on Gloo, and Shardwire's own stage 3, in turn."""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pair
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

sys.path.append(str(Path(__file__).parents[1] / "training"))

import contenders
import models


def prepare(arguments: argparse.Namespace, group: Any, losses: list[float]) -> Callable[[], None]:
    """A step of a model of its own, which starts from the same weights and gets the same data.

    It is FSDP2's on `group`, or stage 3's if that is None.
    """
    torch.manual_seed(0)
    model = models.gpt2(arguments.layers)
    cpu = torch.device("cpu")
    setting = contenders.Setting(cpu, model.blocks, model.rate, 1, 1, torch.float32, False)
    if group is None:
        step = contenders.shardwire(3, model.module, setting)
    else:
        step = contenders.fsdp2(model.module, setting, DeviceMesh.from_group(group, "cpu"))
    random = torch.Generator().manual_seed(dist.get_rank())

    def run_step() -> None:
        tokens = torch.randint(model.tokens_in_use, (1, arguments.tokens), generator=random)
        losses.append(step([tokens]).item())

    return run_step


def measure(arguments: argparse.Namespace, groups: pair.Groups) -> None:
    runs = groups | {"stage 3": None}
    losses: dict[str, list[float]] = {name: [] for name in runs}
    steps = {name: prepare(arguments, group, losses[name]) for name, group in runs.items()}
    ours, gloos, stage_3 = pair.compare(steps, arguments.steps)
    for curve in losses.values():
        torch.testing.assert_close(curve, losses["gloo"], rtol=1e-3, atol=0)
    pair.print_row(f"{arguments.tokens} tokens a rank", "Step (s)", "Speed", heading=True)
    rows = {"FSDP2 on Gloo": gloos, "FSDP2 on Shardwire": ours, "Shardwire's stage 3": stage_3}
    for name, seconds in rows.items():
        pair.print_row(name, f"{seconds:.2f}", f"{gloos / seconds:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1, help="PyTorch's, for each rank")
    parser.add_argument("--layers", type=int, default=12, help="12 have 124e6 parameters")
    parser.add_argument("--tokens", type=int, default=128, help="for each rank and step")
    parser.add_argument("--steps", type=int, default=7, help="timed steps on each back end")
    arguments = parser.parse_args()
    if min(vars(arguments).values()) < 1 or not 2 <= arguments.tokens <= 1024:
        parser.error("counts must be at least 1, and GPT-2 takes 2 to 1024 tokens")
    pair.launch(arguments.ranks, arguments.threads, partial(measure, arguments))


if __name__ == "__main__":
    main()
