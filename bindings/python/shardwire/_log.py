"""Hands the library's log to a Python function.

The library calls back on any thread and under a lock, where a function that waits for a lock of its
own or calls Shardwire would deadlock. So the C callback only queues the message, and a thread of
Python's runs the function.
"""

from __future__ import annotations

import atexit
import contextlib
import logging.handlers
import os
import queue
import traceback
from collections.abc import Callable
from typing import Any

from . import _abi
from ._callback import Callback
from ._convert import Codes
from ._library import check, lib
from .errors import ArgumentError

_LEVEL = Codes("level", _abi.LOG_LEVELS)


class _Relay(logging.handlers.QueueListener):
    def __init__(self, function: Callable[[str, str], object], level: int) -> None:
        messages = queue.SimpleQueue[Any]()
        super().__init__(messages)

        def note(_user: int, level: int, message: bytes) -> int:
            messages.put((_abi.LOG_LEVELS[level - 1], message.decode(errors="replace")))
            return 0

        self._callback = Callback(note, _abi.ptr, _abi.i32, _abi.text, failure=0)
        self._function = function
        self._level = level

    def connect(self) -> None:
        check(lib.sw_set_log_callback(self._callback.address, None, self._level))

    def handle(self, record: Any) -> None:
        try:
            self._function(*record)
        except Exception:
            traceback.print_exc()


_relays: list[_Relay] = []  # One at most.


def set_log_callback(callback: Callable[[str, str], object] | None, level: str = "warn") -> None:
    """Sends the library's log to a function instead of standard error.

    Args:
        callback: Called as callback(level, message), on a thread of its own. None goes back to
            standard error. One that is replaced has had all of its messages when this returns.
        level: The most detailed level that it gets: "warn", "info" or "debug".
    """
    code = _LEVEL[level] + 1
    if not (callback is None or callable(callback)):
        raise ArgumentError(f"callback must be a function or None, not {callback!r}")
    _disconnect()
    if _relays:
        _relays.pop().stop()
    if callback is not None:
        _relays.append(_Relay(callback, code))
        _relays[0].start()
        _connect()


def notice(message: str) -> None:
    """Adds a line to the log, at the level that is on by default."""
    if _relays:
        _relays[0].queue.put_nowait(("warn", message))
    elif os.environ.get("SHARDWIRE_LOG", "").lower() != "off":
        with contextlib.suppress(OSError):
            os.write(2, f"shardwire[{os.getpid()}] notice: {message}\n".encode())


def _connect() -> None:
    for relay in _relays:
        relay.connect()


def _disconnect() -> None:
    if _relays:
        check(lib.sw_set_log_callback(None, None, 1))


# A library thread can't take the GIL from an interpreter that is ending, or during a fork.
atexit.register(set_log_callback, None)
os.register_at_fork(before=_disconnect, after_in_parent=_connect, after_in_child=_relays.clear)
