"""Trains, tests and measures on this machine's GPUs, and prints a table for each part.

  scripts/gpu-check                  build, then check this machine
  scripts/gpu-check --bundle FILE    build, then pack FILE (.tar.gz) for another machine
  gpu-check/gpu-check                in an unpacked bundle: check that machine

SHARDWIRE_PYTHON names the interpreter that has PyTorch, if this one does not.

Exit status: 0 if all is well, 1 if a check failed or missed its target, 2 for a bad option, and 77
with no GPU.
"""

import argparse
import os
import re
import shutil
import signal
import sys
import tempfile
from functools import partial
from pathlib import Path

from . import bundle, parts, training
from .session import Options, Session

# What each size is on a GPU, and in a rehearsal.
SIZES = {"elements": ("2e8", "1e5"), "sizes": ("16M-256M", "1K-4K"), "layers": (22, 2)}
UNITS = {"": 1, "K": 1 << 10, "M": 1 << 20, "G": 1 << 30}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def count(text: str) -> str:
    if not 1 <= float(text) < 1e12:
        raise ValueError
    return text


def size_range(text: str) -> str:
    if not re.fullmatch(r"\d+[KMG]?(-\d+[KMG]?)?", text):
        raise ValueError
    sizes = [int(digits) * UNITS[unit] for digits, unit in re.findall(r"(\d+)(\w?)", text)]
    if sizes != sorted(sizes):
        raise ValueError
    return text


def some_of(text: str, known: list[str]) -> list[str]:
    if not set(text.split(",")) <= set(known):
        raise argparse.ArgumentTypeError(f"{text!r} is not a list of some of {','.join(known)}")
    return text.split(",")


def parse_options() -> Options:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=parts.describe(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--bundle", type=Path, metavar="FILE", help="in a checkout: pack, and check nothing")
    add("--built", type=Path, metavar="FOLDER", help="in a checkout: take the programs from there")
    add("--rehearse", action="store_true", help="on the CPU, at tiny sizes, judging no target")
    for flag, known in (("--parts", list(parts.PARTS)), ("--checks", parts.CHECKS)):
        choice = partial(some_of, known=known)
        add(flag, type=choice, default=known, metavar="LIST", help="some of those below (all)")
    modes = partial(some_of, known=training.MODES)
    add("--modes", type=modes, default=training.MODES, metavar="LIST", help="of training (all)")
    add("--profile", action="store_true", help="log the kernels of each contender's step")
    add("--logs", type=Path, metavar="FOLDER", help="for gpu-check.log (a new temporary one)")
    add("--seconds", type=positive, default=450, help="for each part (450)")
    add("--jobs", type=positive, help="tests that run at once (up to 6)")
    add("--elements", type=count, help="for the kernels and offload (2e8)")
    add("--sizes", type=size_range, metavar="FROM-TO", help="for the collectives (16M-256M)")
    add("--layers", type=positive, help="of the model that is trained (22)")
    options = parser.parse_args(namespace=Options())
    for name, (real, tiny) in SIZES.items():
        if getattr(options, name) is None:
            setattr(options, name, tiny if options.rehearse else real)
    if not parts.chosen(options):
        parser.error("those parts have none of those checks")
    if bundle.is_unpacked() and (options.bundle or options.built):
        parser.error("--bundle and --built need a checkout")
    options.python = os.environ.get("SHARDWIRE_PYTHON", sys.executable)
    if not (python := shutil.which(options.python)):
        parser.error(f"SHARDWIRE_PYTHON is {options.python!r}, which is not a program")
    options.python = str(Path(python).absolute())  # The checks run in another folder.
    return options


def check(root: Path, options: Options) -> int:
    try:
        session = Session(root, options)
    except OSError as error:
        print(f"gpu-check: can't write the log: {error}", file=sys.stderr)
        return 2
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, lambda *_: session.stop())
    return parts.run(session)


def main() -> int:
    options = parse_options()
    if bundle.is_unpacked():
        return check(bundle.HOME, options)
    with tempfile.TemporaryDirectory() as stage:
        root = Path(stage, "gpu-check")
        bundle.assemble(root, options.built or bundle.build())
        if options.bundle is None:
            return check(root, options)
        bundle.pack(root, options.bundle)
        return 0
