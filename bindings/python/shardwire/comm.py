"""Communicators, their collectives and their memory."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from . import _abi, _collectives, _interrupt, _saving
from ._callback import Callback
from ._convert import TIER, integer, make_config, text
from ._handle import Counted, Handle, Resource, create
from ._library import check, lib
from .arrays import Array, as_shape, export, require_like, view
from .errors import ArgumentError
from .streams import Event, Stream, holding


class MemoryUsage(NamedTuple):
    in_use: int
    peak: int


class Communicator(Counted):
    """The ranks of a job, and their device: "cpu", "cuda" or "cuda:N".

    Creation is collective. What is left out comes from the launcher's environment, as in
    sw_comm_config. `allgather` takes this rank's bytes and returns every rank's, in rank order.
    """

    _kind = "comm"

    def __init__(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        *,
        device: Any = "cpu",
        timeout: float | None = None,
        threads: int | None = None,
        job: str | None = None,
        address: str | None = None,
        token: str | None = None,
        allgather: Callable[[bytes], Iterable[bytes]] | None = None,
        nccl_comm: int | None = None,
    ) -> None:
        kind, _, index = str(device).partition(":")
        if kind not in _abi.DEVICES or not (index.isdecimal() or index == ""):
            raise ArgumentError(f'device must be "cpu", "cuda" or "cuda:N", not {device!r}')
        callback = None if allgather is None else _allgather_callback(allgather, world_size)
        config = make_config(
            _abi.sw_comm_config,
            rank=rank,
            world_size=world_size,
            device=_abi.DEVICES.index(kind),
            device_index=int(index) if index and kind == "cuda" else None,
            timeout=timeout,
            threads=threads,
            job=job,
            address=address,
            token=token,
            allgather=callback and callback.address,
            nccl_comm=nccl_comm,
            cancel=_interrupt.cancel_word(),
        )
        self._open(create("comm", lib.sw_comm_create, config, needs=[_interrupt.watch()]))

    @classmethod
    def from_env(cls, **options: Any) -> Communicator:
        """Joins the job of torchrun, mpirun or srun. With no launcher there is one rank."""
        return cls(**options)

    def close(self) -> None:
        try:
            _saving.finish(_saving.on(self), closing=True)
        finally:
            super().close()

    def _open(self, resource: Resource) -> None:
        super().__init__(resource)
        info = _abi.sw_comm_info()
        check(lib.sw_comm_get_info(self._pointer, info, ctypes.sizeof(info)))
        self.rank: int = info.rank
        self.world_size: int = info.world_size
        self.local_rank: int = info.local_rank
        self.local_size: int = info.local_size
        self.device = "cpu" if _abi.DEVICES[info.device] == "cpu" else f"cuda:{info.device_index}"
        self.threads: int = info.threads
        self.transport: str = info.transport.decode()
        _communicators[next(_serial_numbers)] = self

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.world_size}, {self.transport}>"

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """The ranks of the same `color`, ordered by `key`; None for no color. Collective."""
        arguments = (-1 if color is None else integer(color, "color"), integer(key, "key"))
        needs = [_interrupt.watch()]
        resource = create("comm", lib.sw_comm_split, self._pointer, *arguments, needs=needs)
        if not resource.pointer:
            return None
        child = object.__new__(Communicator)
        child._open(resource)
        return child

    def abort(self, reason: str | None = None) -> None:
        """Poisons the communicator on every rank, and ends blocked calls. Any thread."""
        check(lib.sw_comm_abort(self._pointer, None if reason is None else text(reason, "reason")))

    def check(self) -> None:
        """Raises the error that poisoned the communicator, if any."""
        check(lib.sw_comm_check(self._pointer))

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32") -> Any:
        """Memory that collectives use with no extra copy, valid while it is referenced.

        It is a NumPy array, or an Array on CUDA and for the types that NumPy lacks.
        """
        array = Array(0, as_shape(shape), dtype, self.device)
        size = integer(array.nbytes, "the size in bytes", 64)
        array.owner = buffer = create("buffer", lib.sw_buffer_create, self._pointer, size)
        data = ctypes.c_void_p()
        check(lib.sw_buffer_data(buffer.pointer, data))
        array.address = data.value or 0
        return export(array)

    def copy(self, out: Any, x: Any, *, stream: Stream | None = None) -> None:
        """Copies `x` to `out`, each in host or device memory."""
        source, target = view(x, "x"), view(out, "out", write=True)
        require_like(target, "out", source.size, source.dtype)
        queue = holding(stream, source, target)
        check(lib.sw_copy(self._pointer, source.address, target.address, source.nbytes, queue))

    def memory_usage(self, tier: str = "device") -> MemoryUsage:
        """Bytes that the library holds for this communicator in the "device" or "host" tier."""
        in_use, peak = ctypes.c_int64(), ctypes.c_int64()
        check(lib.sw_memory_usage(self._pointer, TIER[tier], in_use, peak))
        return MemoryUsage(in_use.value, peak.value)

    def stream(self, cuda_stream: int | None = None) -> Stream:
        return Stream(self, cuda_stream)

    def event(self) -> Event:
        return Event(self)

    def group(self) -> Group:
        return Group(self)

    def all_gather(
        self, out: Any, x: Any, *, counts: Sequence[int] | None = None, stream: Stream | None = None
    ) -> None:
        """Puts each rank's `x` in `out`, in rank order. `counts` allows unequal sizes."""
        self._run(stream, _collectives.all_gather, out, x, counts)

    def reduce_scatter(
        self,
        out: Any,
        x: Any,
        op: str = "sum",
        *,
        counts: Sequence[int] | None = None,
        stream: Stream | None = None,
    ) -> None:
        """Reduces `x` over the ranks, and puts this rank's part in `out`."""
        self._run(stream, _collectives.reduce_scatter, out, x, op, counts)

    def all_reduce(
        self, x: Any, op: str = "sum", *, out: Any = None, stream: Stream | None = None
    ) -> None:
        """Reduces `x` over the ranks, in place or into `out`: sum, prod, min, max or avg."""
        self._run(stream, _collectives.all_reduce, out, x, op)

    def broadcast(
        self, x: Any, root: int = 0, *, out: Any = None, stream: Stream | None = None
    ) -> None:
        """Gives every rank the `x` of rank `root`, in place or in `out`."""
        self._run(stream, _collectives.broadcast, out, x, root)

    def reduce(
        self,
        x: Any,
        root: int = 0,
        op: str = "sum",
        *,
        out: Any = None,
        stream: Stream | None = None,
    ) -> None:
        """Reduces `x` over the ranks. Only rank `root` gets the result, in place or in `out`."""
        self._run(stream, _collectives.reduce, out, x, op, root)

    def gather(self, out: Any, x: Any, root: int = 0, *, stream: Stream | None = None) -> None:
        """Puts each rank's `x` in the `out` of rank `root`. Other ranks' `out` may be None."""
        self._run(stream, _collectives.gather, out, x, root)

    def scatter(self, out: Any, x: Any, root: int = 0, *, stream: Stream | None = None) -> None:
        """Gives each rank its part of the `x` of rank `root`. Other ranks' `x` may be None."""
        self._run(stream, _collectives.scatter, out, x, root)

    def all_to_all(
        self,
        out: Any,
        x: Any,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
        *,
        stream: Stream | None = None,
    ) -> None:
        """Sends rank r the r-th part of `x`, and puts what it sends in the r-th part of `out`.

        Parts are equal unless counts are given, which every rank must then do.
        """
        self._run(stream, _collectives.all_to_all, out, x, send_counts, recv_counts)

    def send(self, x: Any, peer: int, *, stream: Stream | None = None) -> None:
        """Ends only once `peer` has begun its recv, so ranks that exchange arrays use a group."""
        self._message("send", x, peer, stream)

    def recv(self, x: Any, peer: int, *, stream: Stream | None = None) -> None:
        """Fills `x` with the next message of `peer`, which must have the same size and type."""
        self._message("recv", x, peer, stream)

    def barrier(self, *, stream: Stream | None = None) -> None:
        check(lib.sw_barrier(self._pointer, self._queue(stream)))

    def _run(
        self, stream: Stream | None, describe: Callable[..., _collectives.Collective], *values: Any
    ) -> None:
        try:
            name, arguments, arrays = describe(self, *values)
        except Exception as error:
            refuse(self, error)
            raise
        queue = self._queue(stream, arrays)
        check(getattr(lib, f"sw_{name}")(*arguments, self._pointer, queue))

    def _message(self, name: str, x: Any, peer: int, stream: Stream | None) -> None:
        try:
            _, arguments, arrays = _collectives.message(self, name, x, peer)
            queue = holding(stream, arrays)
        except Exception as error:
            refuse_message(self, error, name, peer)
            raise
        check(getattr(lib, f"sw_{name}")(*arguments, self._pointer, queue))

    def _queue(self, stream: Stream | None, *arrays: object) -> ctypes.c_void_p | None:
        """The stream argument of a collective."""
        try:
            return holding(stream, *arrays)
        except Exception as error:
            refuse(self, error)
            raise


