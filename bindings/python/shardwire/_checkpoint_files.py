"""The files around a checkpoint that the bindings look at themselves."""

from __future__ import annotations

import os
from pathlib import Path

# A folder holds a whole checkpoint once it has this file.
MANIFEST = "manifest.json"
# In a folder of the DeepSpeed engine, this file names the subfolder of the newest checkpoint.
LATEST = "latest"


def latest_tag(folder: str | os.PathLike[str]) -> str:
    return Path(folder, LATEST).read_text("utf-8-sig").strip()
