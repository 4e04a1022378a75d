"""Python functions as C callbacks, whose exceptions come out of the call that ran them.

A plain ctypes callback can't promise that. A Ctrl-C that arrived during the C call is raised as
the callback's frame starts, before its `try`; ctypes then prints it and returns garbage to C. So
the function is called from a generator that is already suspended inside a `try`, and everything
between C and that generator is built-in code, which handles no signals.
"""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable, Generator
from typing import Any

from ._library import callback_errors


def _serve(failure: int) -> Generator[Callable[[], int], Callable[[], int], None]:
    result = failure
    while True:
        try:
            while True:
                result = (yield result.__index__)()
        except GeneratorExit:
            return
        except BaseException as error:
            callback_errors.setdefault(threading.get_ident(), error)
            result = failure


class Callback:
    """`address` is a C function that returns the integer from `function`, or `failure`."""

    def __init__(self, function: Callable[..., int], *parameters: Any, failure: int) -> None:
        server = _serve(failure)
        next(server)
        # ctypes asks a callback's result for __index__, which hands the bound call to the server.
        bound_call = type("Call", (functools.partial,), {"__index__": property(server.send)})
        prototype = ctypes.CFUNCTYPE(ctypes.c_int64, *parameters)
        self._thunk = prototype(functools.partial(bound_call, function))
        self.address = ctypes.c_void_p.from_buffer(self._thunk).value
        # Collecting a cycle could otherwise close the server before a destructor calls back.
        weakref.finalize(self, id, server).atexit = False
