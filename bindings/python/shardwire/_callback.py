"""Python functions as C callbacks, whose exceptions come out of the call that ran them.

A plain ctypes callback can't promise that. A Ctrl-C that arrived during the C call is raised as
the callback's frame starts, before its `try`; ctypes then prints it and returns garbage to C. So
the function is called from a generator that is already suspended inside a `try`, and everything
between C and that generator is built-in code, which handles no signals.
"""

from __future__ import annotations

import ctypes
import functools
import operator
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

from ._library import callback_errors


def _serve(
    pending: dict[None, Callable[[], int]], failure: int, repeatable: bool
) -> Generator[Callable[[], int], object, None]:
    result = failure
    while True:
        try:
            while True:
                if pending:
                    result = pending[None]()
                    pending.clear()
                yield result.__index__
        except GeneratorExit:
            return
        except BaseException as error:
            callback_errors.setdefault(threading.get_ident(), error)
            if isinstance(error, Exception) or not repeatable:
                result = failure
                pending.clear()


class Callback:
    """`address` is a C function that returns the integer from `function`, or `failure`.

    A `repeatable` function that Ctrl-C cuts short is run again, so that the C call can succeed
    before KeyboardInterrupt comes out of it.
    """

    def __init__(
        self, function: Callable[..., int], *parameters: Any, failure: int, repeatable: bool = False
    ) -> None:
        pending: dict[None, Callable[[], int]] = {}
        server = _serve(pending, failure, repeatable)
        next(server)
        # ctypes asks a callback's result for __index__. That stores the bound call, where a signal
        # can't lose it, and then wakes the server.
        steps = {
            "stored": property(functools.partial(pending.setdefault, None)),
            "served": property(server.send),
            "__index__": property(operator.attrgetter("stored.served")),
        }
        bound_call = type("Call", (functools.partial,), steps)
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)
        self._thunk = prototype(functools.partial(bound_call, function))
        self.address = ctypes.c_void_p.from_buffer(self._thunk).value
        # Collecting a cycle could otherwise close the server before a destructor calls back.
        weakref.finalize(self, id, server).atexit = False
