"""A unit's parameters, pointed at their values while it is whole and at a placeholder otherwise."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from dataclasses import dataclass

import torch

from ._aliases import Exposure, Leftover, Leftovers
from ._guards import GuardedParameter, Outline, ReleasedParameter, ReleasedView, WeightView
from ._memory import Part
from ._parameters import Presence, ShardedParameter, require_like, tie_refusal
from ._private import (
    in_func_transform,
    outside_func_transforms,
    owner_count,
    point_at,
    raw_data,
    revive,
    unguarded,
    version_of,
)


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
    # The resident values, or the placeholder that stands in while the unit is not gathered.
    resting: torch.Tensor
    # PyTorch's count of its edits when it was entered, or when the library last had them all.
    version: int = 0
    # Takes the placeholder's part while a graph that no hook gathers for may need the values.
    saved: torch.Tensor | None = None
    # Set while the caller may have the values as plain tensors.
    exposure: Exposure | None = None

    def __post_init__(self) -> None:
        # torch.utils.swap_tensors() would put another tensor in its place, but refuses with this.
        self._pin = weakref.ref(self.parameter)
        self.shape, self.device = self.resting.shape, self.resting.device

    def values(self) -> torch.Tensor:
        """The library's memory for it, which must be whole."""
        if self.part is None:
            return self.resting
        return self.part.view(self.tensor, self.offset_bytes, self.resting)

    # Use the methods below under `unguarded`.

    def expose(self) -> None:
        """Points the parameter and its outlines at plain values."""
        if self.exposure is None:
            exposure = Exposure(self.values(), self.names[0])
            raw_data.__set__(self.parameter, exposure.tensor)
            self.exposure = exposure
        for alias in self._detached():
            if isinstance(alias, Outline):
                raw_data.__set__(alias, raw_data.__get__(self.parameter))
                alias.__class__ = torch.Tensor  # type: ignore[assignment]

    def strayed(self) -> bool:
        """Whether the whole parameter has left the library's memory.

        Assigning to .data does that, as do set_() and cuDNN's flatten_parameters().
        """
        parameter = self.parameter
        return parameter.data_ptr() != self.values().data_ptr() or not parameter.is_contiguous()

    def part_from_aliases(self) -> None:
        """Leaves the old values with the tensors that still lie in the library's memory."""
        if self.exposure is not None:
            if self.exposure.tensor.data_ptr() == self.values().data_ptr():
                self.exposure.move_aliases(self._detached())
            self.exposure.end()
        for view in self.part.aliases() if self.part is not None else ():
            if getattr(view, "_tag", None) is self.parameter._tag:
                raw_data.__set__(view, view.clone())
                view.__class__ = torch.Tensor

    def take_back(self) -> None:
        """Points the parameter at the library's memory again, with the values that it shows."""
        parameter, values, name = self.parameter, self.values(), self.names[0]
        require_like(values, parameter, name)
        if (other := Exposure.name_under(parameter)) is not None:
            raise tie_refusal(name, other)
        values.copy_(raw_data.__get__(parameter).clone())
        if self.exposure is not None:
            self.exposure = Exposure(values, name)
        raw_data.__set__(parameter, values if self.exposure is None else self.exposure.tensor)

    def _detached(self) -> list[torch.Tensor]:
        aliases = self.parameter._tag.detached.alive()
        for alias in aliases:
            revive(alias)
        return aliases


def recall(members: Iterable[Member]) -> None:
    """Puts what whole parameters show into the library's memory."""
    with unguarded(), outside_func_transforms():
        strayed = [member for member in members if member.strayed()]
        # Two of them may have exchanged their memory.
        for member in strayed:
            member.part_from_aliases()
        for member in strayed:
            member.take_back()


class Unit:
    def __init__(self, index: int, name: str, leftovers: Leftovers) -> None:
        self.index = index
        self._leftovers = leftovers
        self.presence = Presence(name)
        self.is_end = False
        self.members: list[Member] = []
        # The members whose memory comes and goes, and that memory.
        self.transient: list[Member] = []
        self.parts: list[Part] = []
        # The class of the transient parameters. None while it changes.
        self._shown: type[ShardedParameter] | None = ReleasedParameter

    @property
    def resident(self) -> bool:
        return not self.parts

    def add(self, member: Member) -> None:
        self.members.append(member)
        if member.part is not None:
            self.transient.append(member)
            if member.part not in self.parts:
                self.parts.append(member.part)

    def show(self) -> None:
        """Has the parameters follow `presence`. After Ctrl-C, a second call finishes the first."""
        held = bool(self.presence.holds)
        whole = held or self.presence.entries > 0
        # Held weights are plain tensors, and what the caller keeps of them stays valid.
        kind = ShardedParameter if held else GuardedParameter if whole else ReleasedParameter
        if kind is self._shown or not self.parts:
            return
        if in_func_transform():  # Asking costs less than stepping outside.
            with outside_func_transforms():
                self._show(kind, whole, held)
        else:
            self._show(kind, whole, held)

    def _show(self, kind: type[ShardedParameter], whole: bool, held: bool) -> None:
        self._shown = None
        with unguarded():
            for part in self.parts:
                if held:
                    part.escaped = True
                if part.involved:
                    for alias in part.restore_aliases() if whole else part.park_aliases():
                        alias.__class__ = WeightView if whole else ReleasedView
            for member in self.transient:
                parameter = member.parameter
                if held:
                    member.expose()
                elif member.exposure is None and member.saved is None:
                    point_at(parameter, member.values() if whole else member.resting)
                else:
                    self._withdraw(member, whole)
                if whole:  # Kept aliases count their edits on it, but those were dealt with.
                    member.version = version_of(parameter)
                parameter.__class__ = kind
        self._shown = kind

    def lend(self, member: Member) -> None:
        """Points one parameter at its values, which the library must hold, until show()."""
        assert member.part is not None
        member.part.escaped = True
        self._shown = None
        with unguarded():
            member.expose()

    def _withdraw(self, member: Member, whole: bool) -> None:
        """Ends the member's exposure, and points it at guarded values or at none."""
        exposure = member.exposure
        if exposure is not None:
            member.saved = member.values()
        if member.saved is not None:
            _forget_unless_in_a_graph(member)
        unused = member.resting if member.saved is None else member.saved
        raw_data.__set__(member.parameter, member.values() if whole else unused)
        if exposure is not None:
            exposure.end()
            if exposure.aliased and member.part is not None:
                leftover = Leftover(exposure, self.index)
                member.part.leftovers.append(leftover)
                self._leftovers.add(leftover)
            member.exposure = None

    def edited(self) -> bool:
        """Whether the entered unit has changed since the library last had all its edits."""
        with unguarded():
            counted = [m for m in self.transient if version_of(m.parameter) != m.version]
        if not (watched := [part for part in self.parts if part.involved and part.watched]):
            return bool(counted)
        recall(self.transient)
        with outside_func_transforms():
            if any(m.part not in watched for m in counted) or any(p.changed() for p in watched):
                return True
        self.accept_versions()
        return False

    def accept_versions(self) -> None:
        with unguarded():
            for member in self.transient:
                member.version = version_of(member.parameter)


def _forget_unless_in_a_graph(member: Member) -> None:
    # The Python object is one owner, and the node that accumulates its gradient another.
    if owner_count(member.parameter) <= 1 + member.parameter.requires_grad:
        member.saved = None
