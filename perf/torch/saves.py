#!/usr/bin/env python3
"""Times how long a save stops training, beside torch.distributed.checkpoint under FSDP2."""

import argparse
import shutil
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pair
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint import state_dict_saver
from torch.distributed.checkpoint.state_dict import get_state_dict
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard

import shardwire.torch as swt

LAYERS = 12
BYTES_PER_PARAMETER = 12  # fp32 weights and two moments.
# Begins a save to a folder, and returns what waits for its end.
Save = Callable[[Path], Callable[[], object]]


def trained(megabytes: int, mesh: DeviceMesh | None) -> tuple[nn.Module, torch.optim.Optimizer]:
    """After one step of AdamW, under FSDP2 on `mesh`, or else at stage 3."""
    width = round((megabytes * 1e6 / BYTES_PER_PARAMETER / LAYERS) ** 0.5)
    layers = [nn.Linear(width, width) for _ in range(LAYERS)]
    model: Any = nn.Sequential(*layers)
    for module in [*layers, model] if mesh is not None else ():
        fully_shard(module, mesh=mesh)
    optimizer: Any = torch.optim.AdamW(model.parameters())
    if mesh is None:
        model, optimizer = swt.shard(model, optimizer, stage=3)
    model(torch.randn(2, width)).sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    return model, optimizer


def measure(arguments: argparse.Namespace, folder: Path, groups: pair.Groups) -> None:
    ours = trained(arguments.megabytes, None)
    theirs = trained(arguments.megabytes, DeviceMesh.from_group(groups["gloo"], "cpu"))
    source = torch.ones(arguments.megabytes * 10**6 // arguments.ranks, dtype=torch.uint8)
    target = torch.zeros_like(source)

    def with_torch(save: Callable[..., Any], path: Path) -> Any:
        state = dict(zip(("model", "optimizer"), get_state_dict(*theirs), strict=True))
        return save(state, checkpoint_id=path, process_group=groups["gloo"])

    def blocking(work: Callable[[Path], object]) -> Save:
        def save(path: Path) -> Callable[[], object]:
            work(path)
            return lambda: None

        return save

    saves: dict[str, Save] = {
        "A plain copy": blocking(lambda _: target.copy_(source)),
        "`swt.save(wait=False)`": lambda path: swt.save(path, *ours, wait=False).wait,
        "`swt.save`": blocking(lambda path: swt.save(path, *ours)),
        "FSDP2, `async_save`": lambda path: with_torch(state_dict_saver.async_save, path).result,
        "FSDP2, `save`": blocking(partial(with_torch, state_dict_saver.save)),
    }

    def time_of(save: Save) -> tuple[float, float]:
        waits = []
        stall = pair.timed(lambda: waits.append(save(folder / "checkpoint")), 1)
        rest = pair.timed(waits[0], 1)
        if dist.get_rank() == 0:
            shutil.rmtree(folder / "checkpoint", ignore_errors=True)
        return stall, stall + rest

    rounds = [[time_of(save) for save in saves.values()] for _ in range(1 + arguments.rounds)]
    heading = (f"{arguments.megabytes} MB", "First stall (ms)", "Stall (ms)", "Until whole (ms)")
    pair.print_row(*heading, heading=True)
    for name, (first, *later) in zip(saves, zip(*rounds, strict=True), strict=True):
        seconds = (first[0], *map(statistics.median, zip(*later, strict=True)))
        pair.print_row(name, *(f"{1e3 * each:.0f}" for each in seconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--megabytes", type=int, default=1000, help="of a checkpoint")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        pair.launch(arguments.ranks, 1, partial(measure, arguments, Path(folder)))


if __name__ == "__main__":
    main()
