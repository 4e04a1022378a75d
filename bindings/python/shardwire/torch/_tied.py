"""Saves two copies of the largest gradient in a model whose embedding is also its output head.

Autograd would keep the head's gradient through all of backward, to add the embedding's to it. The
library adds fp32 gradients up as well, so it takes the head's at once. For a second 16-bit gradient
it would need the whole unit in fp32, so autograd keeps those, and adds in place.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ._parameters import ShardedParameter
from ._private import has_gradient_hooks, is_transpose, unguarded, will_run
from ._state import State

# From a linear layer's output to its weight: a reshape, a bias, the product and the transpose.
_DEPTH = 4


def hook_tied_heads(model: nn.Module) -> list[RemovableHandle]:
    embeddings = {module.weight for module in model.modules() if type(module) is nn.Embedding}
    return [
        module.register_forward_hook(_find_transpose)
        for module in model.modules()
        if type(module) is nn.Linear and module.weight in embeddings
    ]


def _find_transpose(module: nn.Module, _inputs: Any, output: Any) -> None:
    if torch.compiler.is_compiling() or not isinstance(module.weight, ShardedParameter):
        return
    nodes = [getattr(output, "grad_fn", None)]
    for _ in range(_DEPTH):
        edges = [(node, source) for node in nodes if node for source, _ in node.next_functions]
        for node, source in edges:
            if getattr(source, "variable", None) is module.weight and is_transpose(node):
                node.register_hook(partial(_divert, source))
                return
        nodes = [source for _, source in edges]


def _divert(
    accumulator: Any, gradients: tuple[torch.Tensor | None], _: Any
) -> tuple[torch.Tensor | None] | None:
    (gradient,) = gradients
    if gradient is None or gradient.requires_grad or type(gradient) is not torch.Tensor:
        return None
    parameter = accumulator.variable
    state = parameter._tag.owner()
    diverts = gradient.dtype is torch.float32 and _is_unseen(accumulator)
    if diverts and isinstance(state, State) and state.member(parameter).trained:
        state.passes.add_gradient(state.member(parameter), gradient)
        state.gradients.flush()
        return (None,)
    # Autograd adds in place only to a tensor that has its storage to itself, which no view has.
    return (gradient.new_empty(0).set_(gradient),)  # type: ignore[call-overload]


def _is_unseen(accumulator: Any) -> bool:
    """Whether the sum would go to the library, with nobody looking at it on the way."""
    parameter = accumulator.variable
    with unguarded():
        is_watched = has_gradient_hooks(parameter)
        return not is_watched and parameter.requires_grad and will_run(accumulator)
