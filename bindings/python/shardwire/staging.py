"""Pinned host memory, and a pipeline that moves device memory through the CPU."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

from . import _abi
from ._callback import Callback
from ._convert import integer
from ._handle import Counted, Handle, Resource, create
from ._library import check, lib
from .arrays import Array, as_shape, export, require_like, view
from .comm import Communicator
from .errors import ArgumentError
from .streams import Stream, holding


def _or_auto(value: int | None, name: str, bits: int) -> int:
    return _abi.AUTO if value is None else integer(value, name, bits)


class PinnedPool(Counted):
    """Reuses blocks of pinned host memory.

    Args:
        comm: The Communicator in whose host tier the memory counts.
        limit_bytes: The most that it holds, in use and idle together. None is no limit.
    """

    _kind = "pinned_pool"

    def __init__(self, comm: Communicator, limit_bytes: int | None = None) -> None:
        limit = _or_auto(limit_bytes, "limit_bytes", 64)
        super().__init__(create("pinned_pool", lib.sw_pinned_pool_create, comm._pointer, limit))

    def empty(
        self, shape: int | Iterable[int], dtype: Any = "float32", *, stream: Stream | None = None
    ) -> Any:
        """An array of `shape` and `dtype`, which goes back to the pool with its last reference.

        Name a wrapped `stream` that will use it: its reuse then waits for that stream's work.
        """
        array = Array(0, as_shape(shape), dtype)
        pool, release = self._pointer, lib.sw_pinned_pool_release
        # The library's own streams hold their arrays, so these outlast the work anyway.
        user = stream._resource if stream is not None and stream._wrapped else None
        block = Resource(lambda data: release(pool, data, user and user.pointer), self._resource)
        size = integer(array.nbytes, "the size in bytes", 64)
        check(lib.sw_pinned_pool_acquire(pool, size, block.pointer))
        array.address, array.owner = block.pointer.value or 0, block
        return export(array)

    def trim(self) -> None:
        """Returns the idle blocks to the system."""
        check(lib.sw_pinned_pool_trim(self._pointer))


class Pipeline(Handle):
    """Moves device memory through the CPU in pinned chunks, whose copies overlap the CPU's work.

    Args:
        comm: The Communicator of the device.
        chunk_bytes: The size of a chunk, a multiple of 256. None is 4 MiB.
        depth: The number of chunks, from 1 to 64. None is 3, from which on both copies overlap.
    """

    def __init__(
        self, comm: Communicator, chunk_bytes: int | None = None, depth: int | None = None
    ) -> None:
        sizes = (_or_auto(chunk_bytes, "chunk_bytes", 64), _or_auto(depth, "depth", 32))
        resource = create("pipeline", lib.sw_pipeline_create, comm._pointer, *sizes, needs=[comm])
        super().__init__(resource)

    def run(
        self,
        out: Any,
        x: Any,
        work: Callable[[Any, int], object] | None = None,
        *,
        stream: Stream | None = None,
    ) -> None:
        """Copies `x` to `out` a chunk at a time, and calls work(chunk, first element) in between.

        With no `x`, `work` fills the chunks; with no `out`, it only reads them. A chunk's values
        last until `work` returns.
        """
        source = None if x is None else view(x, "x")
        target = None if out is None else view(out, "out", write=True)
        if (like := source or target) is None:
            raise ArgumentError("a run needs x, out or both")
        if target is not None:
            require_like(target, "out", like.size, like.dtype)
        width, dtype, owner = like.itemsize, like.dtype, self._resource

        def on_chunk(_user: int, address: int, offset: int, size: int) -> int:
            if work is not None:
                work(export(Array(address, (size // width,), dtype, owner=owner)), offset // width)
            return 0

        callback = Callback(on_chunk, _abi.ptr, _abi.ptr, _abi.i64, _abi.i64, failure=1)
        ends = (source and source.address, target and target.address, like.nbytes)
        function = None if work is None else callback.address
        queue = holding(stream, source, target)
        check(lib.sw_pipeline_run(self._pointer, *ends, function, None, queue))
