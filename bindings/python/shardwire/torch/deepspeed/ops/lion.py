"""Lion, which moves each weight by the sign of its momentum."""

from __future__ import annotations

from typing import Any

import torch

from . import _base


class FusedLion(_base.PerTensor):
    """Lion, which moves each weight by `lr`, against the sign of its momentum.

    Args:
        params: The parameters, or their groups.
        lr: The learning rate.
        betas: The momentum's share in the update, and its decay from step to step.
        weight_decay: Decoupled, as in AdamW.
        set_grad_none: Has no effect.
    """

    #: Tells shard() that it can run on shards.
    elementwise = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        weight_decay: float = 0.0,
        set_grad_none: bool = True,
    ) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": weight_decay})

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: _base.Group) -> None:
        beta1, beta2 = group["betas"]
        mean = self._average(weight, "exp_avg")
        _base.decay(weight, group)
        weight.sub_(mean.lerp(gradient, 1 - beta1).sign_(), alpha=group["lr"])
        mean.lerp_(gradient, 1 - beta2)


def DeepSpeedCPULion(
    model_params: Any,
    lr: float = 1e-3,
    betas: tuple[float, float] = (0.9, 0.999),
    weight_decay: float = 0.0,
    fp32_optimizer_states: bool = True,
) -> torch.optim.Optimizer:
    """Makes a FusedLion of `model_params`. `fp32_optimizer_states` must be True."""
    _base.require_fp32_state(fp32_optimizer_states)
    return FusedLion(model_params, lr, betas, weight_decay)
