"""A model's buffers, which stay whole on every rank and outside the library."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn

from ._private import buffer_table, unsaved_buffers, version_of
from ._transfer import Broadcaster
from ._weights import listing


def compute_meta_buffers(model: nn.Module) -> None:
    """Has the model fill the buffers that no file holds, such as rotary frequencies.

    The parameters must still be on the meta device, where initializing them does nothing.
    """
    lacking = []
    for path, module in model.named_modules():
        buffers, blanks = buffer_table(module), {}
        for name in sorted(unsaved_buffers(module)):
            buffer = buffers.get(name)
            if buffer is not None and buffer.is_meta:
                buffers[name] = blank = torch.zeros_like(buffer, device="cpu")
                blanks[name] = buffer, blank, version_of(blank)
        if blanks and all(parameter.is_meta for parameter in module.parameters(recurse=False)):
            _initialize(model, path, module)
        for name, (buffer, blank, version) in blanks.items():
            if buffers[name] is blank and version_of(blank) == version:
                buffers[name] = buffer
                lacking.append(f"{path}.{name}".lstrip("."))
    if lacking:
        raise ValueError(
            f"{listing(lacking)}: a buffer on the meta device that is not saved with the weights"
            " has no values. Create it on a real device, or set it in reset_parameters()"
        )


def _initialize(model: nn.Module, path: str, module: nn.Module) -> None:
    parts = path.split(".")
    for depth in reversed(range(len(parts) + 1)):
        outer = model.get_submodule(".".join(parts[:depth]))
        # Transformers has each model initialize the modules inside it.
        if callable(initialize := getattr(outer, "_init_weights", None)):
            with torch.no_grad():
                initialize(module)
            return
    if callable(reset := getattr(module, "reset_parameters", None)):
        with torch.no_grad():
            reset()


def place_buffers(
    model: nn.Module,
    broadcaster: Broadcaster,
    source_of: Callable[[torch.Tensor], torch.Tensor | None],
    device: torch.device,
    dtype: torch.dtype | None,
) -> None:
    """Puts each buffer on the device, as Module.to() would, with rank 0's values. Collective."""
    placed: dict[torch.Tensor, torch.Tensor] = {}
    for buffers in map(buffer_table, model.modules()):
        for name, buffer in buffers.items():
            if buffer is None:
                continue
            if buffer not in placed:
                kind = dtype if dtype is not None and buffer.is_floating_point() else buffer.dtype
                if buffer.is_meta:
                    placed[buffer] = torch.zeros_like(buffer, device=device, dtype=kind)
                else:
                    placed[buffer] = buffer.to(device, kind)
                broadcaster.copy(placed[buffer], source_of(buffer))
            buffers[name] = placed[buffer]
