"""This rank's shards of the fp32 master weights, as for keeping an average with no gather."""

from __future__ import annotations

from collections.abc import Mapping

import torch
from torch import nn

from ._memory import as_tensor
from ._replicas import in_first_replica
from ._state import State, states_of
from ._transfer import failing_together
from ._unit import Member
from ._weights import listing

_OWN = "Each rank must give its own, from the same layout"


def catch_up_alone(state: State, call: str) -> None:
    """Outside gathered(), the library can take up the caller's edits with no other rank."""
    if any(unit.presence.holds for unit in state.units):
        raise RuntimeError(f"{call} works on shards, so it can't be called inside gathered()")
    state.passes.recover()
    if state.library.phase.kind is None:
        state.gatherer.catch_up()


def read_master(state: State, member: Member) -> torch.Tensor:
    """A flat copy, which is on the host if any of it is offloaded."""
    library, stream = state.library, state.backend.stream()
    count = library.partition.tensor_info(member.tensor).shard_count
    if not count:
        return torch.empty(0, dtype=torch.float32, device=member.device)
    on_device = library.state_shard(member.tensor, "master", "device", stream)
    if on_device.count == count:
        return as_tensor(on_device.data).clone()
    values = torch.empty(count, dtype=torch.float32, device="cpu")
    library.read_array(member.tensor, "master", values, stream)
    return values


def write_master(state: State, member: Member, values: torch.Tensor) -> None:
    flat = values.detach().to(state.backend.device, torch.float32).contiguous()
    state.library.write_state(member.tensor, "master", flat, state.backend.stream())


def _trained(model: nn.Module, call: str) -> dict[str, tuple[State, Member]]:
    owners: dict[nn.Parameter, tuple[State, Member]] = {}
    for state, members in states_of(model).items():
        catch_up_alone(state, call)
        owners |= {member.parameter: (state, member) for member in members if member.trained}
    return {name: owners[p] for name, p in model.named_parameters() if p in owners}


def master_shards(model: nn.Module) -> dict[str, torch.Tensor]:
    """A copy of this rank's fp32 elements of each trained parameter of `model`. Not collective.

    The result has a flat tensor for each name, which may be empty. In the order of a group's ranks,
    those make up the parameter. They serve to keep an average of the weights with no gather.
    """
    return {name: read_master(*own) for name, own in _trained(model, "master_shards()").items()}


def _check(known: dict[str, tuple[State, Member]], shards: Mapping[str, torch.Tensor]) -> None:
    if unknown := [name for name in shards if name not in known]:
        raise ValueError(f"{listing(unknown)}: the model trains no parameter of that name")
    for name, values in shards.items():
        state, member = known[name]
        count = state.library.partition.tensor_info(member.tensor).shard_count
        if values.shape != (count,):
            raise ValueError(
                f"this rank's shard of {name!r} has shape ({count},), not {tuple(values.shape)}."
                f" {_OWN}"
            )


def _refuse_copies(state: State, shards: Mapping[str, torch.Tensor]) -> None:
    """Collective. A group's ranks hold different elements, so values that vary can't be alike."""
    if not in_first_replica(state.library):
        shards = {}
    spreads = [values.detach().float().std() for values in shards.values() if len(values) > 1]
    found = state.backend.exchange([sum(map(float, spreads))])
    varying = found[found > 0].tolist()
    if len(set(varying)) < len(varying):
        raise ValueError(f"several ranks gave the same shards. {_OWN}")


def load_master_shards(model: nn.Module, shards: Mapping[str, torch.Tensor]) -> None:
    """Sets parameters of `model` from `shards`, a dict like that of master_shards(). Collective.

    Each rank gives its own shards, of some parameters or of all.
    """
    known = _trained(model, "load_master_shards()")
    for state in states_of(model):
        with failing_together(state.backend):
            _check(known, shards)
        _refuse_copies(state, shards)
    for name, values in shards.items():
        write_master(*known[name], values)
    for state in states_of(model):
        state.library.partition.publish(state.backend.stream())
        state.gatherer.weights_changed(
            [known[name][1] for name in shards if known[name][0] is state]
        )
