"""One call of a module in forward, and the autograd hooks that find it again in backward.

Autograd runs later nodes first. So a call's backward starts at the first of its nodes to run, and
is over once anything from before the call runs. That needs no node of ours in the graph, which
leaves inputs free to be changed in place.
"""

from __future__ import annotations

import math
import sys
import weakref
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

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


class Call:
    """The graph owns calls through its hooks, so a call does not own the model's state."""

    def __init__(self, passes: Passes, units: list[Unit], parent: Call | None, start: int) -> None:
        self._passes = weakref.ref(passes)
        self._first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        self._watched: set[int] = set()
        self.units = units
        self.parent = parent
        self.recomputed = in_backward()
        # Logical times. Sequence numbers won't do, since each of autograd's threads has its own.
        self.start = start
        self.end = math.inf
        # Backward has entered the units, and not yet left them.
        self.open = False

    def watch(self, result: torch.Tensor) -> None:
        """Has backward enter the call before it differentiates `result`."""
        # Changing a view in place drops the view's node from the graph, but not its base's.
        for tensor in (result, result._base):
            node = None if tensor is None else tensor.grad_fn
            number = -1 if node is None else node._sequence_nr()
            if node is not None and number >= self._first_node and number not in self._watched:
                self._watched.add(number)
                node.register_prehook(self._reached)

    def watch_source(self, source: torch.autograd.graph.Node) -> None:
        """Has backward leave the call once it gets to the node that made an input."""
        source.register_prehook(self._passed)

    def _reached(self, _gradients: Any) -> None:
        passes = self._passes()
        if passes is None:
            raise RuntimeError("backward needs a sharded model that no longer exists")
        passes.enter_backward(self)

    def _passed(self, _gradients: Any) -> None:
        passes = self._passes()
        if passes is not None and self.open:
            passes.leave_backward(self.start)
