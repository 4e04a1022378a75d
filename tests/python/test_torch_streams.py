"""The adapter's use of CUDA: with a recording stand-in for torch.cuda, and on a GPU for real."""

import os
import signal
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from shardwire.torch import _backend
from shardwire.torch.deepspeed.comm import local_device
from unsharded import Block, Net, compare, run, shard, sharded_step, squares


class FakeCuda:
    """Streams are numbers, and `waits` has a pair (waiting, awaited) for each wait_stream()."""

    def __init__(self, monkeypatch):
        self.waits, self.wrapped, self.current = [], [], 0
        self._streams = [self._stream(number) for number in range(3)]
        monkeypatch.setattr(torch.cuda, "current_stream", self._current_stream)
        comm = SimpleNamespace(device="cuda:1", stream=self._wrap)
        self.backend = _backend.backend_for(comm)

    def on(self, stream, action, *arguments):
        """The waits that `action` makes while `stream` is current."""
        self.current, self.waits = stream, []
        self.result = action(*arguments)
        return sorted(self.waits)

    def _stream(self, number):
        def wait_stream(_, other):
            self.waits.append((number, other.cuda_stream))

        return type("Stream", (), {"cuda_stream": number, "wait_stream": wait_stream})()

    def _current_stream(self, device):
        assert device == torch.device("cuda:1")
        return self._streams[self.current]

    def _wrap(self, handle):
        self.wrapped.append(handle)
        return f"wrapper of {handle}"


@pytest.fixture
def cuda(monkeypatch):
    return FakeCuda(monkeypatch)


def test_one_stream_is_wrapped_once_and_never_waits(cuda):
    backend, storage = cuda.backend, torch.UntypedStorage(0)
    for call in (backend.stream, backend.reading_stream, backend.stream):
        assert cuda.on(0, call) == []
        assert cuda.result == "wrapper of 0"
    assert cuda.on(0, backend.allocate, storage, 64) == cuda.on(0, backend.retire, storage) == []
    assert cuda.wrapped == [0]


def test_other_streams_read_weights_after_they_arrive_and_before_they_go(cuda):
    backend = cuda.backend
    assert cuda.on(1, backend.reading_stream) == [(1, 0)]
    assert cuda.result == "wrapper of 1"
    assert cuda.on(0, backend.reading_stream) == cuda.on(1, backend.reading_stream) == []
    assert cuda.on(2, backend.stream) == [(2, 0), (2, 1)]
    assert cuda.on(2, backend.stream) == []
    assert cuda.on(1, backend.reading_stream) == [(1, 2)]


def test_memory_goes_back_to_its_stream_after_the_work_of_another(cuda):
    backend, storage = cuda.backend, torch.UntypedStorage(0)
    cuda.on(0, backend.allocate, storage, 64)
    cuda.on(1, backend.stream)
    assert cuda.on(1, backend.retire, storage) == [(0, 1)]


@host_only
def test_every_use_of_a_weight_in_forward_and_backward_reports_its_stream():
    def body(rank):
        model, optimizer = shard()
        backend, events = optimizer._state.backend, []
        report = backend.reading_stream
        backend.reading_stream = lambda: events.append("reported") or report()

        def before(*_):
            events.clear()

        def in_backward(*_):
            assert events[-1:] == ["reported"]
            events.append("checked")

        def after(_module, _inputs, output):
            assert events == ["reported"]
            output.register_hook(before)
            output.grad_fn.register_prehook(in_backward)

        model.blocks[0].up.register_forward_pre_hook(before)
        model.blocks[0].up.register_forward_hook(after)
        sharded_step(model, optimizer, squares, 0)
        assert "checked" in events

    run_ranks(1, body)


@host_only
def test_a_compiled_graph_reports_its_stream_before_it_runs():
    events = []

    def backend_that_hides_weights(graph, _inputs):
        def run_graph(*inputs):
            events.append("ran")
            with torch._C.DisableTorchFunctionSubclass():
                return graph(*inputs)

        return run_graph

    def body(rank):
        model, optimizer = shard()
        block, backend = model.blocks[0], optimizer._state.backend
        report = backend.reading_stream
        backend.reading_stream = lambda: events.append("reported") or report()
        block.forward = torch.compile(block.forward, backend=backend_that_hides_weights)
        block.register_forward_pre_hook(lambda *_: events.clear())
        squares(model, rank, 0)
        assert events[:2] == ["reported", "ran"]

    run_ranks(1, body)


def test_a_gpus_cache_is_emptied_and_the_local_rank_picks_the_gpu(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: calls.append("emptied"))
    monkeypatch.setattr(torch.cuda, "set_device", calls.append)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: calls[-1])
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("DS_ACCELERATOR", "cuda")
    monkeypatch.setenv("LOCAL_RANK", "6")
    for device in ("cpu", "cuda:2"):
        _backend.return_freed_memory(torch.device(device))
    assert local_device() == torch.device("cuda:2")
    assert calls == ["emptied", 2]
    accelerator = swt.get_accelerator()
    assert (accelerator.device_name(), accelerator.current_device_name()) == ("cuda", "cuda:2")
    assert accelerator.communication_backend_name() == "nccl"


def test_state_dict_refuses_weights_that_a_failure_may_have_cut_short():
    def body(rank):
        model, optimizer = shard(stage=2)
        state = optimizer._state
        if state.backend.stream() is None:
            pytest.skip("on the CPU a step has ended when it returns")
        sharded_step(model, optimizer, squares, 0)
        model.state_dict()
        if rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sw.Error, match="rank 1"):
            state.comm.barrier()
        with pytest.raises(sw.Error, match="rank 1"):
            model.state_dict()

    run_ranks(2, body, may_die=[1])


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@pytest.mark.parametrize("world_size", [1, 2])
def test_part_of_a_block_may_run_on_a_second_stream(world_size):
    class Forking(Block):
        def forward(self, x):
            main = torch.cuda.current_stream()
            side.wait_stream(main)
            with torch.cuda.stream(side):
                torch.cuda._sleep(10_000_000)
                slow = self.up(x)[:, : x.shape[1]]
                # So that this branch is late in backward too.
                slow.register_hook(lambda _: torch.cuda._sleep(10_000_000))
            x.record_stream(side)
            quick = self.norm(x)
            main.wait_stream(side)
            slow.record_stream(main)
            return quick + slow

    def body():
        nonlocal side
        side = torch.cuda.Stream()
        compare(partial(Net, Forking))

    side = None
    run(world_size, body)
