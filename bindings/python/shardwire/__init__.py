"""Shardwire's C API as Python classes: collectives and ZeRO sharding, with no need of PyTorch.

A call that is marked "Collective" must be made by every rank, in the same order. A call blocks
until its work is done, unless it is given a `stream` to queue that work on. `shardwire.torch` is
the adapter for PyTorch.
"""

from ._library import describe, library_path, version
from ._log import set_log_callback
from .arrays import Array
from .checkpoint import export
from .comm import Communicator, Group, MemoryUsage
from .errors import ArgumentError, Error, Status
from .model import Model, Shard
from .optimizer import (
    GroupSettings,
    MemoryPlan,
    Optimizer,
    OptimizerConfig,
    Phase,
    Piece,
    StepResult,
    plan_memory,
)
from .partition import GatherMemory, Partition, TensorInfo
from .reducer import Reducer
from .staging import PinnedPool, Pipeline
from .streams import Event, Stream

__version__ = "0.2.0"

__all__ = [
    "ArgumentError",
    "Array",
    "Communicator",
    "Error",
    "Event",
    "GatherMemory",
    "Group",
    "GroupSettings",
    "MemoryPlan",
    "MemoryUsage",
    "Model",
    "Optimizer",
    "OptimizerConfig",
    "Partition",
    "Phase",
    "Piece",
    "PinnedPool",
    "Pipeline",
    "Reducer",
    "Shard",
    "Status",
    "StepResult",
    "Stream",
    "TensorInfo",
    "describe",
    "export",
    "library_path",
    "plan_memory",
    "set_log_callback",
    "version",
]
