import multiprocessing
import os
import pickle
import threading

import numpy as np
import pytest

import shardwire as sw
from ranks import DEVICE, host_only, run_ranks, run_with_comm


def put(comm, values, dtype="float32"):
    values = np.asarray(values, dtype)
    array = comm.empty(values.shape, dtype)
    comm.copy(array, values)
    return array


def get(comm, array):
    values = np.empty(array.shape, array.dtype)
    comm.copy(values, array)
    return values.tolist()


@pytest.mark.parametrize("world", [1, 3])
def test_each_collective_gives_what_numpy_does(world):
    data = np.random.default_rng(0).integers(-9, 9, (world, world, 5))
    counts = [2, 0, 3][:world]

    def body(comm):
        rank = comm.rank
        for dtype in ("float16", "float64", "int64"):
            x = put(comm, data[rank], dtype)
            whole, part = comm.empty(data.shape, dtype), comm.empty(5, dtype)
            comm.all_gather(whole, x)
            assert get(comm, whole) == data.tolist()
            comm.reduce_scatter(part, x, op="max")
            assert get(comm, part) == data.max(0)[rank].tolist()
            total = comm.empty((world, 5), dtype)
            comm.all_reduce(x, out=total)
            assert get(comm, total) == data.sum(0).tolist()
            comm.broadcast(x, root=world - 1)
            assert get(comm, x) == data[-1].tolist()
        uneven, mine = comm.empty(sum(counts)), put(comm, [rank + 1] * counts[rank])
        comm.all_gather(uneven, mine, counts=counts)
        assert get(comm, uneven) == np.repeat(np.arange(world) + 1, counts).tolist()
        comm.reduce_scatter(mine, uneven, counts=counts)
        assert get(comm, mine) == [world * (rank + 1)] * counts[rank]
        comm.barrier()
        assert comm.stats()["calls"] == comm.counter("calls") >= 15
        return comm.rank, comm.world_size, comm.local_size

    assert run_with_comm(world, body) == [(rank, world, world) for rank in range(world)]


@pytest.mark.parametrize("world", [1, 3])
@pytest.mark.parametrize("grouped", [False, True])
def test_rooted_calls_and_all_to_all_give_what_numpy_does(world, grouped):
    data = np.random.default_rng(0).integers(0, 4, (world, world, 5))
    counts = np.array([[2, 0, 3], [1, 0, 0], [5, 4, 1]])[:world, :world]
    root = world - 1

    def body(comm):
        rank, calls, expected = comm.rank, comm.group() if grouped else comm, []

        def output(values, dtype="float32", *, only_on_root=False):
            if only_on_root and rank != root:
                return None
            values = np.asarray(values).astype(dtype)
            expected.append((comm.empty(values.shape, dtype), values.tolist()))
            return expected[-1][0]

        for dtype in ("int8", "uint32", "uint64", "bool", "float32"):
            x = put(comm, data[rank], dtype)
            calls.reduce(x, root, "prod", out=output(data.prod(0), dtype, only_on_root=True))
            calls.all_reduce(x, out=output(data.sum(0), dtype))
            calls.gather(output(data, dtype, only_on_root=True), x, root)
            calls.scatter(output(data[root, rank], dtype), x if rank == root else None, root)
            calls.all_to_all(output(data[:, rank], dtype), x)
        x = put(comm, data[rank])
        calls.reduce(x, root)
        expected.append((x, (data.sum(0) if rank == root else data[rank]).tolist()))
        ranks, sizes = np.arange(world), counts[0]
        sent = put(comm, np.repeat(10 * rank + ranks, counts[rank]))
        received = output(np.repeat(10 * ranks + rank, counts[:, rank]))
        calls.all_to_all(received, sent, counts[rank], counts[:, rank])
        whole = np.repeat(ranks, sizes)
        calls.all_gather(output(whole), put(comm, [rank] * sizes[rank]), counts=sizes)
        calls.reduce_scatter(output([world * rank] * sizes[rank]), put(comm, whole), counts=sizes)
        if grouped:
            calls.send(put(comm, [rank, 7]), (rank + 1) % world)
            calls.recv(output([(rank - 1) % world, 7]), (rank - 1) % world)
            calls.launch()
        for array, values in expected:
            assert get(comm, array) == values

    run_with_comm(world, body)


