"""Finds the safetensors files of a model that Transformers or the like has saved."""

from __future__ import annotations

import json
import re
from pathlib import Path

SINGLE = "model.safetensors"
INDEX = "model.safetensors.index.json"
# What may name a model on the Hugging Face Hub, where no such path exists.
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.safetensors)(?<!\.json)")
_SLICE = "shardwire-slice-"
_MAX_INDEX_BYTES = 256 << 20


def find_weight_files(path: Path, *, several_unindexed: bool) -> list[Path]:
    """The files that `path` stands for: it is a safetensors file, an index or a model's folder.

    In a folder the single file wins over the index, as in Transformers. With neither, its one
    safetensors file is taken, or with `several_unindexed` all of them. Raises FileNotFoundError for
    any other folder, and ValueError for a bad index or for tensor-parallel slices.
    """
    if not path.is_dir():
        return _read_index(path) if path.name.endswith(".index.json") else [path]
    if (path / SINGLE).exists():
        return [path / SINGLE]
    if (path / INDEX).exists():
        return _read_index(path / INDEX)
    if path.name.startswith(_SLICE) or any(path.glob(f"{_SLICE}*/")):
        raise ValueError(
            f"{path} holds slices of a tensor-parallel model, and only whole models are read here."
            " Shardwire does not know how the tensors were cut, so it can't join them; load the"
            " slices into optimizers that have all_slices"
        )
    files = sorted(path.glob("*.safetensors"))
    if not files or (len(files) > 1 and not several_unindexed):
        raise FileNotFoundError(f"{path} holds neither {SINGLE} nor {INDEX}")
    return files


def _read_index(index: Path) -> list[Path]:
    if index.stat().st_size > _MAX_INDEX_BYTES:
        raise ValueError(f"{index} is larger than the limit of {_MAX_INDEX_BYTES >> 20} MiB")
    try:
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(f"{index} is not JSON with a weight_map of file names: {error}") from None
    for name in names:
        if not isinstance(name, str) or Path(name).name != name:
            raise ValueError(f"{index} lists {name!r}, which is not a file in its folder")
    return [index.parent / name for name in names]
