"""Replaces the files of a saved model together."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch

from .._weight_files import INDEX, SINGLE

_SCRATCH = ".shardwire-saving"
# Loaders start from these, so they go first and come last. A mix of two saves then never loads.
_ENTRY_POINTS = (SINGLE, INDEX, "adapter_config.json")


@contextlib.contextmanager
def replacing(folder: Path, stale: str) -> Iterator[Path]:
    """Gives an empty folder. Its files then move to `folder`, and those that match `stale` go.

    After an exception, `folder` has the files that it had.
    """
    scratch = folder / _SCRATCH
    folder.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)  # A killed job leaves it.
    new, old = scratch / "new", scratch / "old"
    new.mkdir(parents=True)
    replaced = False
    try:
        yield new
        coming = {path.relative_to(new) for path in new.rglob("*") if path.is_file()}
        for name in coming:
            sync(new / name)
        going = {Path(name) for name in os.listdir(folder) if re.fullmatch(stale, name)}
        going = {name for name in going | coming if (folder / name).is_file()}
        moves = [(folder / name, old / name) for name in reversed(_entry_points_last(going))]
        _move_all(moves + [(new / name, folder / name) for name in _entry_points_last(coming)])
        replaced = True
        sync(folder)
    finally:
        # Files that could not be moved back are all that is left of the earlier save.
        if replaced or not any(path.is_file() for path in old.rglob("*")):
            shutil.rmtree(scratch, ignore_errors=True)


def _entry_points_last(names: set[Path]) -> list[Path]:
    return sorted(names, key=lambda name: (name.name in _ENTRY_POINTS, name))


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
            undo.callback(target.rename, source)
        undo.pop_all()


def save_pickled(value: object, path: Path) -> None:
    """Given a path, torch.save() would ignore a failed close, and so a mount's failed upload."""
    with path.open("wb") as file:
        torch.save(value, file)


def sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # Some file systems can't sync a folder.
            raise
    finally:
        os.close(descriptor)
