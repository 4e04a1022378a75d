"""Sends and receives, alone and in batches."""

from __future__ import annotations

import threading

import torch

from ..._collectives import refuse_message
from ...errors import ArgumentError, Error
from .._private import MessageOrigin, message_origin
from .cuda import CudaQueue
from .host import HostQueue
from .plan import Plan
from .work import Future, Progress, Work

Queue = HostQueue | CudaQueue


class Batch:
    """Messages that start together, and then their progress."""

    def __init__(self, queue: Queue) -> None:
        self.queue = queue
        self.plan = Plan(queue.device, queue.comm.rank, queue.comm.world_size)
        self._progress: Progress | None = None

    def start(self) -> None:
        self._progress = self.queue.start(self.plan)
        del self.plan

    def refuse(self, error: Exception) -> None:
        with self.queue.lock:
            for name, arguments in self.plan.calls:
                refuse_message(self.queue.comm, error, name, arguments[-1])

    def ended(self) -> bool:
        return self._progress is not None and self._progress.ended()

    def wait(self) -> None:
        self._started().wait()

    def future(self, result: list[torch.Tensor]) -> Future:
        return self._started().future(result)

    def _started(self) -> Progress:
        if self._progress is None:
            raise Error("this message belongs to a batch that has not started")
        return self._progress


class Messages(threading.local):
    """A thread's messages in one group."""

    coalescing = False  # Whether the program has opened a batch, which it will also close.
    _batch: Batch | None = None

    def post(self, queue: Queue, name: str, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        comm = queue.comm
        origin = MessageOrigin() if self.coalescing else message_origin()
        if not (self.coalescing or origin.place):
            self.refuse_batch()
        # The library lets a rank send to itself only in a group.
        joins = self.coalescing or (origin.batch_size and (queue.in_order or peer == comm.rank))
        if joins and self._batch is None:
            self._batch = Batch(queue)
        batch = self._batch if joins else None
        plan = batch.plan if batch else Plan(queue.device, comm.rank, comm.world_size)
        try:
            if tag:
                raise ArgumentError(
                    f"the tag is {tag}, but Shardwire pairs messages by their order and has no tags"
                )
            plan.message(name, tensor, peer)
        except Exception as error:
            self.refuse_batch(error)
            with queue.lock:
                refuse_message(comm, error, name, peer)
            raise
        if batch:
            work = Work(plan, batch)
        elif origin.blocking and (queue.in_order or _is_only_thread()):
            queue.run(plan)
            work = Work(plan)
        else:
            work = Work(plan, queue.start(plan))
        work.peer = peer
        if origin.place == origin.batch_size - 1:
            self.start_batch()
        return work

    def start_batch(self) -> Work | None:
        batch, self._batch = self._batch, None
        if batch is None:
            return None
        work = Work(batch.plan, batch)
        batch.start()
        return work

    def refuse_batch(self, error: Exception | None = None) -> None:
        """Peers wait for its messages, and must not get later ones in their place."""
        batch, self._batch = self._batch, None
        if batch is not None:
            batch.refuse(error or Error("an exception cut a batch of messages short"))


def _is_only_thread() -> bool:
    """A blocking call holds the communicator, and would keep out another thread's message."""
    return sum(thread.name != "shardwire" for thread in threading.enumerate()) == 1
