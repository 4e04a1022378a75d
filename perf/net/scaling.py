#!/usr/bin/env python3
"""What a communicator over the network costs each rank as ranks are added, all on loopback."""

import argparse
import multiprocessing
import os
import secrets
import socket
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.synchronize import Barrier
from pathlib import Path

import numpy as np

import shardwire as sw

HEADINGS = (
    "Ranks",
    "Start, ms",
    "Start, CPU ms of rank 0 / others",
    "Barrier, µs",
    "Descriptors of rank 0 / others, small calls",
    "large calls",
    "MiB, small calls",
    "large calls",
)
LARGE_BYTES_PER_RANK = 1 << 20
together: Barrier


def holdings() -> tuple[int, float]:
    """This process's descriptors, and MiB of anonymous memory."""
    status = Path("/proc/self/status").read_text()
    kib = int(status.split("RssAnon:")[1].split()[0])
    return len(list(Path("/proc/self/fd").iterdir())), kib / 1024


def run_rank(rank: int, ranks: int) -> dict[str, float]:
    whole = np.ones(ranks * LARGE_BYTES_PER_RANK // 4, np.float32)
    before = holdings()
    together.wait()
    start, cpu = time.perf_counter(), time.process_time()
    with sw.Communicator(rank, ranks, timeout=60) as comm:
        comm.barrier()
        result = {"start": time.perf_counter() - start, "cpu": time.process_time() - cpu}
        start = time.perf_counter()
        for _ in range(20):
            comm.barrier()
        result["barrier"] = (time.perf_counter() - start) / 20
        for phase, values in (("small", whole[:1]), ("large", whole)):
            comm.all_reduce(values)
            together.wait()
            files, mib = holdings()
            result |= {f"{phase} files": files - before[0], f"{phase} mib": mib - before[1]}
            together.wait()
    return result


def measure(ranks: int) -> list[str]:
    global together
    context = multiprocessing.get_context("fork")
    together = context.Barrier(ranks, timeout=120)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ["SHARDWIRE_ADDR"] = f"127.0.0.1:{probe.getsockname()[1]}"
    with ProcessPoolExecutor(ranks, context) as pool:
        first, *others = pool.map(run_rank, range(ranks), [ranks] * ranks)

    def most(key: str, scale: float = 1) -> str:
        return f"{scale * max(rank[key] for rank in (first, *others)):.0f}"

    def pair(key: str, scale: float = 1) -> str:
        return f"{scale * first[key]:.0f} / {scale * max(rank[key] for rank in others):.0f}"

    times = [most("start", 1e3), pair("cpu", 1e3), most("barrier", 1e6)]
    files = [pair("small files"), pair("large files")]
    return [str(ranks), *times, *files, most("small mib"), most("large mib")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", nargs="+", type=int, default=[2, 4, 8, 16, 32, 64])
    parser.add_argument("--transport", choices=("ucx", "tcp"), default="ucx")
    arguments = parser.parse_args()
    if min(arguments.ranks) < 2:
        parser.error("--ranks must be at least 2")
    os.environ.update(SHARDWIRE_TRANSPORT=arguments.transport, SHARDWIRE_TOKEN=secrets.token_hex())
    print("| " + " | ".join(HEADINGS) + " |\n" + "|--:" * len(HEADINGS) + "|")
    for ranks in arguments.ranks:
        print("| " + " | ".join(measure(ranks)) + " |", flush=True)


if __name__ == "__main__":
    main()
