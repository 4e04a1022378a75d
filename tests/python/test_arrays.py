import gc
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import shardwire as sw
from ranks import host_only
from shardwire import _abi
from shardwire.arrays import view


class Foreign:
    """An array of some other library: it has DLPack and nothing else."""

    def __init__(self, array):
        self.__dlpack__ = array.__dlpack__


class BeforeVersions:
    def __init__(self, array):
        self.__dlpack__ = lambda: array.__dlpack__()


@pytest.fixture
def comm():
    with sw.Communicator(0, 1) as comm:
        yield comm


@pytest.mark.parametrize("wrap", [lambda x: x, Foreign, BeforeVersions])
@pytest.mark.parametrize("dtype", _abi.DTYPES)
def test_a_tensor_crosses_both_ways_without_a_copy(dtype, wrap):
    tensor = torch.arange(20).to(getattr(torch, dtype))[2:14].view(3, 4)
    try:
        tensor.__dlpack__()
    except (BufferError, RuntimeError):
        pytest.skip(f"this PyTorch has no DLPack for {dtype}")
    array = view(wrap(tensor), "x", write=True)
    assert (array.address, array.shape, array.dtype) == (tensor.data_ptr(), (3, 4), dtype)
    assert array.nbytes == tensor.nbytes
    back = torch.from_dlpack(array)
    assert back.data_ptr() == tensor.data_ptr()
    assert back.dtype == tensor.dtype and torch.equal(back.double(), tensor.double())


@given(st.lists(st.integers(0, 3), max_size=3), st.data())
def test_every_route_takes_exactly_the_contiguous_views(shape, data):
    array = np.zeros(shape, np.float32)
    array = array[(*(slice(None, None, data.draw(st.integers(1, 2))) for _ in shape), ...)]
    array = array.transpose(data.draw(st.permutations(range(len(shape)))))
    for value in (array, Foreign(array), torch.from_numpy(array)):
        if array.flags.c_contiguous:
            assert view(value, "x").shape == array.shape
        else:
            with pytest.raises(sw.ArgumentError, match="x: its elements are not contiguous"):
                view(value, "x")


def test_gpu_memory_is_described_without_being_touched():
    on_gpu = sw.Array(0x7000, (2, 3), "bfloat16", "cuda:1")
    seen = view(Foreign(on_gpu), "x")
    assert (seen.address, seen.shape, seen.dtype, seen.device) == (
        0x7000,
        (2, 3),
        "bfloat16",
        "cuda:1",
    )
    assert on_gpu.__dlpack_device__() == (2, 1)
    with pytest.raises(sw.ArgumentError, match="NumPy can't read memory on cuda:1"):
        on_gpu.numpy()


def test_an_array_is_viewed_only_as_a_type_of_its_width():
    bits = sw.Array(0x7000, (2, 3), "float8_e5m2", "cuda:1", writable=False).view(torch.uint8)
    assert (bits.address, bits.shape, bits.dtype) == (0x7000, (2, 3), "uint8")
    assert (bits.device, bits.writable) == ("cuda:1", False)
    with pytest.raises(sw.ArgumentError, match="uint8 can't be viewed as float16"):
        bits.view("float16")


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ([1.0, 2.0], "expected a NumPy or DLPack array, not list"),
        (np.zeros(4, np.int16), "must be one of float32, .*not 'int16'"),
        (np.zeros(4, ">f4"), "not '>f4'"),
        (Foreign(np.zeros(4, np.complex64)), "not 'complex64'"),
        (torch.zeros(4, dtype=torch.float8_e5m2), "all_reduce can't reduce float8_e5m2"),
        (torch.zeros(4, dtype=torch.float8_e4m3fnuz), "not 'float8_e4m3fnuz'"),
        (np.zeros(8, np.float32)[::-1], "not contiguous"),
        (read_only(np.zeros(4, np.float32)), "x is read-only"),
        (Foreign(read_only(np.zeros(4, np.float32))), "x is read-only"),
        (np.zeros(17, np.uint8)[1:].view(np.float32), "not aligned"),
        (torch.zeros(4, device="meta"), "on meta has no plain memory"),
        (torch.zeros(4).to_sparse(), "sparse_coo tensor"),
        (sw.Array(0x7000, 4, "float32", "cuda:0"), "x is on cuda:0, but must be on cpu"),
    ],
)
def test_an_unusable_array_is_refused_with_its_fault(comm, value, message):
    with pytest.raises(sw.ArgumentError, match=message):
        comm.all_reduce(value)
    comm.all_reduce(np.ones(2))


@pytest.mark.parametrize("dtype", ["float32", np.float16, np.dtype("int64"), torch.bfloat16])
def test_library_memory_lives_as_long_as_any_view_of_it(comm, dtype):
    before = comm.memory_usage().in_use
    tensor = torch.from_dlpack(comm.empty((1000, 1000), dtype))[5]
    gc.collect()
    assert comm.memory_usage().in_use >= before + 2_000_000
    assert tensor.fill_(3).sum() > 2900
    del tensor
    assert comm.memory_usage().in_use == before


def test_library_memory_outlives_its_communicator():
    with sw.Communicator(0, 1) as comm:
        array = comm.empty(1 << 20)
        assert comm.empty((0, 3), "int32").shape == (0, 3)
    array[:] = 2
    assert array.sum() == 2 << 20
    with pytest.raises(sw.Error, match="this Communicator is closed"):
        comm.barrier()


@pytest.mark.parametrize("shape", [-1, (2, -3), 2.5, "7", 1 << 62, (1 << 40, 1 << 40)])
def test_an_impossible_shape_is_refused(comm, shape):
    with pytest.raises(sw.ArgumentError):
        comm.empty(shape)


@host_only
def test_a_stream_keeps_arrays_until_their_work_has_ended_and_no_longer(comm):
    out = np.zeros(1 << 16)
    sources = []
    with comm.stream() as stream, comm.event() as event:
        for value in range(100):
            source = np.full(out.shape, value, float)
            sources.append(weakref.ref(source))
            comm.copy(out, source, stream=stream)
            del source
            assert sources[-1]() is not None
            event.record(stream)
            event.synchronize()
            assert event.query() and out[-1] == value
        assert sum(source() is not None for source in sources) < 40
        stream.synchronize()
        assert all(source() is None for source in sources)


def test_a_pinned_block_returns_to_its_pool_with_its_last_view(comm):
    with sw.PinnedPool(comm, limit_bytes=1 << 20) as pool:
        part = pool.empty(1 << 17)[10:]
        assert pool.counter("bytes_in_use") == 1 << 19
        with pytest.raises(sw.Error) as caught:
            pool.empty(1 << 18)
        assert caught.value.status == sw.Status.MEMORY
        del part
        kept = pool.empty(1 << 17)
        assert pool.stats()["reuses"] == 1
        pool.trim()
    kept[:] = 1
    assert kept.sum() == 1 << 17


def test_a_pipeline_works_on_each_chunk_and_passes_on_an_exception(comm):
    x, out = np.arange(1000, dtype=np.float32), np.zeros(1000, np.float32)
    with sw.Pipeline(comm, chunk_bytes=1024) as pipeline:
        with pytest.raises(ZeroDivisionError):
            pipeline.run(out, x, lambda chunk, first: 1 / (first - 512))
        pipeline.run(out, x, lambda chunk, first: np.subtract(chunk, first, out=chunk))
    np.testing.assert_array_equal(out, x % 256)
