"""Weights whose memory comes and goes at stage 3. Reading an emptied storage would crash.

A guard sees each operation on such a weight or its views. It refuses those on a released weight,
and tells the running call about the results of the others.
"""

# ruff: noqa: SIM905

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from types import MethodType
from typing import Any

import torch

from ._parameters import (
    Presence,
    ShardedParameter,
    Tag,
    compiler_is_looking,
    is_alias_of,
    never_compiled,
    unguarded,
)


def _released_message(tag: Tag) -> str:
    return (
        f"{tag.name!r} is released: at stage 3 it has values only while its unit"
        f" {tag.presence.name!r} runs. Use it inside `with shardwire.torch.gathered(model):`, or"
        " through full_state_dict() and load_weights(). If another module needs it in forward,"
        " choose units= so that one unit holds both"
    )


# Attributes that give values. The others describe the tensor.
_VALUE_ATTRIBUTES = frozenset("data T mT H mH real imag __cuda_array_interface__".split())
_NEEDS_NO_VALUES = frozenset(
    """size dim ndimension numel nelement element_size __len__ __dir__ get_device is_floating_point
    is_complex is_signed is_inference is_pinned is_shared is_contiguous stride result_type
    has_names _is_view _use_count _has_compatible_shallow_copy_type register_hook
    register_post_accumulate_grad_hook retain_grad grad backward new new_empty new_zeros new_ones
    new_full new_tensor empty_like zeros_like ones_like full_like rand_like randn_like""".split()
)
_CONVERSIONS = frozenset("to type cpu cuda float double half bfloat16".split())
_READS_FIRST_ONLY = _CONVERSIONS | {"type_as", "view_as", "reshape_as", "expand_as"}
# These make aliases that are out of the guard's sight.
_ESCAPES = frozenset(
    """numpy __array__ __dlpack__ __cuda_array_interface__ untyped_storage storage _typed_storage
    set_ __set__ as_subclass""".split()
)


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from _tensors(value)


@never_compiled
def _guard(
    _kind: type,
    func: Any,
    _types: Any,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    kwargs = kwargs or {}
    name = getattr(func, "__name__", "")
    asks_type = name == "type" and len(args) == 1 and not kwargs
    needs_values = name not in _NEEDS_NO_VALUES and not asks_type
    if name in ("__get__", "__set__"):
        attribute = getattr(func.__self__, "fget", func.__self__).__name__
        needs_values = attribute in _VALUE_ATTRIBUTES
        name = attribute if name == "__get__" else name
    with unguarded():
        if not needs_values or compiler_is_looking():
            return func(*args, **kwargs)
        read = args[:1] if name in _READS_FIRST_ONLY else (*args, *kwargs.values())
        weights = [tensor for tensor in _tensors(read) if isinstance(tensor, Guarded)]
        for weight in weights:
            tag = weight._tag
            if not tag.presence.whole:
                # model.to(device) is a common way of saying "stay as you are".
                if name in _CONVERSIONS and func(*args, **kwargs) is weight:
                    return weight
            elif name in _ESCAPES and tag.buffer is not None:
                tag.buffer.escaped = True
        prepare_to_read(weights)
        # The first run of a compiled graph refuses any subclass that is not a parameter.
        views: list[Any] = [weight for weight in weights if isinstance(weight, WeightView)]
        try:
            for view in views:
                view.__class__ = torch.Tensor
            result = func(*args, **kwargs)
        finally:
            for view in views:
                view.__class__ = WeightView
        for tensor in _tensors((result,)):
            for weight in weights:
                follow(tensor, weight)
        return result


def prepare_to_read(weights: Sequence[Any]) -> None:
    """Refuses a released weight, and makes the current stream wait for the others."""
    for weight in weights:
        if not weight._tag.presence.whole:
            raise RuntimeError(_released_message(weight._tag))
    if weights and (state := weights[0]._tag.state()) is not None:
        state.core.backend.reading_stream()


def follow(result: torch.Tensor, weight: Any) -> None:
    """Takes note of a result of a whole weight. Use it under `unguarded`."""
    tag = weight._tag
    if tag.presence.watch is not None:
        tag.presence.watch(result)
    if type(result) is torch.Tensor and is_alias_of(result, weight):
        _as_view(result, WeightView, tag)
        if tag.buffer is not None:
            tag.buffer.track(result)


def _as_view(tensor: torch.Tensor, kind: type[WeightView], tag: Tag) -> torch.Tensor:
    tensor.__class__ = kind
    tensor._tag = tag  # type: ignore[attr-defined]
    return tensor


class _HiddenGuard:
    """A __torch_function__ that is there when the model runs, but not while it is compiled.

    torch.compile then sees what it sees at stage 2, and builds the same graphs.
    """

    def __get__(self, _tensor: object, kind: type) -> Any:
        if compiler_is_looking():
            return torch._C._disabled_torch_function_impl
        return MethodType(_guard, kind)


class Guarded:
    """A weight or view whose unit is running."""

    _tag: Tag
    __torch_function__: Any = _HiddenGuard()

    def __repr__(self) -> str:
        if not self._tag.presence.whole:
            return f"<{self._tag.name!r}, released>"
        with unguarded():
            return super().__repr__()


class Released(Guarded):
    """One with no values. torch.compile sees its guard, and so builds no graph that reads it."""

    __torch_function__: Any = classmethod(_guard)


class GuardedParameter(Guarded, ShardedParameter):  # type: ignore[misc]
    pass


class ReleasedParameter(Released, ShardedParameter):  # type: ignore[misc]
    @property
    def data(self) -> torch.Tensor:
        # Enough for p.data.shape and its like. It never has values, even once the unit has.
        with unguarded():
            outline = self.detach()
        absent = replace(self._tag, presence=Presence(self._tag.presence.name))
        return _as_view(outline, ReleasedView, absent)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._assign(value)


class WeightView(Guarded, torch.Tensor):  # type: ignore[misc]
    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class ReleasedView(Released, WeightView):  # type: ignore[misc]
    pass
