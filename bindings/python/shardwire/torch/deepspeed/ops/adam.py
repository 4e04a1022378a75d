"""Each gives the torch.optim optimizer of the same formula; the library has its own kernels."""

from __future__ import annotations

from typing import Any

import torch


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
    if not bias_correction:
        raise NotImplementedError("Shardwire lacks Adam without bias correction")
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
    if not fp32_optimizer_states:
        raise NotImplementedError("Shardwire lacks 16-bit optimizer state")
    return FusedAdam(
        model_params, lr, bias_correction, betas, eps, adamw_mode, weight_decay, amsgrad
    )
