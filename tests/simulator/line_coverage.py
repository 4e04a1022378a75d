#!/usr/bin/env python3
"""Runs the suite on the simulator, and prints the line coverage of the CUDA back end.

Usage: line_coverage.py COUNTED_SIM_TEST OBJECT...
"""

import json
import os
import re
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

BACK_END = re.compile(r"(src/device/cuda|src/comm/transports/nccl|kernels/cuda)/[^/]+$")


def main(binary: str, objects: list[str]) -> None:
    for name in objects:
        Path(name).with_suffix(".gcda").unlink(missing_ok=True)
    environment = {"GTEST_FILTER": "-Large*:*/Large*"} | os.environ
    subprocess.run([binary, "--gtest_brief=1"], env=environment, check=True)

    runs: dict[str, Counter[int]] = defaultdict(Counter)
    for report in subprocess.check_output(["gcov", "-jt", *objects], text=True).splitlines():
        for file in json.loads(report)["files"]:
            if found := BACK_END.search(file["file"]):
                for line in file["lines"]:
                    runs[found[0]][line["line_number"]] += line["count"]

    total = covered = 0
    for name, lines in sorted(runs.items()):
        missed = sorted(number for number, count in lines.items() if count == 0)
        total += len(lines)
        covered += len(lines) - len(missed)
        print(f"{name:40} {len(lines) - len(missed):4} of {len(lines):4}", *missed)
    print(f"{covered} of {total} lines, {covered / total:.1%}")


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
