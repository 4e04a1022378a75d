"""The `shardwire` command."""

from __future__ import annotations

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .. import __version__
from ..errors import Error
from .export import add_export_command
from .info import add_info_command
from .plan import add_plan_command


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="shardwire", description="Shardwire's tools")
    parser.add_argument("--version", action="version", version=f"shardwire {__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for add_command in (add_info_command, add_plan_command, add_export_command):
        add_command(subparsers)
    return parser


def main(arguments: Sequence[str] | None = None) -> int:
    """Runs the command with `arguments`, by default the process's, and returns its exit status."""
    args = _parser().parse_args(arguments)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            status = int(args.run(args))
        sys.stdout.flush()
    except Error as error:
        print(f"shardwire: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
        return 141
    return status


def _show_warning(message: object, *_where: object, **_options: object) -> None:
    print(f"shardwire: warning: {message}", file=sys.stderr)
