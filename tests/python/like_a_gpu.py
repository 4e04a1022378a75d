"""Has the adapter behave on the CPU as it does on a GPU, for SHARDWIRE_TEST_DEVICE=like-a-gpu.

The library's calls get a real stream, released memory is filled with NaN and resized away, and
backward runs on a lasting thread of its own. Races between streams are left to tests/simulator.
The back end of torch.distributed takes every tensor for a GPU's, and makes its calls in order.
"""

import concurrent.futures
import contextlib
import functools
import os
import threading
import weakref
from types import SimpleNamespace

import torch

from shardwire import _abi
from shardwire._library import lib
from shardwire.torch import _backend, _state
from shardwire.torch._distributed import cuda, group

_streams = weakref.WeakValueDictionary()


def _wrapped_stream(comm):
    stream = comm.stream()
    stream._wrapped = True  # So nothing keeps the arrays of queued work alive.
    _streams[id(stream._pointer)] = stream
    return stream


class StreamBackend(_backend.Backend):
    recycles = False
    caches = True
    registers = True
    has_own_memory = True

    def __init__(self, comm):
        super().__init__(comm)
        self._stream = _wrapped_stream(comm)

    def stream(self):
        return self._stream

    reading_stream = stream

    def to_device(self, tensor):
        return tensor.clone()

    to_host = to_device

    def allocate(self, storage, size):
        super().allocate(storage, size)
        storage.fill_(0xFF)  # NaN, in every floating-point type.

    def retire(self, storage):
        lib.sw_stream_synchronize(self._stream._pointer)

    def free(self, storage):
        storage.fill_(0xFF)
        super().free(storage)


class TorchStream:
    """Stands for a torch.cuda.Stream. Work has ended by the time that it is queued."""

    def __init__(self, _device=None):
        self.cuda_stream = id(self)

    def wait_stream(self, other):
        assert isinstance(other, TorchStream) and other is not self

    def record_event(self):
        return SimpleNamespace(query=lambda: True)

    def wait_event(self, event):
        assert event.query()


_current = [TorchStream()]


@contextlib.contextmanager
def _use_stream(stream):
    _current.append(stream)
    try:
        yield
    finally:
        _current.pop()


class GpuQueue(cuda.CudaQueue):
    def _wrapper(self, stream):
        if stream.cuda_stream not in self._wrappers:
            self._wrappers[stream.cuda_stream] = _wrapped_stream(self.comm)
        return super()._wrapper(stream)


def _wait_for_stream(status, _function, arguments):
    """PyTorch's CPU work is on no stream, so it has to wait. As on a GPU, it sees no failure."""
    if status == 0:
        for argument in arguments:
            if id(argument) in _streams:
                lib.sw_stream_synchronize(argument)
    return status


@functools.cache
def _autograd_thread(_process):
    return concurrent.futures.ThreadPoolExecutor(1, "autograd")


def _on_autograd_thread(run_backward, *arguments, **options):
    if threading.current_thread().name.startswith("autograd"):
        return run_backward(*arguments, **options)
    outcome = _autograd_thread(os.getpid()).submit(run_backward, *arguments, **options)
    try:
        return outcome.result()
    finally:
        outcome.exception()  # Ctrl-C doesn't end the wait for a GPU's backward either.
        del outcome  # Its exception's traceback holds this frame.


def install():
    _state.backend_for = StreamBackend
    cuda.cuda = SimpleNamespace(
        Stream=TorchStream, stream=_use_stream, current_stream=lambda _device: _current[-1]
    )
    group.CudaQueue, group.is_on_gpu = GpuQueue, lambda _tensor: True
    torch.Tensor.record_stream = lambda _tensor, _stream: None
    for name in _abi.FUNCTIONS.keys() - {"sw_stream_synchronize", "sw_stream_destroy"}:
        getattr(lib, name).errcheck = _wait_for_stream
    run_backward = torch.autograd._engine_run_backward
    torch.autograd._engine_run_backward = functools.partial(_on_autograd_thread, run_backward)
