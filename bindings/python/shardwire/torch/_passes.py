"""Turns module calls and autograd's progress into the library's passes, entries and exits."""

from __future__ import annotations

import itertools
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import nn

import shardwire as sw

from ._backend import Backend
from ._calls import Call
from ._gatherer import Gatherer, Hold
from ._gradients import Gradients
from ._layout import ROOT
from ._private import after_this_backward, in_backward, in_func_transform, running_calls
from ._unit import Member, Unit


@dataclass
class _Frame:
    """A module that is running. One that needs no more units than are entered has no call."""

    module_id: int
    call: Call | None = None
    # The units that it has entered so far, each with the `watch` to restore when the call ends.
    entered: list[tuple[Unit, Callable[[torch.Tensor], None] | None]] = field(default_factory=list)


class _Token:
    """Autograd keeps it alive with a graph."""


class Passes:
    """A forward pass is an outermost module call. A backward pass is an outermost autograd run.

    Which pass is under way is the library's to say. This class knows what PyTorch is doing, and
    ends a pass that PyTorch has left without running the hook that would end it.
    """

    def __init__(
        self, library: sw.Optimizer, backend: Backend, gatherer: Gatherer, gradients: Gradients
    ) -> None:
        self._library = library
        self._backend = backend
        self._gatherer = gatherer
        self._gradients = gradients
        self._clock = itertools.count()
        self._frames: list[_Frame] = []
        # The kind and the frames of a forward pass that called backward, and goes on afterwards.
        self._suspended: tuple[str, list[_Frame]] | None = None
        # The calls that backward is inside, each with the units that it has entered for them.
        self._open: list[tuple[Call, list[Unit]]] = []
        # Recomputed units stay entered until another is, since their backward usually comes next.
        self._lingering: list[Unit] = []
        # The callback that is to end the backward pass. Autograd drops it when backward fails.
        self._ending: Callable[[], object] | None = None
        # It lives as long as the result of the last forward pass, until backward begins.
        self._result: Callable[[], object] | None = None
        self._builds_graph = False
        self._held_for_graph: dict[Unit, Hold] = {}
        # The one that ran the model last. Another can't tell whether a pass was cut short.
        self.thread = threading.get_ident()

    @property
    def awaits_backward(self) -> bool:
        return self._result is not None and self._result() is not None

    @property
    def in_forward(self) -> bool:
        return bool(self._frames)

    @property
    def inside_a_unit(self) -> bool:
        """Whether a unit other than the root is running its forward."""
        return any(unit.index != ROOT for unit in _entered(self._frames))

    def recover(self, starting: nn.Module | None = None) -> None:
        """Ends a pass that Ctrl-C, or an exception in backward, has cut short.

        `starting` is a module whose call is only just beginning.
        """
        self._gatherer.finish_change()
        if self._ending is not None and in_backward() and self._ending():
            return
        if self._ending is not None or not _still_run(self._frames, starting):
            self._end()
            if self._suspended is not None and _still_run(self._suspended[1], starting):
                self._resume()
            self._suspended = None

    def begin_call(
        self, module: nn.Module, own: Unit | None, enclosing: list[Unit], inputs: list[torch.Tensor]
    ) -> None:
        recomputed = in_backward()
        if recomputed:
            self._begin_backward()
        elif self._ending or not self._frames or self._frames[0].module_id == id(module):
            self.recover(module)
            if not self._frames:
                self.thread = threading.get_ident()
                self._gatherer.check_leftovers()
                self._begin("forward" if torch.is_grad_enabled() else "evaluate")
        frame = _Frame(id(module))
        self._frames.append(frame)
        units = [unit for unit in enclosing if not self._in_use(unit)]
        if own is not None:
            units.append(own)
        if not units:
            return
        parent = next((outer.call for outer in reversed(self._frames) if outer.call), None)
        frame.call = call = Call(self, units, parent, next(self._clock), inputs)
        for unit in units:
            if not (recomputed and (unit.resident or self._in_use(unit))):
                self._enter(unit, recompute=recomputed)
                frame.entered.append((unit, unit.presence.watch))
                unit.presence.watch = call.watch

    def current_call(self, module: nn.Module) -> Call | None:
        frame = self._frames[-1] if self._frames else None
        return frame.call if frame is not None and frame.module_id == id(module) else None

    def note_results(self, call: Call, results: list[torch.Tensor]) -> None:
        for result in results:
            call.watch(result)
        if len(self._frames) == 1 and self._ending is None:
            token = _Token()
            for result in results:
                if result.grad_fn is not None:
                    result.grad_fn.metadata["shardwire"] = token  # type: ignore[index]
                    self._result = weakref.ref(token)

    def end_call(self, module: nn.Module) -> None:
        # The frame is missing if an earlier hook raised. Those above it were interrupted.
        for depth in reversed(range(len(self._frames))):
            if self._frames[depth].module_id == id(module):
                self._unwind(depth)
                return

    def enter_backward(self, call: Call) -> None:
        self._begin_backward()
        if call.open:
            self._backend.reading_stream()  # Each node runs on the stream of its forward.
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
            self._enter(unit, recompute=False)
            entered.append(unit)
            if torch.is_grad_enabled():
                self._builds_graph = True
                self._hold_for_graph(unit)

    def leave_backward(self, since: float) -> None:
        """Leaves the calls that started at or after a time."""
        while self._open and self._open[-1][0].start >= since:
            call, entered = self._open[-1]
            call.open = False
            self._open.pop()
            _advised(self._gatherer.leave, entered[::-1], False)

    def add_gradient(self, member: Member, gradient: torch.Tensor) -> None:
        self._begin_backward()
        self._gradients.add(member, gradient)

    def forget_graphs(self) -> None:
        """No graph that was built so far will be differentiated."""
        self._result = None
        for hold in self._held_for_graph.values():
            self._gatherer.release(hold)
        self._held_for_graph = {}

    def _in_use(self, unit: Unit) -> bool:
        return unit.presence.entries > self._lingering.count(unit)

    def _begin(self, kind: str, sync: str = "default") -> None:
        _advised(self._library.begin_pass, kind, self._backend.stream(), sync=sync)

    def _end(self) -> None:
        """Ends whatever is left of a pass. It can be run again, and with no pass under way."""
        for call in filter(None, (frame.call for frame in self._frames)):
            call.finish(next(self._clock))
        for call, _ in self._open:
            call.open = False
        self._frames, self._open, self._lingering = [], [], []
        if self._library.phase.kind is not None:
            self._gatherer.leave_all()
            _advised(self._library.end_pass, self._backend.stream())
        self._ending = None

    def _enter(self, unit: Unit, recompute: bool) -> None:
        if self._lingering:
            others = [other for other in self._lingering if other is not unit]
            self._lingering = [other for other in self._lingering if other is unit]
            _advised(self._gatherer.leave, others, True)
        _advised(self._gatherer.enter, unit, recompute)
        if self._lingering:
            self._leave_lingering()
        if in_func_transform():
            self._hold_for_graph(unit)

    def _leave_lingering(self) -> None:
        units, self._lingering = self._lingering, []
        _advised(self._gatherer.leave, units, True)

    def _unwind(self, depth: int) -> None:
        """Ends the calls from `depth` on, and with the outermost, a forward pass."""
        units = []
        while len(self._frames) > depth:
            frame = self._frames.pop()
            if frame.call is not None:
                frame.call.finish(next(self._clock))
            for unit, watch in reversed(frame.entered):
                unit.presence.watch = watch
                units.append(unit)
        if self._ending is not None:
            self._lingering += units
            return
        try:
            _advised(self._gatherer.leave, units, False)
        finally:
            if depth == 0:
                self._end()

    def _begin_backward(self) -> None:
        if self._ending is not None and self._ending():
            return
        if self._ending is None and self._frames:
            self._suspend()
        self._end()
        self._builds_graph, self._result = False, None
        sync = self._gradients.before_backward()

        # A recomputation gets here before its own nested backward, so this is the outermost one.
        def ending() -> None:
            self._end_backward()

        self._ending = weakref.ref(ending)
        self._begin("backward", sync)
        after_this_backward(ending)

    def _end_backward(self) -> None:
        try:
            self._unwind(0)
            self.leave_backward(0)
            self._leave_lingering()
        finally:
            self._end()
        if not self._builds_graph:
            self.forget_graphs()
        self._resume()

    def _suspend(self) -> None:
        frames, self._frames = self._frames, []
        self._suspended = self._library.phase.kind or "forward", frames
        for frame in reversed(frames):
            if frame.call is not None:
                frame.call.watch_functions()
        _advised(self._gatherer.leave, _entered(frames)[::-1], False)

    def _resume(self) -> None:
        if self._suspended is not None:
            (kind, frames), self._suspended = self._suspended, None
            self._begin(kind)
            for unit in _entered(frames):
                self._enter(unit, recompute=False)
            self._frames = frames

    def _hold_for_graph(self, unit: Unit) -> None:
        """torch.func, and backward with create_graph=True, make nodes that no hook gathers for."""
        hold = self._held_for_graph.setdefault(unit, Hold([unit]))
        if not unit.resident and hold not in unit.presence.holds:
            self._gatherer.release(hold)  # Ctrl-C may have cut an earlier hold short.
            self._gatherer.hold(hold)


def _entered(frames: list[_Frame]) -> list[Unit]:
    return [unit for frame in frames for unit, _ in frame.entered]


def _still_run(frames: list[_Frame], starting: nn.Module | None) -> bool:
    """Whether the outermost module is in its call yet. Ctrl-C ends a call without its hooks."""
    if not frames:
        return False
    return running_calls(frames[0].module_id) > (frames[0].module_id == id(starting))


def _advised(call: Callable[..., object], *arguments: object, **options: object) -> None:
    """Gathers run ahead, so any call of a pass may be the one to find that ranks have parted."""
    try:
        call(*arguments, **options)
    except sw.Error as error:
        ranks_differ = (sw.Status.MISMATCH, sw.Status.PEER, sw.Status.TIMEOUT)
        if torch.is_grad_enabled() or in_backward() or error.status not in ranks_differ:
            raise
        raise sw.Error(
            f"{error}. At stage 3 all ranks must run the same units as often; if they may not, as"
            " in generate(), run the model inside `with shardwire.torch.gathered(model):`",
            error.status,
        ) from None
