"""A unit's parameters, pointed at their values while it is whole and at a placeholder otherwise."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ._parameters import GuardedParameter, Presence, ShardedParameter, raw_data, unguarded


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
    # The parameter's version when it last agreed with the library.
    version: int = 0


class Unit:
    def __init__(self, index: int, name: str) -> None:
        self.index = index
        self.presence = Presence(name)
        self.slots: list[Slot] = []
        self.resident = True

    def count(self, entries: int = 0, holds: int = 0) -> None:
        """Follows the library's entries and gathers: call it after they start, before they end."""
        presence = self.presence
        before = (presence.whole, presence.holds > 0)
        presence.entries += entries
        presence.holds += holds
        if not self.resident and before != (presence.whole, presence.holds > 0):
            self._repoint()

    def edited(self) -> list[Slot]:
        """The parameters that were changed in place since they last agreed with the library."""
        with unguarded():
            return [slot for slot in self.slots if slot.parameter._version != slot.version]

    def accept_versions(self) -> None:
        with unguarded():
            for slot in self.slots:
                slot.version = slot.parameter._version

    def _repoint(self) -> None:
        whole, held = self.presence.whole, self.presence.holds > 0
        with unguarded():
            for slot in self.slots:
                buffer, values = slot.parameter._tag.buffer, slot.placeholder
                if buffer is None or values is None:
                    continue
                if whole:
                    values = buffer.view(slot.tensor, slot.offset_bytes, values)
                raw_data.__set__(slot.parameter, values)
                # Held weights are plain tensors, and what the caller keeps of them stays valid.
                slot.parameter.__class__ = ShardedParameter if held else GuardedParameter
                buffer.escaped |= held
