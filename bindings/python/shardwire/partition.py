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
from ._convert import DTYPE, JOIN, PASS, integer, integers, make_config, read_struct
from ._handle import create
from ._library import check, lib
from ._sharded import Sharded
from .arrays import Array, export, require_like, view
from .comm import Communicator, refuse
from .model import Model, Shard, TensorSpecs
from .streams import Stream, pointer_of


class GatherMemory(Protocol):
    """The caller's memory for gathered buffers. Its methods must not call the library.

    The library keeps this object alive, so it must not refer to arrays of the library's memory:
    Python can't collect such a cycle.
    """

    def acquire(self, buffer: int, nbytes: int, /) -> int:
        """Returns the address of `nbytes` of device memory, aligned to 16 bytes."""

    def release(self, buffer: int, address: int, /) -> None:
        """Takes the memory back."""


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
    """Where a tensor lies when its unit is gathered."""

    unit: int
    buffer: int
    resident: bool
    offset_bytes: int
    buffer_bytes: int
    # These differ from rank to rank, so they don't count in a comparison.
    shard_begin: int = field(default=0, compare=False)
    shard_count: int = field(default=0, compare=False)
    replica: int = field(default=0, compare=False)


def _units(units: Iterable[int]) -> tuple[Any, int]:
    numbers = integers(ctypes.c_int32, units, "a unit")
    return numbers, len(numbers)


class Partition(Sharded):
    """The shards of a model's tensors, all zero at first, and the prefetcher. See partition.h."""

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
        """Collective."""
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
        info = _abi.sw_tensor_info()
        number = integer(tensor, "tensor")
        check(lib.sw_partition_tensor_info(self._pointer, number, info, ctypes.sizeof(info)))
        return read_struct(TensorInfo, info)

    def write(
        self, tensor: int, values: Any, *, begin: int | None = None, stream: Stream | None = None
    ) -> None:
        """Sets a whole tensor, or its flattened elements from `begin` on, converting floats.

        This rank keeps what it holds of them. So either every rank writes the same values, or each
        writes its shard and then all publish.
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
        """This rank's part of a tensor. Publish after editing it."""
        dtype = self._tensors[tensor].dtype
        shard = _abi.sw_shard()
        check(lib.sw_partition_shard(self._pointer, tensor, shard))
        return self._shard(shard, dtype)

    def publish(self, stream: Stream | None = None) -> None:
        """Brings every whole copy up to date with the ranks' shards. Collective."""
        check(lib.sw_partition_publish(self._pointer, pointer_of(stream)))

    def gather(self, units: Iterable[int], stream: Stream | None = None) -> None:
        """Makes units whole until the matching release. Collective."""
        check(lib.sw_partition_gather(self._pointer, *_units(units), pointer_of(stream)))

    def data(self, tensor: int) -> Any:
        """A whole tensor, in place. Unless it is resident, it is valid only until its release."""
        spec = self._tensors[tensor]
        data = ctypes.c_void_p()
        check(lib.sw_partition_data(self._pointer, tensor, data))
        device = self.comm.device
        return export(Array(data.value or 0, spec.shape, spec.dtype, device, owner=self._resource))

    def gather_pool(self) -> tuple[int, int]:
        """The address and size of registered memory for acquire() to hand out. Collective."""
        data, nbytes = ctypes.c_void_p(), ctypes.c_int64()
        check(lib.sw_partition_gather_pool(self._pointer, data, nbytes))
        return data.value or 0, nbytes.value

    def move_gathered(self, buffer: int, address: int) -> None:
        """Says that a gathered buffer was copied from acquire()'s memory to `address`."""
        check(lib.sw_partition_move_gathered(self._pointer, integer(buffer, "buffer"), address))

    def commit(self, units: Iterable[int], root: int = 0, stream: Stream | None = None) -> None:
        """Makes rank `root`'s edited copy of gathered units the value everywhere. Collective."""
        arguments = (*_units(units), integer(root, "root"), pointer_of(stream))
        check(lib.sw_partition_commit(self._pointer, *arguments))

    def write_back(self, units: Iterable[int], stream: Stream | None = None) -> None:
        """Takes this rank's shards from its whole copies, which every rank has edited alike."""
        check(lib.sw_partition_write_back(self._pointer, *_units(units), pointer_of(stream)))

    def release(self, units: Iterable[int], stream: Stream | None = None) -> None:
        check(lib.sw_partition_release(self._pointer, *_units(units), pointer_of(stream)))

    @contextlib.contextmanager
    def gathered(self, units: Iterable[int], stream: Stream | None = None) -> Iterator[None]:
        """A gather and its release."""
        units = list(units)
        self.gather(units, stream)
        try:
            yield
        finally:
            self.release(units, stream)

    def begin_pass(self, kind: str, stream: Stream | None = None) -> None:
        """Starts a "forward", "backward" or "evaluate" pass of the prefetcher."""
        check(lib.sw_prefetch_begin_pass(self._pointer, PASS[kind], pointer_of(stream)))

    def enter(self, unit: int, stream: Stream | None = None) -> None:
        queue = pointer_of(stream)
        check(lib.sw_prefetch_enter(self._pointer, integer(unit, "unit"), queue))

    def leave(self, unit: int, stream: Stream | None = None) -> None:
        queue = pointer_of(stream)
        check(lib.sw_prefetch_leave(self._pointer, integer(unit, "unit"), queue))

    def end_pass(self, stream: Stream | None = None) -> None:
        check(lib.sw_prefetch_end_pass(self._pointer, pointer_of(stream)))

    def join(self, stream: Stream | None = None, *, until: str = "all") -> None:
        """Takes part in other ranks' passes, until "all" have joined or none wants a "forward"."""
        check(lib.sw_prefetch_join(self._pointer, JOIN[until], pointer_of(stream)))
