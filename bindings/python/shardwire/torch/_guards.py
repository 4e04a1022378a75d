"""Weights whose memory comes and goes at stage 3. Reading an emptied storage would crash.

A guard sees each operation on such a weight or its views. For a released weight it asks the owner
for the values, or refuses. It tells the running call about the results of the others.
"""

# ruff: noqa: SIM905

from __future__ import annotations

import functools
import sys
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import torch

from ._ds_marks import Absent
from ._frameworks import framework_advice
from ._parameters import Owner, Presence, ShardedParameter, Tag, require_like
from ._private import (
    DESCRIBING,
    STORAGE_GETTERS,
    compiler_is_looking,
    hidden_from_compiler,
    is_alias_of,
    never_compiled,
    unguarded,
)


def _released_message(tag: Tag) -> str:
    return (
        f"{tag.name!r} is released: at stage 3 it has values only while its unit"
        f" {tag.presence.name!r} runs. Use it inside `with shardwire.torch.gathered(model):`, or"
        " through full_state_dict() and load_weights(). If another module needs it in forward,"
        " choose units= so that one unit holds both" + framework_advice()
    )


# Attributes that give values. The others describe the tensor.
_VALUE_ATTRIBUTES = frozenset("data T mT H mH real imag __cuda_array_interface__".split())
_NEEDS_NO_VALUES = DESCRIBING | frozenset(
    """size dim ndimension numel nelement element_size __len__ __dir__ get_device is_floating_point
    is_complex is_signed is_inference is_pinned is_shared is_contiguous stride result_type
    has_names requires_grad_ register_hook register_post_accumulate_grad_hook retain_grad grad
    backward new new_empty new_zeros new_ones new_full new_tensor empty_like zeros_like ones_like
    full_like rand_like randn_like""".split()
)
_CONVERSIONS = frozenset("to type cpu cuda float double half bfloat16".split())
_READS_FIRST_ONLY = _CONVERSIONS | {"type_as", "view_as", "reshape_as", "expand_as"}
# These make aliases that are out of the guard's sight.
_ESCAPES = STORAGE_GETTERS | frozenset(
    """numpy __array__ __dlpack__ __cuda_array_interface__ untyped_storage storage set_ __set__
    as_subclass""".split()
)
# These may edit their first argument, as do those with one underscore at the end of the name.
_EDITS = _ESCAPES | frozenset(
    "data __setitem__ __iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ipow__".split()
)


@functools.cache
def _may_edit(name: str, module: str | None) -> slice | None:
    """Which arguments. PyTorch counts most edits, but not all, and also those of no effect."""
    if name in _EDITS or (name.endswith("_") and not name.endswith("__")):
        return slice(2 if name == "set_" else 1)
    if name in ("batch_norm", "instance_norm"):  # Their running statistics.
        return slice(1, 3) if module == "torch.nn.functional" else slice(3, 5)
    return slice(None) if (module or "").startswith("torch.distributed") else None


def guarded_among(values: Iterable[Any]) -> list[Any]:
    found = []
    for value in values:
        if type(value) is torch.Tensor:
            continue
        if isinstance(value, Guarded):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += guarded_among(value)
    return found


