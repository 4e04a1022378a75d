#!/usr/bin/env python3
"""Takes out each wait in src/ in turn, and fails unless some test on the simulator then fails.

Usage: mutate_waits.py CUDA_SIM_TEST

Nothing is rebuilt: the simulator reports the return addresses of the waits that a test makes, and
ignores those that it is told to. A wait that no test reaches is a failure too.
"""

import functools
import os
import re
import subprocess
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

SOURCES = Path(__file__).resolve().parents[2] / "src"
# The other folders' waits are those of host threads and host transports.
FOLDERS = ["api", "checkpoint", "optimizer", "partition", "reduce", "staging"]
FOLDERS += ["comm/transports/nccl", "device/cuda"]
WAIT = re.compile(r"(\.|->)(wait|follow)\((?!lock\b|\))")
# These go first, because they are quick and need most of the waits.
FIRST = (
    "CudaOrdering.",
    "CudaKernels.Norms",
    "CudaBackend.CallsOn",
    "Training.Clipping",
    "Ranks/Arrival.GradientShardsHold",
)
NEVER = "Large*:Simulator.*:CudaFaults.*:CudaMachines.*:Peer.*"


def find_waits() -> dict[str, str]:
    """The text of each wait, by "folder/file.cpp:line"."""
    return {
        f"{path.relative_to(SOURCES)}:{number}": line.strip()
        for folder in FOLDERS
        for path in sorted((SOURCES / folder).glob("*.[ch]pp"))
        for number, line in enumerate(path.read_text().splitlines(), 1)
        if WAIT.search(line.partition("//")[0])
    }


class Suite:
    def __init__(self, binary: str) -> None:
        self.binary = binary
        self.lines: dict[str, list[str]] = {}

    def tests(self) -> list[str]:
        command = [self.binary, "--gtest_list_tests", f"--gtest_filter=-{NEVER}"]
        names, suite = [], ""
        for line in subprocess.check_output(command, text=True).splitlines():
            if line.startswith(" "):
                names.append(suite + line.split()[0])
            elif line:
                suite = line.split()[0]
        return sorted(names, key=lambda name: not name.startswith(FIRST))

    def run(self, test: str, **variables: str) -> subprocess.CompletedProcess[str]:
        return subprocess.run(
            [self.binary, f"--gtest_filter={test}"],
            env=os.environ | {"SHARDWIRE_SIM_SEED": "0"} | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=600,
            check=False,
        )

    def resolve(self, addresses: set[str]) -> None:
        """Notes the source lines of return addresses; inlining gives one several."""
        if not (new := sorted(addresses - self.lines.keys())):
            return
        listing = subprocess.check_output(["addr2line", "-aie", self.binary, *new], text=True)
        for address, block in zip(new, re.split(r"(?m)^0x\w+\n", listing)[1:], strict=True):
            self.lines[address] = re.findall(r"(?m)^.*\bsrc/(\S+:\d+)", block)

    def waits_made_by(self, test: str, waits: dict[str, str]) -> dict[str, set[str]]:
        """The return addresses of each of `waits` that the test reaches."""
        with tempfile.NamedTemporaryFile("r") as log:
            result = self.run(test, SHARDWIRE_SIM_SITES=log.name)
            addresses = set(log.read().split())
        if result.returncode not in (0, 77):
            sys.exit(f"{test} fails with every wait in place:\n{result.stdout}")
        self.resolve(addresses)
        made = defaultdict(set)
        for address in addresses:
            for site in waits.keys() & self.lines[address]:
                made[site].add(address)
        return made


def main(binary: str) -> int:
    report = functools.partial(print, flush=True)
    suite, left, reached = Suite(binary), find_waits(), set()
    total = len(left)
    for test in suite.tests():
        if not left:
            break
        for site, addresses in sorted(suite.waits_made_by(test, left).items()):
            reached.add(site)
            if suite.run(test, SHARDWIRE_SIM_DROP=" ".join(addresses)).returncode != 0:
                report(f"{site:36} is needed by {test}")
                del left[site]
    for site, text in left.items():
        report(f"{site:36} {'SURVIVES' if site in reached else 'IS NOT REACHED'}: {text}")
    report(f"{total - len(left)} of {total} waits are needed by a test")
    return 1 if left or total == 0 else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]) if len(sys.argv) == 2 else __doc__)
