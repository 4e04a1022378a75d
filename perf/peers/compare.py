#!/usr/bin/env python3
"""Times Shardwire's host collectives beside up to three MPIs and a bare loop over mapped memory."""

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

COLLECTIVES = (
    *("all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "gather", "scatter"),
    *("alltoall", "alltoallv", "send", "sendrecv"),
)
MPIS = {"openmpi": "Open MPI", "mpich": "MPICH", "impi": "Intel MPI"}
INSTALL = {
    "openmpi": "install libopenmpi-dev",
    "mpich": "install libmpich-dev",
    "impi": "pip install impi-rt impi-devel into a virtual environment, name it in I_MPI_ROOT",
}
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}
# The MPIs stay on shared memory, and their launchers on loopback.
ENVIRONMENT = {
    "UCX_TLS": "self,sm",
    "UCX_NET_DEVICES": "lo",
    "UCX_LOG_LEVEL": "error",
    "I_MPI_FABRICS": "shm",
}

# Each contender's seconds per call under one MPI's launcher. Batches of one index are neighbours.
Batches = dict[str, list[float]]
# Those of each MPI, for each collective and size.
Times = dict[tuple[str, int], dict[str, Batches]]


def parse_size(text: str) -> int:
    match = re.fullmatch(r"(\d+)([KMG]?)", text.upper())
    size = int(match[1]) * UNITS[match[2]] if match else 0
    if not 1 << 10 <= size <= 1 << 32:
        raise argparse.ArgumentTypeError(f"{text!r} is not a size from 1K to 4G")
    return size


def spelling(name: str) -> str:
    """Takes the C API's names too."""
    return {"all_to_all": "alltoall", "all_to_all_v": "alltoallv"}.get(name, name)


def size_name(size: int) -> str:
    unit = max((u for u in UNITS if size % UNITS[u] == 0), key=lambda u: UNITS[u])
    return f"{size // UNITS[unit]} {unit}{'iB' if unit else 'B'}"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    sizes = [parse_size(s) for s in ("1K", "8K", "64K", "256K", "1M", "4M", "16M", "128M")]
    parser.add_argument("--build", type=Path, default=Path(__file__).parents[2] / "build")
    parser.add_argument(
        "--collectives", nargs="+", type=spelling, choices=COLLECTIVES, default=COLLECTIVES
    )
    parser.add_argument("--sizes", nargs="+", type=parse_size, default=sizes, help="such as 1K 16M")
    parser.add_argument("--mpi", nargs="+", choices=MPIS, help="by default, all that are there")
    parser.add_argument("-R", nargs="+", choices="10", default=["1", "0"], help="whose buffers")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="launches of each MPI")
    parser.add_argument("--seconds", type=float, default=0.02, help="for each contender and size")
    parser.add_argument("--fresh", action="store_true", help="rewrite the input before each call")
    parser.add_argument("--json", type=Path, help="also write every measurement there")
    arguments = parser.parse_args()
    if arguments.ranks < 2 or arguments.rounds < 1 or not arguments.seconds > 0:
        parser.error("--ranks must be at least 2, and --rounds and --seconds above 0")
    return arguments


def find_launcher(mpi: str) -> str | None:
    if mpi != "impi":
        return shutil.which(f"mpirun.{mpi}")
    # MPICH has a launcher of the same name, but only Intel's has impi_info beside it.
    root = os.environ.get("I_MPI_ROOT")
    info = shutil.which("impi_info", path=f"{root}/bin" if root else None)
    return info and str(Path(info).with_name("mpiexec.hydra"))


def find_commands(arguments: argparse.Namespace) -> dict[str, list[str]]:
    """How to start the ranks under each MPI that was named, or else each that is there."""
    bound = arguments.ranks <= len(os.sched_getaffinity(0))
    binding = "hwthread" if bound else "none"
    flags = {
        "openmpi": "--allow-run-as-root --oversubscribe --use-hwthread-cpus --mca pml ob1 "
        f"--mca btl self,vader --mca oob_tcp_if_include 127.0.0.1/32 --bind-to {binding}",
        "mpich": f"-launcher fork -iface lo -bind-to {binding}",
        "impi": f"-bootstrap fork -iface lo -hosts localhost -genv I_MPI_PIN {bound:d} "
        "-genv I_MPI_PIN_DOMAIN 1",
    }
    ranks = ["-np", str(arguments.ranks)]
    commands = {}
    for mpi in arguments.mpi or MPIS:
        launcher, program = find_launcher(mpi), arguments.build / "bin" / f"{mpi}_round"
        if launcher and program.exists():
            commands[mpi] = [launcher, *flags[mpi].split(), *ranks, str(program)]
            continue
        print(f"{MPIS[mpi]} needs its launcher and {program}:", file=sys.stderr)
        print(f"  {INSTALL[mpi]}, then configure and build", file=sys.stderr)
        if arguments.mpi:
            sys.exit(1)
    if not commands:
        sys.exit("there is no MPI to compare with")
    return commands


