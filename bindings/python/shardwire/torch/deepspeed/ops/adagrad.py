"""DeepSpeed's name for torch.optim's Adagrad, which has the same formula."""

from __future__ import annotations

from typing import Any

import torch

from . import _base


def DeepSpeedCPUAdagrad(
    model_params: Any,
    lr: float = 1e-2,
    eps: float = 1e-10,
    weight_decay: float = 0.0,
    amsgrad: bool = False,
    fp32_optimizer_states: bool = True,
) -> torch.optim.Optimizer:
    """Makes a torch.optim.Adagrad of `model_params`, with `lr`, `eps` and `weight_decay`.

    `amsgrad` changes nothing, since a sum of squares is its own maximum. `fp32_optimizer_states`
    must be True.
    """
    _base.require_fp32_state(fp32_optimizer_states)
    return torch.optim.Adagrad(model_params, lr, weight_decay=weight_decay, eps=eps)
