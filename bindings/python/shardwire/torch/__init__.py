"""Shards PyTorch models and optimizers with Shardwire."""

from ._checkpoint import load, read_extra, save
from ._optimizer import ShardedOptimizer
from ._shard import shard
from ._weights import load_weights
from ._whole import full_state_dict, gathered

__all__ = [
    "ShardedOptimizer",
    "full_state_dict",
    "gathered",
    "load",
    "load_weights",
    "read_extra",
    "save",
    "shard",
]
