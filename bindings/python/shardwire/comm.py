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
from ._collectives import refuse, refuse_message
from ._convert import TIER, integer, make_config, text
from ._group import Group as Group
from ._handle import Counted, Resource, create
from ._library import check, lib
from .arrays import Array, as_shape, export, require_like, view
from .errors import ArgumentError
from .streams import Event, Stream, holding


class MemoryUsage(NamedTuple):
    """What Communicator.memory_usage() returns."""

    #: The bytes that are held now.
    in_use: int
    #: The most that were held at once.
    peak: int


class Communicator(Counted):
    """The ranks of a job, and the collectives among them. Creation is collective.

    Arrays may be NumPy's, PyTorch's or any with DLPack. Nothing is copied, so they must be
    contiguous and on the communicator's device. A call with a `stream` queues its work there, and
    one without blocks.

    Args:
        rank: This process's number, from 0. None reads it from the launcher's environment.
        world_size: The number of ranks. Give both, or neither.
        device: "cpu", "cuda:N", or "cuda" for the GPU of the local rank.
        timeout: Seconds to wait for a rank that is alive but absent. None: SHARDWIRE_TIMEOUT, or
            600.
        threads: CPU threads for this rank's kernels. None: SHARDWIRE_THREADS, or its share of the
            cores.
        job: A name that tells this job from others. None derives one from the launcher.
        address: "host:port" of rank 0, for a job on several machines. None: SHARDWIRE_ADDR.
        token: The secret that admits a rank at `address`. None: SHARDWIRE_TOKEN.
        allgather: Replaces `job`, `address` and `token`. It takes this rank's bytes and returns
            every rank's, in rank order. It needs `rank` and `world_size`.
        nccl_comm: The address of the caller's ncclComm_t of the same ranks, to use instead of a new
            one.
    """

    _kind = "comm"

    #: This process's number.
    rank: int
    #: The number of ranks.
    world_size: int
    #: Its number among the ranks on this machine.
    local_rank: int
    #: The number of those.
    local_size: int
    #: "cpu" or "cuda:N".
    device: str
    #: The CPU threads of this rank's kernels.
    threads: int
    #: "shm", "tcp", "ucx" or "nccl".
    transport: str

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
        """Joins the job of torchrun, mpirun or srun. With no launcher there is one rank.

        `options` are the constructor's keywords.
        """
        return cls(**options)

    def close(self) -> None:
        """Lets queued collectives and background saves end, and leaves the job."""
        try:
            _saving.finish(_saving.on(self), closing=True)
        finally:
            super().close()

    def _open(self, resource: Resource) -> None:
        super().__init__(resource)
        info = _abi.sw_comm_info()
        check(lib.sw_comm_get_info(self._pointer, info, ctypes.sizeof(info)))
        self.rank = info.rank
        self.world_size = info.world_size
        self.local_rank = info.local_rank
        self.local_size = info.local_size
        self.device = "cpu" if _abi.DEVICES[info.device] == "cpu" else f"cuda:{info.device_index}"
        self.threads = info.threads
        self.transport = info.transport.decode()
        _communicators[next(_serial_numbers)] = self

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.world_size}, {self.transport}>"

    def split(self, color: int | None, key: int = 0) -> Communicator | None:
        """A new communicator of the ranks that give the same `color`. Collective.

        They are ordered by `key`, and then by rank. A rank whose color is None gets None.
        """
        arguments = (-1 if color is None else integer(color, "color"), integer(key, "key"))
        needs = [_interrupt.watch()]
        resource = create("comm", lib.sw_comm_split, self._pointer, *arguments, needs=needs)
        if not resource.pointer:
            return None
        child = object.__new__(Communicator)
        child._open(resource)
        return child

    def abort(self, reason: str | None = None) -> None:
        """Makes blocked and later calls fail on every rank, with `reason` in their message.

        Any thread may call it.
        """
        check(lib.sw_comm_abort(self._pointer, None if reason is None else text(reason, "reason")))

    def check(self) -> None:
        """Raises the error that has ended the communicator's use, if there is one."""
        check(lib.sw_comm_check(self._pointer))

    def empty(self, shape: int | Iterable[int], dtype: Any = "float32") -> Any:
        """An array of `shape` and `dtype` that collectives use with no extra copy.

        It is a NumPy array, or an Array on CUDA and for the types that NumPy lacks. It is valid for
        as long as it is referenced.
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
        """The bytes that the library holds for this communicator in `tier`: "device" or "host"."""
        in_use, peak = ctypes.c_int64(), ctypes.c_int64()
        check(lib.sw_memory_usage(self._pointer, TIER[tier], in_use, peak))
        return MemoryUsage(in_use.value, peak.value)

    def stream(self, cuda_stream: int | None = None) -> Stream:
        """A new Stream, or one that wraps the caller's `cuda_stream`, a cudaStream_t."""
        return Stream(self, cuda_stream)

    def event(self) -> Event:
        """A new Event."""
        return Event(self)

    def group(self) -> Group:
        """A new, empty Group."""
        return Group(self)

    def all_gather(
        self, out: Any, x: Any, *, counts: Sequence[int] | None = None, stream: Stream | None = None
    ) -> None:
        """Puts each rank's `x` in `out`, in rank order.

        If their sizes differ, `counts` has each rank's number of elements.
        """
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
        """Reduces `x` over the ranks with `op`, and puts this rank's part in `out`.

        The parts are equal, unless `counts` has each rank's number of elements.
        """
        self._run(stream, _collectives.reduce_scatter, out, x, op, counts)

    def all_reduce(
        self, x: Any, op: str = "sum", *, out: Any = None, stream: Stream | None = None
    ) -> None:
        """Reduces `x` over the ranks, in place or into `out`.

        `op` is "sum", "prod", "min", "max" or "avg", here and in the other reductions.
        """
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
        """Reduces `x` over the ranks with `op`. Only rank `root` gets it, in place or in `out`."""
        self._run(stream, _collectives.reduce, out, x, op, root)

    def gather(self, out: Any, x: Any, root: int = 0, *, stream: Stream | None = None) -> None:
        """Puts each rank's `x` in the `out` of rank `root`. Other ranks' `out` may be None."""
        self._run(stream, _collectives.gather, out, x, root)

    def scatter(self, out: Any, x: Any, root: int = 0, *, stream: Stream | None = None) -> None:
        """Puts each rank's part of rank `root`'s `x` in its `out`. Other ranks' `x` may be None."""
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

        The parts are equal, unless every rank gives the number of elements for each rank in
        `send_counts`, and from each rank in `recv_counts`.
        """
        self._run(stream, _collectives.all_to_all, out, x, send_counts, recv_counts)

    def send(self, x: Any, peer: int, *, stream: Stream | None = None) -> None:
        """Sends `x` to the rank `peer`.

        It ends only once that rank has begun its recv(), so ranks that exchange arrays use a Group.
        """
        self._message("send", x, peer, stream)

    def recv(self, x: Any, peer: int, *, stream: Stream | None = None) -> None:
        """Fills `x` with the next message of `peer`, which must have the same size and type."""
        self._message("recv", x, peer, stream)

    def barrier(self, *, stream: Stream | None = None) -> None:
        """Waits until every rank has called it."""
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