def _guard(
    func: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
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
        weights = guarded_among(read)
        if name in _CONVERSIONS and weights and _stays(func, args, kwargs):
            return args[0]
        prepare_to_read(weights)
        if edited := _may_edit(name, getattr(func, "__module__", None)):
            _prepare_to_edit(read[edited], escapes=name in _ESCAPES)
        if name == "__dlpack__":  # It keeps the very tensor, which a release would point elsewhere.
            args = (args[0].detach().requires_grad_(args[0].requires_grad), *args[1:])
        # The first run of a compiled graph refuses any subclass that is not a parameter.
        views: list[Any] = [weight for weight in weights if isinstance(weight, WeightView)]
        try:
            for view in views:
                view.__class__ = torch.Tensor
            result = func(*args, **kwargs)
        finally:
            for view in views:
                view.__class__ = WeightView
        follow(result, weights)
        return result


def _stays(conversion: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> bool:
    """Whether a released weight is as the conversion asks, as it often is in model.to(device)."""
    if not isinstance(args[0], Released) or kwargs.get("copy"):
        return False
    weight: Any = args[0]
    sample = weight.new_empty([0] * weight.dim())
    converted = conversion(sample, *args[1:], **kwargs)
    return bool((converted.dtype, converted.device) == (sample.dtype, sample.device))


def prepare_to_read(weights: Sequence[Any]) -> None:
    """Borrows or refuses the released weights, and makes the current stream wait for all."""
    unentered = [weight for weight in weights if not weight._tag.presence.entries]
    if unentered and (released := [w for w in unentered if not w._tag.presence.whole]):
        for owner in dict.fromkeys(weight._tag.owner() for weight in released):
            _borrow(owner, [weight for weight in released if weight._tag.owner() is owner])
    if weights and (owner := weights[0]._tag.owner()) is not None:
        owner.before_reading()


def _prepare_to_assign(parameter: Any, value: Any) -> None:
    if value is not parameter:
        require_like(parameter, value, parameter._tag.name)
        prepare_to_read(guarded_among((parameter, value)))
        with unguarded():
            _prepare_to_edit([parameter])


def _prepare_to_edit(values: Sequence[Any], escapes: bool = False) -> None:
    for tag in (tensor._tag for tensor in guarded_among(values)):
        if tag.part is not None and tag.presence.whole and (owner := tag.owner()) is not None:
            owner.before_editing(tag.tensor)
            tag.part.escaped |= escapes


def _borrow(owner: Owner | None, weights: list[Any]) -> None:
    if owner is not None:
        owner.keep([weight._tag.tensor for weight in weights])
        if not (weights := [weight for weight in weights if not weight._tag.presence.whole]):
            return
    # A view from an earlier call of the unit stays parked until the next.
    refused = [weight for weight in weights if type(weight) in (WeightView, ReleasedView)]
    tensors = [weight._tag.tensor for weight in weights]
    if owner is None or refused or not owner.borrow(tensors):
        raise RuntimeError(_released_message((refused or weights)[0]._tag))


def follow(result: Any, weights: Sequence[Any]) -> None:
    """Takes note of what an operation made of some weights. Use it under `unguarded`."""
    if not isinstance(result, torch.Tensor):
        for item in result if isinstance(result, (list, tuple)) else ():
            follow(item, weights)
        return
    told = None
    for weight in weights:
        tag = weight._tag
        if not (tag.presence.entries or tag.presence.holds):
            continue  # It was borrowed, so its memory stays for whoever refers to it.
        if (watch := tag.presence.watch) is not None and watch is not told:
            (told := watch)(result)
        if type(result) is torch.Tensor and is_alias_of(result, weight):
            _as_view(result, WeightView, tag)
            if tag.part is not None:
                tag.part.track(result)


def _as_view(tensor: torch.Tensor, kind: type[WeightView], tag: Tag) -> torch.Tensor:
    tensor.__class__ = kind
    tensor._tag = tag  # type: ignore[attr-defined]
    return tensor


@never_compiled
def _guard_of_class(_kind: type, *call: Any, **keywords: Any) -> Any:
    return _guard(*call, **keywords)


@functools.cache
def _only_reads(name: str, module: str | None) -> bool:
    """Whether a function reads all of its arguments and edits none, as most do."""
    is_special = name in _NEEDS_NO_VALUES or name in _READS_FIRST_ONLY or name == "__get__"
    return not (is_special or _may_edit(name, module))


@never_compiled
def _hidden_guard(
    _hider: object,
    _tensor: object,
    _kind: type,
    func: Any,
    types: Any,
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Takes a short cut for a plain read of entered parameters. The compiler never calls it."""
    if not _only_reads(getattr(func, "__name__", ""), getattr(func, "__module__", None)):
        return _guard(func, types, args, kwargs)
    weights = guarded_among((*args, *kwargs.values()) if kwargs else args)
    for weight in weights:
        if type(weight) is not GuardedParameter or not weight._tag.presence.entries:
            return _guard(func, types, args, kwargs)
    with unguarded():
        if weights and (owner := weights[0]._tag.owner()) is not None:
            owner.before_reading()
        result = func(*args, **kwargs) if kwargs else func(*args)
        follow(result, weights)
        return result


class Guarded:
    """A weight or view whose unit is running."""

    _tag: Tag
    # torch.compile sees what it sees at stage 2, and builds the same graphs.
    __torch_function__: Any = hidden_from_compiler(_hidden_guard)

    def __repr__(self) -> str:
        if not self._tag.presence.whole:
            return f"<{self._tag.name!r}, released>"
        with unguarded():
            return super().__repr__()


class Released(Guarded):
    """One with no values. torch.compile sees its guard, and so builds no graph that reads it."""

    __torch_function__: Any = classmethod(_guard_of_class)


class GuardedParameter(Guarded, ShardedParameter):  # type: ignore[misc]
    def _assign(self, value: torch.Tensor) -> None:
        _prepare_to_assign(self, value)
        super()._assign(value)


class ReleasedParameter(Released, ShardedParameter):  # type: ignore[misc]
    @property
    def data(self) -> torch.Tensor:
        if not compiler_is_looking() and (owner := self._tag.owner()) is not None:
            owner.keep([self._tag.tensor])
            if not isinstance(self, Released):
                return self.data
        with unguarded():
            outline = super().data
        absent = replace(self._tag, presence=Presence(self._tag.presence.name))
        return _as_view(outline, Outline, absent)

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        _prepare_to_assign(self, value)
        self._assign(value)

    def detach(self) -> torch.Tensor:
        if "ds_id" in vars(self) and sys._getframe(1).f_code.co_name == "_save_to_state_dict":
            return Absent.like(self)
        return super().detach()


class WeightView(Guarded, torch.Tensor):  # type: ignore[misc]
    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class ReleasedView(Released, WeightView):  # type: ignore[misc]
    pass


class Outline(ReleasedView):
    """A released weight's .data. It becomes a plain alias when the weight is borrowed or held."""
