"""Makes units whole and releases them, in the library and in the model together.

A unit is whole for one of three reasons. A pass has *entered* it. The caller *holds* it, as inside
gathered(). Or code outside it has *borrowed* some of its weights.

The library gathers before the parameters point at its memory, and releases after they have stopped.
So wherever Ctrl-C arrives, no parameter is left pointing at memory that is gone.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import torch

import shardwire as sw

from ._backend import Backend
from ._memory import GatherMemory
from ._private import outside_func_transforms, unguarded, version_of
from ._unit import Member, Unit


class Gatherer:
    def __init__(
        self, library: sw.Optimizer, backend: Backend, memory: GatherMemory, units: list[Unit]
    ) -> None:
        self._library = library
        self._partition = library.partition
        self._backend = backend
        self._memory = memory
        self._units = units
        self._entered: set[Unit] = set()
        self._borrowed: list[Unit] = []
        # The units whose parameters may not yet follow their presence.
        self._changing: Sequence[Unit] = ()
        # The units of each open gathered(write=True), by the id of their list.
        self.writing: dict[int, list[Unit]] = {}
        # Counts the times that something other than an edit has set weights.
        self.revision = 0

    def enter(self, unit: Unit, recompute: bool) -> None:
        """Collective."""
        if self._borrowed:
            self.give_back()
        if unit.exposed:
            self._refuse_lost_edits([unit])
        enter = self._library.begin_recompute if recompute else self._library.enter
        enter(unit.index, self._backend.stream())
        self._entered.add(unit)
        self._count([unit], entries=1)

    def leave(self, units: list[Unit], recompute: bool) -> None:
        try:
            self._keep_edits(u for u in units if not u.presence.holds)
        finally:
            # Every parameter lets go first: a failing library may still take its memory back.
            self._count(units, entries=-1)
        leave = self._library.end_recompute if recompute else self._library.leave
        for unit in units:
            leave(unit.index, self._backend.stream())

    def leave_all(self) -> None:
        """For a pass that is about to end, which leaves the units in the library."""
        self.finish_change()
        entered = [unit for unit in self._entered if unit.presence.entries]
        try:
            self._keep_edits(unit for unit in entered if not unit.presence.holds)
        finally:
            for unit in entered:
                unit.presence.watch = None
                self._count([unit], entries=-unit.presence.entries)
            self._entered.clear()
        self.give_back()

    def hold(self, units: list[Unit]) -> None:
        """Makes units whole until they are released. Collective."""
        self.give_back()
        self._refuse_lost_edits(units)
        self._partition.gather(_indices(units), self._backend.stream())
        self._count(units, holds=1)

    def release(self, units: list[Unit]) -> None:
        if not units:
            return
        try:
            # Plain tensors can be edited in ways that nothing counts.
            self._keep([unit for unit in units if unit.presence.holds == 1 and not unit.resident])
        finally:
            self._count(units, holds=-1)
        self._partition.release(_indices(units), self._backend.stream())
        self._memory.drop_spares()

    def commit(self, units: list[Unit]) -> None:
        """Makes rank 0's copy of held units the value everywhere. Collective."""
        _recall(member for unit in units for member in unit.members)
        self._partition.commit(_indices(units), 0, self._backend.stream())
        self.revision += 1

    def borrow(self, members: list[Member]) -> list[torch.Tensor]:
        """Gives the members their values until give_back(). Collective, unless they have them."""
        units = [self._units[index] for index in sorted({member.unit for member in members})]
        if not set(units) <= set(self._borrowed):
            self.give_back()
            self._refuse_lost_edits(units)
            self._partition.gather(_indices(units), self._backend.stream())
            self._borrowed = units
        with outside_func_transforms():
            return [self._units[member.unit].lend(member) for member in members]

    def give_back(self) -> None:
        units = self._borrowed
        if not units:
            return
        try:
            self._keep_edits(unit for unit in units if not unit.presence.whole)
        finally:
            self._count(units)
            self._borrowed = []
        self._partition.release(_indices(units), self._backend.stream())

    def catch_up(self) -> None:
        """Puts all that the parameters show where the library reads it. Collective."""
        self.give_back()
        self._refuse_lost_edits(self._units)
        whole = (unit for unit in self._units if unit.resident or unit.presence.whole)
        _recall(member for unit in whole for member in unit.members)
        for units in self.writing.values():
            self.commit(units)

    def weights_changed(self, members: Iterable[Member]) -> None:
        """Has autograd refuse graphs that saved the old values, as after any change in place."""
        self.revision += 1
        with unguarded():
            for member in members:
                member.version = None
                torch.autograd.graph.increment_version(member.parameter)
                member.version = version_of(member.parameter)

    def finish_change(self) -> None:
        for unit in self._changing:
            if not unit.resident:
                with outside_func_transforms():
                    unit.show()
        self._changing = ()

    def _count(self, units: list[Unit], entries: int = 0, holds: int = 0) -> None:
        if self._changing:
            self.finish_change()
        self._changing = units
        for unit in units:
            unit.presence.entries += entries
            unit.presence.holds += holds
        self.finish_change()

    def _keep_edits(self, units: Iterable[Unit]) -> None:
        self._keep([unit for unit in units if not unit.resident and _seems_edited(unit)])

    def _keep(self, units: list[Unit]) -> None:
        """Copies this rank's shards from the whole weights. The library compares ranks later."""
        if not units:
            return
        for unit in units:
            _recall(m for m in unit.transient if unit.presence.whole or m.saved is m.values())
        self._partition.keep(_indices(units), self._backend.stream())
        for unit in units:
            unit.accept_versions()

    def _refuse_lost_edits(self, units: Iterable[Unit]) -> None:
        lost = []
        for unit in units:
            if unit.exposed and not unit.presence.whole and (edited := unit.edited()):
                lost += [m for m in edited if m.version is not None and not m.parameter._tag.parted]
                unit.accept_versions()
        if lost:
            raise RuntimeError(
                f"{lost[0].names[0]!r} was edited after it was released, through a view or a state"
                " dict that was kept, so the edit did not reach the model. Edit it inside `with"
                " shardwire.torch.gathered(model, write=True):`, or clone() what you keep"
            )


def _indices(units: list[Unit]) -> list[int]:
    return [unit.index for unit in units]


def _seems_edited(unit: Unit) -> bool:
    return bool(unit.edited()) or any(part.changed_since_escape() for part in unit.parts)


def _recall(members: Iterable[Member]) -> None:
    with unguarded(), outside_func_transforms():
        for member in members:
            member.recall()
