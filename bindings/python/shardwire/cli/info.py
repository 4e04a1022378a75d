"""`shardwire info`: what this build can do on this machine, and why anything is off."""

from __future__ import annotations

import argparse
import importlib.metadata
import json
from typing import Any

from .._library import describe, library_path


def add_info_command(subparsers: Any) -> None:
    summary = "print the version, back ends, vector target and topology"
    parser = subparsers.add_parser("info", help=summary, description=summary)
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    info = describe() | {"library": library_path(), "torch": _torch_version()}
    print(json.dumps(info, indent=2) if args.json else _as_text(info))
    return 0


def _torch_version() -> str | None:
    try:
        return importlib.metadata.version("torch")
    except importlib.metadata.PackageNotFoundError:
        return None


def _as_text(info: dict[str, Any]) -> str:
    topology = dict(info["topology"])
    memory = topology.pop("free_memory_bytes")
    rows = [
        ("Shardwire", info["version"]),
        ("Library", info["library"]),
        ("PyTorch", info["torch"] or "off: not installed; shardwire.torch needs it"),
        ("Vector target", info["vector_target"]),
        ("Back ends", ""),
        *(
            (f"  {name}", "on" if part["available"] else f"off: {part['reason']}")
            for name, part in info["backends"].items()
        ),
        ("Topology", ""),
        *((f"  {key.replace('_', ' ')}", value) for key, value in topology.items()),
        ("  free memory", f"{memory / (1 << 30):.1f} GiB"),
    ]
    return "\n".join(f"{label:16}{value}".rstrip() for label, value in rows)
