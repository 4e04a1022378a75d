"""Runs a group's calls on CPU tensors."""

from __future__ import annotations

import collections
import contextlib
import threading

import torch

from ..._group import run_unchecked
from ...comm import Communicator
from ...errors import Error
from ...streams import Stream
from .plan import Plan
from .work import Future, poll, watch

# How long closing waits for messages, whose other end may never come, and for other threads.
_GRACE_SECONDS = 5
# A stream is known by the directions and peers of its messages. That of the collectives has none.
_Key = frozenset[tuple[str, int]]
_COLLECTIVES: _Key = frozenset()


class HostProgress:
    """Holds a plan's tensors until its work has ended. Whoever first sees that finishes it."""

    def __init__(self, queue: HostQueue, plan: Plan) -> None:
        self._queue = queue
        self._plan: Plan | None = plan
        self._error: Exception | None = None
        self._lock = threading.RLock()
        self.event = queue.comm.event()

    def ended(self) -> bool:
        if not self._lock.acquire(blocking=False):
            return self._plan is None  # Another thread is waiting for it.
        try:
            with contextlib.suppress(Error):
                if self._plan is not None and not self.event.query():
                    return False
            self.end()
            return True
        finally:
            self._lock.release()

    def end(self) -> None:
        with self._lock:
            if self._plan is None:
                return
            try:
                self.event.synchronize()
            except Error as error:
                self._error = error
                with contextlib.suppress(Error):
                    if self.event.query():  # The failure is that of later work.
                        self._error = None
            if self._error is None:
                try:
                    self._plan.finish()
                except Exception as error:  # It belongs to this work, not to whoever ended it.
                    self._error = error
            self._plan = None

    def would_be_overtaken(self, tensor: torch.Tensor, is_copied: bool) -> bool:
        plan = self._plan
        return plan is not None and (is_copied or bool(plan.steps)) and plan.writes(tensor)

    def wait(self) -> None:
        self.end()
        if self._error is not None:
            raise self._error

    def future(self, result: list[torch.Tensor]) -> Future:
        future, thread = watch(self.wait, result)
        self._queue.note_watcher(thread)
        return future


class HostQueue:
    """Blocking calls run on the caller's thread, and the others on the library's streams.

    Messages have a stream for each peer and direction, so that they wait neither for each other nor
    for collectives, as with Gloo.
    """

    in_order = False

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.device = torch.device("cpu")
        self.lock = threading.RLock()  # The communicator takes one thread at a time.
        self._streams: dict[_Key, Stream] = {}
        self._queued: dict[_Key, collections.deque[HostProgress]] = {}
        self._watchers: list[threading.Thread] = []

    def settle(self, tensor: torch.Tensor, is_copied: bool) -> None:
        for earlier in list(self._queued.get(_COLLECTIVES, ())):
            if earlier.would_be_overtaken(tensor, is_copied):
                earlier.end()

    def run(self, plan: Plan) -> None:
        with self.lock:
            run_unchecked(self.comm, plan.calls, None)
            if self._queued:
                if not _key_of(plan):  # So earlier collectives have ended.
                    for earlier in self._queued.get(_COLLECTIVES, ()):
                        earlier.end()
                self._forget_ended()
        plan.finish()

    def start(self, plan: Plan) -> HostProgress:
        key = _key_of(plan)
        plan.hold_memory()
        with self.lock:
            self._forget_ended()
            if key not in self._streams:
                self._streams[key] = self.comm.stream()
            progress = HostProgress(self, plan)
            self._queued.setdefault(key, collections.deque()).append(progress)
            try:
                run_unchecked(self.comm, plan.calls, self._streams[key])
            except Error:
                plan.steps.clear()  # They would overwrite the outputs of a refused call.
                raise
            finally:
                progress.event.record(self._streams[key])
        return progress

    def note_watcher(self, thread: threading.Thread) -> None:
        self._watchers.append(thread)
        for other in self._watchers[:]:
            if not other.is_alive():
                with contextlib.suppress(ValueError):  # Another thread was first.
                    self._watchers.remove(other)

    def close(self) -> None:
        """Lets queued work end. What can't is aborted, since its tensors are about to go."""
        if not self.lock.acquire(timeout=_GRACE_SECONDS):
            self.comm.abort("the process group was destroyed during a call")
            self.lock.acquire()
        try:
            for progress in self._queued.get(_COLLECTIVES, ()):
                progress.end()
            if not poll(self._forget_ended, _GRACE_SECONDS):
                self.comm.abort("the process group was destroyed with a message under way")
            for stream in self._streams.values():
                stream.close()
            self._forget_ended()
            self.comm.close()
        finally:
            self.lock.release()
        for thread in self._watchers[:]:
            if thread is not threading.current_thread():
                thread.join(_GRACE_SECONDS)

    def _forget_ended(self) -> bool:
        """Frees the tensors of work that nobody waits for. True if no work is left."""
        for key, queued in list(self._queued.items()):
            while queued and queued[0].ended():
                queued.popleft()
            if not queued:
                del self._queued[key]
        return not self._queued


def _key_of(plan: Plan) -> _Key:
    return frozenset((name, given[-1]) for name, given in plan.calls if name in ("send", "recv"))
