"""A process group whose calls are Shardwire's."""

from __future__ import annotations

import atexit
import datetime
import os
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..._collectives import refuse
from ...comm import Communicator
from ...errors import ArgumentError, Error, Status
from .._connect import connect_through
from .._private import KEEPS_PYTHON_WORK, GroupInPython, work_from_future
from .._store import StoreMeeting
from .cuda import CudaQueue, is_on_gpu
from .host import HostQueue
from .messages import Messages, Queue
from .plan import Plan
from .work import Work

NAME = "shardwire"
Tensors = Sequence[Tensor]
_SUM = dist.ReduceOp(dist.ReduceOp.SUM)


def _with_overloads(method: Callable[..., Any]) -> Callable[..., Any]:
    """Lets PyTorch turn short forms, such as reduce(x, 0), into a call with an options object."""
    convert = getattr(dist.ProcessGroup, method.__name__)

    def call(self: Any, *given: Any, **named: Any) -> Any:
        options = named.get("opts", given[-1] if given else None)
        return (method if hasattr(options, "timeout") else convert)(self, *given, **named)

    return call


class ProcessGroup(GroupInPython):
    """PyTorch's Python and C++ both call these methods, by these names.

    The CPU's communicator is made at once, and the GPU's at the first call with a CUDA tensor.
    """

    def __init__(self, store: Any, rank: int, size: int, timeout: datetime.timedelta) -> None:
        super().__init__(NAME, rank, size)
        self._store = store
        self._place = (rank, size)
        self._timeout = timeout
        self._messages = Messages()
        self._host: Queue = HostQueue(self._connect("cpu"))
        self._gpu: CudaQueue | None = None
        self._queues: list[Queue] = [self._host]
        self._close = weakref.finalize(self, _close, self._queues, os.getpid())
        self._close.atexit = False
        _closers[:] = [*(closer for closer in _closers if closer.alive), self._close]

    def shutdown(self) -> None:
        self._close()

    def abort(self) -> None:
        for queue in self._queues:
            if not queue.comm.closed:
                queue.comm.abort("the process group was aborted")

    def get_group_store(self) -> Any:
        return self._store

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        raise Error("a Shardwire group keeps the timeout that it was made with")

    @_with_overloads
    def allreduce(self, tensors: Tensors, opts: Any = None) -> Any:
        tensor = _only(tensors)
        return self._call(tensor, opts, Plan.all_reduce, tensor, _op(opts))

    @_with_overloads
    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        tensor = _only(tensors)
        return self._call(tensor, opts, Plan.reduce, tensor, opts.reduceOp, opts.rootRank)

    @_with_overloads
    def broadcast(self, tensors: Tensors, opts: Any = None) -> Any:
        tensor = _only(tensors)
        return self._call(tensor, opts, Plan.broadcast, tensor, opts.rootRank if opts else 0)

    @_with_overloads
    def allgather(self, outs: Sequence[Tensors], xs: Tensors, opts: Any = None) -> Any:
        x = _only(xs)
        return self._call(x, opts, Plan.all_gather_list, _only(outs), x)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self._call(x, opts, Plan.all_gather, out, x)

    @_with_overloads
    def reduce_scatter(self, outs: Tensors, xs: Sequence[Tensors], opts: Any = None) -> Any:
        out = _only(outs)
        return self._call(out, opts, Plan.reduce_scatter_list, out, _only(xs), _op(opts))

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self._call(x, opts, Plan.reduce_scatter, out, x, _op(opts))

    @_with_overloads
    def gather(self, outs: Sequence[Tensors], xs: Tensors, opts: Any = None) -> Any:
        x, root = _only(xs), opts.rootRank if opts else 0
        return self._call(x, opts, Plan.gather_list, _only(outs) if outs else [], x, root)

    def gather_single(self, out: Tensor, x: Tensor, opts: Any = None) -> Any:
        return self._call(x, opts, Plan.gather, out, x, opts.rootRank if opts else 0)

    @_with_overloads
    def scatter(self, outs: Tensors, xs: Sequence[Tensors], opts: Any = None) -> Any:
        out, root = _only(outs), opts.rootRank if opts else 0
        return self._call(out, opts, Plan.scatter_list, out, _only(xs) if xs else [], root)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Any:
        return self._call(_first(xs), opts, Plan.all_to_all_list, outs, xs)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, out_rows: list[int], x_rows: list[int], opts: Any = None
    ) -> Any:
        return self._call(x, opts, Plan.all_to_all, out, x, list(out_rows), list(x_rows))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Any:
        return self._call(_first(tensors), opts, _each(Plan.all_reduce, _op(opts)), tensors)

    def allgather_coalesced(self, outs: Sequence[Tensors], xs: Tensors, opts: Any = None) -> Any:
        """outs[r][i] gets the xs[i] of rank r."""
        return self._call(
            _first(xs), opts, _each(Plan.all_gather_list), zip(*outs, strict=True), xs
        )

    def all_gather_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Any:
        return self._call(_first(xs), opts, _each(Plan.all_gather), outs, xs)

    def reduce_scatter_single_coalesced(self, outs: Tensors, xs: Tensors, opts: Any = None) -> Any:
        return self._call(_first(xs), opts, _each(Plan.reduce_scatter, _op(opts)), outs, xs)

    @_with_overloads
    def barrier(self, opts: Any = None) -> Any:
        if self._gpu is not None:
            self._gpu.synchronize()
        if opts is None or opts.timeout.total_seconds() <= 0 or getattr(opts, "asyncOp", True):
            return self._call(None, opts, Plan.barrier)
        work = self._call(None, None, Plan.barrier)  # Only queued work can be given up on.
        work.wait(opts.timeout)
        return work

    def monitored_barrier(
        self, timeout: datetime.timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """It goes through the store, so that missing ranks are named and the group stays usable."""
        seconds = (self._timeout if timeout is None else timeout).total_seconds()
        store = dist.PrefixStore("barrier", self._store)  # type: ignore[attr-defined]
        StoreMeeting(store, *self._place, seconds).allgather(b"")

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        tensor = _only(tensors)
        return self._messages.post(self._queue(tensor), "send", tensor, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        tensor = _only(tensors)
        return self._messages.post(self._queue(tensor), "recv", tensor, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        rank, size = self._place
        if size != 2:
            raise ArgumentError("Shardwire can't receive from any source; give recv its src")
        return self.recv(tensors, 1 - rank, tag)

    def start_coalescing(self, device: torch.device) -> None:
        self._messages.refuse_batch()
        self._messages.coalescing = True

    def end_coalescing(self, device: torch.device) -> Work:
        self._messages.coalescing = False
        return self._messages.start_batch() or Work(Plan(self._host.device, *self._place))

    # The names that PyTorch used before 2.13.
    alltoall_base = all_to_all_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced

    def _connect(self, device: torch.device | str) -> Communicator:
        return connect_through(self._store, *self._place, device, self._timeout.total_seconds())

    def _queue(self, tensor: Tensor | None) -> Queue:
        if self._host.comm.closed:
            raise Error("this process group has been destroyed", Status.ABORTED)
        if tensor is None or not is_on_gpu(tensor):
            return self._host
        if self._gpu is None:
            self._gpu = CudaQueue(self._connect(tensor.device))
            self._queues.append(self._gpu)
        return self._gpu

    def _call(self, tensor: Tensor | None, opts: Any, add: Callable[..., None], *given: Any) -> Any:
        """Makes the collective that add(plan, *given) describes, on the device of `tensor`."""
        queue = self._queue(tensor)
        plan = Plan(queue.device, *self._place, queue.settle)
        try:
            add(plan, *given)
        except Exception as error:
            with queue.lock:
                refuse(queue.comm, error)
            raise
        # While coalescing, PyTorch drops each call's work, and waits only for that of the end.
        if KEEPS_PYTHON_WORK and getattr(opts, "asyncOp", True) and not self._messages.coalescing:
            return Work(plan, queue.start(plan))
        queue.run(plan)
        return Work(plan) if KEEPS_PYTHON_WORK else work_from_future(Work(plan).get_future())


def _only(items: Any) -> Any:
    """PyTorch passes lists of one, from the time when a rank could have several GPUs."""
    if isinstance(items, Tensor):
        return items
    if len(items) != 1:
        raise ArgumentError(f"Shardwire takes one tensor from a rank, not {len(items)}")
    return items[0]


def _first(tensors: Tensors) -> Tensor | None:
    return tensors[0] if tensors else None


def _op(opts: Any) -> Any:
    return _SUM if opts is None else opts.reduceOp


def _each(add: Callable[..., None], *options: Any) -> Callable[..., None]:
    def add_each(plan: Plan, *lists: Any) -> None:
        for tensors in zip(*lists, strict=True):
            add(plan, *tensors, *options)

    return add_each


def _close(queues: list[Queue], pid: int) -> None:
    if pid == os.getpid():
        for queue in reversed(queues):
            queue.close()


_closers: list[weakref.finalize[Any, Any]] = []


@atexit.register
def _close_groups() -> None:
    """It runs before the bindings leave their jobs, which they would abort for a waiting thread."""
    for closer in reversed(_closers):
        closer()
