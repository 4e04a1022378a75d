"""Turns module calls and autograd's progress into the library's passes, entries and exits."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

import shardwire as sw

from ._calls import Call, after_this_backward, in_backward, running_calls
from ._core import Core
from ._unit import Unit


@dataclass
class _Frame:
    """A module that is running. One that needs no more units than are entered has no call."""

    module_id: int
    call: Call | None = None
    # The units entered so far, each with the watch that this call's replaced.
    entered: list[tuple[Unit, Callable[[torch.Tensor], None] | None]] = field(default_factory=list)


class Passes:
    """A forward pass is an outermost module call. A backward pass is an outermost autograd run.

    Activation checkpointing calls modules during backward. Such a recomputation enters its units in
    the prefetcher alone, since the reducer pairs each use in forward with one exit in backward.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._clock = itertools.count()
        self._kind: str | None = None
        self._frames: list[_Frame] = []
        # A forward pass that called backward, and goes on afterwards.
        self._interrupted: tuple[str, list[_Frame]] | None = None
        self._open: list[tuple[Call, list[Unit]]] = []
        # Recomputed units stay entered until another is, since their backward usually comes next.
        self._lingering: list[Unit] = []
        # Autograd drops the callback that would end the pass when backward fails.
        self._ending: Callable[[], object] = lambda: None
        self._builds_graph = False
        self._held_for_graph: list[Unit] = []

    @property
    def running(self) -> bool:
        return self._kind is not None

    def recover(self) -> None:
        """Ends a pass that Ctrl-C, or an exception in backward, has cut short."""
        if self._kind == "backward" and not (in_backward() and self._ending()):
            self._end_backward()
        if self._frames and not running_calls(self._frames[0].module_id):
            self._unwind()

    def begin_call(
        self, module: nn.Module, own: Unit | None, borrowed: list[Unit], inputs: list[torch.Tensor]
    ) -> None:
        recomputed = in_backward()
        if recomputed:
            self._begin_backward()
        elif self._kind == "backward":
            self._end_backward()
        again = self._frames and self._frames[0].module_id == id(module)
        if again and running_calls(id(module)) == 1:
            self._unwind()  # Ctrl-C ended its last call, and that runs no hooks.
        frame = _Frame(id(module))
        self._frames.append(frame)
        if self._kind is None:
            self._begin("forward" if torch.is_grad_enabled() else "evaluate")
        units = [unit for unit in borrowed if not self._in_use(unit)]
        if own is not None:
            units.append(own)
        if not units:
            return
        parent = next((outer.call for outer in reversed(self._frames) if outer.call), None)
        frame.call = call = Call(self, units, parent, next(self._clock), inputs)
        for unit in units:
            if not (recomputed and (unit.resident or self._in_use(unit))):
                self._enter(unit, counted=not recomputed)
                frame.entered.append((unit, unit.presence.watch))
                unit.presence.watch = call.watch

    def current_call(self, module: nn.Module) -> Call | None:
        frame = self._frames[-1] if self._frames else None
        return frame.call if frame is not None and frame.module_id == id(module) else None

    def end_call(self, module: nn.Module) -> None:
        # The frame is missing if an earlier hook raised. Those above it were interrupted.
        for depth in reversed(range(len(self._frames))):
            if self._frames[depth].module_id == id(module):
                self._unwind(depth)
                return

    def enter_backward(self, call: Call) -> None:
        self._begin_backward()
        if call.open:
            self._core.backend.reading_stream()  # Each node runs on the stream of its forward.
            return
        if call.parent is not None:
            self.enter_backward(call.parent)
        elif call.recomputed:
            # Reentrant checkpointing runs a backward of its own, whose inputs are leaves.
            after_this_backward(lambda: self.leave_backward(call.start))
        self.leave_backward(call.end)
        entered: list[Unit] = []
        self._open.append((call, entered))
        call.open = True
        for unit in call.units:
            self._enter(unit, counted=True)
            entered.append(unit)
            if torch.is_grad_enabled():
                self._hold_for_graph(unit)

    def leave_backward(self, since: float) -> None:
        """Leaves the calls that started at or after a time."""
        while self._open and self._open[-1][0].start >= since:
            call, entered = self._open.pop()
            call.open = False
            self._leave(entered[::-1], counted=True)

    def add_gradient(self, tensor: int, gradient: torch.Tensor) -> None:
        self._begin_backward()
        self._core.add_gradient(tensor, gradient)

    def release_graph_holds(self) -> None:
        held, self._held_for_graph = self._held_for_graph, []
        self._core.release(held)

    def _in_use(self, unit: Unit) -> bool:
        return unit.presence.entries > self._lingering.count(unit)

    def _begin(self, kind: str) -> None:
        _advised(kind, self._core.begin_pass, kind)
        self._kind = kind

    def _end(self) -> None:
        kind, self._kind = self._kind, None
        if kind is not None:
            _advised(kind, self._core.end_pass)

    def _enter(self, unit: Unit, counted: bool) -> None:
        core = self._core
        if self._lingering:
            others = [other for other in self._lingering if other is not unit]
            self._lingering = [other for other in self._lingering if other is unit]
            self._leave(others, counted=False)
        enter = (core.library if counted else core.partition).enter
        _advised(self._kind, enter, unit.index, core.stream())
        unit.count(entries=1)
        if self._lingering:
            self._leave_lingering()

    def _leave(self, units: list[Unit], counted: bool) -> None:
        core = self._core
        # Every parameter lets go first: a failing library may still take its memory back.
        for unit in units:
            unit.count(entries=-1)
        leave = (core.library if counted else core.partition).leave
        for unit in units:
            _advised(self._kind, leave, unit.index, core.stream())

    def _leave_lingering(self) -> None:
        units, self._lingering = self._lingering, []
        self._leave(units, counted=False)

    def _unwind(self, depth: int = 0) -> None:
        """Ends the calls from `depth` on, and with the outermost, a forward pass."""
        units = []
        while len(self._frames) > depth:
            frame = self._frames.pop()
            if frame.call is not None:
                frame.call.finish(next(self._clock))
            for unit, watch in reversed(frame.entered):
                unit.presence.watch = watch
                units.append(unit)
        if self._kind == "backward":
            self._lingering += units
            return
        try:
            self._core.adopt_edits(unit for unit in units if not unit.resident)
            self._leave(units, counted=True)
        finally:
            if depth == 0:
                self._end()

    def _begin_backward(self) -> None:
        if self._kind == "backward":
            if self._ending():
                return
            self._end_backward()
        if self._kind is not None:
            self._interrupted = self._kind, self._frames
            for frame in reversed(self._frames):
                if frame.call is not None:
                    frame.call.watch_functions()
            self._leave(_entered(self._frames)[::-1], counted=True)
            self._frames = []
            self._end()
        self._begin("backward")
        self._builds_graph = False

        # A recomputation gets here before its own nested backward, so this is the outermost one.
        def ending() -> None:
            self._end_backward()

        self._ending = weakref.ref(ending)
        after_this_backward(ending)

    def _end_backward(self) -> None:
        self._unwind()
        try:
            self.leave_backward(0)
            self._leave_lingering()
        finally:
            self._end()
        if not self._builds_graph:
            self.release_graph_holds()
        if self._interrupted is not None:
            (kind, frames), self._interrupted = self._interrupted, None
            self._begin(kind)
            for unit in _entered(frames):
                self._enter(unit, counted=True)
            self._frames = frames

    def _hold_for_graph(self, unit: Unit) -> None:
        """With create_graph=True, backward makes nodes that need the weights and have no hooks."""
        self._builds_graph = True
        if not unit.resident and unit not in self._held_for_graph:
            self._core.hold([unit])
            self._held_for_graph.append(unit)


def _entered(frames: list[_Frame]) -> list[Unit]:
    return [unit for frame in frames for unit, _ in frame.entered]


def _advised(kind: str | None, call: Callable[..., object], *arguments: object) -> None:
    """Gathers run ahead, so any call of a pass may be the one to find that ranks have parted."""
    try:
        call(*arguments)
    except sw.Error as error:
        ranks_differ = (sw.Status.MISMATCH, sw.Status.PEER, sw.Status.TIMEOUT)
        if kind != "evaluate" or error.status not in ranks_differ:
            raise
        raise sw.Error(
            f"{error}. At stage 3 all ranks must run the same units as often; if they may not, as"
            " in generate(), run the model inside `with shardwire.torch.gathered(model):`",
            error.status,
        ) from None
