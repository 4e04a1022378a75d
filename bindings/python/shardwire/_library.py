"""Loads libshardwire on first use, and turns its statuses into exceptions."""

from __future__ import annotations

import ctypes
import functools
import json
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import _abi
from .errors import ArgumentError, Error, Status

_FILE_NAME = "libshardwire.so"


def library_path() -> str:
    """SHARDWIRE_LIBRARY, else the bundled library, a checkout's build, or the system's."""
    if override := os.environ.get("SHARDWIRE_LIBRARY"):
        return override
    package = Path(__file__).resolve().parent
    candidates = [package / _FILE_NAME]
    if package.parent.match("bindings/python"):
        candidates.append(package.parents[2] / "build" / "lib" / _FILE_NAME)
    return next((str(path) for path in candidates if path.exists()), _FILE_NAME)


@functools.cache
def _load() -> ctypes.CDLL:
    try:
        return ctypes.CDLL(library_path())
    except OSError as error:
        if Path(library_path()).is_file():
            remedy = (
                "it was built for a machine with other libraries. Install the one that is named "
                "(libhwy1, libsodium23 or libstdc++6 on Debian), run pip install again on this "
                "machine, or use the portable wheel that scripts/wheel builds"
            )
        else:
            remedy = "install the package with pip, or set SHARDWIRE_LIBRARY to the library's path"
        message = f"can't load the Shardwire library ({error}); {remedy}"
        raise Error(message, Status.UNAVAILABLE) from None


class _Library:
    def __getattr__(self, name: str) -> Callable[..., Any]:
        """Runs once a function: afterwards it is a plain attribute."""
        if name not in _abi.FUNCTIONS:
            raise AttributeError(name)
        try:
            function = _load()[name]
        except AttributeError:
            message = f"{library_path()} lacks {name}: it is not of this package's version"
            raise Error(message, Status.UNAVAILABLE) from None
        function.argtypes = _abi.FUNCTIONS[name]
        function.restype = ctypes.c_char_p if name in _abi.RETURN_TEXT else ctypes.c_int32
        setattr(self, name, function)
        return function


lib = _Library()

# By thread: the first exception of a callback, until the call that ran it has returned.
callback_errors: dict[int, BaseException] = {}


def check(status: int) -> None:
    """Raises what a callback raised during the call, or else the call's own failure."""
    if callback_errors and threading.get_ident() in callback_errors:
        raise callback_errors.pop(threading.get_ident())
    if status:
        message = lib.sw_last_error().decode(errors="replace")
        if status == Status.ARGUMENT:
            raise ArgumentError(message)
        raise Error(message, Status(status))


def _text(function: Callable[..., int]) -> str:
    text = ctypes.c_char_p()
    check(function(text))
    return (text.value or b"").decode(errors="replace")


def version() -> str:
    """The version of the loaded library."""
    return _text(lib.sw_version)


def describe() -> dict[str, Any]:
    """This build and machine: version, back ends and why any is off, vector target, topology."""
    description: dict[str, Any] = json.loads(_text(lib.sw_describe))
    return description
