"""Uses of p.grad that a shard can't serve, or that differ between ranks, raise."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch.nn.utils import clip_grad_norm_

import shardwire as sw
import shardwire.torch as swt
from gradient_jobs import Job
from ranks import run_ranks
from unsharded import assert_same_weights, batch, shard, squares


def test_every_other_use_raises_and_names_full_grad():
    def body(_rank):
        job = Job(stage=3)
        job.backward(0)
        weight, other = job.model.last.weight, batch(0, shape=(6, 6))
        g = weight.grad
        assert "last.weight" in f"{g}" and "full_grad" in repr(g)
        for use in [
            *(g.clone, g.numpy, g.tolist, g.data_ptr, g.untyped_storage, g.half, g.std),
            *(lambda: g[0], lambda: g + 1, lambda: g.T, lambda: other + g, lambda: bool(g)),
            *(lambda: g.norm(dim=0), lambda: g.sum(0), lambda: torch.linalg.norm(g, 2)),
            *(lambda: g.mul_(other), lambda: g.add_(1), lambda: g.copy_(other), lambda: g**3),
            *(lambda: g.abs().mul_(2), lambda: g.double().zero_(), lambda: g.view(torch.int32)),
            *(lambda: torch.cat([g, g]), lambda: other.copy_(g), lambda: copy.deepcopy(g)),
            *(lambda: setattr(weight, "grad", other), lambda: setattr(g, "data", other)),
            lambda: setattr(weight, "grad", job.model.first.weight.grad),
            lambda: torch._foreach_add_([other], [g]),
            lambda: torch._foreach_mul_([other], [g]),
            lambda: torch.optim.SGD([weight]).step(),
        ]:
            with swt.gathered(job.model), pytest.raises(RuntimeError, match="full_grad"):
                use()
        squared = g**2
        g.mul_(1)
        with pytest.raises(RuntimeError, match="has changed since"):
            squared.sum()
        job.optimizers[0].step()
        plain = Job()
        plain.backward(0)
        plain.step()
        assert_same_weights(job.model, plain.model)

        with pytest.raises(RuntimeError, match=r"the step has used up the gradient of 'last\.we"):
            swt.full_grad(weight)
        job.backward(1)
        kept = weight.grad
        job.backward(2)
        assert kept.norm() == weight.grad.norm()
        job.model.zero_grad()
        job.backward(3)
        for old in (g, kept):
            with pytest.raises(RuntimeError, match="kept past its step or zero_grad"):
                old.norm()
        weight.register_post_accumulate_grad_hook(lambda p: p.grad.norm())
        with pytest.raises(RuntimeError, match=r"during a pass \(backward\)"):
            job.backward(4)

    run_ranks(1, body)


def test_edits_that_differ_between_ranks_stop_the_step_on_all():
    def body(rank):
        job = Job(stage=3)
        before = swt.full_state_dict(job.model)
        for edit in (
            lambda g: g.mul_(1 + rank),
            lambda g: rank and g.zero_(),
            lambda g: g.clamp_(-1, 1 + rank),
        ):
            job.backward(0)
            edit(job.model.last.bias.grad)
            with pytest.raises(sw.Error, match=r"changed the gradient of 'last\.bias' differently"):
                job.step()
            job.model.zero_grad()
        job.backward(0)
        with pytest.raises(sw.Error, match="use their gradients differently"):
            swt.full_grad(job.parameters[3 + rank])
        with pytest.raises(sw.Error, match="on one rank alone"):
            job.model.gain.grad.max() if rank else job.step()
        assert_same_weights(job.model, before, tolerance=0)

    run_ranks(2, body)


@pytest.mark.parametrize(
    ("stage", "then"), [(2, "step"), (1, "pass"), (3, "pass"), (3, "save"), (2, "clip")]
)
def test_a_use_on_one_rank_alone_is_an_error_that_says_so(tmp_path, stage, then):
    def body(rank):
        model, optimizer = shard(stage=stage)
        squares(model, rank, 0).backward()
        # The others can only quote the call that theirs has met.
        with pytest.raises(sw.Error, match="the gradients" if rank else "on one rank alone"):
            if rank == 0:
                assert model.last.bias.grad is not None
            if then == "save":
                swt.save(tmp_path, model, optimizer)
            if then in ("pass", "clip"):
                squares(model, rank, 1).backward()
            if then == "clip":
                clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()

    run_ranks(2, body)


def test_the_timeout_says_so_when_the_others_wait_in_a_barrier():
    def body(rank):
        dist.init_process_group("gloo")
        dist.barrier()
        model, _ = shard(stage=1, timeout=1)
        squares(model, rank, 0).backward()
        if rank == 0:
            with pytest.raises(sw.Error, match="on one rank alone") as caught:
                model.last.bias.grad.norm()
            assert caught.value.status == sw.Status.TIMEOUT
        dist.barrier()

    run_ranks(2, body)
