"""Streams and events. A call with no stream blocks until its work is done."""

from __future__ import annotations

import ctypes

from ._convert import integer
from ._handle import Handle, create
from ._library import check, lib
from .errors import ArgumentError

_HELD_PER_EVENT = 16


class Stream(Handle):
    """A queue of work that runs in order. Communicator.stream() makes one.

    A new stream keeps the arrays of its queued work alive. On a wrapped one they are the caller's
    to order, as a framework's allocator does.

    Args:
        comm: The Communicator whose calls it serves.
        cuda_stream: The caller's cudaStream_t to wrap, where 0 is valid. None makes a new stream.
    """

    def __init__(self, comm: Handle, cuda_stream: int | None = None) -> None:
        self._comm = comm
        self._wrapped = cuda_stream is not None
        self._held: list[object] = []
        self._marked: list[tuple[Event, list[object]]] = []
        needs = (self._held, self._marked, comm)
        if cuda_stream is None:
            resource = create("stream", lib.sw_stream_create, comm._pointer, needs=needs)
        else:
            address = integer(cuda_stream, "cuda_stream", 64)
            resource = create("stream", lib.sw_stream_wrap, comm._pointer, address, needs=needs)
        super().__init__(resource)

    def synchronize(self) -> None:
        """Blocks until the stream's work has ended, and raises its error if it had one."""
        check(lib.sw_stream_synchronize(self._pointer))
        self._drop_held()

    def wait(self, event: Event) -> None:
        """Makes later work wait for the latest record of `event`."""
        check(lib.sw_stream_wait(self._pointer, event._pointer))

    def close(self) -> None:
        """Waits for the work of a stream that is not wrapped."""
        super().close()
        self._drop_held()

    def _drop_held(self) -> None:
        self._held.clear()
        self._marked.clear()

    def _hold(self, *arrays: object) -> None:
        """Keeps `arrays` until the work that is queued next has ended."""
        if self._wrapped:
            return
        if len(self._held) >= _HELD_PER_EVENT:
            while self._marked and self._marked[0][0].query():
                del self._marked[0]
            event = Event(self._comm)
            event.record(self)
            self._marked.append((event, self._held[:]))
            self._held.clear()
        self._held.append(arrays)


class Event(Handle):
    """A mark in the work of one of the streams of the Communicator `comm`."""

    def __init__(self, comm: Handle) -> None:
        super().__init__(create("event", lib.sw_event_create, comm._pointer, needs=[comm]))

    def record(self, stream: Stream | None = None) -> None:
        """Marks the work that is on `stream` now."""
        check(lib.sw_event_record(self._pointer, pointer_of(stream)))

    def query(self) -> bool:
        """Whether the marked work has ended. Does not block."""
        done = ctypes.c_int32()
        check(lib.sw_event_query(self._pointer, done))
        return bool(done.value)

    def synchronize(self) -> None:
        """Blocks until the marked work has ended."""
        check(lib.sw_event_synchronize(self._pointer))


def pointer_of(stream: object) -> ctypes.c_void_p | None:
    """The stream argument of a call."""
    if stream is None:
        return None
    if not isinstance(stream, Stream):
        raise ArgumentError(
            f"stream must be a shardwire.Stream, not {stream!r}; comm.stream(handle) wraps a "
            "cudaStream_t"
        )
    return stream._pointer


def holding(stream: Stream | None, *arrays: object) -> ctypes.c_void_p | None:
    """The stream argument of a call that may return while its work still uses `arrays`."""
    pointer = pointer_of(stream)
    if stream is not None:
        stream._hold(*arrays)
    return pointer
