"""Checks the arrays of a collective or a message, for a communicator and for a group alike."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from ._convert import DTYPE, OP, integer, integers
from ._library import lib
from .arrays import Array, require_like, view
from .errors import ArgumentError


class Member(Protocol):
    """What the checks need to know of a communicator."""

    rank: int
    world_size: int
    device: str

    @property
    def _pointer(self) -> ctypes.c_void_p: ...


class Collective(NamedTuple):
    name: str  # Of the C function, after its prefix.
    arguments: tuple[Any, ...]  # Up to the communicator or group.
    arrays: tuple[Array, ...]


def _type_of(send: Array, recv: Array) -> int:
    if send.dtype != recv.dtype:
        raise ArgumentError(f"x holds {send.dtype}, but out holds {recv.dtype}")
    return DTYPE[send.dtype]


def _collective(name: str, send: Array, recv: Array, count: Any, *options: int) -> Collective:
    arguments = (send.address, recv.address, count, _type_of(send, recv), *options)
    return Collective(name, arguments, (send, recv))


def _views(comm: Member, out: Any, x: Any) -> tuple[Array, Array]:
    """What is sent and what receives. With no `out`, both are `x`."""
    send = view(x, "x", device=comm.device, write=out is None)
    return send, send if out is None else view(out, "out", device=comm.device, write=True)


def _absent(like: Array) -> Array:
    """Stands for the array that only the root has."""
    return Array(0, (0,), like.dtype)


def _per_rank(comm: Member, counts: Sequence[int]) -> Any:
    per_rank = integers(ctypes.c_int64, counts, "a count")
    if len(per_rank) != comm.world_size:
        raise ArgumentError(f"there are {len(per_rank)} counts for {comm.world_size} ranks")
    return per_rank


def _equal_part(comm: Member, whole: Array, name: str) -> int:
    if whole.size % comm.world_size:
        raise ArgumentError(
            f"{name} has {whole.size} elements, which {comm.world_size} ranks can't share equally"
        )
    return whole.size // comm.world_size


def _parts(comm: Member, counts: Sequence[int] | None, whole: Array, name: str) -> Any:
    if counts is None:
        counts = [_equal_part(comm, whole, name)] * comm.world_size
    per_rank = _per_rank(comm, counts)
    require_like(whole, name, sum(per_rank))
    return per_rank


def _counts(
    comm: Member, counts: Sequence[int] | None, part: Array, whole: Array, names: str
) -> Any:
    part_name, whole_name = names.split()
    if counts is None:
        name = f"{whole_name}, which holds {comm.world_size} ranks' parts of {part.size},"
        require_like(whole, name, part.size * comm.world_size)
        return part.size
    per_rank = _per_rank(comm, counts)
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


def reduce(comm: Member, out: Any, x: Any, op: str, root: int) -> Collective:
    root = integer(root, "root")
    if root == comm.rank:
        send, recv = _views(comm, out, x)
        require_like(recv, "out", send.size)
    else:
        send = view(x, "x", device=comm.device)
        recv = _absent(send)
    return _collective("reduce", send, recv, send.size, OP[op], root)


def gather(comm: Member, out: Any, x: Any, root: int) -> Collective:
    root, send = integer(root, "root"), view(x, "x", device=comm.device)
    if root != comm.rank:
        return _collective("gather", send, _absent(send), send.size, root)
    recv = view(out, "out", device=comm.device, write=True)
    return _collective("gather", send, recv, _counts(comm, None, send, recv, "x out"), root)


def scatter(comm: Member, out: Any, x: Any, root: int) -> Collective:
    root, recv = integer(root, "root"), view(out, "out", device=comm.device, write=True)
    if root != comm.rank:
        return _collective("scatter", _absent(recv), recv, recv.size, root)
    send = view(x, "x", device=comm.device)
    return _collective("scatter", send, recv, _counts(comm, None, recv, send, "out x"), root)


def all_to_all(
    comm: Member,
    out: Any,
    x: Any,
    send_counts: Sequence[int] | None,
    recv_counts: Sequence[int] | None,
) -> Collective:
    send, recv = view(x, "x", device=comm.device), view(out, "out", device=comm.device, write=True)
    if send_counts is None and recv_counts is None:
        require_like(recv, "out", send.size)
        return _collective("all_to_all", send, recv, _equal_part(comm, send, "x"))
    sent, received = _parts(comm, send_counts, send, "x"), _parts(comm, recv_counts, recv, "out")
    arguments = (send.address, sent, recv.address, received, _type_of(send, recv))
    return Collective("all_to_all_v", arguments, (send, recv))


def message(comm: Member, name: str, x: Any, peer: int) -> Collective:
    """`name` is "send" or "recv"."""
    array = view(x, "x", device=comm.device, write=name == "recv")
    arguments = (array.address, array.size, DTYPE[array.dtype], integer(peer, "peer"))
    return Collective(name, arguments, (array,))


def refuse(comm: Member, error: Exception) -> None:
    """Takes a refused collective's call number, so that peers can't pair with the next call."""
    lib.sw_refuse(str(error).encode(errors="replace"), comm._pointer)


def refuse_message(comm: Member, error: Exception, name: str, peer: Any) -> None:
    """The same for a "send" or a "recv". If `peer` is no rank, none waits for the message."""
    if peer in range(comm.world_size):
        ends = (comm.rank, int(peer)) if name == "send" else (int(peer), comm.rank)
        lib.sw_refuse_message(str(error).encode(errors="replace"), *ends, comm._pointer)
