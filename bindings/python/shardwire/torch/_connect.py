"""The communicator for a model."""

from __future__ import annotations

import datetime
import itertools
from collections.abc import Callable

import torch
import torch.distributed as dist

import shardwire as sw

from ._private import default_store


def connect(device: torch.device | str, timeout: float | None = None) -> sw.Communicator:
    """Joins the ranks of the default process group, or without one, those of the launcher."""
    if not (dist.is_available() and dist.is_initialized()):
        return sw.Communicator.from_env(device=device, timeout=timeout)
    rank, world_size = dist.get_rank(), dist.get_world_size()
    allgather = _store_allgather(rank, world_size, timeout)
    return sw.Communicator(rank, world_size, device=device, timeout=timeout, allgather=allgather)


def _store_allgather(
    rank: int, world_size: int, timeout: float | None
) -> Callable[[bytes], list[bytes]]:
    store = default_store()
    # Ranks make their communicators in the same order, so each can count them alone.
    generation = store.add(f"shardwire/count/{rank}", 1)
    rounds = itertools.count()

    def allgather(mine: bytes) -> list[bytes]:
        prefix = f"shardwire/{generation}/{next(rounds)}"
        keys = [f"{prefix}/{peer}" for peer in range(world_size)]
        store.set(keys[rank], mine)
        try:
            store.wait(keys, store.timeout if timeout is None else datetime.timedelta(0, timeout))
        except dist.DistStoreError as error:
            absent = [peer for peer, key in enumerate(keys) if not store.check([key])]
            raise sw.Error(f"ranks {absent} did not join in time", sw.Status.TIMEOUT) from error
        return [store.get(key) for key in keys]

    return allgather
