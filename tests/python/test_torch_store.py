"""Meeting through PyTorch's store: restarts, timeouts, and what it costs the store."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import shardwire as sw
import shardwire.torch as swt
from groups import seconds
from ranks import host_only, run_ranks, torchrun
from shardwire.torch import _connect, _store
from shardwire.torch._private import default_store
from shardwire.torch._store import StoreMeeting

pytestmark = host_only

RESTART = """
import os, sys, time, torch, torch.distributed as dist, shardwire.torch as swt
attempt, rank = int(os.environ["TORCHELASTIC_RESTART_COUNT"]), int(os.environ["RANK"])
def fail_in(failing, who):
    if (attempt, rank) == (failing, who):
        time.sleep(3)  # The other rank gets as far as it can.
        sys.exit("a passing fault")
fail_in(0, 1)
START
fail_in(1, 0)
model = torch.nn.Linear(4, 4)
swt.shard(model, torch.optim.SGD(model.parameters()), timeout=60)
dist.barrier()
os.write(1, f"rank {rank} started in attempt {attempt}\\n".encode())
"""


class Recording:
    """A store that notes which keys are read."""

    def __init__(self, store):
        self.store, self.read = store, set()

    def __getattr__(self, name):
        def call(keys, *more):
            if name not in ("set", "multi_set", "append"):
                self.read.update([keys] if isinstance(keys, str) else keys)
            return getattr(self.store, name)(keys, *more)

        return call


def in_threads(ranks, body):
    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(body, ranks))


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def sum_of_ranks(comm):
    x = torch.tensor([comm.rank + 1])
    comm.all_reduce(x)
    return x.item()


def test_reads_grow_with_the_number_of_ranks_and_not_with_its_square():
    def reads(size):
        shared = dist.HashStore()
        stores = [Recording(shared) for _ in range(size)]

        def body(rank):
            meeting = StoreMeeting(stores[rank], rank, size, 60)
            for step in range(3):
                expected = [bytes([peer, step]) for peer in range(size)]
                assert meeting.allgather(expected[rank]) == expected

        in_threads(range(size), body)
        return sum(len(store.read) for store in stores)

    few, some, many = reads(4), reads(8), reads(32)
    assert many - some == 6 * (some - few) and many <= 13 * 32


def test_a_large_answer_goes_in_pieces_and_unequal_parts_are_refused():
    store, parts = dist.HashStore(), [os.urandom(11) for _ in range(3)]

    def body(rank):
        meeting = StoreMeeting(store, rank, 3, 60)
        assert meeting.allgather(parts[rank]) == parts
        with pytest.raises(sw.Error, match="rank 2 is at another step") as caught:
            meeting.allgather(bytes(rank // 2))
        assert caught.value.status == sw.Status.MISMATCH

    with mock.patch.object(_store, "_PIECE_BYTES", 7):
        in_threads(range(3), body)


def test_ranks_meet_again_wherever_those_before_them_were_killed():
    class Killed(Exception):
        pass

    class Mortal:
        """All ranks end at the n-th write of any of them."""

        def __init__(self, store, writes):
            self.store, self.writes = store, writes

        def __getattr__(self, name):
            self.writes -= name in ("set", "multi_set", "append", "add")
            if self.writes < 0:
                raise Killed
            return getattr(self.store, name)

    def attempt(store, size, ranks, tag):
        def body(rank):
            try:
                meeting = StoreMeeting(store, rank, size, 60)
                return [meeting.allgather(bytes([rank, tag])) for _ in range(2)]
            except Killed:
                return None

        return in_threads(ranks, body)

    store = dist.HashStore()
    for writes in range(24):
        attempt(Mortal(store, writes), 3, range(3), 255)
        size = 2 + writes % 3  # An elastic job changes its size too.
        parts = [bytes([rank, writes]) for rank in range(size)]
        assert attempt(store, size, range(size), writes) == [[parts, parts]] * size


def test_a_rank_that_gave_up_is_not_taken_into_the_same_meeting_again():
    store = dist.HashStore()

    def meet(rank, limit=60):
        return StoreMeeting(store, rank, 3, limit).allgather(bytes([rank]))

    with ThreadPoolExecutor(3) as pool:
        leader = pool.submit(meet, 0)
        until(lambda: store.check(["shardwire/1/0/came"]))
        while not store.check(["shardwire/1/0/part/1"]):
            with pytest.raises(sw.Error, match=r"rank [02] did not join within 0.05 s"):
                meet(1, 0.05)
        drawn = store.add("shardwire/tickets", 0)
        again = pool.submit(meet, 1)
        until(lambda: store.check([f"shardwire/ticket/{drawn + 1}"]))
        assert meet(2) == leader.result() and not again.done()
        assert in_threads([0, 2], meet) == [again.result()] * 2


def test_a_job_starts_on_a_store_where_one_rank_had_begun_alone(tmp_path):
    def attempt(rank, failing):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        if rank == failing:
            return None
        if failing is not None:
            with pytest.raises(sw.Error, match=f"rank {failing} did not join") as caught:
                _connect.connect_through(store, rank, 2, "cpu", 0.05)
            return caught.value.status
        dist.init_process_group("shardwire", store=store, rank=rank, world_size=2)
        with _connect.connect_through(store, rank, 2, "cpu", 60) as comm:
            return sum_of_ranks(comm)

    assert run_ranks(2, attempt, 1) == [sw.Status.TIMEOUT, None]
    assert run_ranks(2, attempt, None) == [3, 3]
    assert run_ranks(2, attempt, 0) == [None, sw.Status.TIMEOUT]
    assert run_ranks(2, attempt, None) == [3, 3]


def test_init_distributed_finds_nothing_of_the_attempt_before():
    agents = swt.comm._open_store(one_machine=True)

    def attempt(_rank):
        os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", MASTER_PORT=str(agents.port))
        swt.init_distributed("gloo", timeout=seconds(60))
        dist.barrier()
        count = default_store().add("arrivals", 1)
        dist.barrier()
        return count

    for _ in range(2):
        assert sorted(run_ranks(2, attempt)) == [1, 2]


@pytest.mark.large
@pytest.mark.parametrize(
    "start", ['dist.init_process_group("shardwire")', "swt.init_distributed()"]
)
def test_torchrun_restarts_a_job_whose_ranks_failed_while_it_started(tmp_path, start):
    (tmp_path / "train.py").write_text(RESTART.replace("\nSTART", f"\n{start}"))
    lines = torchrun("--max-restarts=2", tmp_path / "train.py").stdout.splitlines()
    assert sorted(lines) == [f"rank {rank} started in attempt 2" for rank in range(2)]


def test_waiting_ranks_say_whom_they_wait_for(capfd):
    store, lines = dist.HashStore(), []

    def meet(rank):
        return StoreMeeting(store, rank, 4, 60, announce=True).allgather(b"x")

    with mock.patch.object(_store, "_NOTICE_SECONDS", 0.05), ThreadPoolExecutor(4) as pool:
        pool.submit(meet, 1)
        until(lambda: lines.extend(capfd.readouterr().err.splitlines()) or lines)
        assert re.match(r"shardwire\[\d+\] notice: rank 1 has waited 0.05 s for rank 0 ", lines[0])
        sw.set_log_callback(lambda _level, line: lines.append(line))
        try:
            pool.submit(meet, 0)
            until(lambda: len(lines) == 2)
        finally:
            sw.set_log_callback(None)
            assert in_threads([2, 3], meet) == [[b"x"] * 4] * 2
    assert re.match(r"rank 0 has waited 0.05 s for (rank 1, )?rank 2, rank 3 to join", lines[1])


@pytest.mark.parametrize("backend", ["gloo", "shardwire"])
def test_shard_waits_as_long_as_the_process_group(backend):
    def timeout_of_shard(**options):
        model = torch.nn.Linear(2, 2)
        with mock.patch.object(sw, "Communicator", wraps=sw.Communicator) as made:
            swt.shard(model, torch.optim.SGD(model.parameters()), **options)
        return made.call_args.kwargs["timeout"]

    def body(_rank):
        for name in ("RANK", "SHARDWIRE_TIMEOUT"):
            del os.environ[name]
        for limit, expected in ((5, 600), (7200, 7200)):
            if dist.is_initialized():
                dist.destroy_process_group()
            where = {"store": dist.HashStore(), "rank": 0, "world_size": 1}
            dist.init_process_group(backend, timeout=seconds(limit), **where)
            assert timeout_of_shard() == expected
        assert timeout_of_shard(timeout=3) == 3
        with mock.patch.dict(os.environ, SHARDWIRE_TIMEOUT="30"):
            assert timeout_of_shard() is None
        dist.destroy_process_group()
        os.environ["DEEPSPEED_TIMEOUT"] = "90"
        swt.init_distributed(backend)
        assert timeout_of_shard() == 5400

    run_ranks(1, body)


def test_a_process_group_of_one_that_mpirun_did_not_mean_is_refused():
    def body(_rank):
        del os.environ["LOCAL_WORLD_SIZE"]
        os.environ.update(OMPI_COMM_WORLD_RANK="1", OMPI_COMM_WORLD_SIZE="4")
        refusal = "Open MPI started this process as rank 1 of 4"
        with pytest.raises(sw.ArgumentError, match=refusal):
            swt.init_distributed()
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        model = torch.nn.Linear(2, 2)
        with pytest.raises(sw.ArgumentError, match=refusal):
            swt.shard(model, torch.optim.SGD(model.parameters()))

    run_ranks(1, body)


def test_a_true_world_of_one_may_have_settings_that_only_a_gpu_job_takes():
    with mock.patch.dict(os.environ, RANK="0", WORLD_SIZE="1", SHARDWIRE_TRANSPORT="nccl"):
        _connect.refuse_inherited_world_of_one()
        with pytest.raises(sw.ArgumentError, match="is nccl, but"):
            sw.Communicator.from_env()
