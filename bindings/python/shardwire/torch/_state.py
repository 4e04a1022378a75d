"""Everything that belongs to one sharded model, and how to find it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Iterable, Sequence
from types import FrameType
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

import shardwire as sw

from ._backend import backend_for
from ._frameworks import framework_advice
from ._gatherer import Gatherer
from ._gradient_memory import GradientMemory
from ._gradient_shards import GradientShards
from ._gradient_tensor import GradientTensor, Source
from ._gradients import Gradients
from ._guards import ReleasedParameter
from ._layout import Layout, Placement
from ._memory import GatherMemory, as_tensor, placeholder
from ._parameters import ShardedParameter, Tag
from ._passes import Passes
from ._private import (
    CONVERT_CODE,
    frames,
    in_backward,
    in_custom_forward,
    no_dispatch,
    owner_count,
    raw_data,
    swap_tensors,
    unguarded,
)
from ._transfer import advising
from ._tree import Tree
from ._unit import Member, Unit
from ._weak import WeakList

# These read every weight, and programs call them on one rank alone. They go by identity, since
# code that torch.compile has made may have no hash.
_WHOLE_MODEL_CODE = {
    id(nn.Module.state_dict.__code__),
    id(nn.Module.load_state_dict.__code__),
    id(CONVERT_CODE),
}

# Every rank reads gradients in these modules, also one that has made no backward pass.
_READERS_ON_ALL_RANKS = {torch.nn.utils.clip_grad_norm_.__module__, torch.amp.GradScaler.__module__}


class State:
    """Owned by the model's hooks and by the optimizer, and by nothing that it refers to."""

    def __init__(
        self,
        model: nn.Module,
        layout: Layout,
        comm: sw.Communicator,
        description: sw.Model,
        config: sw.OptimizerConfig,
    ) -> None:
        """Collective. It changes nothing in the model, whose parameters join through adopt()."""
        self.comm = comm
        self.backend = backend = backend_for(comm)
        self.memory = GatherMemory(backend)
        shards = GradientMemory(backend) if backend.caches else None
        self.library = library = sw.Optimizer(
            comm, description, config, memory=self.memory, gradient_memory=shards
        )
        self.memory.open_pool(library.partition)
        self.tree = Tree(model, layout)
        self.members: list[Member] = []
        self.routes = WeakList[Any]()  # Those of its optimizers, which own them.
        self.gatherer = Gatherer(library, backend, self.memory, layout.unit_names)
        self.units = self.gatherer.units
        for unit in self.units:
            unit.is_end = unit.index in (layout.embeddings, layout.heads)
        self.gradients = Gradients(library, backend, self.members)
        # Adds the gradients that a save has set aside, if there are any. Collective.
        self.restore_gradients: Callable[[State], None] | None = None
        self.passes = Passes(library, backend, self.gatherer, self.gradients)
        # What shard() has added to the model.
        self.hooks: list[RemovableHandle] = []
        self.methods: list[str] = []
        weakref.finalize(self, _let_go, self.units).atexit = False

    def adopt(self, placement: Placement, like: torch.Tensor, trained: bool) -> Member:
        """Frees the next parameter's memory and points it at the library's. It stays the object."""
        parameter, unit, tensor = placement.parameter, self.units[placement.unit], len(self.members)
        info = self.library.partition.tensor_info(tensor)
        part = None
        if like.numel() == 0:
            values = torch.empty_like(like, device=self.backend.device)
        elif info.resident:
            values = as_tensor(self.library.partition.data(tensor))
        else:
            values, part = placeholder(like, self.backend.device), self.memory.part(info.buffer)
        if parameter.is_meta:
            swap_tensors(parameter, nn.Parameter(values, parameter.requires_grad))
        else:
            parameter.grad = None
            parameter.data = values
        parameter.__class__ = ShardedParameter if part is None else ReleasedParameter
        assert isinstance(parameter, ShardedParameter)
        names, offset = placement.names, info.offset_bytes
        parameter._tag = Tag(tensor, names[0], unit.presence, part, weakref.ref(self))
        member = Member(tensor, parameter, names, trained, unit.index, part, offset, values)
        if part is None:
            member.expose()
        unit.add(member)
        self.members.append(member)
        return member

    def member(self, parameter: ShardedParameter) -> Member:
        return self.members[parameter._tag.tensor]

    def catch_up(self) -> None:
        """Brings the library up to date with what the caller did between passes. Collective."""
        self.passes.recover()
        if self.library.phase.kind is None:
            self.gradients.apply_drops()
            self.gatherer.catch_up()

    def join(self, until: str = "all") -> None:
        """Takes part in the other ranks' passes, or in the rest of this one so far. Collective."""
        self.passes.recover()
        self.gatherer.give_back()
        if until == "all" and self.library.phase.kind is None:
            self.gradients.join()
        else:
            self.library.partition.join(self.backend.stream(), until=until)

    def meet(self) -> None:
        """As catch_up(), after a join."""
        self.join()
        self.catch_up()

    def meet_to_save(self) -> None:
        """As meet(). Scripts for DistributedDataParallel often save on rank 0 alone."""
        with advising(
            "Every rank must take part in a save or a full state dict, and not only rank 0"
        ):
            self.meet()

    def ask_for_gradient(self, tensor: int) -> None:
        """Collective, on a rank that has none."""
        if tensor in self.gradients.shown or not self.members[tensor].trained:
            return
        if self.library.phase.kind is None:
            self.gatherer.give_back()
            self.gradients.ask_other_ranks()

    def zero_grad(self, members: list[Member]) -> None:
        """One optimizer clears the gradients of its parameters."""
        self.passes.recover()
        self.gradients.zero_grad(members)

    def zero_model_grad(self, set_to_none: bool = True) -> None:
        self.passes.recover()
        self.gradients.clear(discarded_too=True)

    def gradient(self, tensor: int) -> GradientTensor | None:
        """What `p.grad` is. Collective, at the first use of a gradient after a backward pass."""
        gradients, member = self.gradients, self.members[tensor]
        if (shown := gradients.shown.get(tensor)) is not None:
            return shown
        if self.restore_gradients is not None and self.library.phase.kind is None:
            self.restore_gradients(self)
        if (refusal := gradients.refusal(member)) is not None:
            raise RuntimeError(refusal + framework_advice())
        if not gradients.may_have(member) or (shards := self._gradient_shards()) is None:
            return None
        if tensor not in shards.used or tensor in shards.emptied:
            return None
        source = Source(tensor, member.names[0], weakref.ref(self))
        shown = GradientTensor.of(source, member.shape, member.resting.dtype, member.device)
        gradients.shown[tensor] = shown
        return shown

    def shards_of(self, tensor: int) -> GradientShards | None:
        """None if no rank has a gradient for it. Collective, also on a rank that made no pass."""
        self.ask_for_gradient(tensor)
        gradient = self.gradient(tensor)
        return None if gradient is None else gradient.shards()

    def shards_behind(self, source: Source) -> GradientShards:
        shown = self.gradients.shown.get(source.tensor)
        if shown is not None and shown.source is source and (shards := self._gradient_shards()):
            return shards
        raise RuntimeError(
            f"this gradient of {source.name!r} was kept past its step or zero_grad(). To keep the"
            " values, call shardwire.torch.full_grad() before that"
        )

    def _gradient_shards(self) -> GradientShards | None:
        phase = self.library.phase  # Asking is dear, and clipping comes here for each tensor.
        if not phase.backward_passes:
            return None
        if phase.kind is not None and not in_backward():
            self.passes.recover()
        if phase.kind is not None and (kind := self.library.phase.kind) is not None:
            raise RuntimeError(
                f"sharded gradients can't be used during a pass ({kind}), since they are summed"
                " over the ranks only afterwards. Use .grad or full_grad() after backward(), or"
                " see this rank's share with parameter.register_hook()"
            )
        return self.gradients.shards()

    # What parameters ask of their owner.

    def read_grad(self, tensor: int, reader: FrameType) -> torch.Tensor | None:
        # These two look at each gradient only to convert or clear it, which needs no other rank.
        if reader.f_code is CONVERT_CODE:
            return None
        if reader.f_code is not nn.Module.zero_grad.__code__:
            if reader.f_globals.get("__name__") in _READERS_ON_ALL_RANKS:
                self.ask_for_gradient(tensor)
            return self.gradient(tensor)
        gradients, member, model = self.gradients, self.members[tensor], self.tree.model()
        if gradients.refusal(member) or gradients.may_have(member):
            if model is not None and self.tree.lies_in(reader.f_locals["self"]):
                vars(model)["zero_grad"]()
            else:
                gradients.drop(tensor)
        return None

    def write_grad(self, tensor: int, value: torch.Tensor | None) -> None:
        if value is None:
            self.gradients.drop(tensor)
        elif value is not self.gradients.shown.get(tensor):  # As it is in `p.grad /= n`.
            raise RuntimeError(
                f"the gradient of {self.members[tensor].names[0]!r} is sharded, so .grad can't be"
                " set. Change it in place, with mul_, div_ or clamp_, and read it with"
                " shardwire.torch.full_grad()"
            )

    def keep(self, tensors: Sequence[int]) -> None:
        passes = self.passes
        units = [self.units[self.members[tensor].unit] for tensor in tensors]
        in_forward = passes.frames and passes.thread == threading.get_ident()
        if in_forward and any(unit.is_end for unit in units) and not in_backward():
            passes.recover()
            passes.keep(units)

    def borrow(self, tensors: Sequence[int]) -> bool:
        allowed = in_backward() or self._runs_in_model()
        if allowed:
            self.gatherer.borrow([self.members[tensor] for tensor in tensors])
        return allowed

    def before_editing(self, tensor: int) -> None:
        self.gatherer.watch(self.members[tensor])

    def before_reading(self) -> None:
        self.backend.reading_stream()

    def _runs_in_model(self) -> bool:
        """Whether the running code belongs to the model or its loss.

        Inside a unit, a second one would not fit the plan.
        """
        passes = self.passes
        if passes.thread != threading.get_ident():
            return False
        passes.recover()
        if passes.inside_a_unit or any(id(f.f_code) in _WHOLE_MODEL_CODE for f in frames()):
            return False
        in_loss = passes.awaits_backward and (torch.is_grad_enabled() or in_custom_forward())
        return bool(passes.frames) or in_loss or self.tree.in_own_method()


