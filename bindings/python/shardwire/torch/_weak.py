"""A list that does not keep its items alive."""

from __future__ import annotations

import itertools
import weakref
from typing import Generic, TypeVar

Item = TypeVar("Item")


class WeakList(Generic[Item]):
    """The containers of `weakref` run a callback when an item dies, and Python drops a Ctrl-C that
    arrives in one. This one clears its dead items away as it grows."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._entries: list[tuple[int, weakref.ref[Item]]] = []
        self._limit = 0

    def __bool__(self) -> bool:
        """False only if it surely has no item."""
        return bool(self._entries)

    def add(self, item: Item) -> None:
        if len(self._entries) > self._limit:
            self._entries = [entry for entry in self._entries if entry[1]() is not None]
            self._limit = 2 * len(self._entries) + 8
        self._entries.append((next(self._numbers), weakref.ref(item)))

    def alive(self) -> list[Item]:
        return [item for _, reference in self._entries if (item := reference()) is not None]

    def clear(self) -> None:
        self._entries.clear()

    def mark(self) -> int:
        return next(self._numbers)

    def take_since(self, mark: int) -> list[Item]:
        """Removes the items that were added after mark() was called, and gives those alive."""
        taken = []
        while self._entries and self._entries[-1][0] > mark:
            taken.append(self._entries.pop()[1]())
        return [item for item in taken if item is not None]