def run_round(mpi: str, launch: list[str], arguments: argparse.Namespace, times: Times) -> None:
    # Those that are compared run next to each other.
    order = ("mpi_counted", "R0", "mpi", "R1", "bare", "bare_streaming")
    contenders = [name for name in order if name[0] != "R" or name[1] in arguments.R]
    lists = (arguments.collectives, map(str, arguments.sizes), contenders)
    command = [*launch, str(arguments.seconds), *(",".join(words) for words in lists)]
    command += ["fresh"] if arguments.fresh else []
    run = subprocess.run(
        command, env=os.environ | ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=False
    )
    if run.returncode != 0:
        sys.exit(f"{run.stdout}{' '.join(command)} failed")
    for collective, size, contender, seconds in re.findall(
        r"^(\w+) (\d+) (\w+) (\S+)$", run.stdout, re.MULTILINE
    ):
        batches = times[collective, int(size)].setdefault(mpi, {})
        batches.setdefault(contender, []).append(float(seconds))


def ratio(batches: Batches, rival: str, ours: str) -> float:
    """The time of the rival's faster form over ours: the median over neighbouring batches."""
    return min(
        statistics.median(a / b for a, b in zip(theirs, batches[ours], strict=True))
        for name, theirs in batches.items()
        if name.startswith(rival)
    )


def pooled(launches: dict[str, Batches]) -> Batches:
    together: Batches = defaultdict(list)
    for mpi, batches in launches.items():
        for name, seconds in batches.items():
            together[name.replace("mpi", mpi)] += seconds
    return together


def table_row(launches: dict[str, Batches], ours: list[str]) -> dict[str, str]:
    together = pooled(launches)
    row = {}
    for heading, prefix in ({f"-R {name[1]}": name for name in ours} | {"bare": "bare"}).items():
        micros = 1e6 * min(
            statistics.median(s) for n, s in together.items() if n.startswith(prefix)
        )
        row[f"{heading} µs"] = f"{micros:.{2 if micros < 100 else 0}f}"
    for mpi, batches in launches.items():
        row[f"{MPIS[mpi]} / -R {ours[-1][1]}"] = f"{ratio(batches, 'mpi', ours[-1]):.2f}"
    for name in reversed(ours):
        worst = min(ratio(batches, "mpi", name) for batches in launches.values())
        row[f"best MPI / -R {name[1]}"] = f"{worst:.2f}"
    if "R1" in ours:
        row["-R 1 / bare"] = f"{1 / ratio(together, 'bare', 'R1'):.2f}"
    return row


def print_table(rows: list[dict[str, str]]) -> None:
    widths = {key: max(len(key), *(len(row[key]) for row in rows)) for key in rows[0]}
    rule = {key: "-" * (width - 1) + ":" for key, width in widths.items()}
    for row in [{key: key for key in widths}, rule, *rows]:
        print("| " + " | ".join(row[key].rjust(width) for key, width in widths.items()) + " |")


def main() -> None:
    arguments = parse_arguments()
    commands = find_commands(arguments)
    times: Times = defaultdict(dict)
    for index in range(arguments.rounds):
        for mpi, launch in commands.items():
            print(f"round {index + 1} of {arguments.rounds}, {MPIS[mpi]}", file=sys.stderr)
            run_round(mpi, launch, arguments, times)

    ours = [f"R{value}" for value in "10" if value in arguments.R]
    inputs = "rewritten before each call" if arguments.fresh else "written once"
    print(f"{arguments.ranks} ranks, fp32, inputs {inputs}. Median times, and ratios of times.\n")
    print_table(
        [
            {"collective": name, "size": size_name(size)} | table_row(launches, ours)
            for (name, size), launches in times.items()
        ]
    )
    if arguments.json:
        records = [
            {"collective": name, "bytes": size, "seconds": pooled(launches), "launches": launches}
            for (name, size), launches in times.items()
        ]
        arguments.json.write_text(json.dumps(records, indent=1) + "\n")


if __name__ == "__main__":
    main()
