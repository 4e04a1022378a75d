"""The exceptions that Shardwire raises."""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    """The C API's sw_status."""

    OK = 0
    ARGUMENT = 1
    STATE = 2
    MEMORY = 3
    UNAVAILABLE = 4
    SYSTEM = 5
    DEVICE = 6
    MISMATCH = 7
    PEER = 8
    TIMEOUT = 9
    ABORTED = 10
    FORKED = 11
    CHECKPOINT = 12
    CALLBACK = 13
    NUMERIC = 14
    INTERNAL = 15


class Error(RuntimeError):
    """A failed call: the library's message, and the kind of failure in `status`."""

    def __init__(self, message: str, status: Status = Status.STATE) -> None:
        super().__init__(message)
        self.status = status

    @property
    def status_name(self) -> str:
        """The status as C spells it, such as "SW_ERROR_PEER"."""
        return f"SW_ERROR_{self.status.name}"


class ArgumentError(Error, ValueError, TypeError):
    """A bad argument or setting. No data has changed."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Status.ARGUMENT)
