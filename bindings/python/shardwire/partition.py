"""Partitioned parameters: each rank holds a shard, and units are gathered whole while in use."""

from __future__ import annotations

import contextlib
import ctypes
import operator
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from . import _abi
from ._callback import Callback
from ._collectives import refuse
from ._convert import DTYPE, JOIN, PASS, integer, integers, make_config, read_struct
from ._handle import create
from ._library import check, lib
from ._sharded import Sharded
from .arrays import Array, export, require_like, view
from .comm import Communicator
from .model import Model, Shard, TensorSpecs
from .streams import Stream, pointer_of


class GatherMemory(Protocol):
    """The caller's memory for gathered buffers. Its methods must not call the library.

    The library keeps this object alive, so it must not refer to arrays of the library's memory:
    Python can't collect such a cycle.
    """

    def acquire(self, buffer: int, nbytes: int, /) -> int:
        """Returns the address of `nbytes` of device memory for `buffer`, aligned to 16 bytes."""

    def release(self, buffer: int, address: int, /) -> None:
        """Takes back the memory at `address`, which held `buffer`."""


def gather_callbacks(memory: GatherMemory | None) -> tuple[_abi.sw_gather_memory, list[Callback]]:
    """The struct for `memory`, and what must outlive its user."""
    if memory is None:
        return _abi.sw_gather_memory(), []

    def acquire(_user: int, buffer: int, nbytes: int) -> int:
        return operator.index(memory.acquire(buffer, nbytes))

    def release(_user: int, buffer: int, address: int) -> int:
        memory.release(buffer, address)
        return 0

    repeatable = getattr(memory, "_repeatable", False)
    callbacks = [
        Callback(acquire, _abi.ptr, _abi.i32, _abi.i64, failure=0, repeatable=repeatable),
        Callback(release, _abi.ptr, _abi.i32, _abi.ptr, failure=0, repeatable=repeatable),
    ]
    return _abi.sw_gather_memory(callbacks[0].address, callbacks[1].address), callbacks


@dataclass(frozen=True)
class TensorInfo:
    """Where a tensor lies when its unit is gathered, and which of its elements this rank owns."""

    #: The number of its unit.
    unit: int
    #: The number of the buffer that holds it, with the unit's other tensors of its kind.
    buffer: int
    #: Whether its unit is whole on every rank at all times.
    resident: bool
    #: From the start of that buffer.
    offset_bytes: int
    #: The size of that buffer.
    buffer_bytes: int
    # These differ from rank to rank, so they don't count in a comparison.
    #: The first element that this rank owns.
    shard_begin: int = field(default=0, compare=False)
    #: The number of elements that it owns.
    shard_count: int = field(default=0, compare=False)
    #: The number of this rank's group under hybrid sharding.
    replica: int = field(default=0, compare=False)
    #: The number of elements that it keeps of each of the tensor's state arrays. Under a rule of
    #: whole tensors, the owner keeps all of them and the other ranks none.
    state_count: int = field(default=0, compare=False)


def _units(units: Iterable[int]) -> tuple[Any, int]:
    numbers = integers(ctypes.c_int32, units, "a unit")
    return numbers, len(numbers)


