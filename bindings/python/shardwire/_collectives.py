"""Checks the arrays of a collective, for a communicator and for a group alike."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ._convert import DTYPE, OP, integer, integers
from .arrays import Array, require_like, view
from .errors import ArgumentError


class Member(Protocol):
    """What the checks need to know of a communicator."""

    rank: int
    world_size: int
    device: str


class Collective(NamedTuple):
    name: str  # Of the C function, after its prefix.
    arguments: tuple[Any, ...]  # Up to the communicator or group.
    arrays: tuple[Array, Array]


def _collective(name: str, send: Array, recv: Array, count: Any, *options: int) -> Collective:
    if send.dtype != recv.dtype:
        raise ArgumentError(f"x holds {send.dtype}, but out holds {recv.dtype}")
    arguments = (send.address, recv.address, count, DTYPE[send.dtype], *options)
    return Collective(name, arguments, (send, recv))


def _views(comm: Member, out: Any, x: Any) -> tuple[Array, Array]:
    """What is sent and what receives. With no `out`, both are `x`."""
    send = view(x, "x", device=comm.device, write=out is None)
    return send, send if out is None else view(out, "out", device=comm.device, write=True)


def _counts(
    comm: Member, counts: Sequence[int] | None, part: Array, whole: Array, names: str
) -> Any:
    part_name, whole_name = names.split()
    if counts is None:
        name = f"{whole_name}, which holds {comm.world_size} ranks' parts of {part.size},"
        require_like(whole, name, part.size * comm.world_size)
        return part.size
    per_rank = integers(ctypes.c_int64, counts, "a count")
    if len(per_rank) != comm.world_size:
        raise ArgumentError(f"there are {len(per_rank)} counts for {comm.world_size} ranks")
    require_like(part, part_name, per_rank[comm.rank])
    require_like(whole, whole_name, sum(per_rank))
    return per_rank


def all_gather(comm: Member, out: Any, x: Any, counts: Sequence[int] | None) -> Collective:
    send, recv = _views(comm, out, x)
    name = "all_gather" if counts is None else "all_gather_v"
    return _collective(name, send, recv, _counts(comm, counts, send, recv, "x out"))


def reduce_scatter(
    comm: Member, out: Any, x: Any, op: str, counts: Sequence[int] | None
) -> Collective:
    send, recv = _views(comm, out, x)
    name = "reduce_scatter" if counts is None else "reduce_scatter_v"
    return _collective(name, send, recv, _counts(comm, counts, recv, send, "out x"), OP[op])


def all_reduce(comm: Member, out: Any, x: Any, op: str) -> Collective:
    send, recv = _views(comm, out, x)
    require_like(recv, "out", send.size)
    return _collective("all_reduce", send, recv, send.size, OP[op])


def broadcast(comm: Member, out: Any, x: Any, root: int) -> Collective:
    send, recv = _views(comm, out, x)
    require_like(recv, "out", send.size)
    return _collective("broadcast", send, recv, send.size, integer(root, "root"))
