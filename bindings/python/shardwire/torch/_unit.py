"""A unit's parameters, pointed at their values while it is whole and at a placeholder otherwise."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from ._guards import GuardedParameter, ReleasedParameter, ReleasedView, WeightView
from ._memory import Part
from ._parameters import Presence, ShardedParameter, require_like
from ._private import owner_count, raw_data, unguarded, version_of


@dataclass(eq=False)
class Member:
    """One of the library's tensors, and the parameter that stands for it."""

    tensor: int
    parameter: ShardedParameter
    names: list[str]
    trained: bool
    unit: int
    # None where the values are resident, as an empty tensor's always are.
    part: Part | None
    offset_bytes: int
    # What the parameter points at while its unit is not gathered: the values, or a placeholder.
    resting: torch.Tensor
    # PyTorch's count of its edits when the library last had them all. None while that changes.
    version: int | None
    # Takes the placeholder's part while a graph that no hook gathers for may need the values.
    saved: torch.Tensor | None = None

    def values(self) -> torch.Tensor:
        """The library's memory for it, which must be whole."""
        if self.part is None:
            return self.resting
        return self.part.view(self.tensor, self.offset_bytes, self.resting)

    def recall(self) -> None:
        """Points a whole parameter back at the library's memory, with the values that it shows.

        set_(), share_memory() and cuDNN's flatten_parameters() give it memory of its own. Use it
        under `unguarded`.
        """
        parameter, values = self.parameter, self.values()
        if parameter.data_ptr() != values.data_ptr() or not parameter.is_contiguous():
            require_like(values, parameter, self.names[0])
            values.copy_(raw_data.__get__(parameter).clone())
            raw_data.__set__(parameter, values)


class Unit:
    def __init__(self, index: int, name: str) -> None:
        self.index = index
        self.presence = Presence(name)
        self.members: list[Member] = []
        # The members whose memory comes and goes, and that memory.
        self.transient: list[Member] = []
        self.parts: set[Part] = set()
        # The caller has had its weights as plain tensors, and may have kept aliases of them.
        self.exposed = False
        # The class of the transient parameters. None while it changes.
        self._shown: type[ShardedParameter] | None = ReleasedParameter

    @property
    def resident(self) -> bool:
        return not self.parts

    def add(self, member: Member) -> None:
        self.members.append(member)
        if member.part is not None:
            self.transient.append(member)
            self.parts.add(member.part)

    def show(self) -> None:
        """Has the parameters follow `presence`. After Ctrl-C, a second call finishes the first."""
        whole, held = self.presence.whole, self.presence.holds > 0
        # Held weights are plain tensors, and what the caller keeps of them stays valid.
        kind = ShardedParameter if held else GuardedParameter if whole else ReleasedParameter
        if kind is self._shown:
            return
        was_held, self._shown = self._shown is ShardedParameter, None
        self.exposed |= held
        with unguarded():
            for part in self.parts:
                part.escaped |= held
                for alias in part.restore_aliases() if whole else part.park_aliases():
                    alias.__class__ = WeightView if whole else ReleasedView
            for member in self.transient:
                if was_held:
                    member.saved = member.values()
                if member.saved is not None:
                    _forget_unless_in_a_graph(member)
                unused = member.resting if member.saved is None else member.saved
                raw_data.__set__(member.parameter, member.values() if whole else unused)
                member.parameter.__class__ = kind
        self._shown = kind

    def lend(self, member: Member) -> torch.Tensor:
        """Points one parameter at its values, which the library must hold, until show()."""
        assert member.part is not None
        self.exposed = member.part.escaped = True
        if not self.presence.whole and member.saved is not member.values():
            self._shown = None
            with unguarded():
                raw_data.__set__(member.parameter, member.values())
            member.saved = member.values()
        return member.values()

    def edited(self) -> list[Member]:
        """The transient members that were changed in place since accept_versions()."""
        with unguarded():
            return [m for m in self.transient if version_of(m.parameter) != m.version]

    def accept_versions(self) -> None:
        with unguarded():
            for member in self.transient:
                member.version = version_of(member.parameter)


def _forget_unless_in_a_graph(member: Member) -> None:
    # The Python object is one owner, and the node that accumulates its gradient another.
    if owner_count(member.parameter) <= 1 + member.parameter.requires_grad:
        member.saved = None
