"""Communicators, their collectives and their memory."""

from __future__ import annotations

import atexit
import ctypes
import itertools
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from . import _abi, _collectives, _interrupt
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
        """Reduces `x` over the ranks with "sum", "min", "max" or "avg", in place or into `out`."""
        self._run(stream, _collectives.all_reduce, out, x, op)

    def broadcast(
        self, x: Any, root: int = 0, *, out: Any = None, stream: Stream | None = None
    ) -> None:
        """Gives every rank the `x` of rank `root`, in place or in `out`."""
        self._run(stream, _collectives.broadcast, out, x, root)

    def barrier(self, *, stream: Stream | None = None) -> None:
        check(lib.sw_barrier(self._pointer, self._queue(stream)))

    def _run(
        self, stream: Stream | None, describe: Callable[..., _collectives.Collective], *values: Any
    ) -> None:
        try:
            name, arguments, arrays = describe(self, *values)
        except Exception as error:
            self._refuse(error)
            raise
        queue = self._queue(stream, arrays)
        check(getattr(lib, f"sw_{name}")(*arguments, self._pointer, queue))

    def _queue(self, stream: Stream | None, *arrays: object) -> ctypes.c_void_p | None:
        """The stream argument of a collective."""
        try:
            return holding(stream, *arrays)
        except Exception as error:
            self._refuse(error)
            raise

    def _refuse(self, error: Exception) -> None:
        """Takes a refused collective's call number, so that peers can't pair with the next call."""
        lib.sw_refuse(str(error).encode(errors="replace"), self._pointer)


class Group(Handle):
    """Collectives that run as one call, as often as it is launched. It keeps their arrays alive."""

    def __init__(self, comm: Communicator) -> None:
        super().__init__(create("group", lib.sw_group_create, comm._pointer, needs=[comm]))
        self._comm = comm

    def all_gather(self, out: Any, x: Any) -> None:
        self._add(_collectives.all_gather(self._comm, out, x, None))

    def reduce_scatter(self, out: Any, x: Any, op: str = "sum") -> None:
        self._add(_collectives.reduce_scatter(self._comm, out, x, op, None))

    def all_reduce(self, x: Any, op: str = "sum", *, out: Any = None) -> None:
        self._add(_collectives.all_reduce(self._comm, out, x, op))

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None) -> None:
        self._add(_collectives.broadcast(self._comm, out, x, root))

    def launch(self, *, stream: Stream | None = None) -> None:
        """Collective."""
        check(lib.sw_group_launch(self._pointer, self._comm._queue(stream, self._resource)))

    def _add(self, collective: _collectives.Collective) -> None:
        check(getattr(lib, f"sw_group_{collective.name}")(*collective.arguments, self._pointer))
        self._resource.needs.append(collective.arrays)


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
