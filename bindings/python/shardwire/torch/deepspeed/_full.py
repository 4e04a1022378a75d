"""A parameter's whole gradient, master weights and optimizer state, in fp32.

Each function is collective. A getter gives a copy, and a setter takes the same value on every rank.
"""

from __future__ import annotations

import torch

from .._masters import catch_up_alone, read_master
from .._replicas import in_first_replica
from .._route import Entry, Route
from .._state import State, by_state
from .._unit import Member


def safe_get_full_grad(param: torch.Tensor) -> torch.Tensor | None:
    """A whole fp32 copy of the gradient of `param`, or None if it has none. Collective.

    Call it between backward and the step. As in DeepSpeed, it is multiplied by the loss scale.
    """
    for state, (member,) in by_state([param]).items():
        if (shards := state.shards_of(member.tensor)) is None:
            return None
        return shards.whole(member.tensor, torch.float32).mul_(shards.loss_scale)
    return param.grad


def safe_set_full_grad(param: torch.Tensor, value: torch.Tensor) -> None:
    """Replaces the gradient of `param` with `value`, which every rank gives alike. Collective."""
    state, member = _require_trained(param)
    flat = _flattened(member, value)
    if (shards := state.shards_of(member.tensor)) is None:
        raise RuntimeError(
            f"{member.names[0]!r} has no gradient to set. It has one from a backward pass that"
            " uses it until the step"
        )
    for begin, piece in shards.open(member.tensor):
        piece.copy_(flat[begin : begin + len(piece)])


def safe_get_full_fp32_param(param: torch.Tensor) -> torch.Tensor | None:
    """A whole copy of the master weights of `param`, or None if it is not trained. Collective."""
    if (found := _trained(param)) is None:
        return None
    state, member = found
    _meet(state, "safe_get_full_fp32_param()")
    return _assembled(state, member, _own_span(state, member), read_master(state, member))


def safe_set_full_fp32_param(param: torch.Tensor, value: torch.Tensor) -> None:
    """Sets `param` and its master weights to `value`, which every rank gives alike. Collective."""
    state, member = _require_trained(param)
    flat = _flattened(member, value).to(state.backend.device)
    _meet(state, "safe_set_full_fp32_param()")
    state.library.partition.write(member.tensor, flat, stream=state.backend.stream())
    state.gatherer.weights_changed([member])


def safe_get_full_optimizer_state(param: torch.Tensor, optim_state_key: str) -> torch.Tensor | None:
    """A whole fp32 copy of an optimizer state of `param`, or None if it is frozen. Collective.

    `optim_state_key` names a state with a value for each element, such as "exp_avg".
    """
    if (found := _trained(param)) is None:
        return None
    _, entry, span = _state_share(*found, optim_state_key)
    return _assembled(*found, span, None if span is None else entry[optim_state_key])


def safe_set_full_optimizer_state(
    param: torch.Tensor, value: torch.Tensor, optim_state_key: str
) -> None:
    """Sets the state `optim_state_key` of `param` to `value`, alike on every rank. Collective."""
    state, member = _require_trained(param)
    flat = _flattened(member, value)
    route, entry, span = _state_share(state, member, optim_state_key)
    if span is not None:
        entry[optim_state_key].view(-1).copy_(flat[span])
        route.write(member, entry)


def _trained(parameter: torch.Tensor) -> tuple[State, Member] | None:
    owners = by_state([parameter]).items()
    return next(((state, member) for state, (member,) in owners if member.trained), None)


def _require_trained(parameter: torch.Tensor) -> tuple[State, Member]:
    if (found := _trained(parameter)) is None:
        raise ValueError(
            f"this parameter of shape {tuple(parameter.shape)} is not trained by an engine, so it"
            " has no gradient, master weights or optimizer state"
        )
    return found


def _flattened(member: Member, value: torch.Tensor) -> torch.Tensor:
    if value.numel() != member.shape.numel():
        shapes = f"{tuple(member.shape)}, but the value has {tuple(value.shape)}"
        raise ValueError(f"{member.names[0]!r} has the shape {shapes}")
    return value.detach().reshape(-1).to(torch.float32, copy=True).contiguous()


def _meet(state: State, call: str) -> None:
    catch_up_alone(state, call)
    state.meet()


def _own_span(state: State, member: Member) -> slice:
    info = state.library.partition.tensor_info(member.tensor)
    return slice(info.shard_begin, info.shard_begin + info.shard_count)


def _state_share(state: State, member: Member, key: str) -> tuple[Route, Entry, slice | None]:
    """A copy of this rank's state, and the elements that it has under `key`, if any."""
    state.meet()
    route = next((route for route in state.routes.alive() if member in route.trained), None)
    if route is None:
        raise RuntimeError(f"the optimizer of {member.names[0]!r} no longer exists")
    entry, size = route.read(member), member.shape.numel()
    span = slice(0, size) if getattr(route, "whole", False) else _own_span(state, member)
    values, count = entry.get(key), span.stop - span.start
    has = type(values) is torch.Tensor and values.is_floating_point() and values.numel() == count
    if state.backend.exchange([count * has * in_first_replica(state.library)]).sum() != size:
        raise ValueError(
            f"{route.name} has no state {key!r} with a value for each element of"
            f" {member.names[0]!r}. Its first update makes {sorted(map(str, route.keys))}"
        )
    return route, entry, span if has else None


def _assembled(
    state: State, member: Member, span: slice | None, own: torch.Tensor | None
) -> torch.Tensor:
    whole = torch.zeros(member.shape.numel(), dtype=torch.float32, device=member.device)
    if own is not None and in_first_replica(state.library):
        whole[span] = own.reshape(-1)
    state.comm.all_reduce(whole, stream=state.backend.stream())
    state.backend.wait()
    return whole.view(member.shape)
