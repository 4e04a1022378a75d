"""One call of a module in forward, and the autograd hooks that find it again in backward.

Autograd runs later nodes first. So a call's backward starts at the first of its nodes to run, and
is over once anything from before the call runs. That needs no node of ours in the graph, which
leaves inputs free to be changed in place.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import threading
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.autograd.graph import Node

from ._unit import Unit

if TYPE_CHECKING:
    from ._passes import Passes


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def after_this_backward(callback: Any) -> None:
    """Runs `callback` when the innermost running backward ends, unless it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def running_calls(module_id: int) -> int:
    """How many calls of a module are on this thread's stack."""
    count = 0
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if frame.f_code is nn.Module._call_impl.__code__:
            count += id(frame.f_locals["self"]) == module_id
        frame = frame.f_back
    return count


def _next_node_number() -> int:
    """Each thread numbers its own nodes, and on a GPU autograd has a thread of its own."""
    return torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]


class _FunctionNodes(threading.local):
    """The nodes of this thread's autograd.Functions that no call has claimed, oldest first."""

    def __init__(self) -> None:
        self.unclaimed = weakref.WeakValueDictionary[int, Node]()


_function_nodes = _FunctionNodes()
_function_numbers = itertools.count()


def note_function_node(node: Node) -> None:
    _function_nodes.unclaimed[next(_function_numbers)] = node


class Call:
    """The graph owns calls through its hooks, so a call does not own the model's state."""

    def __init__(
        self,
        passes: Passes,
        units: list[Unit],
        parent: Call | None,
        start: int,
        inputs: list[torch.Tensor],
    ) -> None:
        self._passes = weakref.ref(passes)
        # Asking for a view's node may create it, which must precede the call.
        self._input_nodes = [node for tensor in inputs for node in _nodes_of(tensor)]
        self._first_node = _next_node_number()
        self._functions = _function_nodes.unclaimed
        self._first_function = next(_function_numbers)
        self._watched: set[int] = set()
        self.units = units
        self.parent = parent
        self.recomputed = in_backward()
        # Logical times. Sequence numbers won't do, since each of autograd's threads has its own.
        self.start = start
        self.end = math.inf
        # Backward has entered the units, and not yet left them.
        self.open = False
        if self._input_nodes and torch.is_grad_enabled():
            # Backward leaves the call once it gets to the latest node that made an input.
            latest = max(self._input_nodes, key=lambda node: node._sequence_nr())
            latest.register_prehook(self._passed)

    def watch(self, result: torch.Tensor) -> None:
        """Has backward enter the call before it differentiates `result`."""
        for node in _nodes_of(result):
            number = node._sequence_nr()
            is_new = self._first_node <= number < _next_node_number()
            if is_new and number not in self._watched and node not in self._input_nodes:
                self._watched.add(number)
                node.register_prehook(self._reached)

    def watch_functions(self) -> None:
        """Does the same for the autograd.Functions that have run in the call so far."""
        for number, node in list(self._functions.items()) if self._functions else ():
            if number > self._first_function:
                del self._functions[number]
                # A function whose result needs no gradient has no node in any graph.
                with contextlib.suppress(RuntimeError):
                    node.register_prehook(self._reached)

    def finish(self, end: int) -> None:
        self.end = end
        self._input_nodes.clear()  # Their hooks lead back here.
        self.watch_functions()

    def _reached(self, _gradients: Any) -> None:
        passes = self._passes()
        if passes is None:
            raise RuntimeError("backward needs a sharded model that no longer exists")
        passes.enter_backward(self)

    def _passed(self, _gradients: Any) -> None:
        passes = self._passes()
        if passes is not None and self.open:
            passes.leave_backward(self.start)


def _nodes_of(tensor: torch.Tensor) -> list[Node]:
    # Changing a view in place drops the view's node from the graph, but not its base's.
    owners = (tensor, tensor._base)
    return [node for owner in owners if owner is not None and (node := owner.grad_fn) is not None]
