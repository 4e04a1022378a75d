"""Runs a group's calls on CUDA tensors, ordered with PyTorch's streams as its NCCL back end is."""

from __future__ import annotations

import operator
import threading
from typing import Any

import torch

from ..._group import run_unchecked
from ...comm import Communicator
from ...streams import Stream
from .plan import Plan
from .work import Future, ready_future

# All that this module needs of a GPU, so that tests can stand in for one.
cuda: Any = torch.cuda
is_on_gpu = operator.attrgetter("is_cuda")


class CudaProgress:
    def __init__(self, queue: CudaQueue) -> None:
        self._queue = queue
        self._event = queue.side.record_event()

    def ended(self) -> bool:
        return bool(self._event.query())

    def wait(self) -> None:
        """The current stream waits, and the host goes on."""
        if not self._queue.comm.closed:
            self._queue.comm.check()
        cuda.current_stream(self._queue.device).wait_event(self._event)

    def future(self, result: list[torch.Tensor]) -> Future:
        with cuda.stream(self._queue.side):
            return ready_future(result, self._queue.device)


class CudaQueue:
    """Blocking calls go on the current stream, and the others on a side stream that follows it."""

    in_order = True  # So messages that must proceed together have to be one call.

    def __init__(self, comm: Communicator) -> None:
        self.comm = comm
        self.device = torch.device(comm.device)
        self.lock = threading.RLock()  # The communicator takes one thread at a time.
        self.side = cuda.Stream(self.device)
        self._copied_back: Any = None  # The event after the side stream's last copy to a result.
        # PyTorch never destroys its streams, so a wrapper stays valid.
        self._wrappers: dict[int, Stream] = {}

    def settle(self, _tensor: torch.Tensor, is_copied: bool) -> None:
        if is_copied:
            cuda.current_stream(self.device).wait_stream(self.side)
        elif self._copied_back is not None:
            cuda.current_stream(self.device).wait_event(self._copied_back)

    def run(self, plan: Plan) -> None:
        with self.lock:
            run_unchecked(self.comm, plan.calls, self._wrapper(cuda.current_stream(self.device)))
        plan.finish()

    def start(self, plan: Plan) -> CudaProgress:
        with self.lock:
            self.side.wait_stream(cuda.current_stream(self.device))
            for tensor in plan.held:
                # The allocator then keeps the memory until the work has ended, whoever drops it.
                tensor.record_stream(self.side)
            with cuda.stream(self.side):
                self.run(plan)
            if plan.steps:
                self._copied_back = self.side.record_event()
            return CudaProgress(self)

    def synchronize(self) -> None:
        """Blocks until the work so far has ended. Unlike PyTorch's waits, it sees a peer fail."""
        with self.lock:
            self._wrapper(cuda.current_stream(self.device))
            for wrapper in self._wrappers.values():
                wrapper.synchronize()

    def close(self) -> None:
        with self.lock:
            self.comm.close()
            self._wrappers.clear()

    def _wrapper(self, stream: Any) -> Stream:
        if stream.cuda_stream not in self._wrappers:
            self._wrappers[stream.cuda_stream] = self.comm.stream(stream.cuda_stream)
        return self._wrappers[stream.cuda_stream]
