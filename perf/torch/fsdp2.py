#!/usr/bin/env python3
"""Times FSDP2's GPT-2 step on Shardwire and on Gloo, step by step in turn, in one run."""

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
    """A step of a model of its own, which starts from the same weights and gets the same data."""
    torch.manual_seed(0)
    model = models.gpt2(arguments.layers)
    cpu = torch.device("cpu")
    setting = contenders.Setting(cpu, model.blocks, model.rate, 1, 1, torch.float32, False)
    step = contenders.fsdp2(model.module, setting, DeviceMesh.from_group(group, "cpu"))
    random = torch.Generator().manual_seed(dist.get_rank())

    def run_step() -> None:
        tokens = torch.randint(model.tokens_in_use, (1, arguments.tokens), generator=random)
        losses.append(step([tokens]).item())

    return run_step


def measure(arguments: argparse.Namespace, groups: pair.Groups) -> None:
    losses: dict[str, list[float]] = {name: [] for name in groups}
    steps = {name: prepare(arguments, group, losses[name]) for name, group in groups.items()}
    ours, gloos = pair.compare(steps, arguments.steps)
    torch.testing.assert_close(losses["shardwire"], losses["gloo"], rtol=1e-3, atol=0)
    pair.print_row("Layers", "Tokens", "Shardwire (s)", "Gloo (s)", "Ratio", heading=True)
    times = (f"{seconds:.3f}" for seconds in (ours, gloos))
    pair.print_row(arguments.layers, arguments.tokens, *times, f"{gloos / ours:.2f}")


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
