"""How the back end of torch.distributed refuses, fails and ends."""

import contextlib
import multiprocessing
import os
import signal
import subprocess
import sys
import threading

import pytest
import torch
import torch.distributed as dist

import shardwire as sw
from groups import HAS_QUEUED_COLLECTIVES, cpu_only, run_in_group, seconds
from ranks import DEVICE, die_with_parent
from system import descriptors_and_threads


def ones(count=4, dtype=torch.float32):
    return torch.ones(count, dtype=dtype, device=DEVICE)


def test_what_every_rank_refuses_is_named_and_harms_nothing():
    def body(rank):
        x, message = ones(), dist.recv if rank else dist.send
        for call, text in (
            (lambda: dist.all_reduce(x, dist.ReduceOp.BOR), "can't reduce torch.float32 with BOR"),
            (lambda: dist.all_reduce(x.long(), dist.ReduceOp.AVG), "avg"),
            (lambda: dist.all_reduce(x.to(torch.float8_e5m2), async_op=True), "float8_e5m2"),
            (lambda: dist.all_reduce(x.to_sparse()), "only dense tensors"),
            (lambda: dist.all_gather([ones()], x), "1 tensors for 3 ranks"),
            (lambda: dist.all_gather([ones()] * 3, x), "overlap|writes"),
            (lambda: dist.all_gather_into_tensor(ones(11), x), "4 elements and the output 11"),
            (lambda: dist.all_gather_into_tensor(ones(12).int(), x), "output holds torch.int32"),
            (lambda: dist.all_to_all_single(ones(), x), "4 rows can't be split equally"),
            (lambda: dist.all_to_all_single(ones(), x, [1] * 3, [2] * 3), r"as \[1, 1, 1\]"),
            (lambda: dist.recv(x), "can't receive from any source"),
        ):
            with pytest.raises(sw.ArgumentError, match=text):
                call()
        dist.all_reduce(x)
        out = ones()
        for tag in (1, 0):
            batch = [
                dist.P2POp(dist.isend, x + tag, rank),
                dist.P2POp(dist.irecv, out, rank, tag=tag),
            ]
            with pytest.raises(sw.Error, match="tag") if tag else contextlib.nullcontext():
                dist.batch_isend_irecv(batch)[0].wait()
        assert torch.equal(out, x)
        if rank < 2:
            with pytest.raises(sw.ArgumentError, match=r"the tag is 5, but .* has no tags"):
                message(x, 1 - rank, tag=5)
            message(x.add_(rank), 1 - rank)
        dist.barrier()
        return x.tolist()

    assert run_in_group(3, body) == [[3] * 4] * 3


def test_ranks_that_disagree_get_an_error_with_the_cause():
    failed, both_sizes = multiprocessing.Barrier(2), "(?=.*4 x float32).*5 x float32"

    def body(rank):
        def message(group, count=4, tag=0):
            (dist.recv if rank else dist.send)(ones(count), 1 - rank, group, tag)

        def by_future(group):
            dist.all_reduce(ones(4 + rank), group=group, async_op=True).get_future().wait()

        for call, text in (
            (
                lambda group: dist.all_reduce(ones(4 + rank), group=group),
                both_sizes,
            ),
            (by_future, both_sizes),
            (lambda group: dist.broadcast(ones(), rank, group), "differs between ranks"),
            (lambda group: dist.all_gather([ones(), ones()][rank:], ones(), group), "1 tensors"),
            (lambda group: message(group, count=4 + rank), both_sizes),
            (lambda group: message(group, tag=rank), "the tag is 1"),
        ):
            group = dist.new_group(timeout=seconds(60))
            dist.all_reduce(ones(), group=group)
            with pytest.raises(RuntimeError, match=text):
                call(group)
                dist.barrier(group)
            failed.wait(60)

    run_in_group(2, body)


