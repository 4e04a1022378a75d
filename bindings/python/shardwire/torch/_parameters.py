"""The class that a sharded model's parameters take on, so that habits work or raise.

Nothing here refers strongly to the library or back to a parameter: a dropped model goes at once.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NoReturn, Protocol

import torch
from torch import nn

from ._ds_marks import ZeroParamStatus
from ._memory import Part
from ._private import compiler_is_looking, never_compiled, raw_data, unguarded
from ._weak import WeakList


class Owner(Protocol):
    """What a parameter asks of the state that owns it. Tensors go by their numbers."""

    def read_grad(self, tensor: int, reader: FrameType) -> torch.Tensor | None: ...

    def write_grad(self, tensor: int, value: torch.Tensor | None) -> None: ...

    def keep(self, tensors: Sequence[int]) -> None:
        """In the model's forward, makes released embeddings and heads whole for the rest of it."""

    def borrow(self, tensors: Sequence[int]) -> bool:
        """Gives released tensors their values for a while, unless that is not allowed here."""

    def before_reading(self) -> None:
        """Makes the current stream wait for the weights."""

    def before_editing(self, tensor: int) -> None:
        """An entered tensor may be about to change."""


@dataclass(eq=False, slots=True)
class Presence:
    """Why a unit is whole at the moment, if it is."""

    name: str
    entries: int = 0
    holds: set[object] = field(default_factory=set)
    # It is told each result that forward computes from the unit's weights.
    watch: Callable[[torch.Tensor], None] | None = None

    @property
    def whole(self) -> bool:
        return self.entries > 0 or bool(self.holds)


@dataclass(eq=False, slots=True)
class Tag:
    """What a sharded parameter, or a view of one, knows about itself."""

    tensor: int
    name: str
    presence: Presence
    # None where the values are resident.
    part: Part | None
    owner: weakref.ref[Owner]
    # What .data and detach() gave out.
    detached: WeakList[torch.Tensor] = field(default_factory=WeakList)

    @property
    def released(self) -> bool:
        return self.part is not None and not self.presence.whole


class ShardedParameter(nn.Parameter):
    """A parameter that is whole, in memory that the library updates."""

    _tag: Tag

    @property
    @never_compiled  # The compiler would trace the first branch, and so clip nothing.
    def grad(self) -> torch.Tensor | None:
        if compiler_is_looking() or (owner := self._tag.owner()) is None:
            return None
        return owner.read_grad(self._tag.tensor, sys._getframe(2))

    @grad.setter
    def grad(self, value: torch.Tensor | None) -> None:
        if (owner := self._tag.owner()) is not None:
            owner.write_grad(self._tag.tensor, value)
        elif value is not None:
            raise RuntimeError(f"{self._tag.name!r} belongs to a model that no longer exists")

    @grad.deleter
    def grad(self) -> None:
        self.grad = None

    @property
    def data(self) -> torch.Tensor:
        alias = super().data
        self._tag.detached.add(alias)
        return alias

    @data.setter
    def data(self, value: torch.Tensor) -> None:
        self._assign(value)

    @property
    def ds_status(self) -> ZeroParamStatus:
        """Only where initialize() has set `ds_id`."""
        if "ds_id" not in vars(self):
            raise AttributeError("ds_status")
        whole = self._tag.presence.whole
        return ZeroParamStatus.AVAILABLE if whole else ZeroParamStatus.NOT_AVAILABLE

    def detach(self) -> torch.Tensor:
        alias = super().detach()
        self._tag.detached.add(alias)
        return alias

    def _assign(self, value: torch.Tensor) -> None:
        """Switches to the value's memory, as PyTorch does, until the library needs the weights."""
        if value is self:
            return
        require_like(self, value, self._tag.name)
        if hasattr(value, "_tag"):
            value = value.detach()  # A guard gives a released weight its values, or refuses.
        if (other := getattr(value, "_tag", self._tag)) is not self._tag:
            raise tie_refusal(self._tag.name, other.name)
        with unguarded():
            raw_data.__set__(self, value)

    def share_memory_(self) -> NoReturn:
        raise RuntimeError(
            f"{self._tag.name!r} is sharded, so it can't move to shared memory."
            " Give other processes a copy, such as shardwire.torch.full_state_dict(model)"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Parameter:
        return nn.Parameter(self.detach().clone(), self.requires_grad)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.__deepcopy__({}).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


def require_like(values: torch.Tensor, other: torch.Tensor, name: str) -> None:
    if (other.shape, other.dtype, other.device) != (values.shape, values.dtype, values.device):
        raise RuntimeError(
            f"{name!r} is sharded, so its shape, type and device are fixed."
            " Resize or convert the model before shard(), or give shard() dtype= and device="
        )


def tie_refusal(name: str, other: str) -> RuntimeError:
    return RuntimeError(
        f"{name!r} was given the memory of {other!r} after shard(). To tie them, give both modules"
        " one parameter before shard(); to take the values, use copy_() or clone()"
    )
