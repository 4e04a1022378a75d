"""The communicator for a model or a process group."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch.distributed as dist

import shardwire as sw

from ._private import default_group_timeouts, default_store
from ._store import StoreMeeting

# The library's default and its limit, in seconds.
_DEFAULT_TIMEOUT, _MAX_TIMEOUT = 600.0, 1e9


def connect(device: torch.device | str, timeout: float | None = None) -> sw.Communicator:
    """Joins the ranks of the default process group, or without one, those of the launcher."""
    if not (dist.is_available() and dist.is_initialized()):
        return sw.Communicator.from_env(device=device, timeout=timeout)
    if dist.get_world_size() == 1:
        refuse_inherited_world_of_one()
    if timeout is None and not os.environ.get("SHARDWIRE_TIMEOUT"):
        timeout = min(max(_DEFAULT_TIMEOUT, *default_group_timeouts()), _MAX_TIMEOUT)
    return connect_through(default_store(), dist.get_rank(), dist.get_world_size(), device, timeout)


def connect_through(
    store: Any, rank: int, world_size: int, device: torch.device | str, timeout: float | None
) -> sw.Communicator:
    seconds = _timeout_setting() if timeout is None else timeout
    allgather = StoreMeeting(store, rank, world_size, seconds, announce=True).allgather
    return sw.Communicator(rank, world_size, device=device, timeout=timeout, allgather=allgather)


def refuse_inherited_world_of_one() -> None:
    """PyTorch takes RANK=0 WORLD_SIZE=1 on trust, where the library asks mpirun and srun too."""
    if (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")) != ("0", "1"):
        return
    try:
        sw.Communicator.from_env(threads=1).close()
    except sw.Error as error:
        # Other settings may suit the job's own communicator, as SHARDWIRE_TRANSPORT=nccl does.
        if "WORLD_SIZE" in str(error):
            raise


def _timeout_setting() -> float:
    try:
        return float(os.environ.get("SHARDWIRE_TIMEOUT", ""))
    except ValueError:  # The library refuses it, if it is set at all.
        return _DEFAULT_TIMEOUT
