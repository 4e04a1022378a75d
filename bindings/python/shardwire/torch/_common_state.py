"""What an optimizer's steps change beside its parameters' state, such as a group's count of steps.

A step takes many calls of the caller's class, and ranks make different ones. So these changes come
from one more call, on probes: a tiny tensor for each group, which every rank has.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import torch

from ._traits import Traits, placed
from ._trial import noise_for
from ._twin import Common, StandIn, Twins, is_scalar, same

_ABSENT = object()


class Task(NamedTuple):
    """A method of the caller's class, and what it is to change in each of the common tables."""

    common: Common
    work: Callable[[Any], Any]
    changes: list[dict[Any, Any]]


class CommonState:
    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        twins: Twins,
        traits: Traits,
        reserved: Collection[str],
    ) -> None:
        """`reserved` are the attributes that the sharded optimizer takes for itself."""
        self._twins, self._probes, self._reserved = twins, traits.probes, reserved
        self._on_host = traits.on_host
        attributes = Common.of(optimizer).attributes
        self._shadowed = {name: attributes[name] for name in attributes if name in reserved}
        # For each of the common tables, what steps have changed, with its first value.
        self._first: list[dict[Any, Any]] = [{} for _ in Common.of(optimizer).tables()]

    def of(self, optimizer: torch.optim.Optimizer) -> Common:
        common = Common.of(optimizer, self._reserved)
        common.attributes |= self._shadowed
        return common

    def probe(
        self, common: Common, work: Callable[[Any], Any], has_gradients: Callable[[int], bool]
    ) -> Task:
        if not self._probes:
            return Task(common, work, [])
        for probe in self._probes:
            probe.weights.grad = noise_for(probe) if has_gradients(probe.position.group) else None
        twin = self._twins.call(common, self._probes, work)
        return Task(common, work, self._twins.changes(common, twin))

    def call(self, task: Task, stand_ins: list[StandIn]) -> None:
        """Some rules couple tensors only under a condition, which no trial is sure to meet."""
        busy = {each.position.group for each in stand_ins if each.weights.grad is not None}
        twin = self._twins.call(task.common, stand_ins, task.work)
        if not self._probes:
            return
        for index, found in enumerate(self._twins.changes(task.common, twin)):
            expected = task.changes[index]
            for key in found.keys() | (expected.keys() if index in busy else ()):
                values = (found.get(key), expected.get(key))
                if any(map(is_scalar, values)) and not same(*values):
                    raise NotImplementedError(
                        f"{type(twin).__name__} can't be sharded: it couples tensors, since it has"
                        f" set {key!r} from the values of some of them. This step is incomplete"
                    )

    def apply(self, optimizer: Any, changes: list[dict[Any, Any]]) -> None:
        for index, changed in enumerate(changes):
            for key, value in changed.items():
                table = self._table(optimizer, index, key)
                self._first[index].setdefault(key, table.get(key, _ABSENT))
                table[key] = value

    def changes(self, optimizer: Any) -> list[dict[Any, Any]]:
        """All that steps have changed so far, and the probes' state, for a resumed job."""
        return [
            {key: table[key] for key in first if key in table}
            for first, table in zip(self._first, self.of(optimizer).tables(), strict=True)
        ] + [probe.state for probe in self._probes]

    def restore(self, optimizer: Any, changes: list[dict[Any, Any]]) -> None:
        """Undoes this job's changes, and makes those that changes() gave."""
        for index, first in enumerate(self._first):
            while first:
                key, value = first.popitem()
                table = self._table(optimizer, index, key)
                table[key] = value
                if value is _ABSENT:
                    del table[key]
        self.apply(optimizer, changes[: len(self._first)])
        for probe, state in zip(self._probes, changes[len(self._first) :], strict=False):
            probe.state = placed(
                state, self._on_host, operator.methodcaller("to", probe.weights.device)
            )

    def _table(self, optimizer: Any, index: int, key: Any) -> dict[Any, Any]:
        attributes = self._shadowed if key in self._reserved else vars(optimizer)
        tables: list[dict[Any, Any]] = [
            *optimizer.param_groups,
            optimizer.state.entries,
            attributes,
        ]
        return tables[index]
