"""Background saves, and how they end when nobody waits for them."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import functools
import gc
import os
import sys
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ._handle import Resource
from ._library import check, lib
from .errors import Error, Status

Optimizer = Any  # Its module imports this one.

# In the order of their calls, which ranks share.
_under_way: list[Saving] = []
# Those that failed where no exception could reach the program. The next call that would have waited
# for one raises its failure.
_unnoticed: list[Saving] = []


class Saving:
    """A save that goes on in the background. Every rank must make the same calls on it."""

    def __init__(self, optimizer: Optimizer, path: str | os.PathLike[str]) -> None:
        """Programs get one from save(), and don't make their own."""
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

    def _settle(self, *, wait: bool = True) -> None:
        if self._resource is None:
            if self in _unnoticed:
                _unnoticed.remove(self)
            if self._failure is not None:
                raise Error(*self._failure)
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

    def _settle_alone(self, *, wait: bool = True) -> None:
        try:
            self._settle(wait=wait)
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


def finish(savings: list[Saving]) -> None:
    """Collective. All of them end, even if one raises."""
    with contextlib.ExitStack() as ending:
        for saving in reversed(savings):
            ending.callback(saving._settle)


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
    atexit.register(_exiting, _fail_after_python)
    children = sys.modules.get("multiprocessing")
    if children is not None and children.parent_process():  # A forked one skips exit handlers.
        children.util.Finalize(None, _exiting, (_fail_child,), exitpriority=0)


def _exiting(fail: Callable[[], None]) -> None:
    for saving in list(_under_way):
        saving._settle_alone()
    if _unnoticed:
        _unnoticed.clear()
        fail()


def _fail_after_python() -> None:
    """An exit handler's exception would leave the status 0, and a lost checkpoint is no success."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc._exit, ctypes.c_void_p(1), None)
    libc["__cxa_atexit"](libc.fflush, None, None)


def _fail_child() -> None:
    raise SystemExit(1)


os.register_at_fork(after_in_child=_under_way.clear)
os.register_at_fork(after_in_child=_unnoticed.clear)
