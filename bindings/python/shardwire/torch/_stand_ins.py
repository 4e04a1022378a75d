"""Lets foreign code work on a model's modules without reaching the model's own tensors."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from ._private import buffer_table, parameter_table


@dataclass(eq=False)
class Slot:
    """Where a module keeps a parameter or a buffer."""

    module: nn.Module
    table: dict[str, Any]
    name: str
    tensor: torch.Tensor

    def put(self, values: torch.Tensor) -> torch.Tensor:
        if isinstance(self.tensor, nn.Parameter) and not isinstance(values, nn.Parameter):
            values = nn.Parameter(values, self.tensor.requires_grad)
        self.table[self.name] = values
        return values


def slots_of(model: nn.Module) -> list[Slot]:
    return [
        Slot(module, table, name, tensor)
        for module in model.modules()
        for table in (parameter_table(module), buffer_table(module))
        for name, tensor in table.items()
        if tensor is not None
    ]


def outline(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="meta")


@contextlib.contextmanager
def standing_in(
    slots: Iterable[Slot], make: Callable[[torch.Tensor], torch.Tensor]
) -> Iterator[dict[torch.Tensor, torch.Tensor]]:
    """Puts make(tensor) in each slot for a while, and gives these stand-ins. Ties stay."""
    before = [(slot, slot.table[slot.name]) for slot in slots]
    made: dict[torch.Tensor, torch.Tensor] = {}
    try:
        for slot, _ in before:
            tensor = slot.tensor
            made[tensor] = slot.put(made[tensor] if tensor in made else make(tensor))
        yield made
    finally:
        made.clear()
        for slot, tensor in before:
            slot.table[slot.name] = tensor
