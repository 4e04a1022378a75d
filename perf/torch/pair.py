"""Ranks that are in a Shardwire group and in a Gloo group, and time both in turn."""

import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

sys.path.append(str(Path(__file__).parents[1] / "net"))

import shardwire.torch  # noqa: F401 (registers the back end)
from slowest import timed as timed

BACK_ENDS = ("shardwire", "gloo")
Groups = dict[str, Any]


def _run_rank(rank: int, ranks: int, threads: int, folder: str, body: Any) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    torch.set_num_threads(threads)
    dist.init_process_group("shardwire", f"file://{folder}/store", rank=rank, world_size=ranks)
    body({name: dist.new_group(backend=name) for name in BACK_ENDS})
    dist.destroy_process_group()


def launch(ranks: int, threads: int, body: Callable[[Groups], None]) -> None:
    start_processes: Any = torch.multiprocessing.start_processes  # type: ignore[attr-defined]
    with tempfile.TemporaryDirectory() as folder:
        start_processes(_run_rank, (ranks, threads, folder, body), ranks, start_method="fork")


def compare(
    works: Mapping[str, Callable[[], object]], rounds: int, batch_seconds: float = 0
) -> list[float]:
    """The median time of each. They take turns, so a slow spell hits them all."""
    repeats = {}
    for name, work in works.items():
        timed(work, 1)
        repeats[name] = max(1, round(batch_seconds / timed(work, 1)))
    times: dict[str, list[float]] = {name: [] for name in works}
    for index in range(rounds):
        for name in list(works)[:: -1 if index % 2 else 1]:
            times[name].append(timed(works[name], repeats[name]))
    return [statistics.median(seconds) for seconds in times.values()]


def print_row(*cells: object, heading: bool = False) -> None:
    if dist.get_rank() == 0:
        print("|", " | ".join(map(str, cells)), "|", flush=True)
        if heading:
            print("|---" * len(cells) + "|", flush=True)
