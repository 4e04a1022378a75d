"""PyTorch habits work or raise, and never silently do nothing."""

import copy
import io
import itertools
import json
import warnings
from functools import partial

import pytest
import torch
from torch import nn

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from unsharded import (
    RELEASING,
    WIDTH,
    adamw,
    assert_same_weights,
    assert_trains_like,
    at_each_stage,
    batch,
    build,
    compare,
    reference_step,
    sgd,
    shard,
    sharded_step,
    squares,
)


@pytest.mark.parametrize("made_before", [True, False])
def test_stock_schedulers_set_the_rate(made_before):
    schedule = partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=5)

    def body(_rank, stage):
        warnings.simplefilter("error")
        reference, model = build(), build()
        plain, optimizer = adamw(reference), adamw(model)
        plain_scheduler = schedule(plain)
        scheduler = schedule(optimizer) if made_before else None
        swt.shard(model, optimizer, stage=stage, **RELEASING)
        scheduler = scheduler or schedule(optimizer)
        for step in range(4):
            reference_step(reference, plain, squares, step)
            sharded_step(model, optimizer, squares, step)
            plain_scheduler.step()
            scheduler.step()
        assert_same_weights(model, reference)

    at_each_stage(body)


def test_each_way_of_clearing_gradients_clears_them():
    def set_each_to_none(model, _optimizer):
        for parameter in model.parameters():
            parameter.grad = None

    def body(rank, stage):
        for clear in (lambda m, _: m.zero_grad(), lambda _, o: o.zero_grad(), set_each_to_none):
            model, optimizer = shard(stage=stage)
            squares(model, rank, 9).backward()
            clear(model, optimizer)
            assert all(parameter.grad is None for parameter in model.parameters())
            assert_trains_like(build(), model, optimizer)
        squares(model, rank, 9).backward()
        model.last.bias.grad = None
        with pytest.raises(RuntimeError, match="for some parameters but not"):
            optimizer.step()

    at_each_stage(body)


def test_reading_gradients_or_optimizer_state_points_to_what_works():
    def body(rank, stage):
        model, optimizer = shard(stage=stage)
        squares(model, rank, 0).backward()
        for habit, advice in [
            (lambda: model.last.bias.grad.clone(), "'last.bias' is sharded.*full_grad"),
            (lambda: setattr(model.last.bias, "grad", batch(0)[0]), "can't be set"),
            (lambda: optimizer.add_param_group({"params": []}), "after shard"),
            (model.half, "sharded|released"),
        ]:
            with pytest.raises(RuntimeError, match=advice):
                habit()
        for habit in (copy.deepcopy, lambda x: torch.save(x, io.BytesIO())):
            with swt.gathered(model), pytest.raises(TypeError, match="full_state_dict"):
                habit(model)
        model.zero_grad()
        assert model.to(DEVICE).float() is model
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


def test_weights_that_were_swapped_out_through_data_come_back():
    def body(_rank, stage):
        model, optimizer = shard(stage=stage)
        average = build(seed=1)
        for keep in (lambda p: p.data, lambda p: p.detach()):
            with swt.gathered(model, write=True):
                backups = [keep(p) for p in model.parameters()]
                for p, q in zip(model.parameters(), average.parameters(), strict=True):
                    p.data = q.data
            assert_same_weights(model, average, tolerance=0)
            with swt.gathered(model, write=True):
                for p, backup in zip(model.parameters(), backups, strict=True):
                    p.data = backup
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


def test_a_closure_and_step_hooks_run():
    def body(rank, stage):
        reference = build()
        model, optimizer = shard(stage=stage)
        calls = []
        optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
        assert optimizer.step(lambda: squares(model, rank, 0).backward() or "loss") == "loss"
        assert calls == ["hook"]
        reference_step(reference, sgd(reference), squares, 0)
        assert_same_weights(model, reference)

    at_each_stage(body)


def test_autocast_matches_plain_autocast():
    def loss(model, rank, step):
        with torch.autocast(DEVICE, torch.bfloat16):
            return squares(model, rank, step)

    run_ranks(2, lambda _: compare(loss=loss, passes=[1]) and None)


