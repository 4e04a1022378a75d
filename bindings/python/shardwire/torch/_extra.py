"""Python values as JSON and raw bytes, so that reading a checkpoint runs no code from it.

docs/reference/checkpoint-format.md specifies the encoding. Only exact types are taken: a subclass
would come back as its base, which is a silent loss.
"""

import argparse
import json
import math
import pathlib
from collections import Counter, OrderedDict, deque
from typing import Any

import numpy as np
import torch

MAX_DEPTH = 100

_MAGIC = b"shardwire.torch 1\n"
_SEQUENCES: dict[str, Any] = {
    "tuple": tuple,
    "set": set,
    "frozenset": frozenset,
    "size": torch.Size,
}
_MAPPINGS: dict[str, Any] = {"dict": dict, "ordered_dict": OrderedDict, "counter": Counter}
_BINARIES: dict[str, Any] = {"bytes": bytes, "bytearray": bytearray}
_TAGS = {kind: tag for tag, kind in (_SEQUENCES | _MAPPINGS | _BINARIES).items()}
_TORCH_TYPES = {
    str(value).removeprefix("torch."): value
    for value in vars(torch).values()
    if isinstance(value, torch.dtype)
}
_ARRAY_KINDS = "biufcSUMm"


class _Encoder:
    def __init__(self) -> None:
        self.raw = bytearray()

    def store(self, data: bytes | memoryview) -> list[int]:
        begin = len(self.raw)
        self.raw += data
        return [begin, len(self.raw)]

    def encode(self, value: Any, where: str, depth: int) -> Any:
        if depth > MAX_DEPTH:
            raise ValueError(f"{where[:80]}... is nested deeper than {MAX_DEPTH}, or holds itself")
        kind = type(value)
        if value is None or kind in (bool, int, str):
            return value
        if kind is torch.torch_version.TorchVersion:
            return str(value)
        if kind is float:
            return value if math.isfinite(value) else {"float": str(value)}
        if kind in (list, deque) or kind in _SEQUENCES.values():
            items = [self.encode(item, f"{where}[{i}]", depth + 1) for i, item in enumerate(value)]
            if kind is deque:
                return {"deque": [items, value.maxlen]}
            return items if kind is list else {_TAGS[kind]: items}
        if kind is argparse.Namespace:
            return {"namespace": self.pairs(vars(value), where, depth + 1)}
        if kind in _MAPPINGS.values():
            return {_TAGS[kind]: self.pairs(value, where, depth + 1)}
        return self.leaf(value, where)

    def pairs(self, mapping: dict[Any, Any], where: str, depth: int) -> list[list[Any]]:
        return [
            [
                self.encode(key, f"a key of {where}", depth),
                self.encode(item, f"{where}[{key!r}]", depth),
            ]
            for key, item in mapping.items()
        ]

    def leaf(self, value: Any, where: str) -> dict[str, Any]:
        kind = type(value)
        if kind in _BINARIES.values():
            return {_TAGS[kind]: self.store(value)}
        if kind is complex:
            return {"complex": [str(value.real), str(value.imag)]}
        if kind is pathlib.PosixPath:
            return {"path": str(value)}
        if kind is torch.device:
            return {"device": str(value)}
        if kind is torch.dtype:
            return {"dtype": str(value).removeprefix("torch.")}
        scalar = isinstance(value, np.generic)
        if (scalar or kind is np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
            array = np.asarray(value)
            fields = [array.dtype.str, list(array.shape), self.store(array.tobytes())]
            return {"array_scalar" if scalar else "array": fields}
        if kind is torch.Tensor and _is_dense(value):
            dense = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
            span = self.store(dense.reshape(-1).view(torch.uint8).numpy().data)
            return {"tensor": [str(value.dtype).removeprefix("torch."), list(value.shape), span]}
        raise TypeError(
            f"{where} is a {kind.__module__}.{kind.__qualname__} that a checkpoint can't hold "
            "without pickle; use numbers, text, bytes, lists, tuples, sets, dicts, NumPy arrays "
            "of numbers and dense tensors"
        )


def _is_dense(tensor: torch.Tensor) -> bool:
    special = tensor.is_meta or tensor.is_quantized or tensor.is_nested
    return tensor.layout is torch.strided and not special


class _Raw:
    """Gives out no more bytes than it has, so a small file can't fill the memory."""

    def __init__(self, data: memoryview) -> None:
        self.data = data
        self.left = len(data)

    def fetch(self, span: list[int]) -> bytearray:
        begin, end = span
        self.left -= end - begin
        if not 0 <= begin <= end <= len(self.data) or self.left < 0:
            raise ValueError(f"bytes {begin} to {end} are out of range, or overlap others")
        return bytearray(self.data[begin:end])


def _decode_leaf(tag: str, body: Any, raw: _Raw) -> Any:
    if tag in _BINARIES:
        return _BINARIES[tag](raw.fetch(body))
    match tag:
        case "float":
            return float(body)
        case "complex":
            return complex(*map(float, body))
        case "path":
            return pathlib.Path(body)
        case "device":
            return torch.device(body)
        case "dtype":
            return _TORCH_TYPES[body]
        case "array" | "array_scalar":
            name, shape, span = body
            if np.dtype(name).kind not in _ARRAY_KINDS:
                raise ValueError(f"{name!r} is not a plain array type")
            array = np.frombuffer(raw.fetch(span), name).reshape(shape)
            return array if tag == "array" else array[()]
        case "tensor":
            name, shape, span = body
            dtype, data = _TORCH_TYPES[name], raw.fetch(span)
            if not data:
                return torch.empty(0, dtype=dtype, device="cpu").reshape(shape)
            return torch.frombuffer(data, dtype=dtype).reshape(shape).clone()
    raise ValueError(f"the tag {tag!r} is unknown")


def _decode(node: Any, raw: _Raw) -> Any:
    if isinstance(node, list):
        return [_decode(item, raw) for item in node]
    if not isinstance(node, dict):
        return node
    ((tag, body),) = node.items()
    if tag in _SEQUENCES:
        return _SEQUENCES[tag](_decode(body, raw))
    if tag in _MAPPINGS:
        return _MAPPINGS[tag](dict(_decode(body, raw)))
    if tag == "deque":
        return deque(*_decode(body, raw))
    if tag == "namespace":
        return argparse.Namespace(**dict(_decode(body, raw)))
    return _decode_leaf(tag, body, raw)


def can_encode(value: Any) -> bool:
    try:
        _Encoder().encode(value, "value", 0)
    except (TypeError, ValueError):
        return False
    return True


def encode(sections: dict[str, Any]) -> bytes:
    """Encodes named values. An error names the section and the path to the value at fault."""
    encoder = _Encoder()
    tree = {name: encoder.encode(value, name, 0) for name, value in sections.items()}
    return b"".join([_MAGIC, json.dumps(tree).encode(), b"\n", encoder.raw])


def decode(data: bytes) -> dict[str, Any]:
    """The inverse of `encode`. Data that another program saved is the section "extra", as bytes."""
    if not data.startswith(_MAGIC):
        return {"extra": data or {}}
    try:
        end = data.index(b"\n", len(_MAGIC))
        raw = _Raw(memoryview(data)[end + 1 :])
        tree = json.loads(data[len(_MAGIC) : end])
        return {name: _decode(node, raw) for name, node in tree.items()}
    except (AttributeError, LookupError, OverflowError, RuntimeError, TypeError, ValueError) as bad:
        raise ValueError(f"the checkpoint's extra data is malformed: {bad!r}") from bad
