"""A unit's parameters, pointed at their values while it is whole and at a placeholder otherwise."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ._guards import GuardedParameter, ReleasedParameter, ReleasedView, WeightView
from ._memory import Buffer
from ._parameters import Presence, ShardedParameter, raw_data, unguarded


@dataclass(eq=False)
class Slot:
    """One of the library's tensors."""

    tensor: int
    parameter: ShardedParameter
    names: list[str]
    trained: bool
    unit: int
    offset_bytes: int
    # None where the unit is resident.
    placeholder: torch.Tensor | None
    # Where the library keeps the values, if the unit is resident.
    address: int | None
    # The parameter's version when it last agreed with the library.
    version: int
    # Takes the placeholder's part while a graph that was built in gathered() may need the values.
    saved: torch.Tensor | None = None


class Unit:
    def __init__(self, index: int, name: str) -> None:
        self.index = index
        self.presence = Presence(name)
        self.slots: list[Slot] = []
        # The memory that comes and goes.
        self.buffers: set[Buffer] = set()

    @property
    def resident(self) -> bool:
        return not self.buffers

    def count(self, entries: int = 0, holds: int = 0) -> None:
        """Follows the library's entries and gathers: call it after they start, before they end."""
        presence = self.presence
        before = (presence.whole, presence.holds > 0)
        presence.entries += entries
        presence.holds += holds
        if self.buffers and before != (presence.whole, presence.holds > 0):
            self._repoint(was_held=before[1])

    def edited(self) -> list[Slot]:
        """The parameters that were changed in place since they last agreed with the library."""
        with unguarded():
            return [slot for slot in self.slots if slot.parameter._version != slot.version]

    def accept_versions(self) -> None:
        with unguarded():
            for slot in self.slots:
                slot.version = slot.parameter._version

    def _repoint(self, was_held: bool) -> None:
        whole, held = self.presence.whole, self.presence.holds > 0
        # Held weights are plain tensors, and what the caller keeps of them stays valid.
        kind = ShardedParameter if held else GuardedParameter if whole else ReleasedParameter
        with unguarded():
            for memory in self.buffers:
                memory.escaped |= held
                for alias in memory.restore_aliases() if whole else memory.park_aliases():
                    alias.__class__ = WeightView if whole else ReleasedView
            for slot in self.slots:
                buffer, values = slot.parameter._tag.buffer, slot.placeholder
                if buffer is None or values is None:
                    continue
                if was_held or slot.saved is not None:
                    _save_for_graphs(slot, was_held)
                if whole:
                    values = buffer.view(slot.tensor, slot.offset_bytes, values)
                elif slot.saved is not None:
                    values = slot.saved
                raw_data.__set__(slot.parameter, values)
                slot.parameter.__class__ = kind


def _save_for_graphs(slot: Slot, was_held: bool) -> None:
    """No hook gathers for a node that read a held weight, so the values stay while it lives."""
    parameter = slot.parameter
    # The Python object is one owner, and the node that accumulates its gradient another.
    if parameter._use_count() <= 1 + parameter.requires_grad:  # type: ignore[attr-defined]
        slot.saved = None
    elif was_held:
        slot.saved = raw_data.__get__(parameter)
