"""A model's shapes, for planning: estimated from its size, or read from its weight files."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from .._sizes import is_large_block, is_large_end
from .._weight_files import find_weight_files
from ..dsconfig.config import takes_muon
from ..errors import ArgumentError
from ..model import Model
from ..optimizer import OptimizerConfig
from .activations import Dimensions

ROOT = ""
EMBEDDINGS, HEADS = "embeddings", "heads"
MAX_HEADER_BYTES = 100 << 20
_MAX_DIMENSIONS = 64

_FLOATS = {"F32": "float32", "F16": "float16", "BF16": "bfloat16", "F64": "float32"}
_BLOCK = re.compile(r"(?:[^.]*\.)*?\d+(?=\.)")
# Files have no classes of modules, so these go by the names that models commonly use.
_HEAD = re.compile(r"(head|output|embed_out|classifier|score|proj_out)[^.]*\.weight$")
_EMBEDDING = re.compile(r"(emb[^.]*|wte|wpe|tok[^.]*)\.weight$")
_VOCABULARY = 32_000


class Tensor(NamedTuple):
    size: int
    takes_muon: bool = False


class Rule(NamedTuple):
    """An optimizer that is not fused, with the number of fp32 values that it keeps an element."""

    values: int
    whole: bool = False
    only_muon_tensors: bool = False


@dataclass(frozen=True)
class Job:
    """A model under a config. It has no dimensions if its activations can't be estimated."""

    description: Model
    settings: OptimizerConfig
    parameters: int
    trained: int
    blocks: int
    dimensions: Dimensions | None


@dataclass(frozen=True)
class Shapes:
    """Each unit's tensors, and the type that the files hold, if there are files.

    EMBEDDINGS and HEADS have those that are not tied, of which the small ones stay in the root.
    """

    units: dict[str, list[Tensor]]
    dtype: str | None = None

    @property
    def parameters(self) -> int:
        return sum(map(_total, self.units.values()))

    @property
    def blocks(self) -> list[int]:
        others = (ROOT, EMBEDDINGS, HEADS)
        return [_total(tensors) for name, tensors in self.units.items() if name not in others]

    def dimensions(self, autocast: bool) -> Dimensions | None:
        """Those of a typical transformer with such blocks, and such an embedding or head."""
        if not self.blocks:
            return None
        width = max(1, round(math.sqrt(sum(self.blocks) / len(self.blocks) / 12)))
        ends = (self.units.get(name, ()) for name in (ROOT, EMBEDDINGS, HEADS))
        return Dimensions(
            layers=len(self.blocks),
            width=width,
            attention=width,
            normed=2 * width,
            inner=4 * width,
            vocabulary=max((tensor.size for end in ends for tensor in end), default=0) // width,
            largest_gradient=max(t.size for tensors in self.units.values() for t in tensors),
            cast_weights=self.parameters * autocast,
        )

    def model(self, dtype: str, keep_bytes: int | None, rule: Rule | None = None) -> Model:
        """In the units that the PyTorch adapter would choose."""
        largest = max(self.blocks, default=0)
        if not is_large_block(largest * (4 if dtype == "float32" else 2), keep_bytes):
            largest = 0
        units: dict[str, list[Tensor]] = {}
        for name, tensors in self.units.items():
            for tensor in tensors:
                stays = name in (EMBEDDINGS, HEADS) and not is_large_end(tensor.size, largest)
                units.setdefault(ROOT if stays else name, []).append(tensor)
        # Offload takes the last units, so their order is that of a model's modules.
        place = {EMBEDDINGS: 0, ROOT: 3 if EMBEDDINGS in units else 1, HEADS: 4}
        model = Model()
        if rule:
            state = {f"state{index}": "float32" for index in range(rule.values)}
            model.add_rule("rule", [0], state, whole=rule.whole)
        for name, tensors in sorted(units.items(), key=lambda unit: place.get(unit[0], 2)):
            unit = model.add_unit("unit", outer=name == ROOT)
            for index, tensor in enumerate(tensors):
                group = 1 if rule and rule.only_muon_tensors and not tensor.takes_muon else 0
                model.add_tensor(unit, f"{unit}.{index}", tensor.size, dtype, group=group)
        return model


