"""DeepSpeed's names for Adam. Each gives torch.optim's class where that has the same formula."""

from __future__ import annotations

from typing import Any

import torch

from . import _base


class _UncorrectedAdam(_base.PerTensor):
    """Adam without bias correction."""

    elementwise = True

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        adam_w_mode: bool = True,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"adam_w_mode": adam_w_mode})

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: _base.Group) -> None:
        if group["adam_w_mode"]:
            _base.decay(weight, group)
        elif group["weight_decay"]:
            gradient = gradient.add(weight, alpha=group["weight_decay"])
        mean, square = self._advance_moments(weight, gradient, group)
        weight.addcdiv_(mean, square.sqrt().add_(group["eps"]), value=-group["lr"])


def FusedAdam(
    params: Any,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    adam_w_mode: bool = True,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    set_grad_none: bool = True,
) -> torch.optim.Optimizer:
    """Makes a torch.optim.AdamW, or with `adam_w_mode=False` an Adam.

    `params`, `lr`, `betas`, `eps`, `weight_decay` and `amsgrad` are theirs. With
    `bias_correction=False` it gives a class of Shardwire's own. `set_grad_none` has no effect.
    """
    if not bias_correction:
        if amsgrad:
            raise NotImplementedError("Shardwire lacks amsgrad without bias correction")
        return _UncorrectedAdam(params, lr, betas, eps, weight_decay, adam_w_mode)
    kind = torch.optim.AdamW if adam_w_mode else torch.optim.Adam
    return kind(params, lr, betas, eps, weight_decay, amsgrad)


def DeepSpeedCPUAdam(
    model_params: Any,
    lr: float = 1e-3,
    bias_correction: bool = True,
    betas: tuple[float, float] = (0.9, 0.999),
    eps: float = 1e-8,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    adamw_mode: bool = True,
    fp32_optimizer_states: bool = True,
) -> torch.optim.Optimizer:
    """As FusedAdam(), with `model_params` for its `params` and `adamw_mode` for `adam_w_mode`.

    The config decides on offload, and not this name. `fp32_optimizer_states` must be True.
    """
    _base.require_fp32_state(fp32_optimizer_states)
    return FusedAdam(
        model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
    )
