"""Shards PyTorch models and optimizers with Shardwire, and is a back end of torch.distributed."""

from .._saving import Saving
from . import _distributed
from ._checkpoint import load, read_extra, save
from ._join import join
from ._masters import load_master_shards, master_shards
from ._optimizer import ShardedOptimizer
from ._pretrained import save_pretrained
from ._shard import shard
from ._weights import load_weights
from ._whole import full_grad, full_state_dict, gathered
from .deepspeed import (
    DeepSpeedEngine,
    WarmupCosineLR,
    WarmupDecayLR,
    WarmupLR,
    add_config_arguments,
    checkpointing,
    comm,
    get_accelerator,
    init_distributed,
    initialize,
    log_dist,
    logger,
    ops,
    runtime,
    utils,
    zero,
)

__all__ = [
    "DeepSpeedEngine",
    "Saving",
    "ShardedOptimizer",
    "WarmupCosineLR",
    "WarmupDecayLR",
    "WarmupLR",
    "add_config_arguments",
    "checkpointing",
    "comm",
    "full_grad",
    "full_state_dict",
    "gathered",
    "get_accelerator",
    "init_distributed",
    "initialize",
    "join",
    "load",
    "load_master_shards",
    "load_weights",
    "log_dist",
    "logger",
    "master_shards",
    "ops",
    "read_extra",
    "runtime",
    "save",
    "save_pretrained",
    "shard",
    "utils",
    "zero",
]

_distributed.register()
