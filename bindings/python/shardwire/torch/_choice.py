"""Gives each of the optimizers that shard() is given a route."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import shardwire as sw

from ._fused import FusedRoute, algorithm_of, group_settings
from ._loss_scale import Scaling
from ._optimizer import RESERVED, ShardedOptimizer, take_over
from ._own import OwnRoute
from ._private import tensors_in
from ._route import Route
from ._state import State
from ._traits import Traits, refuse_at_sight, try_out
from ._twin import Twins


@dataclass
class _Own:
    rule: int
    twins: Twins
    traits: Traits
    # For each parameter with state: a tensor of its first shape and type, and that state.
    first: dict[Any, Any]


class Choice:
    """Until take_over(), it changes no optimizer."""

    def __init__(
        self,
        model: nn.Module,
        optimizers: Sequence[torch.optim.Optimizer],
        elementwise: bool | Sequence[bool | None] | None,
    ) -> None:
        self._optimizers = optimizers
        if not isinstance(elementwise, (list, tuple)):
            elementwise = [elementwise] * len(optimizers)  # type: ignore[list-item]
        if len(elementwise) != len(optimizers) or not {*elementwise} <= {True, False, None}:
            raise ValueError("elementwise must be True, False or None, or one for each optimizer")
        self._elementwise = elementwise
        # The library's groups, for each optimizer and for each of their parameters.
        self._ranges: list[range] = []
        self.groups: dict[nn.Parameter, int] = {}
        self.group_count = 0
        known = set(model.parameters())
        for optimizer in optimizers:
            self._add(optimizer, known)
        # The library has one fused rule, which goes where it saves the most.
        fusable = [optimizer for optimizer in optimizers if algorithm_of(optimizer)]
        self._fused = max(fusable, key=_elements, default=None)
        self.algorithm = "sgd" if optimizers else "no_update"
        if self._fused is not None:
            self.algorithm = algorithm_of(self._fused) or ""
            if any(self._fused.state.values()):
                raise ValueError(
                    "the optimizer has state, which sharding would lose; give a new one, and load"
                    " its state after shard()"
                )
        self._own: dict[int, _Own] = {}

    def _add(self, optimizer: torch.optim.Optimizer, known: set[nn.Parameter]) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"expected a torch.optim.Optimizer, not {type(optimizer).__name__}")
        if isinstance(optimizer, ShardedOptimizer):
            raise ValueError("the optimizer is already sharded")
        refuse_at_sight(optimizer)
        first, self.group_count = self.group_count, self.group_count + len(optimizer.param_groups)
        self._ranges.append(range(first, self.group_count))
        for index, group in enumerate(optimizer.param_groups):
            if group.get("differentiable"):
                raise NotImplementedError(
                    "the optimizer option differentiable=True is not supported"
                )
            for parameter in group["params"]:
                shape = tuple(parameter.shape)
                if parameter not in known:
                    raise ValueError(
                        f"the optimizer's group {index} has a tensor of shape {shape}"
                        " that is not a parameter of the model"
                    )
                if self.groups.setdefault(parameter, first + index) < first:
                    raise ValueError(f"a parameter of shape {shape} is in two of the optimizers")

    def add_rules(self, description: sw.Model, device: torch.device) -> None:
        """Tries out the classes that are to do their own arithmetic, and describes their state."""
        for index, optimizer in enumerate(self._optimizers):
            if optimizer is self._fused:
                continue
            twins = Twins(type(optimizer), optimizer)
            traits = try_out(optimizer, twins, self._elementwise[index], device)
            name, whole = type(optimizer).__name__, not traits.elementwise
            rule = description.add_rule(name, self._ranges[index], traits.arrays, whole=whole)
            first = {
                parameter: (torch.empty_like(parameter, device="meta"), entry)
                for parameter, entry in optimizer.state.items()
                if isinstance(parameter, torch.Tensor) and entry
            }
            self._own[index] = _Own(rule, twins, traits, first)

    def check(self, state: State) -> None:
        """Refuses bad settings, and state that ranks made from different weights. Collective."""
        library = state.library
        for own in self._own.values():
            tensors = tensors_in([entry for _, entry in own.first.values()])
            sums = (
                math.nan if t.is_meta else float(t.detach().sum(dtype=torch.float32))
                for t in tensors
            )
            found = state.backend.exchange([sum(sums)])
            if len(set(found[~found.isnan()].tolist())) > 1:
                raise ValueError(
                    "the optimizer was made with state that differs between ranks, but all start"
                    " from rank 0's weights. Build the model from the same seed on every rank"
                )
        for optimizer, groups in zip(self._optimizers, self._ranges, strict=True):
            if optimizer is self._fused:
                for index, group in zip(groups, optimizer.param_groups, strict=True):
                    library.set_group(index, group_settings(group))

    def take_over(self, state: State) -> list[ShardedOptimizer]:
        """Collective."""
        routes: list[Route] = []
        scaling, sharded = Scaling(), []
        for index, (optimizer, groups) in enumerate(
            zip(self._optimizers, self._ranges, strict=True)
        ):
            if (own := self._own.pop(index, None)) is None:
                route: Route = FusedRoute(state, optimizer, groups)
            else:
                route = OwnRoute(
                    state, optimizer, groups, own.rule, own.twins, own.traits, RESERVED
                )
            routes.append(route)
            sharded.append(take_over(optimizer, route, routes, scaling))
            if own is not None and own.first and isinstance(route, OwnRoute):
                route.take_first_state(optimizer, own.first)
        return sharded


def _elements(optimizer: torch.optim.Optimizer) -> int:
    parameters = (p for group in optimizer.param_groups for p in group["params"])
    return sum(parameter.numel() for parameter in parameters if parameter.requires_grad)
