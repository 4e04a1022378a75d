"""What a call returns to PyTorch, and how the end of queued work is noticed."""

from __future__ import annotations

import datetime
import threading
import time
from collections.abc import Callable
from typing import Any, Protocol

import torch

from ...errors import Error, Status
from .._private import WorkInPython
from .plan import Plan

_LONGEST_PAUSE_SECONDS = 0.005
Future = torch.futures.Future[list[torch.Tensor]]


class Progress(Protocol):
    """The state of queued work."""

    def ended(self) -> bool:
        """Whether it has ended, well or not. Does not block."""

    def wait(self) -> None:
        """Makes what the caller does next come after it. Raises its error."""

    def future(self, result: list[torch.Tensor]) -> Future: ...


def ready_future(result: list[torch.Tensor], device: torch.device) -> Future:
    """On a GPU, it stands for the work that is on the current stream."""
    future = Future(devices=[device] if device.type == "cuda" else None)
    future.set_result(result)
    return future


def poll(ended: Callable[[], bool], seconds: float) -> bool:
    """Whether ended() became true in time. The library's own waits have only the group's limit."""
    start = time.monotonic()
    while not ended():
        waited = time.monotonic() - start
        if waited >= seconds:
            return False
        time.sleep(min(waited / 8, _LONGEST_PAUSE_SECONDS))
    return True


class Work(WorkInPython):
    """With no `progress`, the call has been made in the caller's own order."""

    def __init__(self, plan: Plan, progress: Progress | None = None) -> None:
        super().__init__()
        self._result = plan.result
        self._device = plan.device
        self._progress = progress
        self._future: Future | None = None
        self.peer = -1

    def wait(self, timeout: datetime.timedelta | None = None) -> bool:
        if self._progress is not None:
            if timeout and not poll(self._progress.ended, timeout.total_seconds()):
                seconds = timeout.total_seconds()
                raise Error(f"the work has not ended after {seconds:g} s", Status.TIMEOUT)
            self._progress.wait()
        return True

    def synchronize(self) -> None:
        self.wait()

    def is_completed(self) -> bool:
        return self._progress is None or self._progress.ended()

    def exception(self) -> Any:
        try:
            if self.is_completed():
                self.wait()
        except Exception as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._result

    def get_future(self) -> Future:
        if self._future is None:
            if self._progress is None:
                self._future = ready_future(self._result, self._device)
            else:
                self._future = self._progress.future(self._result)
        return self._future

    def source_rank(self) -> int:
        return self.peer


def watch(wait: Callable[[], None], result: list[torch.Tensor]) -> tuple[Future, threading.Thread]:
    """A future, and the thread that completes it when wait() returns.

    Each has a thread of its own, because a future's callback may wait for another future.
    """
    ended: Any = Future()

    def complete() -> None:
        try:
            wait()
        except Exception as error:
            ended.set_exception(error)
        else:
            ended.set_result(result)

    # PyTorch's C++ takes what set_exception() stores for a value. It sees a callback's failure.
    future = ended.then(Future.wait)
    thread = threading.Thread(target=complete, name="shardwire-future", daemon=True)
    thread.start()
    return future, thread
