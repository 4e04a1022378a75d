"""The folders of Accelerate's automatic_checkpoint_naming. Only rank 0 calls these.

Accelerate would count unfinished ones, and remove old ones before the new one is written.
"""

from __future__ import annotations

import shutil
from pathlib import Path

from accelerate.utils import RNG_STATE_NAME

from ._saves import holds_unfinished, numbered, warn_of_passing_over

_PREFIX = "checkpoint_"


def remove_unfinished(parent: Path) -> int:
    """Returns the number after the highest that remains."""
    for folder in numbered(parent, _PREFIX):
        if holds_unfinished(folder) or not any(folder.iterdir()):
            shutil.rmtree(folder)
    return max(numbered(parent, _PREFIX).values(), default=-1) + 1


def rotate(newest: Path, limit: int) -> None:
    older = [folder for folder in numbered(newest.parent, _PREFIX) if folder != newest]
    for folder in older[: max(0, len(older) + 1 - limit)]:
        shutil.rmtree(folder)


def last_whole(parent: Path) -> str:
    folders = list(numbered(parent, _PREFIX))
    for folder in reversed(folders):
        # Accelerate writes that file after the models.
        if (folder / f"{RNG_STATE_NAME}_0.pkl").exists() and not holds_unfinished(folder):
            if folder != folders[-1]:
                warn_of_passing_over(folders[-1], folder)
            return str(folder)
    raise FileNotFoundError(f"{parent} holds no whole checkpoint to load")
