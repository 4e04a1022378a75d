"""ZeRO stages 1 to 3: a partition, a reducer and a sharded update."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _abi, _saving
from ._collectives import refuse
from ._convert import (
    PASS,
    SCOPE,
    STATE,
    SYNC,
    TIER,
    integer,
    make_config,
    read_struct,
    real,
    text,
)
from ._handle import create
from ._library import check, lib
from ._plan import MemoryPlan as MemoryPlan
from ._plan import OptimizerConfig as OptimizerConfig
from ._plan import plan_memory as plan_memory
from ._sharded import Sharded
from .arrays import export, require_like, view
from .comm import Communicator
from .errors import ArgumentError
from .model import Model, Shard, TensorSpecs
from .partition import GatherMemory, Partition, gather_callbacks
from .reducer import Reducer
from .streams import Stream, pointer_of


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    """A parameter group's settings, with the meanings that they have in torch.optim."""

    #: The learning rate.
    lr: float = 1e-3
    #: Decoupled under "adamw", and otherwise added to the gradient.
    weight_decay: float = 0.0
    #: Adam's decay of the first moment.
    beta1: float = 0.9
    #: Adam's decay of the second moment.
    beta2: float = 0.999
    #: Added to Adam's denominator.
    eps: float = 1e-8
    #: For the algorithm "sgd_momentum".
    momentum: float = 0.0
    #: Of that momentum.
    dampening: float = 0.0
    #: Whether that momentum is Nesterov's.
    nesterov: bool = False
    #: Whether to follow the gradient upwards.
    maximize: bool = False


@dataclass(frozen=True)
class StepResult:
    """What a step or an update has found."""

    #: The norm of the whole gradient, over all ranks and slices, before clipping.
    grad_norm: float
    #: Whether a gradient was not finite, so that no rank changed any state.
    skipped: bool


@dataclass(frozen=True)
class Phase:
    """Where a rank is between two steps."""

    #: That of the pass that is under way, or None.
    kind: str | None
    #: "none" once they are cleared, "local" if a pass has deferred some, "reducing" during a pass
    #: that reduces, "reduced" after it, and "finished" when the shards may be read.
    gradients: str
    #: How many there were since the gradients were cleared.
    backward_passes: int


@dataclass(frozen=True)
class Piece:
    """Some elements of one flattened tensor, for a rule to update in place.

    Its arrays are flat, and last until the next batch.
    """

    #: The tensor's number.
    tensor: int
    #: Its parameter group.
    group: int
    #: The index of the first element.
    begin: int
    #: The number of elements.
    count: int
    #: How many gradients the tensor has been updated with, this one too.
    step: int
    #: The float32 master weights.
    weights: Any
    #: In float32, clipped and without the loss scale. None if there is none.
    gradient: Any
    #: The rule's arrays, by name.
    state: dict[str, Any]


