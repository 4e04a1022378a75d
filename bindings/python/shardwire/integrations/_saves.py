"""What the integrations share about saves that go on in the background, or never ended."""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from torch import nn

from .. import torch as swt
from .._checkpoint_files import MANIFEST
from ..errors import Error, Status
from ..torch._checkpoint import finish_saves
from ..torch._state import State, state_of
from ..torch._transfer import Broadcaster

# The folder of Shardwire's checkpoint, inside a framework's.
CHECKPOINT = "shardwire"

_warned: weakref.WeakSet[State] = weakref.WeakSet()


def is_unfinished(folder: Path) -> bool:
    """Whether a save has begun there, and none has been committed."""
    return folder.is_dir() and not (folder / MANIFEST).exists()


def holds_unfinished(folder: Path) -> bool:
    """For a framework's folder, which has a checkpoint for each sharded model."""
    return any(map(is_unfinished, [folder / CHECKPOINT, *numbered(folder, f"{CHECKPOINT}_")]))


def numbered(parent: Path, prefix: str) -> dict[Path, int]:
    """The folders whose names are `prefix` and a number, lowest first."""
    numbers = {
        folder: int(number)
        for folder in parent.glob(f"{prefix}*")
        if (number := folder.name.removeprefix(prefix)).isdecimal() and folder.is_dir()
    }
    return dict(sorted(numbers.items(), key=lambda item: item[1]))


def warn_of_passing_over(unfinished: Path, whole: Path) -> None:
    warnings.warn(f"the save to {unfinished} never finished, so {whole} is loaded", stacklevel=3)


def when_whole(savings: Iterable[swt.Saving | None], action: Callable[[], None]) -> None:
    """Runs `action` once all have succeeded. None stands for a save that has blocked."""
    for saving in filter(None, savings):
        action = partial(saving._then, action)
    action()


def save(
    folder: str | Path, model: nn.Module, *arguments: Any, wait: bool, **options: Any
) -> swt.Saving | None:
    """As shardwire.torch.save(), but it blocks if a rank has no room for its snapshot."""
    if not wait:
        finish_saves(model)  # An earlier save's failure must not pass for this one's.
        try:
            return swt.save(folder, model, *arguments, wait=False, **options)  # type: ignore[no-any-return]
        except Error as error:
            if error.status != Status.MEMORY:
                raise
            if (state := state_of(model)) not in _warned:
                _warned.add(state)
                reason = str(error).partition(";")[0]
                warnings.warn(f"training waits for its checkpoints: {reason}", stacklevel=2)
    swt.save(folder, model, *arguments, **options)
    return None


def save_beside_others(
    folder: Path, model: nn.Module, *arguments: Any, wait: bool, **options: Any
) -> swt.Saving | None:
    """For a checkpoint among a framework's own files, which are replaced at once.

    Over an earlier checkpoint it blocks, or a crash would leave old weights beside new files.
    """
    if not wait:
        state = state_of(model)
        state.meet_to_save()
        wait = Broadcaster(state.backend).decision((folder / MANIFEST).exists)
    return save(folder, model, *arguments, wait=wait, **options)
