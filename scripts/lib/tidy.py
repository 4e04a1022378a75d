"""Runs clang-tidy on every C and C++ file of a build.

Most of its time goes into standard headers, so the files of a folder are checked as one where
their flags agree. Files whose private names clash with a neighbour's are then checked apart.
"""

import argparse
import json
import re
import shlex
import subprocess
import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


@dataclass
class Batch:
    flags: tuple[str, ...]
    files: list[Path]


def list_batches(build: Path, within: list[Path]) -> list[Batch]:
    flags_of: dict[Path, tuple[str, ...]] = {}
    for entry in json.loads((build / "compile_commands.json").read_text()):
        words = shlex.split(entry["command"])
        # A precompiled header's flags come last. It is GCC's, and would hide a missing include.
        end = words.index("-Winvalid-pch" if "-Winvalid-pch" in words else "-o")
        files = [Path(entry["file"])]
        if files[0].parent.name == "Unity":
            files = [*map(Path, re.findall(r'#include "(.*)"', files[0].read_text()))]
        for file in files:
            flags_of.setdefault(file.resolve(), tuple(words[1:end]))
    groups: dict[tuple[Path, tuple[str, ...]], list[Path]] = defaultdict(list)
    for file, flags in sorted(flags_of.items()):
        wanted = any(file.is_relative_to(place.resolve()) for place in within)
        if wanted and file.suffix in (".c", ".cpp") and not file.is_relative_to(build.resolve()):
            groups[file.parent, flags].append(file)
    batches = [Batch(flags, files) for (_, flags), files in groups.items()]
    return sorted(batches, key=lambda batch: -sum(file.stat().st_size for file in batch.files))


def find_faults(batch: Batch) -> str:
    with tempfile.NamedTemporaryFile("w", suffix=batch.files[0].suffix) as joined:
        joined.write("".join(f'#include "{file}"\n' for file in batch.files))
        joined.flush()
        source = joined.name if len(batch.files) > 1 else str(batch.files[0])
        command = ["clang-tidy", "--quiet", f"--config-file={ROOT / '.clang-tidy'}", source]
        run = subprocess.run([*command, "--", *batch.flags], capture_output=True, text=True)
    if run.returncode == 0:
        return ""
    broken = set(re.findall(r"^(.+?):\d+:\d+: .*\[clang-diagnostic-error\]$", run.stdout, re.M))
    if not broken or len(batch.files) == 1:
        return run.stdout + run.stderr
    apart = [file for file in batch.files if str(file) in broken]
    if len(apart) in (0, len(batch.files)):
        apart = batch.files[1::2]
    print("checking apart, which is slower:", *(f.relative_to(ROOT) for f in apart), flush=True)
    rest = [file for file in batch.files if file not in apart]
    return "".join(find_faults(Batch(batch.flags, files)) for files in (rest, apart))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("within", nargs="*", type=Path, default=[ROOT], help="files or folders")
    parser.add_argument("--build", type=Path, default=ROOT / "build")
    parser.add_argument("--jobs", type=int, default=1)
    arguments = parser.parse_args()
    batches = list_batches(arguments.build, arguments.within)
    with ThreadPoolExecutor(arguments.jobs) as pool:
        faults = "".join(pool.map(find_faults, batches))
    print(faults or f"clang-tidy passes {sum(len(batch.files) for batch in batches)} files")
    return 1 if faults or not batches else 0


if __name__ == "__main__":
    sys.exit(main())
