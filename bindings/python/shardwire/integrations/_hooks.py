"""Refuses a release of a framework that lacks what an integration overrides or calls."""

from __future__ import annotations

from importlib.metadata import version


def require_hooks(package: str, owner: type, *names: str) -> None:
    """An override of a method that is gone would silently never run."""
    if missing := [name for name in names if not hasattr(owner, name)]:
        raise ImportError(
            f"{owner.__name__} of {package} {version(package)} lacks {', '.join(missing)}, which"
            " Shardwire needs. docs/how-to/frameworks.md lists the releases that work"
        )
