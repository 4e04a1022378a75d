"""Module and parameter hooks, which tell `Passes` what the model does."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

import shardwire as sw

from ._guards import Guarded
from ._layout import ROOT, Site
from ._parameters import ShardedParameter, never_compiled, raw_grad, unguarded
from ._passes import Passes
from ._state import State
from ._unit import Slot

# Outputs are searched for tensors to this depth, which also ends a cycle of objects.
_MAX_DEPTH = 8


class _Hook:
    """deepcopy would share a plain function, and the copy would drive the original's state."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function

    @never_compiled
    def __call__(self, *arguments: Any) -> Any:
        return self._function(*arguments)

    def __reduce_ex__(self, protocol: Any) -> Any:
        raise TypeError(
            "a sharded model can't be copied or pickled. Copy it before shard(), or use"
            " shardwire.torch.full_state_dict() or save()"
        )


class ModuleHooks:
    """The module owns its hooks, and they own the state; nothing here owns the module."""

    def __init__(self, state: State, site: Site) -> None:
        units = state.units
        self._state = state
        self._passes = state.passes
        self._own = None if site.unit is None else units[site.unit]
        self._borrowed = [units[index] for index in sorted(site.borrowed)]
        module = site.module
        module.register_forward_pre_hook(_Hook(self._before), prepend=True, with_kwargs=True)
        self._after_id = module.register_forward_hook(_Hook(self._after), always_call=True).id
        if site.unit == ROOT:
            module.register_state_dict_pre_hook(_Hook(self._before_state_dict))  # type: ignore[no-untyped-call]

    def _before_state_dict(self, *_: Any) -> None:
        # A step only queues the gather of new weights, and a peer's failure cuts that short.
        if not self._state.comm.closed:
            self._state.core.backend.wait()

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        # The caller's own forward hooks run first, while the unit is whole.
        module._forward_hooks.move_to_end(self._after_id)  # type: ignore[attr-defined]
        inputs = [value for value in (*args, *kwargs.values()) if isinstance(value, torch.Tensor)]
        self._passes.begin_call(module, self._own, self._borrowed, inputs)

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        # While an exception unwinds, PyTorch would print a failed library's error at every module.
        repeats = [sw.Error] if output is None and sys.exc_info()[1] is not None else []
        try:
            call = self._passes.current_call(module)
            if call is None:
                return None
            tensors = list(_tensors_in(output, _MAX_DEPTH))
            if any(isinstance(tensor, Guarded) for tensor in tensors):
                output = tree_map_only(Guarded, torch.clone, output)
                tensors = list(_tensors_in(output, _MAX_DEPTH))
            for tensor in tensors:
                call.watch(tensor)
            return output
        finally:
            with contextlib.suppress(*repeats):
                self._passes.end_call(module)


def _tensors_in(value: Any, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
        return
    if depth == 0 or isinstance(value, (nn.Module, type)) or callable(value):
        return
    if isinstance(value, Mapping):
        parts: Any = value.values()
    elif isinstance(value, (list, tuple)):
        parts = value
    elif dataclasses.is_dataclass(value):
        parts = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    else:
        # Any other object, such as a distribution, may lead anywhere: look only just inside it.
        parts, depth = getattr(value, "__dict__", {}).values(), min(depth, 2)
    for part in parts:
        yield from _tensors_in(part, depth - 1)


def hook_gradient(passes: Passes, slot: Slot) -> None:
    # The garbage collector can't see through a tensor's hooks, so they own nothing.
    hook = partial(_hand_over, weakref.ref(passes), slot.trained)
    with unguarded():
        slot.parameter.register_post_accumulate_grad_hook(hook)  # type: ignore[no-untyped-call]


def _hand_over(owner: weakref.ref[Passes], trained: bool, parameter: ShardedParameter) -> None:
    with unguarded():
        gradient = raw_grad.__get__(parameter)
        raw_grad.__set__(parameter, None)
    passes, tag = owner(), parameter._tag
    if passes is None or gradient is None:
        return
    if trained:
        passes.add_gradient(tag.tensor, gradient)
    else:
        tag.gradients.discarded.add(tag.tensor)
