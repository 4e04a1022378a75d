#!/usr/bin/env python3
"""Times Shardwire beside Open MPI and Gloo: two ranks, all on loopback TCP."""

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

HERE = Path(__file__).resolve().parent
COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")
ENVIRONMENT = {
    "UCX_TLS": "tcp",
    "UCX_NET_DEVICES": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "PYTHONWARNINGS": "ignore",
}
MPIRUN = (
    "mpirun.openmpi --allow-run-as-root --use-hwthread-cpus -np 2 --mca pml ob1 "
    "--mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include 127.0.0.1/32"
)

# For each collective and size, each contender's seconds per call in every round.
Times = dict[tuple[str, int], dict[str, list[float]]]


def launch(binding: str, command: list[str], times: Times) -> None:
    output = subprocess.run(
        [*MPIRUN.split(), "--bind-to", binding, *command],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        text=True,
        check=True,
    ).stdout
    for collective, size, contender, seconds in re.findall(r"(\w+) (\d+) (\w+) (\S+)\n", output):
        times[collective, int(size)][f"{contender} {binding}"].append(float(seconds))


def best(rounds: dict[str, list[float]], prefix: str) -> float:
    """The median time of a library's fastest form."""
    return min(statistics.median(s) for name, s in rounds.items() if name.startswith(prefix))


def print_table(times: Times, rivals: dict[str, str]) -> None:
    headings = ["Collective", "MiB", "Shardwire µs", *(f"{name} µs" for name in rivals)]
    headings += [f"{name} / Shardwire" for name in rivals]
    rows = [headings, ["---", *["--:"] * (len(headings) - 1)]]
    for (collective, size), rounds in times.items():
        ours = best(rounds, "R0")
        theirs = [best(rounds, prefix) for prefix in rivals.values()]
        micros = [f"{seconds * 1e6:.0f}" for seconds in (ours, *theirs)]
        rows.append([collective, str(size >> 20), *micros, *(f"{t / ours:.2f}" for t in theirs)])
    for row in rows:
        print("| " + " | ".join(row) + " |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--build", type=Path, default=HERE.parents[1] / "build")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--mib", nargs="+", type=int, default=[1, 4, 16, 128], help="sizes")
    parser.add_argument("--rounds", type=int, default=2, help="launches of each library")
    parser.add_argument("--seconds", type=float, default=0.05, help="for each measurement")
    parser.add_argument("--transport", choices=("ucx", "tcp"), default="ucx", help="Shardwire's")
    parser.add_argument("--no-gloo", action="store_true", help="Gloo needs PyTorch")
    arguments = parser.parse_args()
    if min(*arguments.mib, arguments.rounds) < 1 or not arguments.seconds > 0:
        parser.error("--mib, --rounds and --seconds must be above 0")
    program = arguments.build / "bin" / "openmpi_round"
    if not program.exists():
        sys.exit(f"{program} is missing: install libopenmpi-dev and build")

    os.environ["SHARDWIRE_TRANSPORT"] = arguments.transport
    sizes = ",".join(str(size << 20) for size in arguments.mib)
    work = [str(arguments.seconds), ",".join(arguments.collectives), sizes]
    times: Times = defaultdict(lambda: defaultdict(list))
    for _ in range(arguments.rounds):
        launch("hwthread", [str(program), *work, "R0,mpi,mpi_counted"], times)
        # Gloo has threads of its own, and may do better when it is not bound.
        for binding in () if arguments.no_gloo else ("hwthread", "none"):
            with tempfile.TemporaryDirectory() as folder:
                script = [sys.executable, str(HERE / "gloo_round.py"), f"{folder}/store"]
                launch(binding, script + work, times)
    print_table(times, {"Open MPI": "mpi"} | ({} if arguments.no_gloo else {"Gloo": "gloo"}))


if __name__ == "__main__":
    main()
