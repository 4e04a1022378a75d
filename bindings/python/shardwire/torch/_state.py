"""Everything that belongs to one sharded model, and how to find it."""

from __future__ import annotations

import weakref

import torch
from torch import nn
from torch.utils._mode_utils import no_dispatch

from ._core import Core
from ._layout import plain_name
from ._parameters import ShardedParameter, raw_data
from ._passes import Passes
from ._unit import Unit


class State:
    """Owned by the model's hooks and by the optimizer, and by nothing that it refers to."""

    def __init__(self, core: Core) -> None:
        self.core = core
        self.comm = core.comm
        self.device = core.device
        self.stream = core.stream
        self.library = core.library
        self.partition = core.partition
        self.stage = core.library.config.stage
        self.units = core.units
        self.slots = core.slots
        self.passes = Passes(core)
        weakref.finalize(self, _let_go, core.units).atexit = False

    @property
    def ids(self) -> dict[str, int]:
        """Tensor numbers by every name that they have in the model."""
        return {name: slot.tensor for slot in self.slots for name in slot.names}

    @property
    def has_gradients(self) -> bool:
        return self.core.gradients.pending

    def settle(self) -> None:
        """Brings the library up to date with what the caller did since the last pass."""
        self.passes.recover()
        if not self.passes.running:
            self.core.resolve_dropped_gradients()
            self.core.recall_moved()
            self.core.adopt_edits(unit for unit in self.units if unit.resident)

    def weights_changed(self) -> None:
        self.core.weights_changed(self.slots)

    def zero_grad(self) -> None:
        self.passes.recover()
        self.core.zero_grad()

    def zero_model_grad(self, set_to_none: bool = True) -> None:
        self.zero_grad()
        self.core.gradients.discarded.clear()


def _let_go(units: list[Unit]) -> None:
    """Parts the parameters from the library, which is about to take its memory back."""
    # A collection may start while torch.compile traces another model, with fake tensors.
    with no_dispatch():
        for unit in units:
            _let_unit_go(unit)


def _let_unit_go(unit: Unit) -> None:
    unit.count(entries=-unit.presence.entries, holds=-unit.presence.holds)
    for buffer in unit.buffers:
        buffer.forget_aliases()
    for slot in unit.slots if unit.resident else ():
        # A leftover `loss` owns the parameters, and would own the library through their memory.
        if slot.parameter._use_count() > 1:  # type: ignore[attr-defined]
            raw_data.__set__(slot.parameter, slot.parameter.detach().clone())


def state_of_parameter(parameter: ShardedParameter) -> State:
    state = parameter._tag.state()
    if state is None:
        raise RuntimeError(f"{parameter._tag.name!r} belongs to a model that no longer exists")
    return state


def state_of(owner: nn.Module | torch.optim.Optimizer) -> State:
    """The state of a sharded model, of any module inside or around one, or of its optimizer."""
    if isinstance(owner, torch.optim.Optimizer):
        parameters = [parameter for group in owner.param_groups for parameter in group["params"]]
    elif isinstance(owner, nn.Module):
        parameters = list(owner.parameters())
    else:
        raise TypeError(f"expected a sharded model or optimizer, not {type(owner).__name__}")
    states = {state_of_parameter(p) for p in parameters if isinstance(p, ShardedParameter)}
    if not states:
        raise ValueError(f"this {type(owner).__name__} is not sharded; call shard() first")
    if len(states) > 1:
        raise ValueError(f"this {type(owner).__name__} holds several sharded models; give one")
    return states.pop()


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a state dict, by name."""
    return {
        plain_name(f"{prefix}.{name}" if prefix else name): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in module._buffers.items()
        if buffer is not None and name not in module._non_persistent_buffers_set
    }
