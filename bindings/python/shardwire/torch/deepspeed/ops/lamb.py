"""Lamb, which scales Adam's update of each tensor to the tensor's own norm."""

from __future__ import annotations

import math
from typing import Any

import torch

from . import _base


class FusedLamb(_base.PerTensor):
    """Lamb: Adam's update of each tensor, times the ratio of the tensor's norm to the update's.

    `params`, `lr`, `betas`, `eps` and `weight_decay` are as in torch.optim.AdamW.

    Args:
        bias_correction: Whether to correct for moments that start as zero.
        eps_inside_sqrt: Whether `eps` is added before the square root.
        max_grad_norm: Must be 0. Use the config's `gradient_clipping`.
        max_coeff: The largest ratio.
        min_coeff: The smallest ratio.
        amsgrad: Must be False.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        eps_inside_sqrt: bool = False,
        weight_decay: float = 0.0,
        max_grad_norm: float = 0.0,
        max_coeff: float = 10.0,
        min_coeff: float = 0.01,
        amsgrad: bool = False,
    ) -> None:
        if amsgrad:
            raise NotImplementedError("Lamb has no amsgrad")
        if max_grad_norm:
            raise NotImplementedError("max_grad_norm: use the config's gradient_clipping instead")
        if min_coeff > max_coeff:
            raise ValueError(f"min_coeff {min_coeff} is above max_coeff {max_coeff}")
        defaults = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
        }
        super().__init__(params, defaults)

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: _base.Group) -> None:
        mean, square = self._advance_moments(weight, gradient, group)
        step = self.state[weight]["step"] = self.state[weight].get("step", 0) + 1
        eps = group["eps"]
        root = (square + eps).sqrt_() if group["eps_inside_sqrt"] else square.sqrt().add_(eps)
        update = torch.div(mean, root, out=root).add_(weight, alpha=group["weight_decay"])
        size, length = torch.linalg.vector_norm(weight), torch.linalg.vector_norm(update)
        trust = (size / length).clamp_(group["min_coeff"], group["max_coeff"])
        trust = torch.where((size > 0) & (length > 0), trust, 1.0)
        # DeepSpeed corrects the rate, where the paper corrects the moments.
        rate = group["lr"]
        if group["bias_correction"]:
            beta1, beta2 = group["betas"]
            rate = rate * math.sqrt(1 - beta2**step) / (1 - beta1**step)
        weight.addcmul_(update, trust, value=-rate)
