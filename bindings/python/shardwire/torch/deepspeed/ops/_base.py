"""What the optimizers that torch.optim lacks have in common."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch

Group = dict[str, Any]


class PerTensor(torch.optim.Optimizer):
    """Updates each parameter that has a gradient, apart from the others."""

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters that have gradients. A `closure` first gives the loss."""
        with torch.enable_grad():
            loss = None if closure is None else closure()
        with torch.no_grad():
            for group in self.param_groups:
                for weight in group["params"]:
                    if weight.grad is not None:
                        self._update(weight, weight.grad, group)
        return loss

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: Group) -> None:
        raise NotImplementedError

    def _average(self, weight: torch.Tensor, name: str) -> torch.Tensor:
        """A running average, which starts as zero."""
        state: dict[str, torch.Tensor] = self.state[weight]
        if name not in state:
            state[name] = torch.zeros_like(weight)
        return state[name]

    def _advance_moments(
        self, weight: torch.Tensor, gradient: torch.Tensor, group: Group
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Adam's averages of the gradient and of its square."""
        beta1, beta2 = group["betas"]
        mean = self._average(weight, "exp_avg").lerp_(gradient, 1 - beta1)
        square = self._average(weight, "exp_avg_sq").mul_(beta2)
        return mean, square.addcmul_(gradient, gradient, value=1 - beta2)


def decay(weight: torch.Tensor, group: Group) -> None:
    if group["weight_decay"]:
        weight.mul_(1 - group["lr"] * group["weight_decay"])


def require_fp32_state(fp32_optimizer_states: bool) -> None:
    if not fp32_optimizer_states:
        raise NotImplementedError("Shardwire lacks 16-bit optimizer state")