def test_no_sync_sends_no_gradient_and_loses_none():
    def body(rank, stage):
        reference = build()
        model, optimizer = shard(stage=stage)
        for index, owner in enumerate((model, optimizer)):
            with owner.no_sync():
                squares(model, rank, 100 * index).backward()
        assert optimizer.stats()["gradient_bytes_sent"] == 0
        squares(model, rank, 200).backward()
        optimizer.step()
        reference_step(reference, sgd(reference), squares, 0, passes=3)
        assert_same_weights(model, reference)

    at_each_stage(body)


def test_fp16_finds_its_loss_scale_and_refuses_an_unscaled_loss():
    def body(rank, stage):
        model, optimizer = shard(stage=stage, dtype=torch.float16, loss_scale=2.0**24)
        squares(model, rank, 0).backward()
        with pytest.raises(RuntimeError, match=r"optimizer.scale\(loss\)"):
            optimizer.step()
        optimizer.zero_grad()
        skips = 0
        while skips < 24 and (sharded_step(model, optimizer, squares, 0) or optimizer.step_skipped):
            skips += 1
        assert skips > 0 and optimizer.loss_scale == 2.0 ** (24 - skips)
        reference = build()
        reference_step(reference, sgd(reference), squares, 0)
        assert_same_weights(model, reference.half(), tolerance=3e-3)

    at_each_stage(body)


def test_freezing_later_works_and_training_what_was_frozen_is_refused():
    def body(rank, stage):
        reference = build()
        model, optimizer = shard(stage=stage)
        for net in (reference, model):
            net.blocks[1].requires_grad_(False)
        assert_trains_like(reference, model, optimizer)
        model.requires_grad_(True)
        swt.shard(reference, torch.optim.SGD(reference.parameters()), stage=stage)
        reference.requires_grad_(True)
        with pytest.raises(RuntimeError, match=r"'blocks\.1\.down\.\w+' was frozen"):
            squares(reference, rank, 0).backward()

    at_each_stage(body)


def test_a_wrapper_clears_gradients_and_the_model_may_be_sent_where_it_is():
    def body(rank, stage):
        for wrap in (partial(torch.compile, backend="eager"), nn.Sequential):
            model, optimizer = shard(stage=stage)
            squares(model, rank, 9).backward()
            assert model.to(model.last.bias.device.type, torch.float32) is model
            model.to("cpu:0" if DEVICE == "cpu" else model.last.bias.device)
            wrap(model).zero_grad()
            assert all(parameter.grad is None for parameter in model.parameters())
            assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


@pytest.mark.parametrize("clearing", [{0}, {1}, {0, 2}])
def test_zero_grad_on_some_ranks_is_an_error_on_all_and_changes_nothing(clearing):
    def body(rank, stage):
        model, optimizer = shard(stage=stage)
        squares(model, rank, 9).backward()
        if rank in clearing:
            optimizer.zero_grad()
        with pytest.raises(sw.Error, match="zero_grad"):
            optimizer.step()
        assert_same_weights(model, build(), tolerance=0)
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body, world_size=3)


def test_a_parameter_that_was_replaced_or_tied_is_refused_by_the_next_step_or_save(tmp_path):
    def replace(model):
        model.last.bias = nn.Parameter(torch.zeros(WIDTH, device=DEVICE))

    def replace_module(model):
        model.last = nn.Linear(WIDTH, WIDTH, device=DEVICE)

    def tie(model):
        model.last.weight = model.first.weight

    def body(rank, stage):
        for change in (replace, replace_module, tie):
            model, optimizer = shard(stage=stage)
            sharded_step(model, optimizer, squares, 0)
            change(model)
            squares(model, rank, 1).backward()
            for call in (optimizer.step, partial(swt.save, tmp_path, model)):
                with pytest.raises(RuntimeError, match=r"'last\.\w+' was replaced or tied"):
                    call()
        model, optimizer = shard(stage=stage)
        reference = build()
        for net in (model, reference):  # The same parameter under another name is no replacement.
            nn.utils.parametrize.register_parametrization(net.last, "bias", nn.Tanh(), unsafe=True)
        assert_trains_like(reference, model, optimizer)

    at_each_stage(body)