class Group(Handle):
    """Calls that run as one, as often as it is launched. It keeps their arrays alive.

    The collectives run first. Then the messages proceed together, so none waits for another.
    """

    def __init__(self, comm: Communicator) -> None:
        super().__init__(create("group", lib.sw_group_create, comm._pointer, needs=[comm]))
        self._comm = comm
        self._messages: list[tuple[str, int]] = []
        self._has_collectives = False

    def all_gather(self, out: Any, x: Any, *, counts: Sequence[int] | None = None) -> None:
        self._add(_collectives.all_gather(self._comm, out, x, counts))

    def reduce_scatter(
        self, out: Any, x: Any, op: str = "sum", *, counts: Sequence[int] | None = None
    ) -> None:
        self._add(_collectives.reduce_scatter(self._comm, out, x, op, counts))

    def all_reduce(self, x: Any, op: str = "sum", *, out: Any = None) -> None:
        self._add(_collectives.all_reduce(self._comm, out, x, op))

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None) -> None:
        self._add(_collectives.broadcast(self._comm, out, x, root))

    def reduce(self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None) -> None:
        self._add(_collectives.reduce(self._comm, out, x, op, root))

    def gather(self, out: Any, x: Any, root: int = 0) -> None:
        self._add(_collectives.gather(self._comm, out, x, root))

    def scatter(self, out: Any, x: Any, root: int = 0) -> None:
        self._add(_collectives.scatter(self._comm, out, x, root))

    def all_to_all(
        self,
        out: Any,
        x: Any,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> None:
        self._add(_collectives.all_to_all(self._comm, out, x, send_counts, recv_counts))

    def send(self, x: Any, peer: int) -> None:
        self._add_message("send", x, peer)

    def recv(self, x: Any, peer: int) -> None:
        self._add_message("recv", x, peer)

    def launch(self, *, stream: Stream | None = None) -> None:
        """Collective, unless the group has messages and nothing else."""
        pointer = self._pointer
        try:
            queue = holding(stream, self._resource)
        except Exception as error:
            if self._has_collectives or not self._messages:
                refuse(self._comm, error)
            for name, peer in self._messages:
                refuse_message(self._comm, error, name, peer)
            raise
        check(lib.sw_group_launch(pointer, queue))

    def _add(self, call: _collectives.Collective) -> None:
        check(getattr(lib, f"sw_group_{call.name}")(*call.arguments, self._pointer))
        self._resource.needs.append(call.arrays)
        self._has_collectives |= call.name not in ("send", "recv")

    def _add_message(self, name: str, x: Any, peer: int) -> None:
        try:
            call = _collectives.message(self._comm, name, x, peer)
        except Exception as error:
            refuse_message(self._comm, error, name, peer)
            raise
        self._add(call)
        self._messages.append((name, call.arguments[-1]))


def refuse(comm: Communicator, error: Exception) -> None:
    """Takes a refused collective's call number, so that peers can't pair with the next call."""
    lib.sw_refuse(str(error).encode(errors="replace"), comm._pointer)


def refuse_message(comm: Communicator, error: Exception, name: str, peer: Any) -> None:
    """The same for a "send" or a "recv". If `peer` is no rank, none waits for the message."""
    if peer in range(comm.world_size):
        ends = (comm.rank, int(peer)) if name == "send" else (int(peer), comm.rank)
        lib.sw_refuse_message(str(error).encode(errors="replace"), *ends, comm._pointer)


def run_unchecked(
    comm: Communicator, calls: Sequence[tuple[str, tuple[Any, ...]]], stream: Stream | None
) -> None:
    """Runs calls as one, from their names and C arguments: only collectives, or only messages.

    The caller keeps their memory alive.
    """
    queue = None if stream is None else stream._pointer
    if len(calls) == 1:
        name, arguments = calls[0]
        check(getattr(lib, f"sw_{name}")(*arguments, comm._pointer, queue))
        return
    group = create("group", lib.sw_group_create, comm._pointer)
    for place, (name, arguments) in enumerate(calls):
        try:
            check(getattr(lib, f"sw_group_{name}")(*arguments, group.pointer))
        except ArgumentError as error:
            if name not in ("send", "recv"):
                refuse(comm, error)
                raise
            for other, given in (*calls[:place], *calls[place + 1 :]):
                refuse_message(comm, error, other, given[-1])
            raise
    check(lib.sw_group_launch(group.pointer, queue))


def _allgather_callback(
    allgather: Callable[[bytes], Iterable[bytes]], world_size: int | None
) -> Callback:
    if world_size is None:
        raise ArgumentError("allgather needs rank and world_size")

    def exchange(_user: int, mine: int, everyone: int, size: int) -> int:
        parts = [bytes(part) for part in allgather(ctypes.string_at(mine, size))]
        if [len(part) for part in parts] != [size] * world_size:
            raise ArgumentError(f"allgather must return {world_size} items of {size} bytes each")
        ctypes.memmove(everyone, b"".join(parts), size * world_size)
        return 0

    return Callback(exchange, _abi.ptr, _abi.ptr, _abi.ptr, _abi.i64, failure=1)


_communicators = weakref.WeakValueDictionary[int, Communicator]()
_serial_numbers = itertools.count()


@atexit.register
def _leave_jobs() -> None:
    """Lets queued work end while its arrays exist, and leaves so that peers see no crash."""
    in_use = _interrupt.another_thread_is_in_a_call()
    # In one order on every rank, since NCCL waits for the peers of each.
    for comm in reversed(list(_communicators.values())):
        if comm.closed:
            continue
        if in_use:
            lib.sw_comm_abort(comm._pointer, b"the process is exiting")
        else:
            comm.close()
