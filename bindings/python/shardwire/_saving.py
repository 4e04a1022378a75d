"""Background saves, and how they end when nobody waits for them.

The library would finish them by itself. This module does so first, since each Saving must learn its
own outcome and run its sequels, and the library's exit handler runs when Python has ended.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import queue
import sys
import textwrap
import threading
import weakref
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from ._checkpoint_files import MANIFEST
from ._handle import Resource
from ._library import check, lib
from .errors import Error, Status

Optimizer = Any  # Its module imports this one.

# In the order of their calls, which ranks share.
_under_way: list[Saving] = []
# Those that failed where no exception could reach the program. The next call that would have waited
# for one raises its failure.
_unnoticed: list[Saving] = []

# How long a rank that is ending after an exception waits for the others to come to a save.
_GRACE_SECONDS = 10.0


class Saving:
    """A save that goes on in the background, as save() returns it with `wait=False`.

    Every rank must make the same calls on it.
    """

    def __init__(self) -> None:
        raise TypeError("a Saving comes from save(..., wait=False)")

    def _open(self, optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
        self._resource: Resource | None = optimizer._resource  # Until the save has ended.
        self._owner = weakref.ref(optimizer._resource)
        self._comms = weakref.WeakSet(filter(None, (optimizer.comm, optimizer._all_slices)))
        self._place = _place_of(optimizer, path)
        self._failure: tuple[str, Any] | None = None
        self._meet: Callable[[], None] = lambda: None  # Before the caller's own calls.
        self._sequels: list[Callable[[], None]] = []
        self._on_drop = weakref.finalize(optimizer, self._optimizer_dropped)
        self._on_drop.atexit = False
        _under_way.append(self)
        _finish_at_exit(os.getpid())
        _deadlines(os.getpid())  # An exiting interpreter starts no thread.

    def done(self) -> bool:
        """Whether the checkpoint is whole; if all ranks have written, it commits it. Collective.

        A save that has failed raises shardwire.Error on every rank.
        """
        self._ask(wait=False)
        return self._resource is None

    def wait(self) -> None:
        """Returns when the checkpoint is whole, or raises its failure on every rank. Collective."""
        self._ask(wait=True)

    def _then(self, sequel: Callable[[], None]) -> None:
        """`sequel` runs in the call that finds the checkpoint whole. It must not own the model."""
        if self._resource is not None:
            self._sequels.append(sequel)
        elif self._failure is None:
            sequel()

    def _ask(self, *, wait: bool) -> None:
        if self._resource is not None:
            self._meet()
        self._settle(wait=wait)

    def _poll_quietly(self) -> None:
        """For a training step, which must not fail for a save."""
        if self._resource is not None:
            self._meet()
            self._settle_alone(wait=False)

    def _settle(self, *, wait: bool = True, cause: BaseException | None = None) -> None:
        """`cause` is the exception after which this rank is ending, maybe alone."""
        if self._resource is None:
            if self in _unnoticed:
                _unnoticed.remove(self)
            if self._failure is not None:
                raise Error(*self._failure)
            return
        # Every wait begins with a poll, which returns soon if all ranks come, on any disk.
        with contextlib.nullcontext() if cause is None else self._briefly(cause):
            self._call(wait=False)
        if wait:
            self._call(wait=True)

    @contextlib.contextmanager
    def _briefly(self, cause: BaseException) -> Iterator[None]:
        """The others may be in a call of another library, which only this rank's exit will end."""
        comms, met = list(self._comms), threading.Event()
        summary = textwrap.shorten(f"{type(cause).__name__}: {cause}", 120).removesuffix(":")
        rank = max(comms, key=lambda comm: comm.world_size).rank
        reason = f"rank {rank} is ending after {ascii(summary)[1:-1]}"
        _deadlines(os.getpid()).put((met, comms, reason))
        try:
            yield
        except Error as error:
            absent = error.status in (Status.ABORTED, Status.MISMATCH, Status.TIMEOUT)
            if not absent or (isinstance(cause, Error) and cause.status == error.status):
                raise
            text = (
                f'the background save to "{self._place[0]}" was dropped, because {reason}, and not'
                " all ranks came to finish it. Earlier checkpoints are intact"
            )
            self._failure = (text, error.status)
            raise Error(*self._failure) from None
        finally:
            met.set()

    def _call(self, *, wait: bool) -> None:
        if self._resource is None:
            return
        pointer, done = self._resource.pointer, ctypes.c_int32(1)
        poll = functools.partial(lib.sw_checkpoint_poll, pointer)
        calls = map(lib.sw_checkpoint_wait, [pointer]) if wait else map(poll, [done])
        statuses: list[int] = []
        try:
            # The library reports a failure once, and Ctrl-C can't come between these two C calls.
            statuses.extend(calls)
        finally:
            if statuses and done.value:
                self._end(statuses[0])

    def _end(self, status: int) -> None:
        try:
            check(status)
        except Error as error:
            self._failure = (str(error), error.status)
            raise
        else:
            while self._sequels:
                self._sequels.pop(0)()
        finally:
            self._on_drop.detach()
            with contextlib.suppress(ValueError):
                _under_way.remove(self)
            self._resource, self._sequels = None, []

    def _settle_alone(self, *, wait: bool = True, cause: BaseException | None = None) -> None:
        try:
            self._settle(wait=wait, cause=cause)
        except Exception as error:
            if self._failure is None:
                text = f'the background save to "{self._place[0]}" is whole, but then: {error}'
                self._failure = (text, Status.CHECKPOINT)
            _unnoticed.append(self)
            with contextlib.suppress(OSError):  # The log may be on the same full disk.
                print(f"shardwire: {self._failure[0]}", file=sys.stderr, flush=True)

    def _optimizer_dropped(self) -> None:
        # Ranks collect garbage at different times, so that is no time for a collective call.
        if self in _under_way and not _is_collecting():
            self._settle_alone()


