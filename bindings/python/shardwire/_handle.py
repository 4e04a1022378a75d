"""Ownership of the library's handles."""

from __future__ import annotations

import atexit
import ctypes
import functools
import itertools
import threading
from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from ._convert import text
from ._library import callback_errors, check, lib
from .errors import Error

HandleT = TypeVar("HandleT", bound="Handle")


class Resource:
    """A C object. It is destroyed with the last reference: its handle's, or an array's."""

    # Once the interpreter is exiting, callbacks can't run and the system frees everything anyway.
    exiting: ClassVar[bool] = False

    def __init__(self, destroy: Callable[[Any], int], *needs: object) -> None:
        self.pointer = ctypes.c_void_p()
        self.needs = list(needs)  # What must outlive the C object.
        self._destroy = destroy

    def __del__(self) -> None:
        if self.exiting or not self.pointer:
            return
        # A collection may start anywhere, even between a failed callback and its check.
        earlier = callback_errors.pop(threading.get_ident(), None)
        try:
            check(self._destroy(self.pointer))
        finally:
            if earlier is not None:
                callback_errors[threading.get_ident()] = earlier


atexit.register(setattr, Resource, "exiting", True)


def create(kind: str, function: Callable[..., int], *arguments: Any, needs: Any = ()) -> Resource:
    """Calls a function whose last parameter receives a handle for sw_<kind>_destroy."""
    resource = Resource(getattr(lib, f"sw_{kind}_destroy"), *needs)
    check(function(*arguments, resource.pointer))
    return resource


class Handle:
    """A context manager that closes itself when it is collected, at the latest."""

    _resource: Resource

    def __init__(self, resource: Resource, pointer: ctypes.c_void_p | None = None) -> None:
        """`pointer` is for an object that is a part of `resource`."""
        self._resource = resource
        self._pointer = resource.pointer if pointer is None else pointer

    @functools.cached_property
    def _pointer(self) -> ctypes.c_void_p:
        """Reached only when close() has removed the attribute, so open handles pay nothing."""
        raise Error(f"this {type(self).__name__} is closed")

    @property
    def closed(self) -> bool:
        """Whether close() has been called."""
        return "_pointer" not in vars(self)

    def close(self) -> None:
        """Ends the handle. Memory that an array still refers to is freed with that array."""
        if not self.closed:
            del self._pointer, self._resource

    def __enter__(self: HandleT) -> HandleT:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} can't be copied or sent to another process")


class Counted(Handle):
    """A handle with counters, read through sw_<_kind>_counter."""

    _kind: ClassVar[str]

    def counter(self, key: str) -> int:
        """The value of the counter named `key`. stats() lists them all."""
        value = ctypes.c_int64()
        check(getattr(lib, f"sw_{self._kind}_counter")(self._pointer, text(key, "key"), value))
        return value.value

    def stats(self) -> dict[str, int]:
        """Every counter, by key."""
        counters = {}
        key = ctypes.c_char_p()
        for index in itertools.count():
            check(getattr(lib, f"sw_{self._kind}_counter_key")(self._pointer, index, key))
            if key.value is None:
                break
            counters[key.value.decode()] = self.counter(key.value.decode())
        return counters
