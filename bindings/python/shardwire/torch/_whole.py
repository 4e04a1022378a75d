"""Whole weights of a sharded model: in place for a while, or as a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ._parameters import ShardedParameter
from ._state import State, state_of, states_of
from ._unit import Member
from ._weights import listing

# A change of a weight's norm by a smaller share than this, or than its type's rounding, is no edit.
_LEAST_EDIT = 1e-4


@contextlib.contextmanager
def gathered(model: nn.Module, write: bool = False) -> Iterator[None]:
    """Makes the parameters of a sharded model, or of a module in or around one, whole. Collective.

    While the whole model is gathered, ranks may run it under no_grad as often as each likes. With
    `write`, rank 0's parameters are the value on every rank afterwards.
    """
    with gathered_members(states_of(model), write):
        yield


@contextlib.contextmanager
def gathered_members(members: dict[State, list[Member]], write: bool) -> Iterator[None]:
    """Its cost grows with the members' units, and not with the rest of their models."""
    with contextlib.ExitStack() as stack:
        for state, own in members.items():
            stack.enter_context(_held(state, own, write))
        yield


@contextlib.contextmanager
def _held(state: State, members: list[Member], write: bool) -> Iterator[None]:
    gatherer = state.gatherer
    units = [state.units[index] for index in sorted({member.unit for member in members})]
    state.passes.recover()
    gatherer.hold(units)
    # After an exception nothing collective can follow, since peers may not have failed.
    try:
        if write:
            gatherer.writing[id(units)] = units
            yield
            gatherer.commit(units)
        else:
            # An enclosing gathered() answers for edits itself.
            alone = [member for member in members if state.units[member.unit].presence.holds == 1]
            revision, norms = gatherer.revision, _norms(alone)
            yield
            if gatherer.revision == revision:
                _refuse_changed(norms)
    finally:
        gatherer.writing.pop(id(units), None)
        gatherer.release(units)


def _norms(members: list[Member]) -> dict[Member, torch.Tensor]:
    values = {member: member.values() for member in members}
    return {
        member: torch.linalg.vector_norm(tensor)
        for member, tensor in values.items()
        if tensor.is_floating_point() and tensor.element_size() > 1
    }


def _refuse_changed(before: dict[Member, torch.Tensor]) -> None:
    """Every edit is kept, but one that is more than rounding shows a forgotten write=True.

    Merging an adapter and unmerging it again leaves such rounding.
    """
    changed = []
    for member, norm in _norms(list(before)).items():
        share = max(_LEAST_EDIT, 2 * torch.finfo(norm.dtype).eps)
        if (norm - before[member]).abs() > share * before[member]:
            changed.append(member.names[0])
    if changed:
        raise RuntimeError(f"{listing(changed)} changed inside gathered() without write=True")


def full_state_dict(
    model: nn.Module, *, rank0_only: bool = False, trained_only: bool = False
) -> dict[str, Any]:
    """What model.state_dict() would give unsharded, as a copy on the CPU. Collective.

    Tied names share one tensor. With `rank0_only`, the other ranks get an empty dict and need no
    memory for it. With `trained_only`, frozen parameters and buffers are left out.
    """
    state = state_of(model)
    state.catch_up()
    partition, stream = state.library.partition, state.backend.stream
    wanted = not rank0_only or state.comm.rank == 0
    result = model.state_dict(keep_vars=True)
    names: dict[Member, list[str]] = {}
    for name, value in list(result.items()):
        member = state.member(value) if isinstance(value, ShardedParameter) else None
        if trained_only and not (member and member.trained):
            del result[name]
        elif member is not None:
            names.setdefault(member, []).append(name)
        elif wanted and isinstance(value, torch.Tensor):
            result[name] = value.detach().to("cpu", copy=True)
    for unit in state.units:
        members = [member for member in unit.members if member in names]
        if not members:
            continue
        # Each read would otherwise gather the whole unit again.
        with partition.gathered([unit.index], stream()):
            for member in members:
                shape, dtype = member.parameter.shape, member.parameter.dtype
                copy = torch.empty(shape, dtype=dtype, device="cpu") if wanted else None
                partition.read(member.tensor, copy, stream=stream())
                result.update(dict.fromkeys(names[member], copy))
    return result if wanted else {}