def _let_go(units: list[Unit]) -> None:
    """Parts the parameters from the library, which is about to take its memory back."""
    # A collection may start while torch.compile traces another model, with fake tensors.
    with no_dispatch(), unguarded():
        for unit in units:
            unit.presence.entries = 0
            unit.presence.holds.clear()
            unit.show()
            for part in unit.parts:
                part.forget_aliases()
            for parameter in (member.parameter for member in unit.members if unit.resident):
                # A leftover `loss` owns the parameter, and so would own the library's memory.
                if owner_count(parameter) > 1:
                    raw_data.__set__(parameter, parameter.detach().clone())
            unit.members.clear()  # It owns the unit too, through the hooks of its graph.


def by_state(parameters: Iterable[torch.Tensor]) -> dict[State, list[Member]]:
    """The sharded ones among some parameters, by the model that each belongs to."""
    found: dict[State, list[Member]] = {}
    for parameter in parameters:
        if isinstance(parameter, ShardedParameter):
            state = parameter._tag.owner()
            if not isinstance(state, State):
                name = parameter._tag.name
                raise RuntimeError(f"{name!r} belongs to a model that no longer exists")
            found.setdefault(state, []).append(state.member(parameter))
    return found


def states_of(owner: nn.Module | torch.optim.Optimizer) -> dict[State, list[Member]]:
    """As by_state, for an optimizer or for any module inside or around sharded models."""
    if isinstance(owner, torch.optim.Optimizer):
        found = by_state(p for group in owner.param_groups for p in group["params"])
    elif isinstance(owner, nn.Module):
        found = by_state(owner.parameters())
    else:
        raise TypeError(f"expected a sharded model or optimizer, not {type(owner).__name__}")
    if not found:
        raise ValueError(f"this {type(owner).__name__} is not sharded; call shard() first")
    return found


def state_of(owner: nn.Module | torch.optim.Optimizer) -> State:
    state, *others = states_of(owner)
    if others:
        raise ValueError(f"this {type(owner).__name__} holds several sharded models; give one")
    return state
