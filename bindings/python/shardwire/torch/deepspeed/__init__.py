"""DeepSpeed's calls on top of shard(). shardwire.torch exports the same names."""

from . import checkpointing, comm, ops, runtime, utils, zero
from .accelerator import get_accelerator
from .comm import init_distributed
from .engine import DeepSpeedEngine
from .runtime.lr_schedules import WarmupCosineLR, WarmupDecayLR, WarmupLR
from .start import add_config_arguments, initialize
from .utils import log_dist, logger

__all__ = [
    "DeepSpeedEngine",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "log_dist",
    "logger",
    "ops",
    "runtime",
    "utils",
    "zero",
]
