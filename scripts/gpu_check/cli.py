"""Trains, tests and measures on this machine's GPUs, and prints a table for each part.

  scripts/gpu-check                  build, then check this machine
  scripts/gpu-check --bundle FILE    build, then pack FILE (.tar.gz) for another machine
  gpu-check/gpu-check                in an unpacked bundle: check that machine

Exit status: 0 if all is well, 1 if a check failed or missed its target, 77 with no GPU.
"""

import argparse
import re
import signal
import sys
import tempfile
from pathlib import Path

from . import bundle, parts
from .session import Options, Session

# What each size is on a GPU, and in a rehearsal.
SIZES = {"elements": ("2e8", "1e5"), "sizes": ("16M-256M", "1K-4K"), "layers": (22, 2)}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError
    return int(text)


def size_range(text: str) -> str:
    if not re.fullmatch(r"\w+(-\w+)?", text):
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
    add("--bundle", type=Path, metavar="FILE")
    add("--built", type=Path, metavar="FOLDER", help="take the programs from there; build nothing")
    add("--rehearse", action="store_true", help="on the CPU, at tiny sizes, judging no target")
    for flag, known in (("--parts", list(parts.PARTS)), ("--checks", parts.CHECKS)):
        add(flag, type=lambda text, k=known: some_of(text, k), default=known, metavar="LIST")
    add("--logs", type=Path, metavar="FOLDER", help="for gpu-check.log (a new temporary one)")
    add("--seconds", type=positive, default=450, help="for each part (450)")
    add("--jobs", type=positive, help="tests that run at once (up to 6)")
    add("--elements", help="for the kernels and offload (2e8)")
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
