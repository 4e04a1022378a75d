"""The communicator for a model or a process group."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

import shardwire as sw

from ._private import default_store


def connect(device: torch.device | str, timeout: float | None = None) -> sw.Communicator:
    """Joins the ranks of the default process group, or without one, those of the launcher."""
    if not (dist.is_available() and dist.is_initialized()):
        return sw.Communicator.from_env(device=device, timeout=timeout)
    return connect_through(default_store(), dist.get_rank(), dist.get_world_size(), device, timeout)


def connect_through(
    store: Any, rank: int, world_size: int, device: torch.device | str, timeout: float | None
) -> sw.Communicator:
    allgather = store_allgather(store, rank, world_size, timeout)
    return sw.Communicator(rank, world_size, device=device, timeout=timeout, allgather=allgather)


def store_allgather(
    store: Any, rank: int, world_size: int, timeout: float | None
) -> Callable[[bytes], list[bytes]]:
    # Ranks make their communicators in the same order, so each can count them alone.
    generation = store.add(f"shardwire/count/{rank}", 1)
    rounds = itertools.count()

    def allgather(mine: bytes) -> list[bytes]:
        prefix = f"shardwire/{generation}/{next(rounds)}"
        keys = [f"{prefix}/{peer}" for peer in range(world_size)]
        store.set(keys[rank], mine)
        try:
            store.wait(keys, store.timeout if timeout is None else datetime.timedelta(0, timeout))
        except RuntimeError as error:  # Each kind of store has its own error for a timeout.
            absent = [peer for peer, key in enumerate(keys) if not store.check([key])]
            if not absent:
                raise
            raise sw.Error(f"ranks {absent} did not join in time", sw.Status.TIMEOUT) from error
        return [store.get(key) for key in keys]

    return allgather
