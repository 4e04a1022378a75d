"""p.grad, clipping, GradScaler and full_grad, beside one plain process."""

import contextlib
import math
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

import shardwire as sw
import shardwire.torch as swt
from gradient_jobs import Job, same, two
from ranks import DEVICE, run_ranks
from shardwire.torch._gradient_shards import GradientShards
from unsharded import assert_same_weights, batch

INF = math.inf


READINGS = [
    lambda g: g.norm(),
    lambda g: g.data.norm(2),
    lambda g: g.detach().float().norm(),
    lambda g: g.view(-1).norm(p=1),
    lambda g: g.norm(dtype=torch.float64),
    lambda g: torch.norm(g, INF),
    lambda g: torch.linalg.norm(g),
    lambda g: torch.linalg.vector_norm(g, ord=3),
    lambda g: torch.linalg.vector_norm(g, -INF),
    lambda g: (g**2).sum(),
    lambda g: torch.sum(g * g),
    lambda g: g.double().pow(2).mean(),
    lambda g: g.abs().max(),
    lambda g: abs(g).mean(),
    lambda g: g.to(torch.float32).sum(),
    lambda g: g.max(),
    lambda g: g.flatten().min(),
    lambda g: torch.isfinite(g).all(),
    lambda g: (~g.isfinite()).any(),
    lambda g: torch.isnan(g).any(),
    lambda g: torch.any(g.isinf()),
    lambda g: [g.shape, g.numel(), g.is_sparse, g.requires_grad],
]


def divide(job):
    for parameter in job.parameters:
        if parameter.grad is not None:
            parameter.grad /= 3
            parameter.grad.data *= 2


def clip_each(job):
    return [clip_grad_norm_(parameter, 0.1) for parameter in job.parameters]


def clip_with_others(job):
    other = nn.Parameter(batch(1).to(job.model.gain.dtype))
    other.grad = other.detach().clone()
    return [clip_grad_norm_([other, *job.parameters], 2.0, foreach=True), other.grad]


def clip_in_two_calls(job):
    if not hasattr(nn.utils, "get_total_norm"):
        return None
    total = nn.utils.get_total_norm(job.gradients())
    nn.utils.clip_grads_with_norm_(job.parameters, 0.3, total)
    return total


def silently(edit):
    return lambda job: edit(job) and None


EDITS = [
    lambda job: clip_grad_norm_(job.parameters, 0.5),
    lambda job: clip_grad_norm_(job.parameters, 0.4, error_if_nonfinite=True, foreach=True),
    lambda job: clip_grad_norm_(job.parameters, 0.2, INF, foreach=False),
    lambda job: clip_grad_norm_(job.parameters, 5, 1, foreach=True),
    lambda job: clip_grad_norm_(job.model.blocks.parameters(), 0.1, 2.5),
    lambda job: clip_grad_norm_(job.parameters, INF),
    lambda job: clip_grad_value_(job.parameters, 0.05),
    lambda job: clip_grad_value_(job.parameters, 0.1, foreach=True),
    clip_each,
    clip_with_others,
    clip_in_two_calls,
    divide,
    silently(lambda job: [g.data.mul_(-1.5) for g in job.gradients()]),
    silently(lambda job: [g.div_(torch.tensor(2.0)) for g in job.gradients()[::2]]),
    silently(lambda job: torch._foreach_mul_(job.gradients(), 0.75)),
    silently(lambda job: torch._foreach_div_(job.gradients()[:2], [2, -4])),
    silently(lambda job: torch._foreach_zero_(job.gradients()[3:5])),
    silently(lambda job: [job.model.last.bias.grad.zero_().mul_(2)]),
    silently(lambda job: [g.clamp_(min=-0.02) for g in job.gradients()]),
]


def random_program(job, seed, steps=3):
    """Reads and edits between the backward passes of each step."""
    choose = random.Random(seed)
    for step in range(steps):
        assert not job.gradients()
        for index in range(choose.randint(1, 2)):
            job.backward(10 * step + index)
            for edit in choose.sample(EDITS, choose.randint(0, 3)):
                yield edit(job)
                read = choose.choice(READINGS)
                yield [read(g) for g in job.gradients()]
        if choose.random() < 0.3:
            yield job.whole()
        job.step()


def every_use(job):
    job.backward(0)
    assert job.model.idle.grad is None and job.model.rare.grad is job.model.rare.grad
    yield job.whole()
    yield [[read(g) for g in job.gradients()] for read in READINGS]
    job.step()
    for edit in EDITS:
        job.backward(1)
        yield edit(job)
        yield [g.norm() for g in job.gradients()]
        job.step()


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_random_readings_and_edits_give_plain_results(world_size):
    def body(_rank):
        for stage, ratio in [(1, 0.0), (2, 1.0), (3, 0.5)]:
            ratio = (ratio + world_size / 2) % 1.5
            program = partial(random_program, seed=10 * world_size + stage)
            options = {"optimizers": two} if (stage + world_size) % 2 else {}
            same(program, sharding={"stage": stage, "offload_ratio": ratio}, **options)

    run_ranks(world_size, body)


