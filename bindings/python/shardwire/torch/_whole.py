"""Whole weights and gradients of a sharded model: in place for a while, or as a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn

from ._aliases import fold
from ._gatherer import Hold
from ._gradient_tensor import GradientTensor
from ._parameters import ShardedParameter
from ._private import unguarded
from ._refusals import TRAINED_DTYPES
from ._state import State, by_state, state_of, states_of
from ._unit import Member
from ._weights import listing

# A change of a weight by a smaller share than this, or than its type's rounding, is no edit.
_LEAST_EDIT = 1e-4


@contextlib.contextmanager
def gathered(model: nn.Module, write: bool = False) -> Iterator[None]:
    """A context in which the parameters of a sharded model are whole on every rank. Collective.

    While the whole model is gathered, a rank may run it under no_grad without the others.

    Args:
        model: The sharded model, or a module in it or around it.
        write: Whether the parameters may be edited. Rank 0's are then the value on every rank
            afterwards.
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
    hold = Hold([state.units[index] for index in sorted({m.unit for m in members})], write)
    state.passes.recover()
    if any(not (unit.resident or unit.presence.whole) for unit in hold.units):
        state.join()
    # After an exception nothing collective can follow, since peers may not have failed.
    with gatherer.holding(hold):
        if write:
            yield
            gatherer.commit(hold.units)
            return
        # An enclosing gathered() answers for edits itself.
        alone = [member for member in members if state.units[member.unit].presence.holds == {hold}]
        overwrites, sums = gatherer.overwrites, _sums(alone)
        yield
        if gatherer.overwrites == overwrites and (changed := _changed(sums)):
            raise RuntimeError(
                f"{listing(changed)} changed inside gathered() without write=True, or inside"
                " GatheredParameters without modifier_rank=0"
            )


def _sums(members: list[Member]) -> dict[Member, torch.Tensor]:
    with unguarded(), torch.no_grad():
        return {
            member: fold(member.parameter, torch.float32)
            for member in members
            if member.parameter.dtype in TRAINED_DTYPES
        }


def _changed(before: dict[Member, torch.Tensor]) -> list[str]:
    """An edit that is more than rounding shows a forgotten write=True. Every edit is kept.

    Merging an adapter and unmerging it again leaves such rounding.
    """
    changed = []
    for member, sums in _sums(list(before)).items():
        share = max(_LEAST_EDIT, 4 * torch.finfo(member.parameter.dtype).eps)
        if torch.dist(sums, before[member]) > share * torch.linalg.vector_norm(before[member]):
            changed.append(member.names[0])
    return changed


def full_state_dict(
    model: nn.Module, *, rank0_only: bool = False, trained_only: bool = False
) -> dict[str, Any]:
    """What `model.state_dict()` would give unsharded, as a copy on the CPU. Collective.

    Args:
        model: The sharded model. Its tied names share one tensor in the result.
        rank0_only: The other ranks get an empty dict, and need no memory for it.
        trained_only: Leaves out frozen parameters and buffers.
    """
    state = state_of(model)
    state.meet_to_save()
    state.library.compare_weights(state.backend.stream())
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
    for member, copy in copy_members(state, names, wanted).items():
        result.update(dict.fromkeys(names[member], copy))
    return result if wanted else {}


def copy_members(
    state: State, members: Collection[Member], wanted: bool
) -> dict[Member, torch.Tensor]:
    """Whole copies on the CPU, or none on a rank that wants none. Collective."""
    partition, stream = state.library.partition, state.backend.stream
    copies = {}
    for index in sorted({member.unit for member in members}):
        # Each read would otherwise gather the whole unit again.
        with partition.gathered([index], stream()):
            for member in filter(members.__contains__, state.units[index].members):
                if wanted:
                    dtype = member.parameter.dtype
                    copies[member] = torch.empty(member.shape, dtype=dtype, device="cpu")
                partition.read(member.tensor, copies.get(member), stream=stream())
    return copies


def full_grad(parameter: torch.Tensor) -> torch.Tensor | None:
    """A copy of what parameter.grad would be unsharded, or None. Collective.

    It is the average over the ranks, with any clipping so far and without the loss scale.
    """
    if not isinstance(parameter, torch.Tensor) or isinstance(parameter, GradientTensor):
        raise TypeError(f"full_grad() takes a parameter, not a {type(parameter).__name__}")
    for state, (member,) in by_state([parameter]).items():
        shards = state.shards_of(member.tensor)
        return None if shards is None else shards.whole(member.tensor)
    return None if parameter.grad is None else parameter.grad.detach().clone()
