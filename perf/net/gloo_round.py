"""One round of compare_tcp.py for Gloo, under mpirun.

    gloo_round.py STORE_FILE SECONDS COLLECTIVE,... BYTES,...

Prints a line "collective bytes gloo seconds" for each: the median of nine batches, as
compare_tcp.py takes it for perf/peers/mpi_round.cpp.
"""

import os
import statistics
import sys
from collections.abc import Callable

import torch
import torch.distributed as dist

from slowest import timed


def measure(collective: str, size: int, seconds: float) -> float:
    whole = torch.zeros(size // 4)
    part = torch.zeros(size // 4 // dist.get_world_size())
    calls: dict[str, Callable[[], object]] = {
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole),
        "all_reduce": lambda: dist.all_reduce(whole),  # PyTorch has it only in place.
    }
    call = calls[collective]
    call()
    iterations = max(1, int(seconds / 9 / timed(call, 1)))
    return statistics.median(timed(call, iterations) for _ in range(9))


def main() -> None:
    store, seconds, collectives, sizes = sys.argv[1:]
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
    for collective in collectives.split(","):
        for size in sizes.split(","):
            result = measure(collective, int(size), float(seconds))
            if rank == 0:
                print(collective, size, "gloo", result, flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
