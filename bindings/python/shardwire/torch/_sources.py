"""Named weights, from a state dict or safetensors files, and how they match a model's names."""

from __future__ import annotations

import importlib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from .._weight_files import HUB_NAME, INDEX, SINGLE, find_weight_files
from ._layout import plain_name

Weights = Mapping[str, torch.Tensor] | str | os.PathLike[str]

# Pages of a mapped file count as the process's memory until the file is closed.
_REOPEN_BYTES = 16 << 20
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
}
# A repository may hold the same weights again, in other formats and types.
_HUB_FILES = [SINGLE, INDEX, "model-*-of-*.safetensors", f"{SINGLE}-*-of-*.safetensors"]
# Where PEFT moves a layer that it adapts, or trains a copy of.
_ADAPTED_LAYER = re.compile(r"(\.(base_layer|original_module))+\.")
_OLD_SPELLINGS = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}


class DictSource:
    def __init__(self, weights: Mapping[str, Any]) -> None:
        self.label = "the state dict"
        self._tensors = {k: v for k, v in weights.items() if isinstance(v, torch.Tensor)}
        self.outlines = self._tensors
        for name, tensor in self._tensors.items():
            if tensor.is_meta:
                raise ValueError(f"{name!r} of the state dict is on the meta device")

    def read(self, name: str) -> torch.Tensor:
        return self._tensors[name]


class FileSource:
    def __init__(self, path: Path, label: str | None = None) -> None:
        self.label = label or str(path)
        self.outlines: dict[str, torch.Tensor] = {}
        self._paths: dict[str, Path] = {}
        for file in _files(path):
            reader = _open(file)
            for name in reader.keys():  # noqa: SIM118
                entry = reader.get_slice(name)
                dtype = _DTYPES.get(entry.get_dtype(), torch.uint8)
                self.outlines[name] = torch.empty(entry.get_shape(), dtype=dtype, device="meta")
                self._paths[name] = file
        self._reader: Any = None
        self._reader_path: Path | None = None
        self._bytes_read = 0

    def read(self, name: str) -> torch.Tensor:
        path = self._paths[name]
        if path != self._reader_path or self._bytes_read > _REOPEN_BYTES:
            self._reader, self._reader_path, self._bytes_read = _open(path), path, 0
        tensor: torch.Tensor = self._reader.get_tensor(name)
        self._bytes_read += tensor.nbytes
        return tensor


class Source(Protocol):
    label: str
    # Tensors of the right shapes and types, but that integers and 8-bit floats may show as uint8.
    outlines: dict[str, torch.Tensor]

    def read(self, name: str) -> torch.Tensor: ...


def open_source(weights: Weights | None) -> Source:
    if isinstance(weights, Mapping):
        return DictSource(weights)
    if isinstance(weights, str) and HUB_NAME.fullmatch(weights) and not os.path.lexists(weights):
        return FileSource(_download(weights), label=weights)
    if isinstance(weights, (str, os.PathLike)):
        return FileSource(Path(weights))
    raise TypeError(f"weights must be a state dict or a path, not {type(weights).__name__}")


def _download(name: str) -> Path:
    """The folder of a model on the Hugging Face Hub, with its weights and nothing else fetched."""
    try:
        hub = importlib.import_module("huggingface_hub")
        folder = Path(hub.snapshot_download(name, allow_patterns=_HUB_FILES))
    except Exception as error:  # The hub's HTTP client has errors of its own.
        raise FileNotFoundError(
            f"there is no file or folder {name!r}, and no model of that name could be fetched from"
            f" the Hugging Face Hub ({type(error).__name__}: {error})"
        ) from error
    if not ((folder / SINGLE).exists() or (folder / INDEX).exists()):
        raise FileNotFoundError(
            f"{name!r} on the Hugging Face Hub has neither {SINGLE} nor {INDEX}"
        )
    return folder


def _open(path: Path) -> Any:
    from safetensors import SafetensorError, safe_open

    if not path.is_file():
        raise FileNotFoundError(f"there is no file or folder {path}")
    try:
        return safe_open(path, framework="pt")
    except SafetensorError as error:
        pickled = path.suffix in (".bin", ".pt", ".pth")
        hint = ". If torch.save wrote it, pass what torch.load gives" if pickled else ""
        raise ValueError(f"{path} is not a whole safetensors file: {error}{hint}") from None


def _files(path: Path) -> list[Path]:
    try:
        return find_weight_files(path, several_unindexed=False)
    except FileNotFoundError as error:
        advice = "For a checkpoint made by save(), use shardwire.torch.load()"
        raise FileNotFoundError(f"{error}. {advice}") from None


class Spellings:
    """The names that Transformers may have saved a model's tensors under."""

    def __init__(self, model: nn.Module) -> None:
        # A pretrained model may be saved without its head, with one, or from inside a wrapper.
        self._parts: list[tuple[str, str]] = []
        self._ignored: list[str] = []
        for path, module in model.named_modules():
            base = getattr(type(module), "base_model_prefix", None)
            if isinstance(base, str):
                self._parts.append((plain_name(f"{path}.") if path else "", f"{base}."))
                self._ignored += getattr(module, "_keys_to_ignore_on_load_unexpected", None) or []

    def of(self, name: str) -> Iterator[str]:
        """The likeliest first."""
        yield name
        name = _ADAPTED_LAYER.sub(".", name)
        olds = [name.replace(new, old) for new, old in _OLD_SPELLINGS.items() if new in name]
        for spelling in (name, *olds):
            yield spelling
            for prefix, base in self._parts:
                if spelling.startswith(prefix):
                    yield spelling.removeprefix(prefix)
                    yield base + spelling.removeprefix(prefix)

    def is_leftover(self, name: str) -> bool:
        """Whether the model declares that it no longer has this tensor."""
        return any(re.search(pattern, name) for pattern in self._ignored)
