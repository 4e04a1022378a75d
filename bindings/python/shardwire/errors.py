"""The exceptions that Shardwire raises."""

from __future__ import annotations

import enum


class Status(enum.IntEnum):
    """The kinds of failure. `Status.PEER` is the C API's SW_ERROR_PEER, and so on."""

    OK = 0  #: The call succeeded.
    ARGUMENT = 1  #: A bad argument or setting.
    STATE = 2  #: A call out of order.
    MEMORY = 3  #: An allocation failed, or would pass a limit.
    UNAVAILABLE = 4  #: This build or machine lacks what the call needs.
    SYSTEM = 5  #: The operating system refused.
    DEVICE = 6  #: CUDA or NCCL failed.
    MISMATCH = 7  #: Ranks disagree on a call.
    PEER = 8  #: Another rank exited, failed or can't be reached.
    TIMEOUT = 9  #: Another rank did not arrive in time.
    ABORTED = 10  #: The communicator was aborted, cancelled or destroyed.
    FORKED = 11  #: The handle belongs to the parent of this process.
    CHECKPOINT = 12  #: A checkpoint is damaged, absent or does not fit the model.
    CALLBACK = 13  #: One of the caller's callbacks failed.
    NUMERIC = 14  #: Gradients overflow even at the smallest loss scale.
    INTERNAL = 15  #: A fault in Shardwire.


class Error(RuntimeError):
    """A failed call, with the library's `message`."""

    #: The kind of failure.
    status: Status

    def __init__(self, message: str, status: Status = Status.STATE) -> None:
        super().__init__(message)
        self.status = status


class ArgumentError(Error, ValueError, TypeError):
    """A bad argument or setting. No data has changed."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Status.ARGUMENT)