def test_a_rank_that_is_late_aborts_or_dies_is_named():
    def body(rank):
        x, aborted, late = ones(), dist.new_group(), dist.new_group(timeout=seconds(2))
        for group in (None, aborted):
            dist.all_reduce(x, group=group)
        dist.barrier(aborted)
        if rank == 1:
            dist.barrier()
            aborted.abort()
            dist.barrier()
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sw.Error, match=r"rank 1 did not join within 0\.1 s"):
            late.monitored_barrier(seconds(0.1))
        with pytest.raises(sw.Error, match="rank 1") as caught:
            dist.barrier(late)
        assert caught.value.status == sw.Status.TIMEOUT
        dist.barrier()
        with pytest.raises(sw.Error, match="the process group was aborted"):
            dist.barrier(aborted)
        dist.barrier()
        with pytest.raises(sw.Error, match=r"rank 1 \(pid \d+ on .*\) exited"):
            dist.irecv(x, 1).wait()
            dist.barrier()

    run_in_group(2, body, may_die=[1])


@cpu_only
def test_work_that_has_ended_outlives_a_later_failure():
    def body(rank):
        x = ones()
        work = dist.isend(x + 1, 1) if rank == 0 else dist.irecv(x, 0)
        (dist.send if rank == 0 else dist.recv)(ones(), 1 - rank)
        dist.barrier()
        with pytest.raises(sw.Error, match="differs"):
            dist.all_reduce(ones(rank + 1))
        assert work.wait() and x.tolist() == [rank + 1] * 4

    run_in_group(2, body)


@cpu_only
@pytest.mark.parametrize("wait", ["call", "work", "message"])
def test_ctrl_c_ends_a_wait(wait):
    interrupted = multiprocessing.Event()

    def body(rank):
        if rank == 0:
            threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
            with pytest.raises(KeyboardInterrupt):
                if wait == "message":
                    dist.recv(ones(), 1)
                else:
                    dist.all_reduce(ones(), async_op=wait == "work").wait()
            interrupted.set()
        assert interrupted.wait(60)
        with pytest.raises(sw.Error, match="cancel"):
            dist.barrier()

    run_in_group(2, body)


@cpu_only
@pytest.mark.skipif(not HAS_QUEUED_COLLECTIVES, reason="collectives block on this PyTorch")
def test_destroying_ends_queued_work_and_returns_threads_and_descriptors():
    def body(rank):
        before, group, x = descriptors_and_threads(), dist.new_group(), ones()
        future = dist.all_reduce(x, group=group, async_op=True).get_future()
        (dist.irecv if rank else dist.isend)(y := ones() * rank, 1 - rank, group)
        dist.destroy_process_group(group)
        assert future.done() and (x.tolist(), y.tolist()) == ([2] * 4, [0] * 4)
        with pytest.raises(sw.Error, match="has been destroyed"):
            group.allreduce([x])
        for _ in range(500):  # A thread is listed for a moment after it was joined.
            if descriptors_and_threads() != before:
                threading.Event().wait(0.01)
        assert descriptors_and_threads() == before

    run_in_group(2, body)


@cpu_only
def test_a_program_may_exit_with_work_under_way(tmp_path):
    program = f"""
import os, torch, torch.distributed as dist, shardwire.torch
rank = 0 if os.fork() else 1  # One import serves both ranks.
shardwire.set_log_callback(lambda *_: None, "debug")
dist.init_process_group("shardwire", "file://{tmp_path}/store", rank=rank, world_size=2)
x = torch.ones(1 << 20)
work = dist.all_reduce(x, async_op=True)
work.get_future().then(lambda done: os.write(1, b"%d " % done.value()[0].min()))
if rank:
    dist.irecv(torch.ones(1), 0)
"""
    environment = os.environ | {"PYTHONPATH": ":".join(sys.path)}
    run = subprocess.run(
        [sys.executable, "-c", program],
        env=environment,
        capture_output=True,
        timeout=120,
        preexec_fn=die_with_parent,
    )
    assert (run.returncode, run.stdout, run.stderr) == (0, b"2 2 ", b"")
