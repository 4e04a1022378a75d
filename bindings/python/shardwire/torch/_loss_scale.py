"""Finds out whether a loss was multiplied by the loss scale.

A step divides by the scale, so it must refuse a loss that was not scaled. That the scale was read
proves nothing, since scripts also log it. So once it was read, each loss's graph is searched.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from ._private import before_each_backward, in_backward, saved_operand
from ._weak import WeakList

# The nodes that may lie between the scaling and the loss that is differentiated.
_LINEAR = ("Mul", "Div", "Add", "Sub", "Neg", "Sum", "Mean", "ToCopy", "Stack", "Squeeze", "View")
# Loops may divide the scale by this many micro-batches before they apply it.
_MAX_PASSES = 1024

_watched = WeakList["Scaling"]()


class Scaling:
    def __init__(self) -> None:
        self.applied = False  # Since the last step.
        self._scale: float | None = None

    def note_read(self, scale: float) -> None:
        """The caller has the number, and may apply it to any later loss."""
        if self._scale is None:
            _watched.add(self)
            _watch_backward()
        self._scale = scale

    def search(self, losses: Sequence[Any], gradients: Sequence[Any]) -> None:
        if self._scale is not None and not self.applied:
            least = min(1, self._scale / _MAX_PASSES)
            self.applied = any(
                factor == self._scale or least < factor != 1
                for factor in _factors(losses, gradients)
            )


@functools.cache
def _watch_backward() -> None:
    def search(losses: Sequence[Any], gradients: Sequence[Any]) -> None:
        if not in_backward():
            for scaling in _watched.alive():
                scaling.search(losses, gradients)

    before_each_backward(search)


def _factors(losses: Sequence[Any], gradients: Sequence[Any]) -> Iterator[float]:
    """The constants that the losses were multiplied by."""
    yield from map(_size, gradients)
    nodes = [getattr(loss, "grad_fn", None) for loss in losses]
    seen = set()
    for node in nodes:
        kind = "" if node is None or node in seen else node.name().partition("Backward")[0]
        if node is None or kind not in _LINEAR:
            continue
        seen.add(node)
        inputs = [source for source, _ in node.next_functions]
        nodes += inputs
        if kind == "Mul" and None in inputs:
            yield _size(saved_operand(node, inputs.index(None)))
        elif kind == "Div" and None in inputs[1:]:
            divisor = _size(saved_operand(node, 1))
            yield 1 / divisor if 0 < divisor < 1 else 1


def _size(value: Any) -> float:
    is_number = isinstance(value, torch.Tensor) and value.numel() == 1
    return abs(float(value.detach())) if is_number else 1
