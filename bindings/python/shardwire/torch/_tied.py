"""Saves a copy of the largest gradient in a model whose embedding is also its output head.

Autograd adds the two gradients in place only if the first has its storage to itself. A linear layer
gives a transposed view, whose base counts as a second owner, so the sum would take a third buffer.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from ._parameters import ShardedParameter

# From a linear layer's output to its weight: a reshape, a bias, the product and the transpose.
_DEPTH = 4


def hook_tied_heads(model: nn.Module) -> None:
    embeddings = {module.weight for module in model.modules() if type(module) is nn.Embedding}
    for module in model.modules():
        if type(module) is nn.Linear and module.weight in embeddings:
            module.register_forward_hook(_find_transpose)


def _find_transpose(module: nn.Module, _inputs: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not isinstance(module.weight, ShardedParameter):
        return
    nodes = [getattr(output, "grad_fn", None)]
    for _ in range(_DEPTH):
        edges = [(node, source) for node in nodes if node for source, _ in node.next_functions]
        for node, source in edges:
            if getattr(source, "variable", None) is module.weight and node.name() == "TBackward0":
                node.register_hook(_drop_base)
                return
        nodes = [source for _, source in edges]


def _drop_base(gradients: tuple[torch.Tensor | None], _: Any) -> tuple[torch.Tensor] | None:
    (gradient,) = gradients
    if gradient is None or gradient.requires_grad or type(gradient) is not torch.Tensor:
        return None
    return (gradient.new_empty(0).set_(gradient),)  # type: ignore[call-overload]
