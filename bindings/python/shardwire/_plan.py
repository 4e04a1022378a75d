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
    """The fields of sw_optimizer_config. None leaves the choice to the library."""

    stage: int = 3
    algorithm: str = "adamw"  # Or "adam", "sgd", "sgd_momentum" or "no_update".
    groups: int | None = None
    clip_norm: float | None = None
    bucket_bytes: int | None = None
    prefetch_bytes: int | None = None
    keep_bytes: int | None = None
    reduce_dtype: Any = None  # None is float32; "auto" sends gradients as they arrive.
    overlap: bool = True
    offload_ratio: float | Literal["auto"] = 0.0
    offload_params: bool | Literal["memory"] = False  # "memory" keeps them off the disk.
    device_limit_bytes: int | None = None
    host_limit_bytes: int | None = None
    loss_scale: float | None = None
    loss_scale_window: int | None = None
    hysteresis: int | None = None
    consecutive_hysteresis: bool = False
    min_loss_scale: float | None = None
    follow_edits: bool = False
    shard_size: int | Literal["machine"] | None = None  # None shards over all ranks.
    disk_path: str | os.PathLike[str] | None = None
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
    """What one rank holds and sends. See sw_memory_plan."""

    device_bytes: int
    host_bytes: int
    state_bytes: int
    offload_ratio: float
    fits: bool
    gradient_bytes_sent: int
    gather_bytes_sent: int
    publish_bytes_sent: int
    replica_bytes_sent: int = 0
    snapshot_bytes: int = 0
    disk_bytes: int = 0
    disk_ratio: float = 0.0


def plan_memory(model: Model, world_size: int, config: OptimizerConfig | None = None) -> MemoryPlan:
    """Plans a job on `world_size` ranks, without allocating and with no communicator."""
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