class Partition(Sharded):
    """The shards of a model's tensors, all zero at first, and the prefetcher that gathers them.

    Creation is collective. An Optimizer has its own, as `partition`.

    Args:
        comm: The ranks to shard over.
        model: The tensors.
        keep_bytes: A unit of at most this size stays whole on every rank. None is 256 KiB.
        prefetch_bytes: How far to gather ahead, as in OptimizerConfig.
        offload: Whether the shards of units that are not resident live in pinned host memory.
        overlap: Whether gathers run on a side stream.
        memory: Where gathered units go. None is the library's own pool.
    """

    _kind = "partition"

    def __init__(
        self,
        comm: Communicator,
        model: Model,
        *,
        keep_bytes: int | None = None,
        prefetch_bytes: int | None = None,
        offload: bool = False,
        overlap: bool = True,
        memory: GatherMemory | None = None,
    ) -> None:
        struct, callbacks = gather_callbacks(memory)
        config = make_config(
            _abi.sw_partition_config,
            keep_bytes=keep_bytes,
            prefetch_bytes=prefetch_bytes,
            offload=offload,
            overlap=overlap,
            memory=struct,
        )
        arguments = (comm._pointer, model._pointer, config)
        resource = create("partition", lib.sw_partition_create, *arguments, needs=[callbacks, comm])
        self._open(resource, comm, TensorSpecs(model._tensors))

    def tensor_info(self, tensor: int) -> TensorInfo:
        """Where `tensor` lies, and which of its elements this rank owns."""
        info = _abi.sw_tensor_info()
        number = integer(tensor, "tensor")
        check(lib.sw_partition_tensor_info(self._pointer, number, info, ctypes.sizeof(info)))
        return read_struct(TensorInfo, info)

    def write(
        self, tensor: int, values: Any, *, begin: int | None = None, stream: Stream | None = None
    ) -> None:
        """Sets `tensor` from the array `values`, converting between floating-point types.

        `values` is the whole tensor, or with `begin` some of its flattened elements from that one
        on. This rank keeps what it holds of them. So either every rank writes the same values, or
        each writes its shard and then all publish.
        """
        spec = self._tensors[tensor]
        name = f'the value of "{spec.name}"'
        array = view(values, name)
        if begin is None:
            require_like(array, name, spec.size)
        elements = (integer(begin or 0, "begin", 64), array.size, array.address, DTYPE[array.dtype])
        check(lib.sw_partition_write(self._pointer, tensor, *elements, pointer_of(stream)))

    def read(self, tensor: int, out: Any, *, stream: Stream | None = None) -> None:
        """Copies a whole tensor to `out`, or to nowhere on a rank that gives None. Collective."""
        try:
            spec = self._tensors[tensor]
            array = None if out is None else view(out, "out", write=True)
            if array is not None:
                require_like(array, f'out, for "{spec.name}",', spec.size, spec.dtype)
        except Exception as error:
            refuse(self.comm, error)
            raise
        address = array and array.address
        check(lib.sw_partition_read(self._pointer, tensor, address, pointer_of(stream)))

    def shard(self, tensor: int) -> Shard:
        """This rank's part of `tensor`. Call publish() after editing it."""
        dtype = self._tensors[tensor].dtype
        shard = _abi.sw_shard()
        check(lib.sw_partition_shard(self._pointer, tensor, shard))
        return self._shard(shard, dtype)

    def publish(self, stream: Stream | None = None) -> None:
        """Brings every whole copy up to date with the ranks' shards. Collective."""
        check(lib.sw_partition_publish(self._pointer, pointer_of(stream)))

    def gather(self, units: Iterable[int], stream: Stream | None = None) -> None:
        """Makes `units` whole on every rank, until the matching release(). Collective."""
        check(lib.sw_partition_gather(self._pointer, *_units(units), pointer_of(stream)))

    def data(self, tensor: int) -> Any:
        """The whole `tensor`, in the library's memory.

        Its unit must be resident, gathered or entered. Unless it is resident, the array is valid
        only until the unit's release.
        """
        spec = self._tensors[tensor]
        data = ctypes.c_void_p()
        check(lib.sw_partition_data(self._pointer, tensor, data))
        device = self.comm.device
        return export(Array(data.value or 0, spec.shape, spec.dtype, device, owner=self._resource))

    def gather_pool(self) -> tuple[int, int]:
        """The address and size of memory that is registered with NCCL. Collective.

        GatherMemory.acquire() may hand it out, at the same offsets on every rank. It is empty
        unless SHARDWIRE_NCCL_REGISTER asks for registration.
        """
        data, nbytes = ctypes.c_void_p(), ctypes.c_int64()
        check(lib.sw_partition_gather_pool(self._pointer, data, nbytes))
        return data.value or 0, nbytes.value

    def move_gathered(self, buffer: int, address: int) -> None:
        """Says that the caller has copied a gathered `buffer` to `address`.

        The library uses that copy until the release, which still names the address that
        GatherMemory.acquire() gave.
        """
        check(lib.sw_partition_move_gathered(self._pointer, integer(buffer, "buffer"), address))

    def commit(self, units: Iterable[int], root: int = 0, stream: Stream | None = None) -> None:
        """Makes rank `root`'s edited copy of gathered `units` the value everywhere. Collective."""
        arguments = (*_units(units), integer(root, "root"), pointer_of(stream))
        check(lib.sw_partition_commit(self._pointer, *arguments))

    def write_back(self, units: Iterable[int], stream: Stream | None = None) -> None:
        """Takes this rank's shards from its whole copies of `units`. Not collective.

        Every rank must have made the same edit to its copies.
        """
        check(lib.sw_partition_write_back(self._pointer, *_units(units), pointer_of(stream)))

    def release(self, units: Iterable[int], stream: Stream | None = None) -> None:
        """Ends a gather() of `units`."""
        check(lib.sw_partition_release(self._pointer, *_units(units), pointer_of(stream)))

    @contextlib.contextmanager
    def gathered(self, units: Iterable[int], stream: Stream | None = None) -> Iterator[None]:
        """A context in which `units` are whole: gather(), and then release(). Collective."""
        units = list(units)
        self.gather(units, stream)
        try:
            yield
        finally:
            self.release(units, stream)

    def begin_pass(self, kind: str, stream: Stream | None = None) -> None:
        """Starts a pass, whose `kind` is "forward", "backward" or "evaluate".

        The prefetcher records the order in which a pass enters units, and gathers ahead in the next
        pass of that kind.
        """
        check(lib.sw_prefetch_begin_pass(self._pointer, PASS[kind], pointer_of(stream)))

    def enter(self, unit: int, stream: Stream | None = None) -> None:
        """Makes `unit` whole until it is left. Entries nest."""
        queue = pointer_of(stream)
        check(lib.sw_prefetch_enter(self._pointer, integer(unit, "unit"), queue))

    def leave(self, unit: int, stream: Stream | None = None) -> None:
        """Ends an enter() of `unit`."""
        queue = pointer_of(stream)
        check(lib.sw_prefetch_leave(self._pointer, integer(unit, "unit"), queue))

    def end_pass(self, stream: Stream | None = None) -> None:
        """Leaves the units that are still entered, and waits until no rank needs the pass."""
        check(lib.sw_prefetch_end_pass(self._pointer, pointer_of(stream)))

    def join(self, stream: Stream | None = None, *, until: str = "all") -> None:
        """Takes part in the passes that other ranks still make.

        Call it before ranks whose passes may have differed meet in another collective call.

        Args:
            until: "all" returns when every rank has joined, and "forward" when none wants a forward
                or an evaluation pass.
        """
        check(lib.sw_prefetch_join(self._pointer, JOIN[until], pointer_of(stream)))
