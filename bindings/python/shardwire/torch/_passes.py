"""Turns module calls and autograd's progress into the library's passes, entries and exits."""

from __future__ import annotations

import contextlib
import itertools
import threading
import weakref
from collections.abc import Callable, Sequence

import torch
from torch import nn

import shardwire as sw

from ._backend import Backend
from ._calls import BackwardListener, Call, Span
from ._frames import Frame, Needs
from ._gatherer import Gatherer, Hold
from ._gradients import Gradients
from ._layout import ROOT
from ._private import after_this_backward, in_backward, in_func_transform, running_calls
from ._unit import Member, Unit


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
        self._weak: weakref.ref[BackwardListener] = weakref.ref(self)
        self.frames: list[Frame] = []
        self._previous: Call | None = None
        # The kind and the frames of a forward pass that called backward, and goes on afterwards.
        self._suspended: tuple[str, list[Frame]] | None = None
        # The spans that backward is inside, each with the units that it has entered for them.
        # The windows that are still to come lie between them.
        self._open: list[tuple[Span, list[Unit]]] = []
        # Recomputed units stay entered until another is, since their backward usually comes next.
        self._lingering: list[Unit] = []
        # The callback that is to end the backward pass. Autograd drops it when backward fails.
        self._ending: Callable[[], object] | None = None
        # It lives as long as the result of the last forward pass, until backward begins.
        self._result: Callable[[], object] | None = None
        self._builds_graph = False
        # Set around an update by the caller's own optimizer class.
        self.updating = False
        self._held_for_graph: dict[Unit, Hold] = {}
        # The one that ran the model last. Another can't tell whether a pass was cut short.
        self.thread = threading.get_ident()

    @property
    def awaits_backward(self) -> bool:
        return self._result is not None and self._result() is not None

    @property
    def inside_a_unit(self) -> bool:
        """Whether a unit other than the root and the ends is running its forward."""
        return any(unit.index != ROOT and not unit.is_end for unit in _entered(self.frames))

    def recover(self, starting: nn.Module | None = None) -> None:
        """Ends a pass that Ctrl-C, or an exception in backward, has cut short.

        `starting` is a module whose call is only just beginning.
        """
        if self.updating:
            self.end_failed_update()
        self._gatherer.finish_change()
        if self._ending is not None and in_backward() and self._ending():
            return
        if self._ending is not None or not _still_run(self.frames, starting):
            self._end()
            if self._suspended is not None and _still_run(self._suspended[1], starting):
                self._resume()
            self._suspended = None

    def end_failed_update(self) -> None:
        """The other ranks still need this one's shards for their part of it."""
        if self.updating:
            with contextlib.suppress(sw.Error):
                self._library.end_update(self._backend.stream())
            self.updating = False

    def begin_call(self, module: nn.Module, needs: Needs, inputs: Sequence[object]) -> None:
        recomputed = in_backward()
        if recomputed:
            self._begin_backward()
        elif self._ending or not self.frames or self.frames[0].module_id == id(module):
            self.recover(module)
            if not self.frames:
                self.thread = threading.get_ident()
                self._gatherer.check_leftovers()
                self._gatherer.begin_pass("forward" if torch.is_grad_enabled() else "evaluate")
        host = self._host() if needs.is_large_block or needs.may_host else None
        if host is not None and needs.is_large_block:
            self._close_windows(host, kept_too=False)
        frame = Frame(id(module), needs)
        self.frames.append(frame)
        units = needs.own
        if needs.enclosing:
            units = (*(unit for unit in needs.enclosing if not self._in_use(unit)), *units)
        ends: tuple[Unit, ...] = ()
        if needs.ends and (recomputed or (host is None and not needs.around_blocks)):
            ends = tuple(unit for unit in needs.ends if not self._in_use(unit))
        elif needs.ends and not needs.around_blocks:
            self.keep(needs.ends)
        if not (units or ends):
            return
        parent = None
        for outer in reversed(self.frames):
            if (parent := outer.call) is not None:
                break
        start = next(self._clock)
        frame.call = call = Call(self._weak, units, parent, start, inputs, self._previous)
        if ends and needs.around_blocks:
            call.windows = (Span(ends, start, weights_only=True),)
        elif ends:
            call.units = units + ends
        for unit in units + ends:
            if not (recomputed and (unit.resident or self._in_use(unit))):
                self._enter(unit, recomputed)
                frame.entered.append((unit, unit.presence.watch))
                unit.presence.watch = call.watch
        if needs.may_host and host is None and not (recomputed or needs.is_large_block):
            frame.windows = []
            for unit in needs.kept:
                self._open_window(frame, unit, kept=True)
            if needs.embeddings is not None:
                self._open_window(frame, needs.embeddings)

    def keep(self, units: list[Unit]) -> None:
        """Enters those that are ends outside their windows, if a host is running."""
        if (host := self._host()) is not None:
            for unit in units:
                if unit.is_end and not (unit.resident or unit.presence.whole):
                    # A pass that has skipped the last block opens the heads' window only now.
                    kept = self.inside_a_unit or unit is not host.needs.heads
                    if kept and unit not in host.needs.kept:
                        host.needs.kept.append(unit)
                    self._open_window(host, unit, kept)

    def current_call(self, module: nn.Module) -> Call | None:
        frame = self.frames[-1] if self.frames else None
        return frame.call if frame is not None and frame.module_id == id(module) else None

    def note_results(self, call: Call, results: list[torch.Tensor]) -> None:
        for result in results:
            call.watch(result)
        if len(self.frames) == 1 and self._ending is None:
            token = _Token()
            for result in results:
                if result.grad_fn is not None:
                    result.grad_fn.metadata["shardwire"] = token  # type: ignore[index]
                    self._result = weakref.ref(token)

    def end_call(self, module: nn.Module, failed: bool) -> None:
        # The frame is missing if an earlier hook raised. Those above it were interrupted.
        depth = len(self.frames) - 1
        while depth >= 0 and self.frames[depth].module_id != id(module):
            depth -= 1
        if depth >= 0:
            needs = self.frames[depth].needs
            self._unwind(depth, failed)
            if needs.is_last_block and not failed and (host := self._host()) and host.needs.heads:
                self._open_window(host, host.needs.heads)

    def enter_backward(self, call: Call) -> None:
        if self._ending is None or not self._ending():
            self._begin_backward()
        span = call.window or call
        if span.open:
            self._backend.reading_stream()  # Each node runs on the stream of its forward.
            return
        if call.parent is not None:
            if not call.parent.open:
                self.enter_backward(call.parent)
        elif call.recomputed:
            # Reentrant checkpointing runs a backward of its own, whose inputs are leaves.
            after_this_backward(lambda: self.leave_backward(call.start))
        if span.open:
            return
        self.leave_backward(span.end)
        entered = None
        if span is not call:
            entered = next((units for other, units in self._open if other is span), None)
        if entered is None:
            self._open.append((span, entered := []))
        self._enter_span(span, entered)
        for window in call.windows:
            self._open.append((window, []))
            if window.end >= call.end:
                self._enter_span(*self._open[-1])

    def leave_backward(self, since: float) -> None:
        """Leaves the calls that started at or after a time."""
        while self._open and self._open[-1][0].start >= since:
            span, entered = self._open[-1]
            # This rank has nothing to do in the window, but another may.
            if not span.open:
                self._enter_span(span, entered)
            self._gradients.flush()
            span.open = False
            self._open.pop()
            self._gatherer.leave(entered[::-1], span.weights_only)

    def add_gradient(self, member: Member, gradient: torch.Tensor) -> None:
        if self._ending is None or not self._ending():
            self._begin_backward()
        self._gradients.add(member, gradient)

    def forget_graphs(self) -> None:
        """No graph that was built so far will be differentiated."""
        self._result = None
        for hold in self._held_for_graph.values():
            self._gatherer.release(hold)
        self._held_for_graph = {}

    def _host(self) -> Frame | None:
        return next((frame for frame in self.frames if frame.windows is not None), None)

    def _open_window(self, host: Frame, unit: Unit, kept: bool = False) -> None:
        outer = host.call
        assert outer is not None and host.windows is not None
        # The bucket of a unit that stayed open for all of backward would hold up the later ones.
        window = Span([unit], outer.start if kept else next(self._clock), weights_only=kept)
        outer.watch_functions(before=None if kept else window)
        outer.windows = (window, *outer.windows) if kept else (*outer.windows, window)
        call = Call(self._weak, [unit], outer, window.start, [])
        call.window = window
        self._enter(unit, recompute=kept)
        host.windows.append((call, unit.presence.watch))
        unit.presence.watch = call.watch

    def _close_windows(self, host: Frame, kept_too: bool, end: int | None = None) -> None:
        for call, watch in (host.windows or [])[::-1]:
            assert call.window is not None and host.windows is not None
            if kept_too or not call.window.weights_only:
                host.windows.remove((call, watch))
                call.finish(next(self._clock) if end is None else end)
                call.units[0].presence.watch = watch
                self._gatherer.leave(call.units, call.window.weights_only)

    def _enter_span(self, span: Span, entered: list[Unit]) -> None:
        span.open = True
        for unit in span.units:
            self._enter(unit, span.weights_only)
            entered.append(unit)
            if torch.is_grad_enabled():
                self._builds_graph = True
                self._hold_for_graph(unit)

    def _in_use(self, unit: Unit) -> bool:
        return unit.presence.entries > self._lingering.count(unit)

    def _end(self) -> None:
        """Ends whatever is left of a pass. It can be run again, and with no pass under way."""
        end = next(self._clock)
        for frame in self.frames:
            for call in frame.calls():
                call.finish(end)
        for span, _ in self._open:
            span.open = False
        self.frames, self._open, self._lingering = [], [], []
        self._previous = None
        if self._library.phase.kind is not None:
            self._gatherer.leave_all()
            self._gradients.flush()
            self._library.end_pass(self._backend.stream())
        self._ending = None

    def _enter(self, unit: Unit, recompute: bool) -> None:
        if self._lingering:
            others = [other for other in self._lingering if other is not unit]
            self._lingering = [other for other in self._lingering if other is unit]
            self._gatherer.leave(others, True)
        self._gatherer.enter(unit, recompute)
        if self._lingering:
            self._leave_lingering()
        if in_func_transform():
            self._hold_for_graph(unit)

    def _leave_lingering(self) -> None:
        units, self._lingering = self._lingering, []
        self._gatherer.leave(units, True)

    def _unwind(self, depth: int, failed: bool = False) -> None:
        """Ends the calls from `depth` on, and with the outermost, a forward pass.

        That waits for the other ranks, which may never come. So recover() ends one that `failed`.
        """
        try:
            while len(self.frames) > depth:
                self._end_frame(self.frames.pop())
        finally:
            if depth == 0 and self._ending is None and not failed:
                self._end()

    def _end_frame(self, frame: Frame) -> None:
        if frame.call is None:
            return
        end, units = next(self._clock), []
        try:
            if frame.windows:
                self._close_windows(frame, kept_too=True, end=end)
        finally:
            frame.call.finish(end)
        self._previous = frame.call
        for unit, watch in reversed(frame.entered):
            unit.presence.watch = watch
            units.append(unit)
        if self._ending is not None:
            self._lingering += units
        else:
            self._gatherer.leave(units, False)

    def _begin_backward(self) -> None:
        if self._ending is not None and self._ending():
            return
        if self._ending is None and self.frames:
            self._suspend()
        self._end()
        self._builds_graph, self._result = False, None
        sync = self._gradients.before_backward()

        # A recomputation gets here before its own nested backward, so this is the outermost one.
        def ending() -> None:
            self._end_backward()

        self._ending = weakref.ref(ending)
        self._gatherer.begin_pass("backward", sync)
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
        frames, self.frames = self.frames, []
        self._suspended = self._library.phase.kind or "forward", frames
        for frame in reversed(frames):
            for call in frame.calls():
                call.watch_functions()
            for unit, weights_only in reversed(frame.entries()):
                self._gatherer.leave([unit], weights_only)

    def _resume(self) -> None:
        if self._suspended is not None:
            (kind, frames), self._suspended = self._suspended, None
            self._gatherer.begin_pass(kind)
            for frame in frames:
                for unit, weights_only in frame.entries():
                    self._enter(unit, recompute=weights_only)
            self.frames = frames

    def _hold_for_graph(self, unit: Unit) -> None:
        """torch.func, and backward with create_graph=True, make nodes that no hook gathers for."""
        hold = self._held_for_graph.setdefault(unit, Hold([unit]))
        if not unit.resident and hold not in unit.presence.holds:
            self._gatherer.release(hold)  # Ctrl-C may have cut an earlier hold short.
            self._gatherer.hold(hold)


def _entered(frames: list[Frame]) -> list[Unit]:
    return [unit for frame in frames for unit, _ in frame.entered]


def _still_run(frames: list[Frame], starting: nn.Module | None) -> bool:
    """Whether the outermost module is in its call yet. Ctrl-C ends a call without its hooks."""
    if not frames:
        return False
    return running_calls(frames[0].module_id) > (frames[0].module_id == id(starting))