@pytest.mark.parametrize(
    ("dtype", "tolerance", "sharding"),
    [
        (torch.float32, 2e-5, {"stage": 3, "offload_ratio": 0.5}),
        (torch.bfloat16, 5e-2, {"stage": 1}),
        (torch.float16, 8e-3, {"stage": 2, "loss_scale": 256}),
    ],
)
def test_every_reading_and_edit_gives_the_plain_result(dtype, tolerance, sharding):
    def small_steps(model):
        """Plain PyTorch has no master weights, and would drift away in 16 bits."""
        return [torch.optim.SGD(model.parameters(), 0.05 if dtype == torch.float32 else 1e-4)]

    def body(_rank):
        same(every_use, tolerance, sharding, dtype=dtype, optimizers=small_steps)

    run_ranks(2, body)


def test_a_reading_may_come_between_two_losses_and_under_no_sync():
    def program(job):
        losses = [job.model(batch(seed), 1).square().mean() for seed in range(3)]
        for index, loss in enumerate(losses):
            with job.model.no_sync() if job.is_sharded and index < 2 else contextlib.nullcontext():
                loss.backward()
                yield clip_grad_norm_(job.parameters, 0.5)
        job.step()

    def body(_rank):
        for stage in (1, 2, 3):
            same(program, sharding={"stage": stage, "accumulation_steps": 2}, depth=2)

    run_ranks(2, body)


def test_a_compiled_function_clips():
    def program(job):
        job.backward(0)
        clip = torch.compile(lambda: clip_grad_norm_(job.parameters, 0.1), backend="eager")
        yield clip() if job.is_sharded else clip_grad_norm_(job.parameters, 0.1)
        job.step()

    run_ranks(1, lambda _: same(program, sharding={"stage": 2}, depth=0) and None)


def test_gradients_that_are_not_finite_show_and_can_be_repaired():
    def program(job):
        for factor in (1, 0, -2):
            job.backward(0, spoil="last.bias")
            job.model.last.bias.grad.mul_(factor)
            yield [[read(g) for g in job.gradients()] for read in READINGS[-7:] + READINGS[:2]]
            yield [torch.linalg.vector_norm(g, 0) for g in job.gradients()]
            with pytest.raises(RuntimeError, match="non-finite"):
                clip_grad_norm_(job.parameters, 1.0, error_if_nonfinite=True)
            for g in job.gradients():
                g.nan_to_num_(0.25, posinf=0.5, neginf=-0.5).mul_(0.5)
            yield job.whole()
            job.step()

    def body(_rank):
        same(program)
        # Clipping must not hide an overflow from the library's own loss scale.
        job = Job(dtype=torch.float16, stage=2, loss_scale=64, hysteresis=1)
        for clip in (clip_grad_norm_, clip_grad_value_):
            scale = job.optimizers[0].loss_scale
            job.backward(0, spoil="last.bias")
            clip(job.parameters, 0.1)
            job.step()
            assert job.optimizers[0].step_skipped and job.optimizers[0].loss_scale == scale / 2

    run_ranks(2, body)


def with_a_scaler(job):
    scaler = torch.amp.GradScaler(DEVICE, init_scale=1000.0, growth_interval=2)
    for step, spoil in enumerate([None, "last.bias", None, "first.weight", None, None]):
        job.backward(step, scaler.scale, spoil)
        for optimizer in job.optimizers:
            if step % 3:
                scaler.unscale_(optimizer)
                own = optimizer.param_groups[0]["params"]
                yield clip_grad_norm_(own, 0.3) if step < 5 else clip_grad_value_(own, 0.05)
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()
        yield scaler.get_scale()


def test_a_grad_scaler_unscales_and_skips_as_in_plain_pytorch():
    def body(_rank):
        for stage in (1, 2, 3):
            sharding = {"stage": stage, "offload_ratio": (stage - 1) / 2}
            same(with_a_scaler, sharding=sharding)
            same(with_a_scaler, sharding=sharding, optimizers=two)
        job, scaler = Job(dtype=torch.float16, stage=3), torch.amp.GradScaler(DEVICE)
        job.backward(0, scaler.scale)
        with pytest.raises(ValueError, match="Attempting to unscale FP16 gradients"):
            scaler.step(job.optimizers[0])

    run_ranks(2, body)


