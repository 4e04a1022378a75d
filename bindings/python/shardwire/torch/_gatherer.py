"""Makes units whole and releases them, in the library and in the model together.

A unit is whole for one of three reasons. A pass has *entered* it. The caller *holds* it, as inside
gathered(). Or code outside it has *borrowed* some of its weights.

The library gathers before the parameters point at its memory, and releases after they have stopped.
So wherever Ctrl-C arrives, no parameter is left pointing at memory that is gone.
"""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

import shardwire as sw

from ._aliases import Leftovers, fold_bits
from ._backend import Backend
from ._memory import GatherMemory
from ._private import outside_func_transforms, unguarded, version_of
from ._unit import Member, Unit, recall
from ._weak import WeakList


@dataclass(eq=False)
class Hold:
    units: list[Unit]
    # Rank 0's edits are to reach every rank.
    writes: bool = False


class _OnThisThread(threading.local):
    def __init__(self) -> None:
        # Those that have begun a pass.
        self.gatherers = WeakList["Gatherer"]()


_on_this_thread = _OnThisThread()


class Gatherer:
    """The library holds a unit for it once, however many holds and borrowers the unit has."""

    def __init__(
        self, library: sw.Optimizer, backend: Backend, memory: GatherMemory, names: list[str]
    ) -> None:
        self._library = library
        self._partition = library.partition
        self._backend = backend
        self._memory = memory
        self.leftovers = Leftovers()
        self.units = [Unit(index, name, self.leftovers) for index, name in enumerate(names)]
        self._entered: set[Unit] = set()
        self._holds: dict[Hold, None] = {}
        # The units that may have been gathered for a borrower, and whether it has had them.
        self._borrowed: list[Unit] = []
        self._lent = False
        # For each member that it has had: PyTorch's count of edits, and the bits, at that time.
        self._as_lent: dict[Member, tuple[int, torch.Tensor]] = {}
        # Inside a pass, borrowed units are entered instead of held, which a rank may do alone.
        self._entered_for_loan: list[Unit] | None = None
        # The units whose parameters may not yet follow their presence.
        self._changing: Sequence[Unit] = ()
        # Counts the times that something other than an edit has set weights.
        self.overwrites = 0

    def begin_pass(self, kind: str, sync: str = "default") -> None:
        self.give_back()  # A rank that only takes part in this pass has borrowed nothing.
        if any(not (unit.resident or unit.presence.holds) for unit in self.units):
            self._let_other_models_catch_up()
        self._library.begin_pass(kind, self._backend.stream(), sync=sync)

    def join_pass(self) -> None:
        """Takes part in what other ranks need of the pass so far, if one is under way."""
        with contextlib.suppress(sw.Error):  # The model's own next call reports it.
            if self._library.phase.kind is not None:
                self._partition.join(self._backend.stream())

    def enter(self, unit: Unit, recompute: bool) -> None:
        if self._borrowed:
            self.give_back()
        enter = self._library.begin_recompute if recompute else self._library.enter
        enter(unit.index, self._backend.stream())
        self._entered.add(unit)
        self._count((unit,), 1)

    def leave(self, units: Sequence[Unit], recompute: bool) -> None:
        leave = self._library.end_recompute if recompute else self._library.leave
        try:
            self._write_back_edits(units)
        finally:
            # Every parameter lets go first: a failing library may still take its memory back.
            self._count(units, -1)
        for unit in units:
            leave(unit.index, self._backend.stream())

    def leave_all(self) -> None:
        """For a pass that is about to end, which leaves the units in the library."""
        self.finish_change()
        entered = [unit for unit in self._entered if unit.presence.entries]
        try:
            self._write_back_edits(entered)
        finally:
            for unit in entered:
                unit.presence.watch = None
                self._count([unit], -unit.presence.entries)
            self._entered.clear()
        self.give_back()

    def watch(self, member: Member) -> None:
        """Takes a snapshot of an entered member's part, before something that may edit it."""
        if member.part is not None and not member.part.watched:
            self._write_back_edits([self.units[member.unit]])
            with outside_func_transforms():
                member.part.watch()

    @contextlib.contextmanager
    def holding(self, hold: Hold) -> Iterator[None]:
        try:
            try:
                self.hold(hold)
                yield
            finally:
                self.release(hold)
        except KeyboardInterrupt:
            with contextlib.suppress(sw.Error):
                self.release(hold)  # Ctrl-C may have cut the first release short.
            raise

    def hold(self, hold: Hold) -> None:
        """Makes units whole until they are released. Collective."""
        self.give_back()
        if self.leftovers.grown:
            self.check_leftovers()
        self._holds[hold] = None
        self._gather(hold.units)
        self._change(hold.units)
        for unit in hold.units:
            unit.presence.holds.add(hold)
        self.finish_change()

    def release(self, hold: Hold) -> None:
        """It can be run again, and after a hold() that was cut short."""
        if hold not in self._holds:
            return
        try:
            self.give_back()
            self.finish_change()
            # Plain tensors can be edited in ways that nothing counts.
            self._write_back([u for u in hold.units if u.presence.holds == {hold}])
        except Exception:
            self._end_hold(hold)
            raise
        self._end_hold(hold)

    def commit(self, units: list[Unit]) -> None:
        """Makes rank 0's copy of held units the value everywhere. Collective."""
        recall(member for unit in units for member in unit.members)
        self._partition.commit(_indices(units), 0, self._backend.stream())
        self.overwrites += 1
        _accept(units)

    def borrow(self, members: list[Member]) -> None:
        """Gives the members their values until give_back(). Collective, between passes."""
        units = [self.units[index] for index in sorted({member.unit for member in members})]
        if not (self._lent and set(units) <= set(self._borrowed)):
            self.give_back()
            if self.leftovers.grown:
                self.check_leftovers()
            self._borrowed = units
            if self._library.phase.kind is None:
                for unit in units:  # A rank that waits takes part in the gather of one at a time.
                    self._gather([unit])
            else:
                self._enter_for_loan(units)
            self._lent = True
        with outside_func_transforms():
            for member in members:
                if member not in self._as_lent:
                    self._as_lent[member] = _condition(member)
                self.units[member.unit].lend(member)

    def give_back(self) -> None:
        if not self._borrowed:
            return
        try:
            if self._lent:
                self._write_back(self._edited_loans())
        except Exception:
            self._end_loan()
            raise
        self._end_loan()

    def catch_up(self) -> None:
        """Puts all that the parameters show where the library reads it. Collective."""
        self.give_back()
        self.check_leftovers()
        whole = (unit for unit in self.units if unit.resident or unit.presence.whole)
        recall(member for unit in whole for member in unit.members)
        for hold in self._holds:
            if hold.writes:
                self.commit(hold.units)

    def check_leftovers(self) -> None:
        def write_back(index: int) -> None:
            stream = self._backend.stream()
            with self._partition.gathered([index], stream):  # It is present, so nothing is sent.
                self._partition.write_back([index], stream)

        with outside_func_transforms():
            self.leftovers.check(write_back)

    def weights_changed(self, members: Collection[Member]) -> None:
        """Has autograd refuse graphs that saved the old values, as after any change in place."""
        self.overwrites += 1
        if self.leftovers:
            _accept(self.units)
            self.leftovers.outdate({member.names[0] for member in members})
        with unguarded():
            for member in members:
                torch.autograd.graph.increment_version(member.parameter)

    def finish_change(self) -> None:
        for unit in self._changing:
            unit.show()
        self._changing = ()

    def _let_other_models_catch_up(self) -> None:
        """This pass may block, while a rank still needs this one for units that it has skipped."""
        gatherers = _on_this_thread.gatherers.alive()
        for other in gatherers:
            other.join_pass()
        if self not in gatherers:
            _on_this_thread.gatherers.add(self)

    def _change(self, units: list[Unit]) -> None:
        if self._changing:
            self.finish_change()
        self._changing = units

    def _count(self, units: Sequence[Unit], entries: int) -> None:
        if self._changing:
            self.finish_change()
        self._changing = units
        for unit in units:
            unit.presence.entries += entries
        for unit in units:
            unit.show()
        self._changing = ()

    def _gather(self, units: list[Unit]) -> None:
        self._write_back_edits([unit for unit in units if unit.presence.entries])
        absent = [unit.index for unit in units if not unit.presence.holds]
        self._partition.gather(absent, self._backend.stream())

    def _edited_loans(self) -> list[Unit]:
        """A rank that only read a weight must not differ from one that never borrowed it."""
        edited = set()
        with outside_func_transforms():
            recall(member for member in self._as_lent if member.exposure)
            for member, (version, bits) in self._as_lent.items():
                version_now, bits_now = _condition(member)
                if version_now != version or not bits_now.equal(bits):
                    edited.add(member.unit)
        return [u for u in self._borrowed if u.index in edited and not u.presence.holds]

    def _enter_for_loan(self, units: list[Unit]) -> None:
        self._write_back_edits([unit for unit in units if unit.presence.entries])
        self._entered_for_loan = []
        for unit in units:
            self._library.begin_recompute(unit.index, self._backend.stream())
            self._entered_for_loan.append(unit)

    def _release_unheld(self, units: list[Unit]) -> None:
        self.finish_change()
        try:
            unheld = [unit.index for unit in units if not unit.presence.holds]
            self._partition.release(unheld, self._backend.stream())
        except sw.Error as error:
            # Ctrl-C came before the gather, or after an earlier release.
            if error.status != sw.Status.STATE:
                raise

    def _end_hold(self, hold: Hold) -> None:
        hold.writes = False
        self._change(hold.units)
        for unit in hold.units:
            unit.presence.holds.discard(hold)
        self._release_unheld(hold.units)
        self._memory.drop_spares()
        del self._holds[hold]

    def _end_loan(self) -> None:
        self._change(self._borrowed)
        self._lent, self._as_lent = False, {}
        if (entered := self._entered_for_loan) is None:
            for unit in self._borrowed:
                self._release_unheld([unit])
        self.finish_change()
        while entered:
            self._library.end_recompute(entered.pop().index, self._backend.stream())
        self._borrowed, self._entered_for_loan = [], None

    def _write_back_edits(self, entered: Sequence[Unit]) -> None:
        if edited := [u for u in entered if u.parts and not u.presence.holds and u.edited()]:
            self._write_back(edited)

    def _write_back(self, units: list[Unit]) -> None:
        """Copies this rank's shards from the whole weights. The library compares ranks later."""
        if units := [unit for unit in units if not unit.resident]:
            recall(m for u in units for m in u.transient if u.presence.whole or m.exposure)
            self._partition.write_back(_indices(units), self._backend.stream())
            _accept(units)


def _condition(member: Member) -> tuple[int, torch.Tensor]:
    with unguarded():
        return version_of(member.parameter), fold_bits(member.values())


def _indices(units: list[Unit]) -> list[int]:
    return [unit.index for unit in units]


def _accept(units: list[Unit]) -> None:
    with outside_func_transforms():
        for unit in units:
            unit.accept_versions()
            for part in unit.parts:
                part.accept()
