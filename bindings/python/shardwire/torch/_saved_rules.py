"""What a checkpoint holds of the optimizers, beside the arrays that the library saves itself."""

from __future__ import annotations

from typing import Any

import shardwire as sw
from shardwire import checkpoint

from . import _extra
from ._optimizer import ShardedOptimizer
from ._own import Kept, OwnRoute

_ADVICE = "load weights only, with no optimizer, to use it anyway"


def _own(optimizers: list[ShardedOptimizer]) -> list[tuple[Any, OwnRoute]]:
    return [(each, each._route) for each in optimizers if isinstance(each._route, OwnRoute)]


def _keys(route: OwnRoute) -> list[str]:
    return sorted(map(str, route.keys))


def _encodable(values: dict[Any, Any]) -> dict[Any, Any]:
    """Schedulers keep values in groups too. An object that code put here is left to that code."""
    return {
        key: value
        for key, value in values.items()
        if key not in ("params", "param_names") and _extra.can_encode(value)
    }


def store(optimizers: list[ShardedOptimizer], extras: checkpoint.Extras) -> dict[str, Any]:
    """Gives `extras` each tensor's data, and returns the sections for the rank's own."""
    if not optimizers:
        return {}
    for optimizer in optimizers:
        optimizer._route.push_groups(optimizer)
        optimizer._keep_state_view()
    groups = [_encodable(group) for each in optimizers for group in each.param_groups]
    rules = []
    for optimizer, route in _own(optimizers):
        for member in route.trained:
            # The library takes it from a rank that holds the state. Having none is saved too.
            kept = route.kept.get(member.tensor, Kept([], {}))
            try:
                data = _extra.encode({"arrays": kept.arrays, "state": kept.rest})
            except TypeError as error:
                raise TypeError(f"{route.name}, for {member.names[0]!r}: {error}") from None
            extras.set_tensor_data(member.tensor, data)
        changes = [*map(_encodable, route.common.changes(optimizer))]
        rules.append({"keys": _keys(route), "changes": changes})
    return {"param_groups": groups} | ({"rules": rules} if rules else {})


def well_formed(sections: dict[str, Any]) -> bool:
    rules = sections.get("rules", [])
    return isinstance(rules, list) and all(
        isinstance(rule, dict)
        and isinstance(rule.get("keys"), list)
        and isinstance(rule.get("changes"), list)
        and all(isinstance(table, dict) for table in rule["changes"])
        for rule in rules
    )


def check(optimizers: list[ShardedOptimizer], sections: dict[str, Any], path: Any) -> None:
    """The library compares the classes' names and arrays, which two rules may have in common."""
    own, saved = _own(optimizers), sections.get("rules", [])
    if len(saved) < len(own):
        reason = f"it lacks the state of {own[-1][1].name}"
        raise sw.Error(f'can\'t load "{path}": {reason}; {_ADVICE}', sw.Status.CHECKPOINT)
    for (_, route), rule in zip(own, saved, strict=False):
        if rule["keys"] != _keys(route):
            raise sw.Error(
                f'can\'t load "{path}": it holds the state {rule["keys"]}, but {route.name} keeps'
                f" {_keys(route)}; {_ADVICE}",
                sw.Status.CHECKPOINT,
            )


def restore(
    optimizers: list[ShardedOptimizer], sections: dict[str, Any], extras: checkpoint.Extras
) -> None:
    for optimizer in optimizers:
        optimizer._keep_state_view()
    for (optimizer, route), rule in zip(_own(optimizers), sections.get("rules", []), strict=False):
        route.common.restore(optimizer, rule["changes"])
        for member in route.trained:
            if data := extras.tensor_data(member.tensor):
                saved = _extra.decode(data)
                route.keep(member.tensor, Kept(saved["arrays"], saved["state"]))
    groups = sections.get("param_groups", [])
    for optimizer in optimizers:
        if len(groups) < optimizer._route.groups.stop:  # It was saved through the C API.
            optimizer._route.pull_groups(optimizer)
            continue
        for group, index in zip(optimizer.param_groups, optimizer._route.groups, strict=True):
            group.update(groups[index])
