"""The classes that a sharded model's parameters take on, so that habits work or raise.

Nothing here refers strongly to the library or back to a parameter: a dropped model goes at once.
"""

# ruff: noqa: SIM905

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ._memory import Buffer

if TYPE_CHECKING:
    from ._state import State

unguarded = torch._C.DisableTorchFunctionSubclass

# The properties that the classes below hide. Use them under `unguarded`.
raw_data: Any = torch._C.TensorBase.data
raw_grad: Any = torch._C.TensorBase.grad
_raw_requires_grad: Any = torch._C.TensorBase.requires_grad
_is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


@dataclass(eq=False)
class Presence:
    """Why a unit is whole at the moment, if it is."""

    name: str
    entries: int = 0
    holds: int = 0
    # Told each result that forward computes from the unit's weights.
    watch: Callable[[torch.Tensor], None] | None = None

    @property
    def whole(self) -> bool:
        return self.entries > 0 or self.holds > 0


@dataclass(eq=False)
class Gradients:
    """What plain PyTorch would have in `p.grad` by now."""

    # The library holds gradients that no step has used.
    pending: bool = False
    # There was a backward pass since zero_grad.
    expected: bool = False
    # Tensors that were given `p.grad = None` since that pass.
    dropped: set[int] = field(default_factory=set)
    # Tensors outside the optimizer that got a gradient, which its zero_grad would have left.
    discarded: set[int] = field(default_factory=set)


@dataclass(eq=False)
class Tag:
    """What a sharded parameter, or a view of one, knows about itself."""

    tensor: int
    name: str
    differentiable: bool
    presence: Presence
    gradients: Gradients
    buffer: Buffer | None
    state: weakref.ref[State]
    # What .data and detach() gave out, by id.
    detached: weakref.WeakValueDictionary[int, torch.Tensor] = field(
        default_factory=weakref.WeakValueDictionary
    )


class ShardedParameter(nn.Parameter):
    """A parameter that is whole, in memory that the library updates."""

    _tag: Tag

    @property
    def grad(self) -> None:
        tag = self._tag
        gradients = tag.gradients
        if tag.tensor in gradients.discarded:
            raise RuntimeError(
                f"{tag.name!r} is not in the optimizer that shard() was given, so its gradient was"
                " discarded. Give shard() one optimizer with every parameter that is trained"
            )
        if tag.differentiable and gradients.expected and tag.tensor not in gradients.dropped:
            raise RuntimeError(
                f"the gradient of {tag.name!r} is sharded over the ranks, so .grad can't be read."
                " To clip, give shard() clip_norm=; the norm is optimizer.grad_norm after the step;"
                " to clear, call zero_grad() on the optimizer or the sharded model;"
                " for loss scaling, use optimizer.scale(loss) in place of a GradScaler"
            )

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        tag = self._tag
        if value is not None:
            raise RuntimeError(f"the gradient of {tag.name!r} is sharded, so .grad can't be set")
        tag.gradients.dropped.add(tag.tensor)
        tag.gradients.discarded.discard(tag.tensor)

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        # Unlike the stock .data this shares the version counter, by which edits are noticed.
        return self.detach()

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._assign(value)

    def detach(self) -> torch.Tensor:
        alias = super().detach()
        self._tag.detached[id(alias)] = alias
        return alias

    def _assign(self, value: torch.Tensor) -> None:
        """Copies, where PyTorch would switch to other memory and leave `old = p.data` as it is."""
        if value is self:
            return
        if (value.shape, value.dtype, value.device) != (self.shape, self.dtype, self.device):
            raise RuntimeError(_fixed_message(self._tag))
        values = super().detach()
        with unguarded():
            for alias in list(self._tag.detached.values()):
                alias._fix_weakref()  # type: ignore[attr-defined]
                if alias is not value and _is_alias_of(alias, values):
                    alias.data = alias.clone()
        values.copy_(value)

    @property
    def requires_grad(self) -> bool:
        with unguarded():
            return bool(_raw_requires_grad.__get__(self))

    @requires_grad.setter
    def requires_grad(self, value: bool) -> None:
        if value and not self._tag.differentiable:
            raise RuntimeError(
                f"{self._tag.name!r} was frozen when the model was sharded, and has no optimizer"
                " state. To train it later, freeze it after shard() instead of before"
            )
        with unguarded():
            _raw_requires_grad.__set__(self, value)

    def requires_grad_(self, requires_grad: bool = True) -> ShardedParameter:
        self.requires_grad = requires_grad
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def _fixed_message(tag: Tag) -> str:
    return (
        f"{tag.name!r} is sharded, so its shape, type and device are fixed."
        " Convert the model before shard(), or give shard() dtype= and device="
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


class Guarded:
    """A tensor whose memory comes and goes. Reading an emptied storage would crash the process."""

    _tag: Tag

    @classmethod
    def __torch_function__(
        cls,
        func: Any,
        types: Any,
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
            if not needs_values:
                return func(*args, **kwargs)
            read = args[:1] if name in _READS_FIRST_ONLY else (*args, *kwargs.values())
            weights = [tensor for tensor in _tensors(read) if isinstance(tensor, Guarded)]
            for weight in weights:
                tag = weight._tag
                if not tag.presence.whole:
                    # model.to(device) is a common way of saying "stay as you are".
                    if name in _CONVERSIONS and func(*args, **kwargs) is weight:
                        return weight
                    raise RuntimeError(_released_message(tag))
                if name in _ESCAPES and tag.buffer is not None:
                    tag.buffer.escaped = True
            result = func(*args, **kwargs)
            for tensor in _tensors((result,)):
                for weight in weights:
                    _follow(tensor, weight)
            return result

    def __repr__(self) -> str:
        if not self._tag.presence.whole:
            return f"<{self._tag.name!r}, released>"
        with unguarded():
            return super().__repr__()


def _follow(result: torch.Tensor, weight: Any) -> None:
    tag = weight._tag
    if tag.presence.watch is not None:
        tag.presence.watch(result)
    if type(result) is torch.Tensor and _is_alias_of(result, weight):
        _as_view(result, tag)
        if tag.buffer is not None:
            tag.buffer.track(result)


def _as_view(tensor: torch.Tensor, tag: Tag) -> torch.Tensor:
    tensor.__class__ = WeightView
    tensor._tag = tag  # type: ignore[attr-defined]
    return tensor


class GuardedParameter(Guarded, ShardedParameter):  # type: ignore[misc]
    """A parameter of a unit that is released between uses."""

    @property
    def data(self) -> torch.Tensor:
        if self._tag.presence.whole:
            return self.detach()
        # Enough for p.data.shape and its like. It never has values, even once the unit has.
        with unguarded():
            outline = self.detach()
        return _as_view(outline, replace(self._tag, presence=Presence(self._tag.presence.name)))

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._assign(value)


class WeightView(Guarded, torch.Tensor):  # type: ignore[misc]
    """A view of a GuardedParameter."""

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        return self.detach().clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]
