"""The class that a sharded model's parameters take on, so that habits work or raise.

Nothing here refers strongly to the library or back to a parameter: a dropped model goes at once.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ._memory import Buffer

if TYPE_CHECKING:
    from ._state import State

unguarded = torch._C.DisableTorchFunctionSubclass
# Unlike torch.compiler.disable, it puts off importing the compiler until the first call.
never_compiled = torch._compile._disable_dynamo

# The properties that the classes below hide. Use them under `unguarded`.
raw_data: Any = torch._C.TensorBase.data
raw_grad: Any = torch._C.TensorBase.grad
is_alias_of = torch._C._is_alias_of  # type: ignore[attr-defined]


def compiler_is_looking() -> bool:
    """Whether torch.compile is building a graph on this thread, and so not running the model."""
    return torch._guards.CompileContext.try_get() is not None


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
        if compiler_is_looking():
            return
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
                if alias is not value and is_alias_of(alias, values):
                    alias.data = alias.clone()
        values.copy_(value)

    # torch.compile can't read requires_grad through a property.
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "requires_grad" and value and not self._tag.differentiable:
            raise RuntimeError(
                f"{self._tag.name!r} was frozen when the model was sharded, and has no optimizer"
                " state. To train it later, freeze it after shard() instead of before"
            )
        super().__setattr__(name, value)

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
