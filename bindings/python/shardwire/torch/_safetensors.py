"""Writes a safetensors file.

The package of that name ignores a failed close, which is where some mounts report a lost upload.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path

import torch

from ..checkpoint import _BUFFER_TYPES

_TYPE_NAMES = {name: code for name, (code, _) in _BUFFER_TYPES.items()} | {
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
    "float4_e2m1fn_x2": "F4",
}


def write_tensors(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    """They may be views, and share memory."""
    # Wider types first, which aligns every one.
    names = sorted(tensors, key=lambda name: (-tensors[name].element_size(), name))
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    offset = 0
    for name in names:
        tensor = tensors[name]
        code, shape = _TYPE_NAMES.get(str(tensor.dtype).removeprefix("torch.")), list(tensor.shape)
        if code is None or tensor.layout != torch.strided:
            raise TypeError(f"safetensors can't store {name!r} ({tensor.dtype}, {tensor.layout})")
        if code == "F4":  # The format counts values, and PyTorch counts pairs.
            shape[-1] *= 2
        span = [offset, offset := offset + tensor.nbytes]
        header[name] = {"dtype": code, "shape": shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for name in names:
            dense = tensors[name].detach().cpu().resolve_conj().resolve_neg().contiguous()
            file.write(dense.as_strided((dense.numel(),), (1,)).view(torch.uint8).numpy().data)