def _total(tensors: list[Tensor]) -> int:
    return sum(tensor.size for tensor in tensors)


def transformer(parameters: int, layers: int | None = None) -> Shapes:
    """A typical decoder: blocks of 12 x width^2, a layer for each 128 of width, two embeddings."""
    width = math.sqrt(parameters / 12 / layers) if layers else (parameters * 128 / 12) ** (1 / 3)
    layers = min(layers or max(1, round(width / 128)), parameters)
    embeddings = min(int(2 * _VOCABULARY * width), parameters // 4)
    block = (parameters - embeddings) // layers
    # Attention has four square matrices, and the MLP two that are four times as large.
    square = block // 12
    sizes = [*[square] * 4, 4 * square, block - 8 * square]
    blocks = {str(layer): [Tensor(size, True) for size in sizes if size] for layer in range(layers)}
    rest = parameters - block * layers
    return Shapes({EMBEDDINGS: [Tensor(rest // 2)], **blocks, HEADS: [Tensor(rest - rest // 2)]})


def read_weights(path: Path) -> Shapes:
    """From the headers of a safetensors file, or of those in a model's folder."""
    units: dict[str, list[Tensor]] = {}
    types: Counter[str] = Counter()
    for file in _weight_files(path):
        for name, dtype, shape in _tensors(file):
            if dtype in _FLOATS:
                if len(shape) > _MAX_DIMENSIONS:
                    raise ArgumentError(f"{file} has a tensor of {len(shape):,} dimensions")
                unit, size = _unit_of(name), math.prod(shape)
                muon = unit != EMBEDDINGS and takes_muon(name, len(shape))
                units.setdefault(unit, []).append(Tensor(size, muon))
                types[_FLOATS[dtype]] += size
    if not types.total():
        raise ArgumentError(f"{path} holds no floating-point weights")
    # A tied weight is saved once, so without a head of its size an embedding may be the head too.
    vocabulary = max(units.get(EMBEDDINGS, [Tensor(0)]))
    if vocabulary.size and all(head.size != vocabulary.size for head in units.get(HEADS, ())):
        units[EMBEDDINGS].remove(vocabulary)
        units.setdefault(ROOT, []).append(vocabulary)
    return Shapes(units, types.most_common(1)[0][0])


def _unit_of(name: str) -> str:
    if block := _BLOCK.match(name):
        return block[0]
    return HEADS if _HEAD.search(name) else EMBEDDINGS if _EMBEDDING.search(name) else ROOT


def _weight_files(path: Path) -> list[Path]:
    try:
        return find_weight_files(path, several_unindexed=True)
    except FileNotFoundError as error:
        raise ArgumentError(f"{error}; give --params instead") from None
    except (OSError, ValueError) as error:
        raise ArgumentError(str(error)) from None


def _tensors(file: Path) -> list[tuple[str, str, list[int]]]:
    header = _json(file, 8, int.from_bytes(_read(file, 0, 8), "little"))
    try:
        return [
            (name, str(entry["dtype"]), list(map(int, entry["shape"])))
            for name, entry in header.items()
            if name != "__metadata__"
        ]
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
        raise ArgumentError(f"{file} has a damaged safetensors header") from None


def _json(file: Path, offset: int, size: int) -> Any:
    if size > MAX_HEADER_BYTES:
        limit = MAX_HEADER_BYTES >> 20
        raise ArgumentError(f"{file} is not safetensors, or its header is above {limit} MiB")
    try:
        return json.loads(_read(file, offset, size))
    except (ValueError, RecursionError) as error:
        raise ArgumentError(f"{file} is damaged: {error}") from None


def _read(file: Path, offset: int, size: int) -> bytes:
    try:
        with file.open("rb") as stream:
            stream.seek(offset)
            return stream.read(size)
    except OSError as error:
        raise ArgumentError(f"{file} can't be read: {error.strerror}") from None