def test_reading_the_loss_scale_is_not_scaling_the_loss(tmp_path):
    def body(rank, stage):
        model, optimizer = shard(stage=stage, dtype=torch.float16, loss_scale=64.0)
        squares(model, rank, 0).backward()
        logged = {"scale": optimizer.loss_scale, "half": float(optimizer.loss_scale / 2)}
        assert json.dumps(logged) == '{"scale": 64.0, "half": 32.0}'
        assert type(logged["scale"]) is float
        with pytest.raises(RuntimeError, match="the loss was not scaled"):
            optimizer.step()
        loss = squares(model, rank, 0)
        assert loss.detach() * optimizer.loss_scale > loss
        (loss / 4 + 0.01 * loss).backward()
        with pytest.raises(RuntimeError, match="the loss was not scaled"):
            optimizer.step()
        optimizer.zero_grad()
        swt.save(tmp_path, model, extra=logged)
        assert swt.read_extra(tmp_path) == logged
        reference = build()
        plain = sgd(reference)
        for step, scale in enumerate(
            [
                lambda loss: loss * optimizer.loss_scale,
                lambda loss: 2 * optimizer.loss_scale / 4 * loss * 2,
                lambda loss: loss.mul_(other=optimizer.loss_scale),
                lambda loss: (torch.tensor(optimizer.loss_scale) * loss[None]).float().sum(),
                lambda loss: loss / (1 / logged["scale"]),
            ]
        ):
            scale(squares(model, rank, step)).backward()
            optimizer.step()
            reference_step(reference, plain, squares, step)
        loss = squares(model, rank, 9)
        loss.backward(torch.full_like(loss, optimizer.loss_scale))
        optimizer.step()
        reference_step(reference, plain, squares, 9)
        assert_same_weights(model, reference.half(), tolerance=3e-3)

    at_each_stage(body)


def test_a_second_optimizer_is_refused_instead_of_finding_no_gradients():
    def body(rank, stage):
        model, optimizer = shard(optimizer=lambda model: sgd(model.blocks), stage=stage)
        sharded_step(model, optimizer, squares, 0)
        with pytest.raises(RuntimeError, match=r"'last\.weight' is not in the optimizer"):
            sgd(model.last).step()
        model.zero_grad()
        assert model.last.weight.grad is None

    at_each_stage(body)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_training_goes_on_after_an_exception_in_forward_or_backward(error):
    def fail(*_):
        raise error

    def fail_in_backward(_module, _inputs, output):
        output.register_hook(fail)

    def body(rank, stage):
        for hook in (fail, fail_in_backward):
            for clears in (True, False):
                model, optimizer = shard(stage=stage)
                handle = model.blocks[1].up.register_forward_hook(hook)
                with pytest.raises(error):
                    squares(model, rank, 5).backward()
                handle.remove()
                if not clears:
                    squares(model, rank, 6).backward()
                optimizer.zero_grad()
                assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


@pytest.mark.parametrize("failing_call", [0, 2, 5, 9])
def test_a_gather_that_runs_out_of_memory_on_one_rank_is_named_on_all(failing_call):
    def body(rank):
        warnings.simplefilter("error")
        model, optimizer = shard()
        memory, calls = optimizer._state.memory, itertools.count()

        def acquire(*arguments, real=memory.acquire):
            if rank == 1 and next(calls) == failing_call:
                raise torch.OutOfMemoryError
            return real(*arguments)

        memory.acquire = acquire
        optimizer._state.comm.barrier()
        with pytest.raises(torch.OutOfMemoryError if rank == 1 else sw.Error):
            for step in range(3):
                sharded_step(model, optimizer, squares, step)
        with pytest.raises(sw.Error, match="gave no memory"):
            sharded_step(model, optimizer, squares, 0)

    run_ranks(2, body)


def test_changes_to_the_optimizer_that_the_library_would_miss_are_refused():
    def body(_rank):
        model, optimizer = shard()
        optimizer.state.clear()  # There is nothing to lose yet.
        sharded_step(model, optimizer, squares, 0)
        for reset in (optimizer.state.clear, lambda: optimizer.state.pop(model.last.bias, None)):
            with pytest.raises(RuntimeError, match="can't be reset"):
                reset()
        optimizer.state = {}
        with pytest.raises(RuntimeError, match="can't be reset"):
            optimizer.step()
        dropped = optimizer.param_groups[0]["params"].pop()
        with pytest.raises(RuntimeError, match="the parameters of group 0 have changed"):
            optimizer.step()
        dropped.requires_grad = False
        sharded_step(model, optimizer, squares, 1)

    run_ranks(1, body)
