#!/usr/bin/env python3
"""Times each call of torch.distributed on Shardwire and on Gloo, and prints a Markdown table."""

import argparse
import re
from collections.abc import Callable
from functools import partial
from typing import Any

import pair
import torch
import torch.distributed as dist

CALLS = (
    "all_reduce",
    "all_gather",
    "reduce_scatter",
    "broadcast",
    "reduce",
    "gather",
    "scatter",
    "all_to_all",
    "send_recv",
    "batch_isend_irecv",
)
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def size_in_bytes(text: str) -> int:
    match = re.fullmatch(r"([1-9]\d*)([KMG]?)", text)
    if not match:
        raise ValueError(f"{text!r} is not a size such as 64K")
    return int(match[1]) * UNITS[match[2]]


def there_and_back(x: torch.Tensor, group: Any) -> None:
    rank = dist.get_rank()
    if rank ^ 1 < dist.get_world_size():
        for call in (dist.recv, dist.send) if rank % 2 else (dist.send, dist.recv):
            call(x, rank ^ 1, group)


def around_the_ring(out: torch.Tensor, x: torch.Tensor, group: Any) -> None:
    rank, ranks = dist.get_rank(), dist.get_world_size()
    receive = dist.P2POp(dist.irecv, out, (rank - 1) % ranks, group)
    send = dist.P2POp(dist.isend, x, (rank + 1) % ranks, group)
    for work in dist.batch_isend_irecv([receive, send]):
        work.wait()


def prepare(name: str, size: int, group: Any) -> tuple[Callable[[], object], torch.Tensor]:
    """The call, and its output. `size` is that of the largest buffer, as in nccl-tests."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = max(1, size // 4 // ranks)
    x = (torch.arange(count * ranks) % 7 + rank).float()
    whole, part = torch.zeros_like(x), torch.zeros(count)
    xs, outs = (list(each.chunk(ranks)) if rank == 0 else None for each in (x, whole))
    calls: dict[str, tuple[Callable[..., object], torch.Tensor]] = {
        "all_reduce": (partial(dist.all_reduce, x), x),
        "all_gather": (partial(all_gather, whole, x[:count]), whole),
        "reduce_scatter": (partial(reduce_scatter, part, x), part),
        "broadcast": (partial(dist.broadcast, x, 0), x),
        # Gloo leaves partial sums on the other ranks.
        "reduce": (partial(dist.reduce, x, 0), part if rank else x),
        "gather": (partial(dist.gather, x[:count], outs, 0), whole),
        "scatter": (partial(dist.scatter, part, xs, 0), part),
        "all_to_all": (partial(dist.all_to_all_single, whole, x), whole),
        "send_recv": (partial(there_and_back, x), x),
        "batch_isend_irecv": (partial(around_the_ring, whole, x), whole),
    }
    call, output = calls[name]
    return partial(call, group=group), output


def measure(arguments: argparse.Namespace, groups: pair.Groups) -> None:
    pair.print_row("Call", "Size", "Shardwire (µs)", "Gloo (µs)", "Ratio", heading=True)
    for name in arguments.only:
        for size in arguments.sizes:
            works, outputs = {}, []
            for back_end, group in groups.items():
                works[back_end], output = prepare(name, size_in_bytes(size), group)
                works[back_end]()
                outputs.append(output)
            if not torch.equal(*outputs):
                raise RuntimeError(f"the back ends disagree on {name} of {size}")
            ours, gloos = pair.compare(works, arguments.rounds, arguments.batch_seconds)
            unit = 0.5e6 if name == "send_recv" else 1e6  # One way.
            times = (f"{seconds * unit:.1f}" for seconds in (ours, gloos))
            pair.print_row(name, size, *times, f"{gloos / ours:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--only", nargs="+", choices=CALLS, default=CALLS)
    parser.add_argument("--sizes", nargs="+", default=["1K", "64K", "1M", "16M", "128M"])
    parser.add_argument("--rounds", type=int, default=7, help="batches for each back end")
    parser.add_argument("--batch-seconds", type=float, default=0.02)
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.rounds < 1:
        parser.error("it takes at least 2 ranks and 1 round")
    try:
        list(map(size_in_bytes, arguments.sizes))
    except ValueError as error:
        parser.error(str(error))
    pair.launch(arguments.ranks, 1, partial(measure, arguments))


if __name__ == "__main__":
    main()
