"""How one optimizer's steps are taken, and where its state is."""

from __future__ import annotations

import abc
import copy
from typing import Any

import torch

import shardwire as sw

from ._private import tree_map_only
from ._state import State
from ._unit import Member

# This rank's share of a parameter's state, under the optimizer's own keys.
Entry = dict[Any, Any]


def copied_to_host(state: Any) -> Any:
    """Tensors of other classes, such as quantized ones, may have no way to be copied."""

    def copied(leaf: Any) -> Any:
        if type(leaf) is torch.Tensor:
            return leaf.detach().to("cpu", copy=True)
        return leaf if isinstance(leaf, torch.Tensor) else copy.deepcopy(leaf)

    return tree_map_only(object, copied, state)


class Route(abc.ABC):
    """The optimizer owns its route, so methods are given the optimizer."""

    name: str
    # The keys that a parameter's state can have.
    keys: set[Any]
    # Whether a step changes a parameter that has no gradient.
    moves_idle = False

    def __init__(self, state: State, optimizer: torch.optim.Optimizer, groups: range) -> None:
        self.state = state
        state.routes.add(self)
        # The library's numbers for the optimizer's groups.
        self.groups = groups
        # The parameters of each group, as they were sharded.
        self.grouped: list[list[Any]] = [list(group["params"]) for group in optimizer.param_groups]
        self.members = list({state.member(p): None for group in self.grouped for p in group})
        self.trained = [member for member in self.members if member.trained]

    def push_groups(self, optimizer: torch.optim.Optimizer) -> None:
        """Gives the library what it needs of the groups' settings."""
        if len(optimizer.param_groups) != len(self.groups):
            raise RuntimeError("parameter groups can't be added or removed after shard()")

    def pull_groups(self, optimizer: torch.optim.Optimizer) -> None:  # noqa: B027
        """The reverse, after loading a checkpoint that a C program saved."""

    @abc.abstractmethod
    def step(self, optimizer: torch.optim.Optimizer, scale: float | None, /) -> sw.StepResult:
        """With a scale, the gradients are finished, and the library doesn't clip them."""

    @abc.abstractmethod
    def read(self, member: Member) -> Entry: ...

    @abc.abstractmethod
    def check(self, member: Member, entry: Entry) -> None:
        """Refuses what write() can't take."""

    @abc.abstractmethod
    def write(self, member: Member, entry: Entry) -> None:
        """The reverse of read()."""

    def _like(self, member: Member, _name: str) -> torch.Tensor:
        """Flat host memory for this rank's elements of an array."""
        count = self.state.library.partition.tensor_info(member.tensor).shard_count
        return torch.empty(count, dtype=torch.float32, device="cpu")

    def local(self, member: Member, name: str) -> torch.Tensor:
        """A flat copy of this rank's elements of an array, on the host."""
        values = self._like(member, name)
        self.state.library.read_array(member.tensor, name, values, self.state.backend.stream())
        return values

    def require_local(self, member: Member, key: str, values: Any, dtype: torch.dtype) -> None:
        count = self.state.library.partition.tensor_info(member.tensor).shard_count
        if not isinstance(values, torch.Tensor) or (values.shape, values.dtype) != (
            (count,),
            dtype,
        ):
            raise ValueError(
                f"the state {key!r} of {member.names[0]!r} must be this rank's shard, a flat tensor"
                f" of {count} x {dtype}"
            )

    def set_local(self, member: Member, name: str, values: torch.Tensor | None) -> None:
        flat = self._like(member, name).zero_() if values is None else values.detach().reshape(-1)
        self.state.library.write_array(
            member.tensor, name, flat.cpu().contiguous(), self.state.backend.stream()
        )
