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
    """A stretch of forward for which units were entered. Backward goes through it in reverse."""

    # The library is not to expect gradients from it.
    weights_only = False

    def __init__(self, units: list[Unit], start: int) -> None:
        self.units = units
        # Logical times. Sequence numbers won't do, since each of autograd's threads has its own.
        self.start = start
        self.end = math.inf
        # Backward has entered the units, and not yet left them.
        self.open = False


class Call(Span):
    """The graph owns calls through its hooks, so a call does not own the model's state."""

    # The spans of the model's ends inside it, by their starts.
    windows: tuple[Span, ...] = ()
    # Set if this is no module's call, and only finds the nodes of one of its parent's windows.
    window: Span | None = None

    def __init__(
        self,
        listener: BackwardListener,
        units: list[Unit],
        parent: Call | None,
        start: int,
        inputs: list[torch.Tensor],
    ) -> None:
        super().__init__(units, start)
        self._listener = weakref.ref(listener)
        # Asking for a view's node may create it, which must precede the call.
        self._input_nodes = [node for tensor in inputs for node in _nodes_of(tensor)]
        self._first_node = next_node_number()
        self._functions = _function_nodes.unclaimed
        self._first_function = self._functions.mark()
        self._watched: set[int] = set()
        self.parent = parent
        self.recomputed = in_backward()
        if self._input_nodes and torch.is_grad_enabled():
            # Backward leaves the call once it gets to the latest node that made an input.
            latest = max(self._input_nodes, key=node_number)
            latest.register_prehook(self._passed)

    def watch(self, result: torch.Tensor) -> None:
        """Has backward enter the call before it differentiates `result`."""
        for node in _nodes_of(result):
            number = node_number(node)
            is_new = self._first_node <= number < next_node_number()
            if is_new and number not in self._watched and node not in self._input_nodes:
                self._watched.add(number)
                node.register_prehook(self._reached)

    def watch_functions(self, before: Span | None = None) -> None:
        """Does the same for the autograd.Functions that have run in the call so far.

        They also end backward's stay in a window that they come `before`. Under reentrant
        checkpointing nothing else would, since the blocks' calls have no nodes.
        """
        for node in self._functions.take_since(self._first_function):
            # A function whose result needs no gradient has no node in any graph.
            with contextlib.suppress(RuntimeError):
                node.register_prehook(self._reached)
                if before is not None:
                    node.register_prehook(partial(self._leave, before))

    def finish(self, end: int) -> None:
        self.end = end
        if self.window is not None:
            self.window.end = end
        self._input_nodes.clear()  # Their hooks lead back here.
        self.watch_functions()

    def _reached(self, _gradients: Any) -> None:
        listener = self._listener()
        if listener is None:
            raise RuntimeError("backward needs a sharded model that no longer exists")
        listener.enter_backward(self)

    def _passed(self, _gradients: Any) -> None:
        self._leave(self, None)

    def _leave(self, span: Span, _gradients: Any) -> None:
        listener = self._listener()
        if listener is not None and self.open:
            listener.leave_backward(span.start)


def _nodes_of(tensor: torch.Tensor) -> list[Node]:
    # Changing a view in place drops the view's node from the graph, but not its base's.
    owners = (tensor, base_of(tensor))
    return [node for owner in owners if owner is not None and (node := owner.grad_fn) is not None]
