"""The Muon of DeepSpeed's config, for matrices. Adam takes the other parameters."""

from __future__ import annotations

import math
from typing import Any

import torch

from . import _base

# An iteration multiplies X by A + B S + C S², where S = X Xᵀ.
_A, _B, _C = 3.4445, -4.7750, 2.0315
# What each method iterates in on a GPU. CPUs keep fp32, since most multiply 16 bits far slower.
_GPU_TYPES = {"gram": torch.float16, "standard": torch.bfloat16}


class Muon(_base.PerTensor):
    def __init__(
        self,
        params: Any,
        lr: float = 0.02,
        momentum: float = 0.95,
        weight_decay: float = 0.0,
        ns_method: str = "gram",
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"ns_method": ns_method})

    def _update(self, weight: torch.Tensor, gradient: torch.Tensor, group: _base.Group) -> None:
        if (method := group["ns_method"]) not in _GPU_TYPES:
            raise ValueError(f'ns_method must be "gram" or "standard", not {method!r}')
        momentum = self._average(weight, "momentum_buffer").lerp_(gradient, 1 - group["momentum"])
        update = gradient.lerp(momentum, group["momentum"])
        # A convolution's filters make one matrix, and other tensors are stacks of matrices.
        stack = update.flatten(1)[None] if update.ndim == 4 else update[None].flatten(0, -3)
        stack /= torch.linalg.matrix_norm(stack, keepdim=True) + 1e-7
        stack = stack.to(_GPU_TYPES[method] if stack.is_cuda else stack.dtype)
        rows, columns = stack.shape[1:]
        if rows > columns > 0:
            scale, stack = math.sqrt(rows / columns), _orthogonalize(stack.mT, method).mT
        else:
            scale, stack = 1.0, _orthogonalize(stack, method)
        _base.decay(weight, group)
        weight.sub_(stack.reshape(weight.shape), alpha=group["lr"] * scale)


def _orthogonalize(x: torch.Tensor, method: str) -> torch.Tensor:
    """Five Newton-Schulz iterations on a stack of matrices of norm 1, no taller than wide."""
    if method == "gram" and x.shape[1] < x.shape[2]:
        # Rounding errors in S grow with each iteration, so it is computed anew halfway.
        return _iterate_on_square(_iterate_on_square(x, 2), 3)
    for _ in range(5):
        x = _multiply(_higher_terms(x @ x.mT), x)
    return x


def _iterate_on_square(x: torch.Tensor, iterations: int) -> torch.Tensor:
    """Multiplies the small factors together first, so that the wide X is read only twice."""
    square = x @ x.mT
    terms = _higher_terms(square)
    product = terms + _A * torch.eye(x.shape[1], dtype=x.dtype, device=x.device)
    for _ in range(iterations - 1):
        square = _multiply(terms, _multiply(terms, square))
        terms = _higher_terms(square)
        product = _multiply(terms, product)
    return product @ x


def _higher_terms(square: torch.Tensor) -> torch.Tensor:
    return torch.baddbmm(square, square, square, beta=_B, alpha=_C)


def _multiply(terms: torch.Tensor, matrix: torch.Tensor) -> torch.Tensor:
    return torch.baddbmm(matrix, terms, matrix, beta=_A)
