"""An optimizer's settings, and the memory plan that follows from them."""

from __future__ import annotations

import ctypes
import os
from dataclasses import dataclass
from typing import Any, Literal

from . import _abi
from ._convert import (
    ALGORITHM,
    integer,
    make_config,
    read_struct,
    real,
    text,
    wire_code,
)
from ._library import check, lib
from .errors import ArgumentError
from .model import Model
from .partition import GatherMemory, gather_callbacks


def _shard_size_code(size: object) -> int | None:
    if size is None or size == "machine":
        return None if size is None else _abi.SHARD_BY_MACHINE
    if isinstance(size, (str, bool)) or integer(size, "shard_size") < 1:
        raise ArgumentError(f'shard_size must be a number of ranks or "machine", not {size!r}')
    return integer(size, "shard_size")


def _offload_params_code(choice: object) -> object:
    if choice == "memory":
        return _abi.PARAMS_IN_MEMORY
    if isinstance(choice, str):
        raise ArgumentError(f'offload_params must be True, False or "memory", not {choice!r}')
    return choice


def _disk_ratio_code(ratio: object) -> float:
    if ratio == "auto":
        return _abi.AUTO
    if isinstance(ratio, str) or not 0 <= real(ratio, "disk_ratio") <= 1:
        raise ArgumentError(f'disk_ratio must be from 0 to 1, or "auto", not {ratio!r}')
    return real(ratio, "disk_ratio")


def _expanded(folder: str | os.PathLike[str]) -> str:
    """The library makes a folder that is missing, also one that is named ~."""
    return os.path.expanduser(os.fsdecode(text(folder, "disk_path")))


@dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """An Optimizer's settings. None leaves the choice to the library."""

    #: 1 shards optimizer state, 2 also gradients, and 3 also parameters.
    stage: int = 3
    #: "adamw", "adam", "sgd", "sgd_momentum", or "no_update" for no state and no step.
    algorithm: str = "adamw"
    #: The number of parameter groups. None: as many as the model needs.
    groups: int | None = None
    #: Clips the norm of the whole gradient at every step. None is off.
    clip_norm: float | None = None
    #: The most gradient bytes in one reduction; a larger unit travels alone. None: an eighth of the
    #: gradients, up to 32 MiB.
    bucket_bytes: int | None = None
    #: How far stage 3 gathers ahead; 0 is off. None: the largest unit that is not outer, or an
    #: eighth of the model up to 32 MiB if that is more.
    prefetch_bytes: int | None = None
    #: A unit of at most this size stays whole on every rank. None is 256 KiB.
    keep_bytes: int | None = None
    #: The type of gradients on the wire. None is float32, and "auto" sends them as they arrive.
    reduce_dtype: Any = None
    #: Whether gathers and reductions run on side streams, beside the computation.
    overlap: bool = True
    #: The share of gradient shards and optimizer state that lives in host memory and is updated by
    #: the CPU, from 0 to 1. "auto" is the least that fits the device.
    offload_ratio: float | Literal["auto"] = 0.0
    #: At stage 3, whether parameter shards are offloaded too. "memory" offloads them, but keeps
    #: them off the disk.
    offload_params: bool | Literal["memory"] = False
    #: The most device memory that the plan may take. None: what is free, or no limit in
    #: plan_memory().
    device_limit_bytes: int | None = None
    #: The same for host memory.
    host_limit_bytes: int | None = None
    #: The first loss scale. None: 65536 if a trained tensor is float16, otherwise 1.
    loss_scale: float | None = None
    #: The scale doubles after this many steps with no overflow; 0 fixes it. None: 1000 if a trained
    #: tensor is float16, otherwise 0.
    loss_scale_window: int | None = None
    #: The scale halves from this overflow on. None is 1.
    hysteresis: int | None = None
    #: Whether the count of overflows starts again after each clean step, and not only when the
    #: scale doubles.
    consecutive_hysteresis: bool = False
    #: Having to halve at this scale is an error. None is 1.
    min_loss_scale: float | None = None
    #: Whether the caller may edit whole tensors in place, alike on every rank, with no further
    #: call. Each step and save then reads them once more.
    follow_edits: bool = False
    #: Hybrid sharding. Groups of this many consecutive ranks, or with "machine" the ranks of each
    #: machine, hold a whole copy of the state. None shards over all ranks.
    shard_size: int | Literal["machine"] | None = None
    #: A folder on a fast local disk, for a share of the offloaded state.
    disk_path: str | os.PathLike[str] | None = None
    #: That share, from 0 to 1. "auto" is the least that fits the host's limit.
    disk_ratio: float | Literal["auto"] = 1.0

    def _struct(self) -> _abi.sw_optimizer_config:
        codes = {
            "shard_size": _shard_size_code(self.shard_size),
            "algorithm": ALGORITHM[self.algorithm],
            "reduce_dtype": wire_code(self.reduce_dtype),
            "offload_ratio": _abi.AUTO if self.offload_ratio == "auto" else self.offload_ratio,
            "offload_params": _offload_params_code(self.offload_params),
            "disk_ratio": _disk_ratio_code(self.disk_ratio),
            "disk_path": None if self.disk_path is None else _expanded(self.disk_path),
        }
        return make_config(_abi.sw_optimizer_config, **(vars(self) | codes))


@dataclass(frozen=True)
class MemoryPlan:
    """What one rank holds and sends, apart from NCCL, UCX, the CUDA context and any spill."""

    #: Device memory.
    device_bytes: int
    #: Host memory.
    host_bytes: int
    #: Of both, the parameters, gradients, master weights and optimizer state. The rest is buffers.
    state_bytes: int
    #: As given, or as chosen.
    offload_ratio: float
    #: Whether both tiers are within the config's limits.
    fits: bool
    #: By each pass that reduces; at stage 1, by each step.
    gradient_bytes_sent: int
    #: At most, by each forward and each backward pass.
    gather_bytes_sent: int
    #: By each step, for the new weights of resident units.
    publish_bytes_sent: int
    #: By each step, to the other groups of a hybrid job.
    replica_bytes_sent: int = 0
    #: The most host memory that background saves add to `host_bytes`.
    snapshot_bytes: int = 0
    #: State in files, beyond `state_bytes`.
    disk_bytes: int = 0
    #: As given, or as chosen; 0 without a path.
    disk_ratio: float = 0.0


def plan_memory(model: Model, world_size: int, config: OptimizerConfig | None = None) -> MemoryPlan:
    """What an Optimizer of `model` and `config` would take on each of `world_size` ranks.

    It allocates nothing, and needs no communicator.
    """
    return _plan_memory(model, world_size, config or OptimizerConfig(), None)


def _plan_memory(
    model: Model, world_size: int, config: OptimizerConfig, memory: GatherMemory | None
) -> MemoryPlan:
    plan = _abi.sw_memory_plan()
    struct = config._struct()
    struct.memory, _callbacks = gather_callbacks(memory)
    ranks = integer(world_size, "world_size")
    check(lib.sw_plan_memory(model._pointer, struct, ranks, plan, ctypes.sizeof(plan)))
    return read_struct(MemoryPlan, plan)
