"""One call of a module in forward, and the autograd hooks that find it again in backward.

Autograd runs later nodes first. So a call's backward starts at the first of its nodes to run, and
is over once anything from before the call runs. That needs no node of ours in the graph, which
leaves inputs free to be changed in place.
"""

from __future__ import annotations

import contextlib
import math
import threading
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch.autograd.graph import Node

from ._private import base_of, in_backward, next_node_number, node_number
from ._unit import Unit
from ._weak import WeakList


class BackwardListener(Protocol):
    def enter_backward(self, call: Call) -> None: ...

    def leave_backward(self, since: float) -> None: ...


class _FunctionNodes(threading.local):
    """The nodes of this thread's autograd.Functions that no call has claimed, oldest first."""

    def __init__(self) -> None:
        self.unclaimed = WeakList[Node]()


_function_nodes = _FunctionNodes()


def note_function_node(node: Node) -> None:
    _function_nodes.unclaimed.add(node)


class Span:
    """A stretch of forward for which units were entered. Backward goes through it in reverse.

    Its times are logical. Sequence numbers won't do, since each of autograd's threads has its own.
    """

    end = math.inf
    # Backward has entered the units, and not yet left them.
    open = False
    # The library is not to expect gradients from it.
    weights_only = False

    def __init__(self, units: Sequence[Unit], start: int, weights_only: bool) -> None:
        self.units = units
        self.start = start
        self.weights_only = weights_only


class Call(Span):
    """The graph owns calls through its hooks, so a call does not own the model's state."""

    # The spans of the model's ends inside it, by their starts.
    windows: tuple[Span, ...] = ()
    # Set if this is no module's call, and only finds the nodes of one of its parent's windows.
    window: Span | None = None

    def __init__(
        self,
        listener: weakref.ref[BackwardListener],
        units: Sequence[Unit],
        parent: Call | None,
        start: int,
        inputs: Sequence[Any],
        previous: Call | None = None,
    ) -> None:
        """`previous` is a call that has ended."""
        self._listener = listener
        # Asking for a view's node may create it, which must precede the call.
        nodes = []
        for value in inputs:
            if isinstance(value, torch.Tensor) and (node := value.grad_fn) is not None:
                nodes.append(node)
                # Changing a view in place drops the view's node from the graph, but not its base's.
                if (base := base_of(value)) is not None and (node := base.grad_fn) is not None:
                    nodes.append(node)
        self._input_nodes: Sequence[Node] = nodes
        self._first_node = self._end_node = next_node_number()
        self._functions = _function_nodes.unclaimed
        self._first_function = self._functions.mark()
        # The numbers of its nodes that have a hook. The garbage collector soon forgets a dict.
        self._watched: dict[int, None] = {}
        self.units = units
        self.parent = parent
        self.recomputed = in_backward()
        self.start = start
        if nodes and torch.is_grad_enabled():
            # Backward leaves the call once it gets to the latest node that made an input. If that
            # is the previous call's, entering that call does it, and a hook is dear.
            numbers = [*map(node_number, nodes)]
            latest = max(numbers)
            if previous is None or not previous.covers(latest):
                nodes[numbers.index(latest)].register_prehook(partial(self._leave, self))

    def covers(self, number: int) -> bool:
        """Whether it made this thread's node of that number, and backward will enter it."""
        is_own = self._first_node <= number < self._end_node
        return is_own and bool(self._watched) and self._functions is _function_nodes.unclaimed

    def watch(self, result: torch.Tensor) -> None:
        """Has backward enter the call before it differentiates `result`."""
        if (node := result.grad_fn) is None:
            return
        # A view's own node reads no weights, and a change in place would drop it.
        base = base_of(result)
        for maker in (node,) if base is None or base.grad_fn is None else (base.grad_fn, node):
            number = node_number(maker)
            if number in self._watched:
                return
            if self._first_node <= number < next_node_number() and maker not in self._input_nodes:
                self._watched[number] = None
                maker.register_prehook(self)
                return

    def watch_functions(self, before: Span | None = None) -> None:
        """Does the same for the autograd.Functions that have run in the call so far.

        They also end backward's stay in a window that they come `before`. Under reentrant
        checkpointing nothing else would, since the blocks' calls have no nodes.
        """
        for node in self._functions.take_since(self._first_function):
            # A function whose result needs no gradient has no node in any graph.
            with contextlib.suppress(RuntimeError):
                node.register_prehook(self)
                if before is not None:
                    node.register_prehook(partial(self._leave, before))

    def finish(self, end: int) -> None:
        self.end = end
        if self.window is not None:
            self.window.end = end
        self._input_nodes = ()  # Their hooks lead back here.
        self._end_node = next_node_number()
        if self._functions:
            self.watch_functions()

    def __call__(self, _gradients: Any) -> None:
        """Backward has reached one of its nodes."""
        listener = self._listener()
        if listener is None:
            raise RuntimeError("backward needs a sharded model that no longer exists")
        listener.enter_backward(self)

    def _leave(self, span: Span, _gradients: Any) -> None:
        listener = self._listener()
        if listener is not None and self.open:
            listener.leave_backward(span.start)
