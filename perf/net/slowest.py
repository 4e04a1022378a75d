"""Times a call on all ranks of PyTorch's default process group."""

import time
from collections.abc import Callable

import torch
import torch.distributed as dist


def timed(work: Callable[[], object], repeats: int) -> float:
    """Seconds for one call, on the slowest rank."""
    dist.barrier()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    seconds = torch.tensor((time.perf_counter() - start) / repeats, dtype=torch.float64)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return float(seconds)
