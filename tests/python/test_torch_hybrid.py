"""Hybrid sharding, against one plain process, and between machines."""

import os
import signal
import time

import pytest
import torch
from torch import nn

import rules
import shardwire as sw
import shardwire.torch as swt
from ranks import host_only, run_ranks
from rules import OPTIMIZERS, Awkward, awkward_loss, plain, sharded, train
from unsharded import (
    STAGES,
    Net,
    adamw,
    assert_same_weights,
    build,
    compare,
    ranks,
    reference_step,
    run,
    sgd,
    shard,
    sharded_step,
    squares,
)

every_grid = pytest.mark.parametrize(("replicas", "shard_size"), [(2, 2), (3, 2), (2, 1)])


@every_grid
def test_each_stage_matches_one_process(replicas, shard_size):
    """Only rank 0 uses one of the parameters. The last step is longer than the habit."""

    def body():
        options = {"passes": (2, 2, 2, 2, 3), "clip_norm": 0.5, "shard_size": shard_size}
        compare(Awkward, awkward_loss, **options)
        compare(Awkward, awkward_loss, adamw, stages=[3], offload_ratio=0.5, **options)

    run(replicas * shard_size, body)


@every_grid
def test_an_overflow_in_one_replica_skips_the_step_in_all(replicas, shard_size):
    def body(rank):
        reference = build()
        model, optimizer = shard(shard_size=shard_size, loss_scale=4.0, loss_scale_window=100)
        loss = squares(model, rank, 0)
        optimizer.scale(
            loss * float("inf") if rank == replicas * shard_size - 1 else loss
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert optimizer.step_skipped and optimizer.loss_scale == 2
        reference_step(reference, sgd(reference), squares, 1)
        sharded_step(model, optimizer, squares, 1)
        assert_same_weights(model, reference)

    run_ranks(replicas * shard_size, body)


def test_any_optimizer_goes_on_from_a_checkpoint_of_any_other_layout(tmp_path):
    def body():
        for name in ("nadam", "counting", "three routes"):
            reference = plain(OPTIMIZERS[name])
            for step, (shard_size, stage) in enumerate([(2, 3), (None, 2), (1, 1), (2, 3)]):
                options = {"shard_size": shard_size, "stage": stage, "offload_ratio": step % 2 / 2}
                model, optimizers = sharded(OPTIMIZERS[name], **options)
                if step:
                    assert swt.load(tmp_path, model, optimizers) == ranks()[0]
                reference.step(awkward_loss, step)
                train(model, optimizers, [step])
                rules.assert_same(name, model, reference)
                swt.save(tmp_path, model, optimizers, extra=ranks()[0])

    run(4, body)


def test_replicas_share_the_work_of_storing_each_element_once(tmp_path):
    def body():
        for name, shard_size in (("flat", None), ("hybrid", 2)):
            model, optimizer = shard(lambda: Net(width=96), adamw, shard_size=shard_size)
            swt.save(tmp_path / name, model, optimizer)

    run(4, body)
    flat, hybrid = (
        [file.stat().st_size for file in (tmp_path / name).glob("*.safetensors")]
        for name in ("flat", "hybrid")
    )
    assert len(hybrid) == 4 and sum(hybrid) == pytest.approx(sum(flat), rel=0.02)
    assert max(hybrid) < sum(hybrid) / 2


def test_gradients_count_each_element_once():
    def body(rank):
        reference = build()
        for peer in range(4):
            (squares(reference, peer, 0) / 4).backward()
        for stage in STAGES:
            model, _ = shard(stage=stage, shard_size=2)
            squares(model, rank, 0).backward()
            for p, q in zip(model.parameters(), reference.parameters(), strict=True):
                torch.testing.assert_close(swt.full_grad(p), q.grad)
                for measure in (torch.sum, torch.norm, torch.max, lambda g: g.norm(1)):
                    torch.testing.assert_close(measure(p.grad), measure(q.grad))

    run_ranks(4, body)


def test_master_shards_go_back_in_every_replica():
    def body():
        model, optimizer = shard(shard_size=2)
        shards = swt.master_shards(model)
        sharded_step(model, optimizer, squares, 0)
        swt.load_master_shards(model, shards)
        assert_same_weights(model, build(), 0)

    run(4, body)


class Noisy(torch.optim.SGD):
    @torch.no_grad()
    def step(self, closure=None):
        for p in self.param_groups[0]["params"]:
            p.add_(torch.randn_like(p), alpha=1e-3)


def test_replicas_that_drift_apart_are_refused_and_save_nothing(tmp_path):
    def body(rank):
        model, optimizer = shard(optimizer=rules.of(Noisy), shard_size=2, elementwise=True)
        torch.manual_seed(rank)
        sharded_step(model, optimizer, squares, 0)
        with pytest.raises(sw.Error, match=r"hold the same shard .* random seeds"):
            swt.save(tmp_path, model, optimizer)

    run_ranks(4, body)
    assert not list(tmp_path.iterdir())


def test_state_that_one_replica_sets_alone_is_refused_until_all_have_it(tmp_path):
    def body(rank):
        model, optimizer = shard(optimizer=adamw, shard_size=1)
        sharded_step(model, optimizer, squares, 0)
        early = optimizer.state_dict()
        sharded_step(model, optimizer, squares, 1)
        if rank == 0:
            optimizer.load_state_dict(early)
        with pytest.raises(sw.Error, match="optimizer state differs, so no checkpoint was saved"):
            swt.save(tmp_path, model, optimizer)
        with pytest.raises(sw.Error, match="optimizer state differs, so the step was not taken"):
            sharded_step(model, optimizer, squares, 2)
        optimizer.load_state_dict(early)
        optimizer.step()
        swt.save(tmp_path, model, optimizer)

    run_ranks(2, body)


@pytest.mark.parametrize(
    ("size", "message"),
    [(3, "does not divide the job's 2 ranks"), (0, "a number of ranks or"), ("node", "'node'")],
)
def test_a_bad_size_is_refused_and_the_model_stays_as_it_was(size, message):
    def body():
        model = build()
        with pytest.raises(sw.ArgumentError, match=message):
            swt.shard(model, sgd(model), shard_size=size)
        assert all(type(p) is nn.Parameter for p in model.parameters())

    run(2, body)


def on_machines(hosts, placement, body, **options):
    """Runs body(comm), with each rank on the machine that `placement` gives."""

    def enter(rank):
        hosts.enter(placement[rank])
        address = f"{hosts.address(0)}:{os.environ['MASTER_PORT']}"
        with sw.Communicator(rank, len(placement), address=address, token="test") as comm:
            return body(comm)

    return run_ranks(len(placement), enter, **options)


@host_only
@pytest.mark.parametrize("placement", [(0, 0, 1, 1), (0, 1, 0, 1)])
def test_a_step_sends_each_gradient_across_once_and_no_weights(hosts, placement):
    def body(comm):
        reference = build(lambda: Net(width=384))
        model, optimizer = shard(lambda: Net(width=384), comm=comm, shard_size="machine")
        gradient_bytes = 4 * sum(p.numel() for p in reference.parameters())
        plain_optimizer = sgd(reference)

        def loss(net, rank, step):
            return net(torch.full((1, 384), (rank + step) / 300)).square().mean()

        for step in range(4):  # The last one averages during backward.
            comm.barrier()
            before, counted = hosts.sent(), optimizer.stats()["replica_bytes_sent"]
            comm.barrier()
            sharded_step(model, optimizer, loss, step, passes=4)
            comm.barrier()
            for sent, earlier in zip(hosts.sent(), before, strict=True):
                assert gradient_bytes <= sent - earlier <= 1.1 * gradient_bytes
            counted = optimizer.stats()["replica_bytes_sent"] - counted
            assert 2 * counted == pytest.approx(gradient_bytes, rel=0.01)
            reference_step(reference, plain_optimizer, loss, step, passes=4)
        assert_same_weights(model, reference)

    on_machines(hosts, placement, body)


@host_only
def test_sharding_by_machine_needs_equal_machines(hosts):
    def body(comm):
        with pytest.raises(sw.ArgumentError, match="rank 0's has 2 and rank 2's has 1"):
            shard(comm=comm, shard_size="machine")
        compare(comm=comm, shard_size=1, stages=[3])

    on_machines(hosts, (0, 0, 1), body)


@host_only
def test_a_ranks_death_is_named_in_every_group_within_two_seconds(hosts, tmp_path):
    def body(comm):
        model, optimizer = shard(comm=comm, shard_size="machine")
        sharded_step(model, optimizer, squares, 0)
        if comm.rank == 3:
            (tmp_path / "death").write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)
        with pytest.raises(sw.Error, match=r"rank 3 \(pid \d+ on node-1\) exited"):
            sharded_step(model, optimizer, squares, 1)
        return time.monotonic()

    *named, _ = on_machines(hosts, (0, 0, 1, 1), body, may_die=[3])
    assert max(named) < float((tmp_path / "death").read_text()) + 2
