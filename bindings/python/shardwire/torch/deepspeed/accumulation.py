"""Where a loop is within a step, and the habits that depend on it."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import nn


class Window:
    """The micro-batches of one update. Apart from the engine, since the model's hooks hold it."""

    def __init__(self, steps: int) -> None:
        self.steps = steps
        self.partly_filled = False
        self.in_engine_backward = False
        self._divides_gradients = False

    def guard(self, zero_grad: Callable[[], None]) -> Callable[..., None]:
        """Loops call zero_grad() for every micro-batch, and DeepSpeed still keeps the sum."""

        def guarded(set_to_none: bool = True) -> None:
            if not self.partly_filled:
                zero_grad()

        return guarded

    def divide_direct_gradients(self, model: nn.Module) -> None:
        """From now on, a plain loss.backward() is averaged over the window too."""
        if not self._divides_gradients:
            self._divides_gradients = True
            for parameter in model.parameters():
                if parameter.requires_grad:
                    parameter.register_hook(self._divide)  # type: ignore[no-untyped-call]

    def _divide(self, gradient: torch.Tensor | None) -> torch.Tensor | None:
        return None if self.in_engine_backward or gradient is None else gradient / self.steps
