#!/usr/bin/env python3
"""Times a collective of two builds in turn, between network namespaces with a limited link."""

import argparse
import contextlib
import itertools
import secrets
import statistics
import subprocess
import sys
from pathlib import Path

import machines

PORTS = itertools.count(29400)


def launch(hosts: machines.Machines, each: int, command: list[object]) -> tuple[float, int]:
    """Returns the seconds of a call, and the bytes that the whole launch put on the cables."""
    environment = hosts.environment() | {
        "SHARDWIRE_ADDR": f"{hosts.address(0)}:{next(PORTS)}",
        "SHARDWIRE_TOKEN": secrets.token_hex(),
        "SHARDWIRE_TIMEOUT": "60",
        "WORLD_SIZE": str(each * len(hosts)),
    }
    before = sum(hosts.sent())
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(
                subprocess.Popen(
                    hosts.command(rank // each, *command),
                    env=environment | {"RANK": str(rank)},
                    stdout=subprocess.PIPE,
                    text=True,
                )
            )
            for rank in range(each * len(hosts))
        ]
        outputs = [rank.communicate()[0] for rank in ranks]
    if any(rank.returncode != 0 for rank in ranks):
        sys.exit(f"{command[0]} failed:\n{outputs[0]}")
    (row,) = (line.split() for line in outputs[0].splitlines() if line and line[0] != "#")
    out_of_place, in_place = float(row[5]), float(row[9])
    return (out_of_place + in_place) / 2e6, sum(hosts.sent()) - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("builds", nargs=2, type=Path, help="build folders; the first is the base")
    parser.add_argument("--collective", default="all_gather", help="as in bin/all_gather_perf")
    parser.add_argument("--machines", type=int, default=2)
    parser.add_argument("--ranks", type=int, default=2, help="on each machine")
    parser.add_argument("--rate", default="1gbit", help="of each cable, as tc takes it")
    parser.add_argument("--mib", type=int, default=32, help="the size of the whole buffer")
    parser.add_argument("--rounds", type=int, default=3, help="launches of each build")
    parser.add_argument("--calls", type=int, default=4, help="timed in place, and out of place")
    options = parser.parse_args()
    if min(options.machines - 1, options.ranks, options.mib, options.rounds, options.calls) < 1:
        parser.error("--machines must be above 1, and the other numbers above 0")
    programs = [build.resolve() / "bin" / f"{options.collective}_perf" for build in options.builds]
    for program in programs:
        if not program.exists():
            sys.exit(f"{program} is missing: build it first")

    size = f"{options.mib}M"
    flags = ["-b", size, "-e", size, "-n", options.calls, "-w", 1]
    try:
        with machines.make(options.machines, options.rate) as hosts:
            rounds = [
                [launch(hosts, options.ranks, [program, *flags]) for program in programs]
                for _ in range(options.rounds)
            ]
    except machines.UnavailableError as error:
        sys.exit(str(error))

    print("| Build | ms a call | Speed | MiB on the cables in a launch |\n|---|--:|--:|--:|")
    base = statistics.median(launches[0][0] for launches in rounds)
    for build, launches in zip(options.builds, zip(*rounds, strict=True), strict=True):
        seconds, sent = (statistics.median(column) for column in zip(*launches, strict=True))
        print(f"| {build} | {seconds * 1e3:.1f} | {base / seconds:.2f} | {sent / 2**20:.0f} |")


if __name__ == "__main__":
    main()
