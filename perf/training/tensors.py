#!/usr/bin/env python3
"""Times a training step as the number of tensors grows, each tiny. Start it with torchrun."""

import argparse
import statistics
import time

import torch

import shardwire as sw
import shardwire.torch as swt

WIDTH = 8


def step_seconds(tensors: int, stage: int, comm: sw.Communicator) -> float:
    """Stage 0 stands for plain PyTorch. Every layer is a unit, and stage 3 releases each."""
    model: torch.nn.Module = torch.nn.Sequential(
        *(torch.nn.Linear(WIDTH, WIDTH) for _ in range(tensors // 2))
    )
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if stage:
        model, optimizer = swt.shard(model, optimizer, stage=stage, keep_bytes=0, comm=comm)
    seconds = []
    for _ in range(2 + max(3, 2000 // tensors)):
        start = time.perf_counter()
        model(torch.ones(WIDTH)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[2:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tensors", nargs="+", type=int, default=[100, 1000, 10000])
    counts = parser.parse_args().tensors
    if min(counts) < 2:
        parser.error("a model has at least 2 tensors")
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # Gradients vanish in so deep a model.
    lines = [f"| µs a tensor | {' | '.join(map(str, counts))} |", f"|---|{'--:|' * len(counts)}"]
    with sw.Communicator.from_env() as comm:
        for stage in range(4):
            cells = [f"{step_seconds(n, stage, comm) / n * 1e6:.0f}" for n in counts]
            name = f"stage {stage}" if stage else "PyTorch, unsharded"
            lines.append(f"| {name} | {' | '.join(cells)} |")
        if comm.rank == 0:
            print("\n".join(lines))


if __name__ == "__main__":
    main()
