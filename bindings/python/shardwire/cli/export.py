"""`shardwire export`."""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any, TextIO

from ..checkpoint import _SHORT_TYPES, export


class _ProgressBar:
    """Redraws one line on a terminal. A log gets a new line every few seconds."""

    _WIDTH = 30

    def __init__(self, out: TextIO) -> None:
        self._out = out
        self._terminal = out.isatty()
        self._started = self._drawn = time.monotonic()
        self._line_open = False

    def __call__(self, done: int, total: int) -> None:
        now = time.monotonic()
        if done < total and now - self._drawn < (0.1 if self._terminal else 5):
            return
        self._drawn = now
        bar = "#" * (self._WIDTH * done // total)
        rate = done / 1e6 / max(now - self._started, 1e-6)
        line = f"[{bar:.<{self._WIDTH}}] {100 * done // total:3}%  "
        line += f"{done / 1e6:,.1f} of {total / 1e6:,.1f} MB  {rate:,.0f} MB/s"
        self._out.write(f"\r{line}\x1b[K" if self._terminal else f"{line}\n")
        self._out.flush()
        self._line_open = self._terminal

    def close(self) -> None:
        if self._line_open:
            print(file=self._out)


def _run_export(args: argparse.Namespace) -> int:
    bar = _ProgressBar(sys.stderr)
    try:
        export(args.checkpoint, args.out, args.dtype, None if args.quiet else bar)
    finally:
        bar.close()
    return 0


def add_export_command(subparsers: Any) -> None:
    summary = "write a checkpoint's whole weights to one safetensors file"
    parser = subparsers.add_parser("export", help=summary, description=summary)
    parser.add_argument(
        "checkpoint",
        metavar="CHECKPOINT",
        help="the folder of a whole model, not of tensor-parallel slices",
    )
    parser.add_argument("out", metavar="OUT.safetensors", help="the file to write or replace")
    parser.add_argument(
        "--dtype",
        choices=[*_SHORT_TYPES.values(), *_SHORT_TYPES],
        help="the type of floating-point tensors (default: as saved)",
    )
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress bar")
    parser.set_defaults(run=_run_export)
