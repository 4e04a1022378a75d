"""Lets a sharded model be sharded again, as for a new optimizer, without ever being whole."""

from __future__ import annotations

import contextlib

import torch
from torch import nn

from ._parameters import ShardedParameter
from ._state import State, by_state
from ._unit import Unit


class Former:
    """The states that a model's parameters belong to so far. Most often there are none."""

    def __init__(self, model: nn.Module) -> None:
        """Collective, and changes nothing."""
        self._states = by_state(model.parameters())
        self._gathered = contextlib.ExitStack()
        self._unit: Unit | None = None
        for state, members in self._states.items():
            name = members[0].names[0]
            if len(members) < len(state.members) and not state.tree.lies_in(model):
                raise ValueError(
                    f"{name!r} is already sharded, in a larger model; give all of that"
                )
            state.meet()
            if any(unit.presence.whole for unit in state.units):
                raise ValueError(f"{name!r} is already sharded, and can't be again while gathered")
            state.library.compare_weights(state.backend.stream())

    def take(self, parameter: nn.Parameter) -> torch.Tensor:
        """Makes the parameter a plain one, and returns its values. Collective."""
        if not isinstance(parameter, ShardedParameter):
            return parameter
        ((state, (member,)),) = by_state([parameter]).items()
        partition, stream = state.library.partition, state.backend.stream()
        if self._unit is not (unit := state.units[member.unit]):
            self._gathered.close()
            self._gathered.enter_context(partition.gathered([unit.index], stream))
            self._unit = unit
        values = torch.empty(member.shape, dtype=parameter.dtype, device=member.device)
        partition.read(member.tensor, values, stream=stream)
        parameter.__class__ = nn.Parameter  # type: ignore[assignment]
        return values

    def end(self) -> None:
        """Frees the states, once the model's parameters are taken. Collective."""
        for state in self._states:
            for parameter in (member.parameter for member in state.members):
                if state in by_state([parameter]):  # It has left the model, as an old head does.
                    parameter.data = self.take(parameter)
        self._gathered.close()
        for state in self._states:
            _retire(state)


def _retire(state: State) -> None:
    for hook in state.hooks:
        hook.remove()
    if (model := state.tree.model()) is not None:
        for name in state.methods:
            vars(model).pop(name, None)
    for unit in state.units:  # Nothing may point the parameters at this state's memory again.
        unit.members.clear()
        unit.transient.clear()
        for part in unit.parts:
            part.forget_aliases()
    for member in state.members:  # An optimizer that has ended may still own the state.
        member.resting, member.saved, member.exposure = torch.empty(0), None, None
    state.memory.drop_spares()
    state.library.close()