def test_messages_pair_in_order_and_need_no_other_rank():
    def body(comm):
        first, second = put(comm, [comm.rank] * 3, "int64"), put(comm, [comm.rank + 0.5])
        with comm.stream() as stream:
            if comm.rank == 2:
                comm.send(first, 0, stream=stream)
                comm.send(second, peer=0)
            elif comm.rank == 0:
                comm.recv(first, 2)
                comm.recv(second, peer=2, stream=stream)
            stream.synchronize()
        return get(comm, first), get(comm, second)

    assert run_with_comm(3, body) == [([2] * 3, [2.5]), ([1] * 3, [1.5]), ([2] * 3, [2.5])]


def test_a_group_runs_again_on_a_stream_that_another_waits_for():
    def body(comm):
        x, y, gathered = put(comm, [comm.rank + 1.0]), put(comm, [comm.rank]), comm.empty(2)
        part, copy = comm.empty(1), comm.empty(1)
        with comm.group() as group, comm.stream() as first, comm.stream() as second:
            group.all_reduce(x)
            group.broadcast(y, root=1)
            group.all_gather(gathered, put(comm, [10 + comm.rank]))
            group.reduce_scatter(part, put(comm, [2, 4]), op="avg")
            group.launch(stream=first)
            group.launch(stream=first)
            event = comm.event()
            event.record(first)
            second.wait(event)
            comm.copy(copy, x, stream=second)
            second.synchronize()
        return [get(comm, each) for each in (copy, y, gathered, part)]

    assert run_with_comm(2, body) == [[[6], [1], [10, 11], [2]], [[6], [1], [10, 11], [4]]]


def test_split_orders_by_key_and_leaves_out_a_rank_with_no_color():
    def body(comm):
        child = comm.split(None if comm.rank == 1 else 7, key=-comm.rank)
        if child is None:
            return None
        with child:
            ranks = child.empty(2)
            child.all_gather(ranks, put(child, [comm.rank]))
            return child.rank, get(child, ranks)

    assert run_with_comm(3, body) == [(1, [2, 0]), None, (0, [2, 0])]


@host_only
def test_wrong_sizes_and_settings_are_refused_by_name():
    x = np.zeros(4, np.float32)
    with sw.Communicator.from_env() as comm:
        for call, message in (
            (
                lambda: comm.all_gather(np.zeros(5, "f"), x),
                "out, .* has 5 elements, but must have 4",
            ),
            (lambda: comm.all_gather(np.zeros(4), x), "x holds float32, but out holds float64"),
            (lambda: comm.all_gather(None, x, counts=[2, 2]), "2 counts for 1 ranks"),
            (
                lambda: comm.reduce_scatter(x[:3], x, counts=[3]),
                "x has 4 elements, but must have 3",
            ),
            (lambda: comm.all_reduce(x, op="mean"), "op must be one of sum, min, max, avg"),
            (lambda: comm.all_reduce(x[:3], out=x[1:]), "overlap"),
            (lambda: comm.broadcast(x, root=1 << 32), "root is 4294967296"),
            (lambda: comm.gather(None, x), "out: expected a NumPy or DLPack array"),
            (lambda: comm.scatter(x[:3], x), "x, .* has 4 elements, but must have 3"),
            (lambda: comm.reduce(x, root=1), "root"),
            (lambda: comm.all_to_all(x.copy(), x, [3]), "x has 4 elements, but must have 3"),
            (lambda: comm.all_to_all(x, x), "overlap"),
            (lambda: comm.send(x, "next"), "peer must be an integer"),
            (lambda: comm.recv(np.frombuffer(b"four", "f"), 0), "x is read-only"),
            (lambda: sw.set_log_callback(print, "loud"), "level must be one of warn, info, debug"),
            (lambda: comm.copy(x[:3], x), "out has 3 elements"),
            (lambda: comm.counter("calls\0x"), "NUL"),
            (lambda: sw.Communicator(device="tpu"), "device must be"),
            (lambda: sw.Communicator(timeout="soon"), "timeout must be a number"),
        ):
            with pytest.raises(sw.ArgumentError, match=message):
                call()
        with pytest.raises(TypeError, match="can't be copied"):
            pickle.dumps(comm)


