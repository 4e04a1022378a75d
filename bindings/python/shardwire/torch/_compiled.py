"""Guards compiled graphs, whose generated code uses weights out of the guards' sight.

A graph reads weights, even released ones if PyTorch skips checking its inputs, and may return views
of them. It runs as an autograd.Function, whose node reads them again in backward.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

from ._calls import note_function_node
from ._guards import follow, guarded_among, prepare_to_read
from ._private import is_alias_of, unguarded, watch_function_nodes, wrap_compiled_graphs


@functools.cache
def watch_compiled_graphs() -> None:
    """Lasts as long as the process, and changes nothing for tensors that are not guarded."""
    watch_function_nodes(note_function_node)
    wrap_compiled_graphs(_with_guard)


def _with_guard(compiled: Callable[..., Any], parameters: list[Any], examples: list[Any]) -> Any:
    # PyTorch 2.4 keeps the weights in the graph's module, and later versions make them inputs.
    own = guarded_among(parameters)
    if not (own or guarded_among(examples)):
        return compiled

    def run(*inputs: Any) -> Any:
        weights = guarded_among((*own, *inputs))
        prepare_to_read(weights)
        results = compiled(*inputs)
        with unguarded():
            for result in results:
                if type(result) is torch.Tensor:
                    _follow_view(result, weights)
        return results

    return run


def _follow_view(result: torch.Tensor, weights: list[Any]) -> None:
    # A unit's weights share one storage, so a view belongs to the last that starts at or before it.
    aliased = [weight for weight in weights if is_alias_of(result, weight)]
    if earlier := [weight for weight in aliased if _start(weight) <= _start(result)] or aliased:
        follow(result, [max(earlier, key=_start)])


def _start(tensor: torch.Tensor) -> int:
    return int(tensor.storage_offset()) * tensor.element_size()
