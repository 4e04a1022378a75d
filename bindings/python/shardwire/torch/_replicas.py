"""Under hybrid sharding, every replica holds each element."""

from __future__ import annotations

import shardwire as sw


def in_first_replica(library: sw.Optimizer) -> bool:
    """Only such ranks add to a sum over all ranks, which then has each element once."""
    return library.partition.tensor_info(0).replica == 0
