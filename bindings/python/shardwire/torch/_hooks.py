"""Module and parameter hooks, which tell `Passes` what the model does."""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import shardwire as sw

from ._frames import Needs
from ._frameworks import framework_advice
from ._guards import Guarded
from ._layout import ROOT, Layout, Site
from ._parameters import ShardedParameter
from ._private import (
    never_compiled,
    raw_grad,
    run_forward_hook_last,
    running_ddp,
    tree_map_only,
    unguarded,
)
from ._refusals import DDP_ADVICE
from ._state import State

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

    def __init__(self, state: State, layout: Layout, site: Site) -> None:
        self._state = state
        self._passes = state.passes
        self._needs = Needs(state.units, layout, site)
        module = site.module
        before = module.register_forward_pre_hook(
            _Hook(self._before), prepend=True, with_kwargs=True
        )
        after = module.register_forward_hook(_Hook(self._after), always_call=True)
        self._after_id = after.id
        state.hooks += [before, after]
        if site.unit == ROOT:
            hook = _Hook(self._before_state_dict)
            state.hooks.append(module.register_state_dict_pre_hook(hook))  # type: ignore[no-untyped-call]

    def _before_state_dict(self, *_: Any) -> None:
        # A step only queues the gather of new weights, and a peer's failure cuts that short.
        if not self._state.comm.closed:
            self._state.backend.wait()

    def _before(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not self._passes.frames and (wrapper := running_ddp()) is not None:
            self._refuse_reduction_by(wrapper)
        # The caller's own forward hooks run first, while the unit is whole.
        run_forward_hook_last(module, self._after_id)
        self._passes.begin_call(module, self._needs, (*args, *kwargs.values()) if kwargs else args)

    def _refuse_reduction_by(self, wrapper: nn.Module) -> None:
        for parameter in wrapper.parameters():
            if isinstance(parameter, ShardedParameter) and parameter.requires_grad:
                advice = DDP_ADVICE + framework_advice()
                raise NotImplementedError(f"{parameter._tag.name!r} {advice}")

    def _after(self, module: nn.Module, args: Any, output: Any) -> Any:
        # While an exception unwinds, PyTorch would print a failed library's error at every module.
        unwinding = output is None and sys.exc_info()[1] is not None
        try:
            call = self._passes.current_call(module)
            if call is None:
                return None
            if type(output) is torch.Tensor:
                self._passes.note_results(call, [output])
                return None
            tensors = list(_tensors_in(output, _MAX_DEPTH))
            if any(isinstance(tensor, Guarded) for tensor in tensors):
                output = tree_map_only(Guarded, torch.clone, output)
                tensors = list(_tensors_in(output, _MAX_DEPTH))
            self._passes.note_results(call, tensors)
            return output
        finally:
            try:
                self._passes.end_call(module, unwinding)
            except sw.Error:
                if not unwinding:
                    raise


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


def hook_gradient(parameter: ShardedParameter) -> list[RemovableHandle]:
    """A frozen parameter gets the hook too, since the caller may unfreeze it."""
    with unguarded():
        if not parameter.is_floating_point():
            return []
        required, parameter.requires_grad = parameter.requires_grad, True
        hook = parameter.register_post_accumulate_grad_hook(_hand_over)  # type: ignore[no-untyped-call]
        parameter.requires_grad = required
    return [hook]


def _hand_over(parameter: ShardedParameter) -> None:
    with unguarded():
        gradient = raw_grad.__get__(parameter)
        raw_grad.__set__(parameter, None)
    tag = parameter._tag
    state = tag.owner()
    if not isinstance(state, State) or gradient is None:
        return
    member = state.members[tag.tensor]
    if member.trained:
        state.passes.add_gradient(member, gradient)
    else:
        state.gradients.discard(member)
