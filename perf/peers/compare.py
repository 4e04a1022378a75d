#!/usr/bin/env python3
"""Times Shardwire's host collectives beside Open MPI, MPICH and a bare loop over mapped memory."""

import argparse
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

COLLECTIVES = ("all_gather", "reduce_scatter", "all_reduce")
MPIS = {"openmpi": "Open MPI", "mpich": "MPICH"}
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# Both MPIs stay on shared memory, and their launchers on loopback.
ENVIRONMENT = {"UCX_TLS": "self,sm", "UCX_NET_DEVICES": "lo", "UCX_LOG_LEVEL": "error"}

# For each collective and size, each contender's seconds per call in every round.
Times = dict[tuple[str, int], dict[str, list[float]]]


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
    size = int(match[1]) * UNITS[match[2]] if match else 0
    if not 1 << 10 <= size <= 1 << 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1K to 4G")
    return size


def size_name(size: int) -> str:
    unit = max((u for u in UNITS if size % UNITS[u] == 0), key=lambda u: UNITS[u])
    return f"{size // UNITS[unit]} {unit}{'iB' if unit else 'B'}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [parse_size(s) for s in ("1K", "8K", "64K", "256K", "1M", "4M", "16M", "128M")]
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build")
    parser.add_argument("--collectives", nargs="+", choices=COLLECTIVES, default=COLLECTIVES)
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=sizes, help="such as 1K 16M")
    parser.add_argument("--mpi", nargs="+", choices=MPIS, default=list(MPIS))
    parser.add_argument("-R", nargs="+", choices="10", default=["1", "0"], help="whose buffers")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="launches of each MPI")
    parser.add_argument("--seconds", type=float, default=0.02, help="for each measurement")
    parser.add_argument("--json", type=Path, help="also write every measurement there")
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--ranks must be at least 2, and --rounds and --seconds above 0")
    return arguments


def launch_command(mpi: str, ranks: int, build: Path) -> list[str]:
    launcher = shutil.which(f"mpirun.{mpi}")
    program = build / "bin" / f"{mpi}_round"
    if launcher is None or not program.exists():
        sys.exit(f"{MPIS[mpi]} needs mpirun.{mpi} and {program}: install lib{mpi}-dev and build")
    binding = "hwthread" if ranks <= len(os.sched_getaffinity(0)) else "none"
    flags = {
        "openmpi": "--allow-run-as-root --oversubscribe --use-hwthread-cpus --mca pml ob1 "
        f"--mca btl self,vader --mca oob_tcp_if_include lo --bind-to {binding}",
        "mpich": f"-launcher fork -iface lo -bind-to {binding}",
    }[mpi]
    return [launcher, *flags.split(), "-np", str(ranks), str(program)]


def run_round(mpi: str, contenders: list[str], arguments: argparse.Namespace, times: Times) -> None:
    lists = (arguments.collectives, map(str, arguments.sizes), contenders)
    command = launch_command(mpi, arguments.ranks, arguments.build)
    command += [str(arguments.seconds), *(",".join(words) for words in lists)]
    run = subprocess.run(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=False
    )
    if run.returncode != 0:
        sys.exit(f"{run.stdout}{' '.join(command)} failed")
    for collective, size, contender, seconds in re.findall(
        r"^(\w+) (\d+) (\w+) (\S+)$", run.stdout, re.MULTILINE
    ):
        times[collective, int(size)][contender.replace("mpi", mpi)].append(float(seconds))


def table_row(rounds: dict[str, list[float]], mpis: list[str], ours: list[str]) -> dict[str, str]:
    median = {name: statistics.median(seconds) for name, seconds in rounds.items()}
    form = {m: min((n for n in median if n.startswith(m)), key=lambda n: median[n]) for m in mpis}
    best_mpi = min(median[name] for name in form.values())
    columns = {f"-R {name[1]}": name for name in ours}
    columns |= {MPIS[mpi]: form[mpi] for mpi in mpis} | {"bare loop": "bare"}

    row = {}
    for heading, name in columns.items():
        spread = (max(rounds[name]) - min(rounds[name])) / 2 / median[name]
        micros = median[name] * 1e6
        row[heading] = f"{micros:.{2 if micros < 100 else 0}f} ±{spread:.0%}"
    for name in ours:
        row[f"best MPI / -R {name[1]}"] = f"{best_mpi / median[name]:.2f}"
    if "R1" in ours:
        row["-R 1 / bare"] = f"{median['R1'] / median['bare']:.2f}"
    return row


def print_table(rows: list[dict[str, str]]) -> None:
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    rule = {key: "-" * (width - 1) + ":" for key, width in widths.items()}
    for row in [{key: key for key in widths}, rule, *rows]:
        print("| " + " | ".join(row[key].rjust(width) for key, width in widths.items()) + " |")


def main() -> None:
    arguments = parse_arguments()
    ours = [f"R{value}" for value in arguments.R]
    contenders = [*ours, "mpi", "mpi_counted", "bare"]
    times: Times = defaultdict(lambda: defaultdict(list))
    for index in range(arguments.rounds):
        for mpi in arguments.mpi:
            print(f"round {index + 1} of {arguments.rounds}, {MPIS[mpi]}", file=sys.stderr)
            run_round(mpi, contenders, arguments, times)
            # No contender always follows the same one into the caches.
            contenders = contenders[1:] + contenders[:1]

    print(f"{arguments.ranks} ranks, fp32, out of place. Median microseconds ± half the range.\n")
    print_table(
        [
            {"collective": name, "size": size_name(size)} | table_row(rounds, arguments.mpi, ours)
            for (name, size), rounds in times.items()
        ]
    )
    if arguments.json:
        records = [{"collective": c, "bytes": b, "seconds": s} for (c, b), s in times.items()]
        arguments.json.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
