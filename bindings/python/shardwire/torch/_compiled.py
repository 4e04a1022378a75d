"""Reports the two things that a compiled graph does with weights out of the guards' sight.

It runs as an autograd.Function, whose node reads the weights in backward. And where a result is a
view of a weight, C++ code makes that view.
"""

from __future__ import annotations

import functools
import importlib
from typing import Any

import torch

from ._calls import note_function_node
from ._guards import Guarded, follow
from ._parameters import never_compiled, unguarded


@functools.cache
def watch_compiled_graphs() -> None:
    """Lasts as long as the process, and changes nothing for tensors that are not guarded."""
    node_class: Any = torch.autograd.function.BackwardCFunction
    node_class.__init__ = never_compiled(note_function_node)

    runtime: Any = importlib.import_module("torch._functorch._aot_autograd.runtime_wrappers")
    make_view = runtime.gen_alias_from_base

    def make_guarded_view(base: torch.Tensor, *arguments: Any, **options: Any) -> torch.Tensor:
        view: torch.Tensor = make_view(base, *arguments, **options)
        if isinstance(base, Guarded):
            with unguarded():
                follow(view, base)
        return view

    runtime.gen_alias_from_base = make_guarded_view
