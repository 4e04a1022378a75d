"""Whole weights of a sharded model: in place for a while, or as a copy."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ._parameters import ShardedParameter
from ._state import state_of
from ._unit import Slot
from ._weights import listing


@contextlib.contextmanager
def gathered(model: nn.Module, write: bool = False) -> Iterator[None]:
    """Makes the parameters of a sharded model, or of a module in one, whole. Collective.

    While the whole model is gathered, ranks may run it under no_grad as often as each likes. With
    `write`, rank 0's parameters are the value on every rank afterwards.
    """
    state = state_of(model)
    state.settle()
    tags = [p._tag for p in model.parameters() if isinstance(p, ShardedParameter)]
    indices = {state.slots[tag.tensor].unit for tag in tags}
    units = [unit for unit in state.units if unit.index in indices or not unit.slots]
    state.core.hold(units)
    try:
        yield
    except BaseException:
        # Peers may not have failed, so nothing collective can follow.
        for unit in units:
            if not unit.resident:
                unit.accept_versions()
        raise
    else:
        if write:
            state.partition.commit([unit.index for unit in units], 0, state.stream())
        # An enclosing gathered() answers for edits itself.
        alone = [unit for unit in units if write or unit.presence.holds == 1]
        edited = [slot.names[0] for unit in alone for slot in unit.edited()]
        for unit in alone:
            if write or not unit.resident:
                unit.accept_versions()
        if edited and not write:
            raise RuntimeError(f"{listing(edited)} changed inside gathered() without write=True")
    finally:
        state.core.release(units)


def full_state_dict(
    model: nn.Module, *, rank0_only: bool = False, trained_only: bool = False
) -> dict[str, Any]:
    """What model.state_dict() would give unsharded, as a copy on the CPU. Collective.

    Tied names share one tensor. With `rank0_only`, the other ranks get an empty dict and need no
    memory for it. With `trained_only`, frozen parameters and buffers are left out.
    """
    state = state_of(model)
    state.settle()
    wanted = not rank0_only or state.comm.rank == 0
    result = model.state_dict(keep_vars=True)
    names: dict[Slot, list[str]] = {}
    for name, value in list(result.items()):
        slot = state.slots[value._tag.tensor] if isinstance(value, ShardedParameter) else None
        if trained_only and not (slot and slot.trained):
            del result[name]
        elif slot is not None:
            names.setdefault(slot, []).append(name)
        elif wanted and isinstance(value, torch.Tensor):
            result[name] = value.detach().to("cpu", copy=True)
    for unit in state.units:
        slots = [slot for slot in unit.slots if slot in names]
        if not slots:
            continue
        # Each read would otherwise gather the whole unit again.
        state.partition.gather([unit.index], state.stream())
        try:
            for slot in slots:
                shape, dtype = slot.parameter.shape, slot.parameter.dtype
                copy = torch.empty(shape, dtype=dtype, device="cpu") if wanted else None
                state.partition.read(slot.tensor, copy, stream=state.stream())
                result.update(dict.fromkeys(names[slot], copy))
        finally:
            state.partition.release([unit.index], state.stream())
    return result if wanted else {}