class Optimizer(Sharded):
    """All state of a sharded job: weights, gradients and optimizer state. Creation is collective.

    The weights start as zero, so set them through `partition`. A step is a forward and a backward
    pass, or several of each, and then step().

    Args:
        comm: The ranks to shard over. Under tensor parallelism, those that hold one slice.
        model: The tensors.
        config: The settings. None gives the defaults.
        memory: Where gathered units go. None is the library's own pool.
        gradient_memory: Lends memory to the gradient shards, from their first reduction until they
            are cleared. With None they have their own.
        all_slices: Under tensor parallelism, the ranks of all slices.
        slice: With `all_slices`, the number of this rank's slice.
    """

    _kind = "optimizer"

    #: The settings.
    config: OptimizerConfig
    #: The Partition that holds the weights.
    partition: Partition
    #: The Reducer that holds the gradients.
    reducer: Reducer

    def __init__(
        self,
        comm: Communicator,
        model: Model,
        config: OptimizerConfig | None = None,
        *,
        memory: GatherMemory | None = None,
        gradient_memory: GatherMemory | None = None,
        all_slices: Communicator | None = None,
        slice: int = 0,
    ) -> None:
        self.config = config or OptimizerConfig()
        struct = self.config._struct()
        struct.memory, callbacks = gather_callbacks(memory)
        struct.gradient_memory, more = gather_callbacks(gradient_memory)
        callbacks += more
        struct.slice = integer(slice, "slice", 64)
        if all_slices is not None:
            if not isinstance(all_slices, Communicator):
                raise ArgumentError(f"all_slices must be a Communicator, not {all_slices!r}")
            struct.all_slices = all_slices._pointer
        self._all_slices = all_slices
        arguments = (comm._pointer, model._pointer, struct)
        needs = [callbacks, comm, all_slices]
        resource = create("optimizer", lib.sw_optimizer_create, *arguments, needs=needs)
        self._open(resource, comm, TensorSpecs(model._tensors))
        self.partition = self._part(Partition)
        self.reducer = self._part(Reducer)

    def close(self) -> None:
        """Frees the state. With a background save under way, it waits and is collective."""
        try:
            _saving.finish(_saving.of(self), closing=True)
        finally:
            self.partition.close()
            self.reducer.close()
            super().close()

    @property
    def plan(self) -> MemoryPlan:
        """The MemoryPlan that the optimizer was made from."""
        plan = _abi.sw_memory_plan()
        check(lib.sw_optimizer_get_plan(self._pointer, plan, ctypes.sizeof(plan)))
        return read_struct(MemoryPlan, plan)

    @property
    def phase(self) -> Phase:
        """Where this rank is between two steps, as a Phase."""
        phase = _abi.sw_phase()
        check(lib.sw_optimizer_get_phase(self._pointer, phase, ctypes.sizeof(phase)))
        code = getattr(phase, "pass")
        kind = None if code == _abi.PASS_NONE else _abi.PASSES[code]
        return Phase(kind, _abi.GRADIENTS[phase.gradients], phase.backward_passes)

    @property
    def loss_scale(self) -> float:
        """What to multiply the loss by before backward. The step divides it out again."""
        scale = ctypes.c_double()
        check(lib.sw_optimizer_loss_scale(self._pointer, scale))
        return scale.value

    def set_loss_scale(self, scale: float) -> None:
        """Sets the loss `scale`, alike on every rank, before a step's first backward pass."""
        check(lib.sw_optimizer_set_loss_scale(self._pointer, real(scale, "scale")))

    def set_group(self, group: int, settings: GroupSettings) -> None:
        """Changes the `settings` of a parameter `group`. Every rank must set the same."""
        struct = make_config(_abi.sw_group_settings, **vars(settings))
        check(lib.sw_optimizer_set_group(self._pointer, integer(group, "group"), struct))

    def get_group(self, group: int) -> GroupSettings:
        """The settings of a parameter `group`."""
        struct = _abi.sw_group_settings()
        number = integer(group, "group")
        check(lib.sw_optimizer_get_group(self._pointer, number, struct, ctypes.sizeof(struct)))
        return read_struct(GroupSettings, struct)

    def begin_pass(self, kind: str, stream: Stream | None = None, *, sync: str = "default") -> None:
        """Starts a pass, for the partition and the reducer at once.

        Args:
            kind: "forward", "backward", or "evaluate" for a forward pass with no backward pass.
            sync: When a backward pass's gradients are reduced: "now", or "defer" for later.
                "default" defers at stage 1 only.
        """
        queue = pointer_of(stream)
        check(lib.sw_optimizer_begin_pass(self._pointer, PASS[kind], SYNC[sync], queue))

    def enter(self, unit: int, stream: Stream | None = None) -> None:
        """Makes the tensors of `unit` whole, until it is left. Entries nest."""
        queue = None if stream is None else pointer_of(stream)
        check(lib.sw_optimizer_enter(self._pointer, integer(unit, "unit"), queue))

    def leave(self, unit: int, stream: Stream | None = None) -> None:
        """Ends an enter() of `unit`. In a backward pass, this may start a reduction."""
        queue = None if stream is None else pointer_of(stream)
        check(lib.sw_optimizer_leave(self._pointer, integer(unit, "unit"), queue))

    def begin_recompute(self, unit: int, stream: Stream | None = None) -> None:
        """As enter(), for running a `unit`'s forward again, which gives no gradients of its own."""
        queue = pointer_of(stream)
        check(lib.sw_optimizer_begin_recompute(self._pointer, integer(unit, "unit"), queue))

    def end_recompute(self, unit: int, stream: Stream | None = None) -> None:
        """Ends a begin_recompute() of `unit`."""
        queue = pointer_of(stream)
        check(lib.sw_optimizer_end_recompute(self._pointer, integer(unit, "unit"), queue))

    def compare_weights(self, stream: Stream | None = None) -> None:
        """Raises on every rank if they have edited weights differently. Collective."""
        check(lib.sw_optimizer_compare_weights(self._pointer, pointer_of(stream)))

    def add_gradient(self, tensor: int, gradient: Any, stream: Stream | None = None) -> None:
        """Adds the whole `gradient` of `tensor`, at any time in a backward pass. Not collective."""
        check(lib.sw_optimizer_add_gradient(*self._gradient(tensor, gradient, stream)))

    def end_pass(self, stream: Stream | None = None) -> None:
        """Ends the pass. It may wait for ranks that need more of it."""
        check(lib.sw_optimizer_end_pass(self._pointer, pointer_of(stream)))

    def step(self, stream: Stream | None = None) -> StepResult:
        """Finishes and clips the gradients, updates the weights, and clears them. Collective.

        It leaves the tensors of a caller's rule to begin_update().
        """
        result = _abi.sw_step_result()
        queue = pointer_of(stream)
        check(lib.sw_optimizer_step(self._pointer, result, ctypes.sizeof(result), queue))
        return read_struct(StepResult, result)

    def local_norm(self, stream: Stream | None = None) -> float:
        """After reducer.finish(): the sum of squares of this rank's gradient shards."""
        total = ctypes.c_double()
        check(lib.sw_optimizer_local_norm(self._pointer, total, pointer_of(stream)))
        return total.value

    def apply(self, scale: float, stream: Stream | None = None) -> StepResult:
        """As step(), but multiplies finished gradients by `scale` instead of clipping them."""
        result = _abi.sw_step_result()
        arguments = (real(scale, "scale"), result, ctypes.sizeof(result))
        check(lib.sw_optimizer_apply(self._pointer, *arguments, pointer_of(stream)))
        return read_struct(StepResult, result)

    def begin_update(
        self,
        rule: int,
        stream: Stream | None = None,
        *,
        scope: str = "used",
        scale: float | None = None,
        settings_hash: int = 0,
    ) -> StepResult:
        """Begins the update by a rule of the caller's own. Collective.

        Update the pieces of next_batch() until there are none, and then call end_update().

        Args:
            rule: The number from Model.add_rule().
            scope: "used" hands out the tensors that any rank gave a gradient for, and "all" the
                others too. "edit" hands out all with no gradients, and does not count as a step.
            scale: None finishes and clips the gradients, as step() does. Otherwise they must be
                finished, and are multiplied by this, as in apply().
            settings_hash: A number that stands for the rule's settings. Ranks that give
                different ones get an error.
        """
        try:
            number = integer(rule, "rule")
            config = make_config(
                _abi.sw_update_config, scope=SCOPE[scope], settings_hash=settings_hash
            )
            if scale is not None:
                config.scale = ctypes.pointer(ctypes.c_double(real(scale, "scale")))
        except Exception as error:
            refuse(self.comm, error)
            if self._all_slices is not None and self._all_slices.world_size > self.comm.world_size:
                refuse(self._all_slices, error)
            raise
        result = _abi.sw_step_result()
        arguments = (config, result, ctypes.sizeof(result), pointer_of(stream))
        check(lib.sw_optimizer_begin_update(self._pointer, number, *arguments))
        return read_struct(StepResult, result)

    def next_batch(self, stream: Stream | None = None) -> list[Piece]:
        """Takes the last batch back, and gives the next pieces to update in place, if any."""
        return [self._piece(piece) for piece in self._next_structs(stream)]

    def _next_structs(self, stream: Stream | None) -> list[_abi.sw_piece]:
        count, pointer = ctypes.c_int32(), self._pointer
        check(lib.sw_optimizer_next_batch(pointer, count, pointer_of(stream)))
        pieces = [_abi.sw_piece() for _ in range(count.value)]
        for index, piece in enumerate(pieces):
            check(lib.sw_optimizer_get_piece(pointer, index, piece, ctypes.sizeof(piece)))
        return pieces

    def _piece(self, piece: _abi.sw_piece) -> Piece:
        def array(address: int | None, dtype: str, tier: int) -> Any:
            return export(self._array(address, piece.count, dtype, tier)) if address else None

        types = self._tensors[piece.tensor].state
        return Piece(
            *(piece.tensor, piece.group, piece.begin, piece.count, piece.step),
            weights=array(piece.weights, "float32", piece.tier),
            gradient=array(piece.gradient, "float32", piece.tier),
            state={
                name: array(piece.state[index], dtype, piece.state_tier)
                for index, (name, dtype) in enumerate(types.items())
            },
        )

    def end_update(self, stream: Stream | None = None) -> None:
        """Makes the new master weights the weights, and uses up the gradients. Collective."""
        check(lib.sw_optimizer_end_update(self._pointer, pointer_of(stream)))

    def state_shard(
        self, tensor: int, name: str, tier: str = "device", stream: Stream | None = None
    ) -> Shard:
        """What this rank keeps of a trained tensor's state, in the library's memory.

        Args:
            tensor: The tensor's number.
            name: "moment1", "moment2", a state of the tensor's rule, or "master", which is only for
                reading.
            tier: "device" or "host". Offload may divide a shard between the two.
        """
        shard, dtype = _abi.sw_shard(), self._tensors[tensor].state.get(name, "float32")
        arguments = (text(name, "name"), TIER[tier], shard, pointer_of(stream))
        check(lib.sw_optimizer_state_shard(self._pointer, tensor, *arguments))
        return self._shard(shard, dtype)

    def read_array(self, tensor: int, name: str, out: Any, stream: Stream | None = None) -> None:
        """Copies all that this rank keeps of the state `name` of `tensor` to the host array `out`.

        It takes the names of state_shard(), and also reaches what lives on disk.
        """
        self._copy_array(lib.sw_optimizer_read_array, tensor, name, out, stream)

    def write_array(
        self, tensor: int, name: str, values: Any, stream: Stream | None = None
    ) -> None:
        """The reverse of read_array(), from the host array `values`. It refuses "master"."""
        self._copy_array(lib.sw_optimizer_write_array, tensor, name, values, stream)

    def _copy_array(
        self, call: Any, tensor: int, name: str, values: Any, stream: Stream | None
    ) -> None:
        array = view(values, "values", device="cpu", write=call is lib.sw_optimizer_read_array)
        require_like(array, "values", array.size, self._tensors[tensor].state.get(name, "float32"))
        arguments = (text(name, "name"), array.address, array.nbytes, pointer_of(stream))
        check(call(self._pointer, tensor, *arguments))

    def read_state(
        self, tensor: int, state: str, stream: Stream | None = None
    ) -> np.ndarray[Any, Any]:
        """A float32 copy of the `state` of this rank's shard of a trained `tensor`.

        `state` is "master", "moment1" or "moment2".
        """
        values = np.empty(self.partition.tensor_info(tensor).shard_count, np.float32)
        arguments = (STATE[state], values.ctypes.data, None, pointer_of(stream))
        check(lib.sw_optimizer_read_state(self._pointer, tensor, *arguments))
        return values

    def write_state(
        self,
        tensor: int,
        state: str,
        values: Any,
        stream: Stream | None = None,
        *,
        steps: int | None = None,
    ) -> None:
        """The reverse of read_state(), from the float32 array `values`.

        `steps` also sets the tensor's count of updates, and must be the same on every rank. After
        the last write to "master", all ranks must call partition.publish().
        """
        array = view(values, "values")
        require_like(array, "values", self.partition.tensor_info(tensor).shard_count, "float32")
        count = None if steps is None else ctypes.c_int64(integer(steps, "steps", 64))
        arguments = (STATE[state], array.address, count, stream and stream._pointer)
        check(lib.sw_optimizer_write_state(self._pointer, tensor, *arguments))

    def _set_steps(self, tensor: int, steps: int) -> None:
        count = ctypes.c_int64(integer(steps, "steps", 64))
        check(
            lib.sw_optimizer_write_state(self._pointer, tensor, STATE["master"], None, count, None)
        )

    def steps(self, tensor: int) -> int:
        """How many updates a trained `tensor` has had."""
        steps = ctypes.c_int64()
        arguments = (integer(tensor, "tensor"), STATE["master"], None, steps, None)
        check(lib.sw_optimizer_read_state(self._pointer, *arguments))
        return steps.value