def track(optimizer: Optimizer, path: str | os.PathLike[str]) -> Saving:
    """For the background save that the optimizer has just begun."""
    saving = object.__new__(Saving)
    saving._open(optimizer, path)
    return saving


def _place_of(optimizer: Optimizer, path: str | os.PathLike[str]) -> tuple[str, int]:
    return os.path.realpath(path), optimizer.comm.world_size


def any_under_way() -> bool:
    return bool(_under_way or _unnoticed)


def of(optimizer: Optimizer) -> list[Saving]:
    resource = vars(optimizer).get("_resource")
    return [each for each in _unnoticed + _under_way if resource and each._owner() is resource]


def on(comm: object) -> list[Saving]:
    return [each for each in _unnoticed + _under_way if comm in each._comms]


def within(folder: str | os.PathLike[str], world_size: int | None = None) -> list[Saving]:
    """Those to the folder, or to one inside it."""
    return [
        each
        for each in _unnoticed + _under_way
        if Path(each._place[0]).is_relative_to(os.path.realpath(folder))
        and world_size in (None, each._place[1])
    ]


def before(optimizer: Optimizer, path: str | os.PathLike[str], *, loading: bool) -> list[Saving]:
    """Those that must end before the optimizer saves or loads."""
    if not any_under_way():
        return []
    related, place = on(optimizer.comm) if loading else of(optimizer), _place_of(optimizer, path)
    return [each for each in _unnoticed + _under_way if each in related or each._place == place]


def finish(savings: list[Saving], *, closing: bool = False) -> None:
    """Collective. All of them end, even if one raises."""
    cause = _exception_in_flight() if closing else None
    with contextlib.ExitStack() as ending:
        for saving in reversed(savings):
            ending.callback(saving._settle, cause=cause)


def finish_before_saving(savings: list[Saving], comm: Any) -> None:
    try:
        finish(savings)
    except Error as error:
        try:
            comm.check()
        except Error:
            raise error from None
        text = f"{error}. That was an earlier save; this one was not made, and can be called again"
        raise Error(text, error.status) from None


@contextlib.contextmanager
def reading(folder: str | os.PathLike[str]) -> Iterator[None]:
    """Explains the lack of a checkpoint that this process is still saving."""
    try:
        yield
    except Error as error:
        if error.status != Status.CHECKPOINT:
            raise
        folder = os.fsdecode(folder)
        if set(within(folder)).isdisjoint(_under_way) or Path(folder, MANIFEST).exists():
            raise
        raise Error(
            f'"{folder}" has no checkpoint yet: a background save to it is under way. Call its'
            " wait() on every rank first",
            error.status,
        ) from None


def _exception_in_flight() -> BaseException | None:
    error = sys.exc_info()[1]
    return None if isinstance(error, SystemExit) and not error.code else error


@functools.cache
def _deadlines(_process: int) -> queue.Queue[tuple[threading.Event, list[Any], str]]:
    """Takes an event, and the communicators to abort with a reason unless it is set in time."""
    requests: queue.Queue[tuple[threading.Event, list[Any], str]] = queue.Queue()

    def enforce(met: threading.Event, comms: list[Any], reason: str) -> None:
        for comm in () if met.wait(_GRACE_SECONDS) else comms:
            with contextlib.suppress(Error):
                comm.abort(reason)

    def serve() -> None:
        while True:
            enforce(*requests.get())

    threading.Thread(target=serve, name="shardwire-saves", daemon=True).start()
    return requests


def _is_collecting() -> bool:
    """A collection that is asked for during another does not start."""
    phases: dict[str, dict[str, int]] = {}
    gc.callbacks.append(note := phases.__setitem__)
    try:
        gc.collect(0)
    finally:
        gc.callbacks.remove(note)
    return not phases


@functools.cache
def _finish_at_exit(_process: int) -> None:
    children = sys.modules.get("multiprocessing")
    if children is not None and children.parent_process():  # A forked one may skip exit handlers.
        children.util.Finalize(None, _exiting, (_fail_child,), exitpriority=0)
    else:
        atexit.register(_exiting, _fail_after_python)


def _exiting(fail: Callable[[], None]) -> None:
    cause = _exception_in_flight() or getattr(sys, "last_value", None)
    for saving in list(_under_way):
        saving._settle_alone(cause=cause)
    if _unnoticed:
        _unnoticed.clear()
        fail()


def _fail_after_python() -> None:
    """An exit handler's exception would leave the status 0, and a lost checkpoint is no success."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def _fail_child() -> None:
    """A forked child skips libc's handlers too, so it fails in its last finalizer."""

    def leave() -> None:
        ctypes.CDLL(None).fflush(None)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
        os._exit(1)

    sys.modules["multiprocessing"].util.Finalize(None, leave, exitpriority=-sys.maxsize)


os.register_at_fork(after_in_child=_under_way.clear)
os.register_at_fork(after_in_child=_unnoticed.clear)
