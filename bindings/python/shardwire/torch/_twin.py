"""Runs the caller's optimizer class on stand-ins for some of its parameters.

Each call gets a twin of the optimizer: an object of the caller's class, with the optimizer's
settings, whose groups hold only the stand-ins. What a call changes in those settings goes with the
twin, so that all calls of a step start alike.
"""

from __future__ import annotations

import copy
import inspect
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import nn

from . import _bitsandbytes
from ._private import optimizer_hooks, tree_leaves, without_hooks

_LISTED = ("params", "param_names")
_SEQUENCES = (list, tuple, set, frozenset)
_MAX_DEPTH = 4


class Position(NamedTuple):
    """Where a parameter stands in the optimizer's groups."""

    group: int
    place: int


@dataclass(eq=False, slots=True)
class StandIn:
    position: Position
    weights: nn.Parameter  # With its gradient.
    state: dict[Any, Any]


@dataclass
class Common:
    """All of an optimizer that is not the state of a parameter."""

    groups: list[dict[str, Any]]
    entries: dict[Any, Any]  # Of `state`.
    attributes: dict[str, Any]

    @classmethod
    def of(cls, optimizer: torch.optim.Optimizer, without: Collection[str] = ()) -> Common:
        apart = {"state", "param_groups", "step", *optimizer_hooks(optimizer), *without}
        entries = getattr(optimizer.state, "entries", optimizer.state).items()
        return cls(
            optimizer.param_groups,
            {key: value for key, value in entries if not isinstance(key, torch.Tensor)},
            {name: value for name, value in vars(optimizer).items() if name not in apart},
        )

    def tables(self) -> list[dict[Any, Any]]:
        return [*self.groups, self.entries, self.attributes]


def stand_in_for(parameter: torch.Tensor, values: torch.Tensor) -> nn.Parameter:
    """Optimizers read the marks that scripts leave on parameters, such as `use_muon`."""
    weights = nn.Parameter(values)
    ours = ("_tag", "ds_id", "ds_numel", "ds_shape")  # They would pass it off as a sharded one.
    vars(weights).update({name: mark for name, mark in vars(parameter).items() if name not in ours})
    return weights


class Twins:
    def __init__(self, kind: type[torch.optim.Optimizer], optimizer: torch.optim.Optimizer) -> None:
        self._kind = kind
        self._hooks = optimizer_hooks(optimizer)
        self._original = id(optimizer)
        known = {id(p) for group in optimizer.param_groups for p in group["params"]}

        def names_parameters(value: Any) -> bool:
            leaves = tree_leaves([*value] if isinstance(value, (dict, set)) else value)
            return any((leaf if type(leaf) is int else id(leaf)) in known for leaf in leaves)

        # Tables of parameters, such as their names, are translated for each twin.
        self._by_parameter = {
            name
            for name, value in Common.of(optimizer).attributes.items()
            if names_parameters(value)
        }
        # The attributes whose changes are dropped.
        self.left_out = {*self._by_parameter, _bitsandbytes.MANAGER}

    def make(self, common: Common, stand_ins: Sequence[StandIn]) -> torch.optim.Optimizer:
        twin = object.__new__(self._kind)
        groups: list[dict[str, Any]] = [
            {key: [] if key in _LISTED else copied(value) for key, value in group.items()}
            for group in common.groups
        ]
        state = defaultdict[Any, Any](dict, copied(common.entries))
        for each in stand_ins:
            index, place = each.position
            groups[index]["params"].append(each.weights)
            if "param_names" in groups[index]:
                groups[index]["param_names"].append(common.groups[index]["param_names"][place])
            if each.state:
                state[each.weights] = each.state
        attributes = vars(twin)
        for name, value in common.attributes.items():
            if name in self._by_parameter:
                attributes[name] = copied(value, _translation(common, stand_ins))
            elif inspect.ismethod(value) and id(value.__self__) == self._original:
                attributes[name] = value.__func__.__get__(twin)
            else:
                attributes[name] = copied(value)
        attributes.update({name: {} for name in self._hooks}, param_groups=groups, state=state)
        _bitsandbytes.translate_overrides(twin, common.groups, [s.position for s in stand_ins])
        return twin

    def call(
        self, common: Common, stand_ins: Sequence[StandIn], work: Callable[[Any], Any]
    ) -> torch.optim.Optimizer:
        """Updates the stand-ins, and returns the twin that did it."""
        twin = self.make(common, stand_ins)
        work(twin)
        for each in stand_ins:
            each.state = twin.state.get(each.weights, {})
        return twin

    def changes(self, common: Common, twin: torch.optim.Optimizer) -> list[dict[Any, Any]]:
        """What the twin has changed in each of the common tables."""
        after = Common.of(twin, self.left_out)
        return [
            {
                key: value
                for key, value in new.items()
                if key not in _LISTED and not inspect.ismethod(value)
                if key not in old or not same(old[key], value)
            }
            for old, new in zip(common.tables(), after.tables(), strict=True)
        ]


def method(name: str, *arguments: Any, **options: Any) -> Callable[[Any], Any]:
    """The work of calling a twin's method. Hooks have run on the optimizer itself."""
    return lambda twin: without_hooks(getattr(type(twin), name))(twin, *arguments, **options)


def _translation(common: Common, stand_ins: Sequence[StandIn]) -> Callable[[Any], Any]:
    by_id = {
        id(common.groups[each.position.group]["params"][each.position.place]): each.weights
        for each in stand_ins
    }

    def translate(leaf: Any) -> Any:
        if type(leaf) is int:
            return id(by_id[leaf]) if leaf in by_id else leaf
        return by_id.get(id(leaf), leaf)

    return translate


def copied(value: Any, translate: Callable[[Any], Any] | None = None, depth: int = 0) -> Any:
    """A copy of the containers and scalar tensors, which a step may change in place."""
    if isinstance(value, dict) and depth < _MAX_DEPTH:
        table = copy.copy(value)
        table.clear()
        for key, item in value.items():
            table[copied(key, translate, _MAX_DEPTH)] = copied(item, translate, depth + 1)
        return table
    if type(value) in _SEQUENCES and depth < _MAX_DEPTH:
        return type(value)(copied(item, translate, depth + 1) for item in value)
    if type(value) is deque:
        return value.copy()
    if type(value) is torch.Tensor and value.numel() == 1:
        return value.clone()
    return value if translate is None else translate(value)


def is_scalar(value: Any) -> bool:
    return (
        value.numel() == 1
        if isinstance(value, torch.Tensor)
        else isinstance(value, (int, float, str))
    )


def same(first: Any, second: Any) -> bool:
    """Equal values in containers of the same form. Other objects must be identical."""
    if first is second:
        return True
    if type(first) is not type(second):
        return False
    if isinstance(first, torch.Tensor):
        return first.device == second.device and torch.equal(first, second)
    if isinstance(first, dict):
        return same([*first.items()], [*second.items()])
    if isinstance(first, (list, tuple, deque)):
        return len(first) == len(second) and all(map(same, first, second))
    return isinstance(first, (int, float, str, set, frozenset)) and first == second
