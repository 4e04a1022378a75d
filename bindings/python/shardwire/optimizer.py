"""ZeRO stages 1 to 3: a partition, a reducer and a sharded update."""

from __future__ import annotations

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from . import _abi, _saving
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
from .comm import Communicator, refuse
from .errors import ArgumentError
from .model import Model, Shard, TensorSpecs
from .partition import GatherMemory, Partition, gather_callbacks
from .reducer import Reducer
from .streams import Stream, pointer_of


@dataclass(frozen=True, kw_only=True)
class GroupSettings:
    """A parameter group's settings, with PyTorch's meanings."""

    lr: float = 1e-3
    weight_decay: float = 0.0
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False
    maximize: bool = False


@dataclass(frozen=True)
class StepResult:
    grad_norm: float  # Over all ranks and slices, before clipping.
    skipped: bool  # A gradient was not finite, and no rank changed any state.


@dataclass(frozen=True)
class Phase:
    """Where a rank is between two steps. See sw_phase."""

    kind: str | None  # Of the pass that is under way.
    gradients: str  # "none", "local", "reducing", "reduced" or "finished".
    backward_passes: int  # Since the gradients were cleared.


@dataclass(frozen=True)
class Piece:
    """The elements [begin, begin + count) of a flattened tensor, for a rule. See sw_piece."""

    tensor: int
    group: int
    begin: int
    count: int
    step: int
    weights: Any
    gradient: Any  # Or None.
    state: dict[str, Any]


class Optimizer(Sharded):
    """All state of a sharded job. Set the weights through `partition`. See optimizer.h."""

    _kind = "optimizer"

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
        """Collective. `gradient_memory` lends to gradient shards, until they are cleared.

        Under tensor parallelism, `comm` has the ranks that hold slice number `slice` of a model,
        and `all_slices` has those of every slice.
        """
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
        try:
            _saving.finish(_saving.of(self), closing=True)
        finally:
            self.partition.close()
            self.reducer.close()
            super().close()

    @property
    def plan(self) -> MemoryPlan:
        plan = _abi.sw_memory_plan()
        check(lib.sw_optimizer_get_plan(self._pointer, plan, ctypes.sizeof(plan)))
        return read_struct(MemoryPlan, plan)

    @property
    def phase(self) -> Phase:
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
        """Before a step's first backward pass. Every rank must set the same."""
        check(lib.sw_optimizer_set_loss_scale(self._pointer, real(scale, "scale")))

    def set_group(self, group: int, settings: GroupSettings) -> None:
        """Every rank must set the same."""
        struct = make_config(_abi.sw_group_settings, **vars(settings))
        check(lib.sw_optimizer_set_group(self._pointer, integer(group, "group"), struct))

    def get_group(self, group: int) -> GroupSettings:
        struct = _abi.sw_group_settings()
        number = integer(group, "group")
        check(lib.sw_optimizer_get_group(self._pointer, number, struct, ctypes.sizeof(struct)))
        return read_struct(GroupSettings, struct)

    def begin_pass(self, kind: str, stream: Stream | None = None, *, sync: str = "default") -> None:
        """Starts a "forward", "backward" or "evaluate" pass. `sync` may be "now" or "defer"."""
        queue = pointer_of(stream)
        check(lib.sw_optimizer_begin_pass(self._pointer, PASS[kind], SYNC[sync], queue))

    def enter(self, unit: int, stream: Stream | None = None) -> None:
        queue = None if stream is None else pointer_of(stream)
        check(lib.sw_optimizer_enter(self._pointer, integer(unit, "unit"), queue))

    def leave(self, unit: int, stream: Stream | None = None) -> None:
        queue = None if stream is None else pointer_of(stream)
        check(lib.sw_optimizer_leave(self._pointer, integer(unit, "unit"), queue))

    def begin_recompute(self, unit: int, stream: Stream | None = None) -> None:
        """As enter, for a use that leads to no gradients of its own."""
        queue = pointer_of(stream)
        check(lib.sw_optimizer_begin_recompute(self._pointer, integer(unit, "unit"), queue))

    def end_recompute(self, unit: int, stream: Stream | None = None) -> None:
        queue = pointer_of(stream)
        check(lib.sw_optimizer_end_recompute(self._pointer, integer(unit, "unit"), queue))

    def compare_weights(self, stream: Stream | None = None) -> None:
        """Raises on every rank if they have edited weights differently. Collective."""
        check(lib.sw_optimizer_compare_weights(self._pointer, pointer_of(stream)))

    def add_gradient(self, tensor: int, gradient: Any, stream: Stream | None = None) -> None:
        """Adds a whole gradient, at any time in a backward pass. Never communicates."""
        check(lib.sw_optimizer_add_gradient(*self._gradient(tensor, gradient, stream)))

    def end_pass(self, stream: Stream | None = None) -> None:
        check(lib.sw_optimizer_end_pass(self._pointer, pointer_of(stream)))

    def step(self, stream: Stream | None = None) -> StepResult:
        """Finishes and clips the gradients, updates, and clears them. Collective."""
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
        """As step, but multiplies the gradients by `scale` instead of clipping them."""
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
        settings: int = 0,
    ) -> StepResult:
        """Begins the update by a rule of Model.add_rule. Collective. See sw_update_config."""
        try:
            number = integer(rule, "rule")
            config = make_config(_abi.sw_update_config, scope=SCOPE[scope], settings=settings)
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
        """What this rank keeps in `tier` of "master", a moment, or a state of the tensor's rule."""
        shard, dtype = _abi.sw_shard(), self._tensors[tensor].state.get(name, "float32")
        arguments = (text(name, "name"), TIER[tier], shard, pointer_of(stream))
        check(lib.sw_optimizer_state_shard(self._pointer, tensor, *arguments))
        return self._shard(shard, dtype)

    def read_array(self, tensor: int, name: str, out: Any, stream: Stream | None = None) -> None:
        """Copies all that this rank keeps of such a state to host memory, also from disk."""
        self._copy_array(lib.sw_optimizer_read_array, tensor, name, out, stream)

    def write_array(
        self, tensor: int, name: str, values: Any, stream: Stream | None = None
    ) -> None:
        """The reverse, but for "master"."""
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
        """A copy of "master", "moment1" or "moment2" for this rank's shard of a trained tensor."""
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
        """The reverse of read_state, and of steps. After "master", all ranks publish."""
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
        """How many updates a trained tensor has had."""
        steps = ctypes.c_int64()
        arguments = (integer(tensor, "tensor"), STATE["master"], None, steps, None)
        check(lib.sw_optimizer_read_state(self._pointer, *arguments))
        return steps.value