def test_clip_norm_applies_to_the_gradients_as_they_were_edited():
    def program(job):
        scaler = torch.amp.GradScaler(DEVICE)
        for step in range(2):
            job.backward(step, scaler.scale)
            scaler.unscale_(job.optimizers[0])
            norm = None if job.is_sharded else float(clip_grad_norm_(job.parameters, 0.2))
            scaler.step(job.optimizers[0])
            yield norm or job.optimizers[0].grad_norm
            scaler.update()
            job.model.zero_grad()

    run_ranks(2, lambda _: same(program, sharding={"stage": 2, "clip_norm": 0.2}) and None)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_clipping_updates_master_weights_as_clip_norm_does_while_the_loss_scale_grows(dtype):
    def body(_rank):
        options = {"dtype": dtype, "loss_scale": 4, "loss_scale_window": 1, "offload_ratio": 0.5}
        ours, theirs = Job(two, **options), Job(two, **options, clip_norm=0.3)
        for step in range(3):
            ours.backward(step)
            theirs.backward(step)
            norms = [g.float().norm() for g in ours.gradients()]
            torch._foreach_mul_(ours.gradients(), 0.3 / (torch.stack(norms).norm() + 1e-6))
            whole = swt.full_grad(ours.model.first.weight)
            ours.optimizers[0].step()
            assert ours.optimizers[0].grad_norm == pytest.approx(0.3, rel=1e-5)
            assert torch.equal(swt.full_grad(ours.model.first.weight), whole)
            ours.optimizers[1].step()
            theirs.step()
        assert ours.optimizers[0].loss_scale == 32
        assert_same_weights(ours.model, swt.full_state_dict(theirs.model), torch.finfo(dtype).eps)

        # The second optimizer's gradients are first used once the scale has changed.
        for job in (ours, theirs):
            job.backward(9)
        ours.optimizers[0].step()
        torch.testing.assert_close(ours.model.gain.grad.sum(), theirs.model.gain.grad.sum())
        theirs.optimizers[0].step()
        with pytest.raises(RuntimeError, match="clip_norm= took the norm of all gradients"):
            theirs.model.gain.grad.mul_(2)

    run_ranks(2, body)


def test_each_of_two_optimizers_clears_only_its_own_gradients():
    def program(job):
        first, second = job.optimizers
        for step in range(2):  # They take turns, as a GAN's do.
            for optimizer in (first, second):
                optimizer.zero_grad()
                job.backward(step)
                optimizer.step()
        job.model.zero_grad()

        for clear in (first.zero_grad, job.model.last.zero_grad):
            job.backward(2)
            clear()
            yield job.whole()
            job.backward(3)
            yield job.whole()
            job.step()

        job.backward(4)
        first.zero_grad()
        second.step()
        first.step()
        second.zero_grad()

        # A cleared gradient stays None through a pass that doesn't reach it.
        job.backward(5)
        first.zero_grad()
        job.model.last.requires_grad_(False)
        job.backward(6)
        yield job.whole()
        if job.is_sharded:
            with pytest.raises(RuntimeError, match=r"would still update 'last\.weight'"):
                first.step()
        second.step()

    def body(_rank):
        for stage in (1, 3):
            same(program, sharding={"stage": stage, "offload_ratio": 0.5}, optimizers=two)
        job = Job(two, stage=2)
        job.backward(0)
        job.optimizers[0].step()
        job.optimizers[0].zero_grad()
        with pytest.raises(sw.Error, match="still waits for another's"):
            job.backward(1)
        job.optimizers[1].zero_grad()
        assert not job.gradients()
        job.backward(1)
        job.step()

    run_ranks(2, body)


def test_clipping_takes_a_constant_number_of_collectives_and_one_more_pass():
    def cost(depth, use, patch):
        """The collectives up to the update, and the passes beside the one that a step makes."""
        job, scaler = Job(depth=depth, stage=2), torch.amp.GradScaler(DEVICE)
        optimizer, passes = job.optimizers[0], []
        library = optimizer._state.library
        pieces, norms = GradientShards._pieces, sw.Reducer.norms
        patch.setattr(GradientShards, "_pieces", lambda *a: passes.append(a[1]) or pieces(*a))
        patch.setattr(sw.Reducer, "norms", lambda *a: passes.append(0) or norms(*a))
        job.backward(0, scaler.scale)
        before = library.comm.stats()["calls"]
        use(job, scaler)
        calls = library.comm.stats()["calls"] - before
        optimizer.step()
        return calls, max(map(passes.count, passes), default=0)

    def unscale(job, scaler, order=None):
        scaler.unscale_(job.optimizers[0])
        return order and clip_grad_norm_(job.parameters, 0.1, order)

    def body(_rank):
        for use, expected in [
            (lambda job, _: clip_grad_norm_(job.parameters, 0.1), 1),
            (lambda job, _: clip_grad_norm_(job.parameters, 0.1, INF), 1),
            (lambda job, _: [g.mul_(2).norm() for g in job.gradients()], 1),
            (lambda job, _: clip_grad_value_(job.parameters, 0.1), 1),
            (unscale, 0),
            (partial(unscale, order=2), 1),
            (partial(unscale, order=3), 1),
        ]:
            costs = []
            for depth in (1, 3):
                with pytest.MonkeyPatch.context() as patch:
                    costs.append(cost(depth, use, patch))
            assert costs[0] == costs[1] and costs[0][0] <= 7 and costs[0][1] == expected

    run_ranks(2, body)
