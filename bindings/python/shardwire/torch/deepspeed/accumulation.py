"""Where a loop is within a step, and the habits that depend on it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import nn

from ._carry import Carry


class Window:
    """The micro-batches of one update. Apart from the engine, since the model's hooks hold it."""

    # While any engine's backward() runs: what it has divided the loss by, or 0 if
    # the caller said that the loss needs no dividing. One loss may run through several engines.
    _loss_divisor: int | None = None

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.partly_filled = False
        self.carry = Carry()
        self._divides_gradients = False

    def guard(self, zero_grad: Callable[[], None]) -> Callable[..., None]:
        """Loops call zero_grad() for every micro-batch, and DeepSpeed still keeps the sum."""

        def guarded(set_to_none: bool = True) -> None:
            if not self.partly_filled:
                zero_grad()
                self.carry.clear()

        return guarded

    @contextlib.contextmanager
    def backward(self, divided: bool) -> Iterator[None]:
        Window._loss_divisor = self.steps if divided else 0
        try:
            yield
        finally:
            Window._loss_divisor = None

    @property
    def divisor(self) -> float:
        """What the gradients of the running backward pass have yet to be divided by."""
        return 1 if Window._loss_divisor == 0 else self.steps / (Window._loss_divisor or 1)

    def divide_direct_gradients(self, model: nn.Module) -> None:
        """From now on, passes that the engine did not start are averaged over the window too."""
        if not self._divides_gradients:
            self._divides_gradients = True
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_hook(self._divide)  # type: ignore[no-untyped-call]

    def _divide(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if self.divisor == 1 or gradient is None else gradient / self.divisor
