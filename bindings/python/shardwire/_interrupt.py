"""Lets Ctrl-C end a blocked call, without replacing any signal handler.

Python runs handlers only between bytecodes, so never during a blocked C call. A thread hears of
signals through the wakeup descriptor instead. If Ctrl-C finds the program stuck in the library, the
thread sets the communicators' cancel word; the call returns, and Python runs the handler as usual.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import sys
import threading
import weakref
from types import FrameType

# A call that ends by itself in this time keeps its communicator usable.
_GRACE_SECONDS = 0.25
_STOP = b"\0"
_PACKAGE = os.path.dirname(__file__)

# The last is for new communicators. Those that were set stay, since old ones still read them.
_cancel_words = [ctypes.c_int32(0)]


def cancel_word() -> int:
    return ctypes.addressof(_cancel_words[-1])


def another_thread_is_in_a_call() -> bool:
    paths = (
        frame.f_code.co_filename
        for thread, frame in sys._current_frames().items()
        if thread != threading.get_ident()
    )
    return any(os.path.dirname(path) == _PACKAGE and path != __file__ for path in paths)


def _main_position() -> tuple[FrameType, int] | None:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    return None if frame is None else (frame, frame.f_lasti)


def _main_is_handling_interrupt() -> bool:
    handled = sys._current_exceptions().get(threading.main_thread().ident or 0)
    error = handled[1] if isinstance(handled, tuple) else handled  # A tuple before Python 3.12.
    return isinstance(error, KeyboardInterrupt)


def _listen(source: int, forward_to: int) -> None:
    position = None  # Where Ctrl-C found the main thread, for as long as it stays there.
    presses = needed = 0
    poller = select.poll()
    poller.register(source, select.POLLIN)
    while True:
        ready = poller.poll(None if position is None else _GRACE_SECONDS * 1000)
        if position is not None and position != _main_position():
            position = None
        if not ready:
            if position is not None and presses >= needed and another_thread_is_in_a_call():
                _cancel_words.append(ctypes.c_int32(0))
                _cancel_words[-2].value = 1
                position = None
            continue
        signals = os.read(source, 1)
        if signals == _STOP:
            return
        if forward_to >= 0:
            with contextlib.suppress(OSError):
                os.write(forward_to, signals)
        if signals[0] != signal.SIGINT:
            continue
        if position is None:
            # The program's own handler may only want to note the signal, and a program that is
            # handling KeyboardInterrupt may be saving its work. Those take a second Ctrl-C.
            stock = signal.getsignal(signal.SIGINT) is signal.default_int_handler
            needed = 1 if stock and not _main_is_handling_interrupt() else 2
            position, presses = _main_position(), 0
        presses += 1


class Watch:
    """Listens for Ctrl-C for as long as a communicator refers to it. Made on the main thread."""

    def __init__(self) -> None:
        self._pid = os.getpid()
        self._source, self._sink = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._previous = signal.set_wakeup_fd(self._sink, warn_on_full_buffer=False)
        self._thread = threading.Thread(
            target=_listen, args=(self._source, self._previous), name="shardwire", daemon=True
        )
        self._thread.start()

    def hand_back_wakeup(self) -> bool:
        """False if the program has since set its own descriptor, and may restore ours later."""
        current = signal.set_wakeup_fd(-1)
        with contextlib.suppress(OSError, ValueError):  # Its owner has closed it.
            signal.set_wakeup_fd(self._previous if current == self._sink else current)
        return current == self._sink

    def __del__(self, finalizing: object = sys.is_finalizing) -> None:
        if finalizing() or self._pid != os.getpid():  # type: ignore[operator]
            return
        if threading.current_thread() is not threading.main_thread():
            _unstoppable.append(self)
        elif self.hand_back_wakeup():
            os.write(self._sink, _STOP)
            self._thread.join()
            os.close(self._source)
            os.close(self._sink)


_watches: weakref.WeakSet[Watch] = weakref.WeakSet()
# Only the main thread can hand the descriptor back, so a watch dropped elsewhere stays in use.
_unstoppable: list[Watch] = []


def watch() -> Watch | None:
    """The process's watch. None if there is none yet and this is not the main thread."""
    for existing in (*_unstoppable, *_watches):
        return existing
    if threading.current_thread() is not threading.main_thread():
        return None
    new = Watch()
    _watches.add(new)
    return new


def _leave_the_parents_watch() -> None:
    for inherited in (*_unstoppable, *_watches):
        inherited.hand_back_wakeup()
    _unstoppable.clear()
    _watches.clear()


os.register_at_fork(after_in_child=_leave_the_parents_watch)