@host_only
@pytest.mark.parametrize(
    ("call", "reason"),
    [
        (lambda comm, x: comm.all_reduce(x[::2] if comm.rank else x[:4]), "not contiguous"),
        (lambda comm, _: comm.barrier(stream=0 if comm.rank else None), "Stream, not 0"),
        (lambda comm, x: comm.send(x[::2], 0) if comm.rank else comm.recv(x, 1), "not contiguous"),
    ],
)
def test_a_call_that_one_rank_refuses_fails_on_its_peer_with_the_reason(call, reason):
    both_failed = multiprocessing.Barrier(2)

    def body(comm):
        x = np.zeros(8, np.float32)
        with pytest.raises(sw.Error, match=reason) as caught:
            call(comm, x)
        both_failed.wait(60)
        with pytest.raises(sw.Error):
            comm.all_reduce(x[:4])
        return pickle.loads(pickle.dumps(caught.value)).status

    assert run_with_comm(2, body) == [sw.Status.MISMATCH, sw.Status.ARGUMENT]


def test_abort_from_another_thread_ends_a_blocked_call_on_every_rank():
    done = multiprocessing.Barrier(2)

    def body(comm):
        if comm.rank == 0:
            threading.Timer(0.1, comm.abort, ["out of patience"]).start()
        else:
            done.wait(60)
        with pytest.raises(sw.Error, match="out of patience"):
            comm.barrier()
        with pytest.raises(sw.Error, match="out of patience"):
            comm.check()
        if comm.rank == 0:
            done.wait(60)

    run_with_comm(2, body)


def test_ranks_meet_through_the_callers_allgather():
    ends = multiprocessing.Pipe()

    def body(rank):
        def allgather(mine):
            ends[rank].send_bytes(mine)
            assert ends[rank].poll(60)
            return [mine, ends[rank].recv_bytes()][:: 1 - 2 * rank]

        os.environ["TORCHELASTIC_RUN_ID"] = f"no common name {rank}"
        with sw.Communicator(rank, 2, device=DEVICE, allgather=allgather) as comm:
            x = put(comm, [rank + 1])
            comm.all_reduce(x)
            return get(comm, x)

    assert run_ranks(2, body) == [[3], [3]]


def test_an_allgathers_exception_comes_out_of_the_constructor():
    with pytest.raises(KeyError, match="no store"):
        sw.Communicator(0, 2, allgather=lambda mine: {}["no store"])
    with pytest.raises(sw.ArgumentError, match="must return 2 items"):
        sw.Communicator(0, 2, allgather=lambda mine: [mine])


def test_the_log_goes_to_a_callback_that_may_call_the_library_or_raise(capfd):
    def body(_rank):
        heard = []

        def note(level, message):
            heard.append((level, message))
            sw.version()
            raise KeyError("a fault of the callback")

        sw.set_log_callback(note, "debug")
        if (child := os.fork()) == 0:
            sw.Communicator(0, 1).close()
            os._exit(len(heard))
        assert os.waitpid(child, 0)[1] == 0
        sw.Communicator.from_env(device=DEVICE).close()
        sw.set_log_callback(None)
        count = len(heard)
        sw.Communicator.from_env(device=DEVICE).close()
        assert len(heard) == count
        return heard

    for heard in run_ranks(2, body):
        assert any(level == "info" and "2 ranks" in message for level, message in heard), heard
    assert "a fault of the callback" in capfd.readouterr().err


@host_only
def test_threads_and_descriptors_return_with_the_last_communicator():
    def body(_rank):
        def held():
            return len(os.listdir("/proc/self/fd")), threading.active_count()

        before = held()
        for _ in range(5):
            with sw.Communicator.from_env() as comm, comm.stream() as stream:
                comm.all_reduce(comm.empty(10), stream=stream)
        assert held() == before

    run_ranks(2, body)


@host_only
@pytest.mark.large
def test_a_gather_and_a_sum_are_right_on_both_sides_of_element_2_to_the_31():
    half = (1 << 30) + 4
    spots = [0, half - 1, half, (1 << 31) - 1, 1 << 31, 2 * half - 1]

    def body(comm):
        whole = comm.empty(2 * half, "uint8")
        mine = whole[comm.rank * half :][:half]
        mine[:] = comm.rank + 1
        mine[-3:] = 9
        comm.all_gather(whole, mine)
        assert whole[spots].tolist() == [1, 9, 2, 2, 2, 9]
        comm.all_reduce(whole)
        assert whole[spots].tolist() == [2, 18, 4, 4, 4, 18]

    run_with_comm(2, body, timeout=500)
