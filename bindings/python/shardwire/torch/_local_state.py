"""optimizer.state_dict() and load_state_dict(), which hold one rank's share and need no other."""

from __future__ import annotations

import copy
import hashlib
import warnings
from typing import Any

import torch

from ._masters import catch_up_alone, read_master, write_master
from ._own import OwnRoute
from ._private import hooks_around
from ._route import Route, copied_to_host
from ._unit import Member

_KEY = "shardwire"
_ADVICE = "To move state between ranks or layouts, use shardwire.torch.save() and load()"


def _members(route: Route) -> list[Member]:
    """In the order of PyTorch's numbers for them."""
    return [route.state.member(parameter) for group in route.grouped for parameter in group]


def _identity(optimizer: Any, route: Route) -> dict[str, Any]:
    comm, info = route.state.comm, route.state.library.partition.tensor_info
    places = [
        (tuple(member.shape), member.trained, held.shard_begin, held.shard_count)
        for member in _members(route)
        for held in [info(member.tensor)]
    ]
    # The owners of whole tensors follow from the sizes and the order of all of them.
    wholes = [each for each in optimizer._routes if isinstance(each, OwnRoute) and each.whole]
    owners = [[(m.tensor, m.shape.numel()) for m in each.trained] for each in wholes]
    layout = repr((places, [*map(len, route.grouped)], route in wholes and owners))
    return {
        "rank": comm.rank,
        "world_size": comm.world_size,
        "rule": f"{route.name} ({', '.join(sorted(map(str, route.keys)))})",
        "layout": hashlib.sha256(layout.encode()).hexdigest()[:16],
    }


def state_dict(optimizer: Any, route: Route) -> dict[str, Any]:
    for hook in hooks_around(optimizer, "state_dict", "pre"):
        hook(optimizer)
    state, numbers = route.state, iter(range(sum(map(len, route.grouped))))
    trained = {index: member for index, member in enumerate(_members(route)) if member.trained}
    entries = {index: entry for index, member in trained.items() if (entry := route.read(member))}
    result = {
        "state": entries | optimizer.state.entries,
        "param_groups": [
            group | {"params": [next(numbers) for _ in group["params"]]}
            for group in optimizer.param_groups
        ],
        _KEY: _identity(optimizer, route)
        | {
            "loss_scale": state.library.loss_scale,
            "steps": {index: state.library.steps(m.tensor) for index, m in trained.items()},
            "master": {
                index: route.local(member, "master")
                for index, member in trained.items()
                if member.resting.dtype != torch.float32
            },
            "changes": copied_to_host(route.common.changes(optimizer))
            if isinstance(route, OwnRoute)
            else [],
        },
    }
    for hook in hooks_around(optimizer, "state_dict", "post"):
        result = hook(optimizer, result) or result
    return result


def _check(optimizer: Any, route: Route, saved: dict[str, Any]) -> None:
    if not isinstance(theirs := saved.get(_KEY), dict):
        raise ValueError(f"this is not the state dict of a sharded optimizer. {_ADVICE}")
    ours = _identity(optimizer, route)
    if any(theirs.get(key) != ours[key] for key in ("rank", "world_size")):
        raise ValueError(
            f"this is the optimizer state of rank {theirs.get('rank')} of"
            f" {theirs.get('world_size')}, but this is rank {ours['rank']} of {ours['world_size']}."
            f" Each rank must keep its own. {_ADVICE}"
        )
    if theirs.get("rule") != ours["rule"]:
        raise ValueError(f"this is the state of {theirs.get('rule')}, not of {ours['rule']}")
    if theirs.get("layout") != ours["layout"] or len(saved["param_groups"]) != len(route.groups):
        raise ValueError(
            "this optimizer state was sharded in another layout: its parameters, groups or units"
            f" differ. {_ADVICE}"
        )
    for index, member in enumerate(_members(route)):
        if member.trained:
            route.check(member, saved["state"].get(index, {}))


def load_state_dict(optimizer: Any, route: Route, saved: dict[str, Any]) -> None:
    saved = dict(saved)
    for hook in hooks_around(optimizer, "load_state_dict", "pre"):
        saved = hook(optimizer, saved) or saved
    _check(optimizer, route, saved)
    state, own = route.state, saved[_KEY]
    catch_up_alone(state, "load_state_dict()")
    if own["loss_scale"] != state.library.loss_scale:
        state.library.set_loss_scale(own["loss_scale"])
    others_weights = False
    for index, member in enumerate(_members(route)):
        if not member.trained:
            continue
        state.library._set_steps(member.tensor, own["steps"][index])
        route.write(member, saved["state"].get(index, {}))
        if index in own["master"] and not _refine_master(route, member, own["master"][index]):
            others_weights |= own["steps"][index] > 0
    if others_weights:
        warnings.warn(
            "the model's weights are not those of this optimizer state, so its fp32 master weights"
            " were not restored. Load the weights first",
            stacklevel=3,
        )
    if isinstance(route, OwnRoute):
        route.common.restore(optimizer, copied_to_host(own["changes"]))
    for group, settings in zip(optimizer.param_groups, saved["param_groups"], strict=True):
        group.update({k: copy.deepcopy(v) for k, v in settings.items() if k != "params"})
    others = {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
    optimizer.state.entries = copy.deepcopy(others)
    for hook in hooks_around(optimizer, "load_state_dict", "post"):
        hook(optimizer)


def _refine_master(route: Route, member: Member, saved: torch.Tensor) -> bool:
    """The weights stay as they are, and get back their precision where they are the saved ones."""
    now, dtype = read_master(route.state, member), member.resting.dtype
    saved = saved.to(now.device, torch.float32)
    alike = saved.to(dtype) == now.to(dtype)
    write_master(route.state, member, torch.where(alike, saved, now))
    return bool(alike.all())
