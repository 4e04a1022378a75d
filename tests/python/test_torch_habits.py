"""PyTorch habits work or raise, and never silently do nothing."""

import copy
import io
import itertools
import json
import warnings
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from unsharded import (
    RELEASING,
    WIDTH,
    Block,
    Net,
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


def test_shard_keeps_the_objects_and_starts_from_rank_0():
    def make():
        net = Net()
        net.register_buffer("noise", torch.randn(3))
        net.register_buffer("mask", torch.randn(9) > 0, persistent=False)
        net.register_buffer("positions", torch.arange(3).expand(2, 3))
        return net

    def body(rank, stage):
        model, expected = build(make, seed=rank), build(make)
        optimizer, parameters = adamw(model), list(model.named_parameters())
        assert swt.shard(model, optimizer, stage=stage, **RELEASING) == (model, optimizer)
        assert type(model) is Net and isinstance(optimizer, torch.optim.AdamW)
        for (name, p), (new_name, q) in zip(parameters, model.named_parameters(), strict=True):
            assert name == new_name and p is q and isinstance(q, nn.Parameter)
            assert q.shape == expected.get_parameter(name).shape and q.device.type == DEVICE
        assert_same_weights(model, expected, tolerance=0)
        assert torch.equal(model.mask, expected.mask)

    at_each_stage(body)


def test_a_process_group_or_a_communicator_of_the_caller_is_used(tmp_path, monkeypatch):
    def body(rank):
        with sw.Communicator.from_env(device=DEVICE) as comm:
            compare(comm=comm)
            alone = comm.split(rank)
            model, _ = swt.shard(build(seed=rank), comm=alone)
            assert_same_weights(model, build(seed=rank), tolerance=0)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        # The launcher's variables would now put each rank in a job of its own.
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", f"{tmp_path.name}-{rank}")
        compare(timeout=60)

    run_ranks(2, body)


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
            (lambda: nn.utils.clip_grad_norm_(model.parameters(), 1.0), "clip_norm="),
            (lambda: nn.utils.clip_grad_value_(model.parameters(), 1.0), "clip_norm="),
            (lambda: model.last.bias.grad, "'last.bias' is sharded"),
            (lambda: setattr(model.last.bias, "grad", batch(0)[0]), "can't be set"),
            (model.blocks[0].zero_grad, "on the optimizer or the sharded model"),
            (optimizer.state_dict, r"save\(\)"),
            (lambda: optimizer.load_state_dict({}), r"load\(\)"),
            (lambda: optimizer.state[model.last.bias], r"save\(\)"),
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


def test_what_is_not_supported_is_refused_by_name_and_leaves_the_model_alone():
    def used(model):
        optimizer = adamw(model)
        optimizer.state[model.last.bias]["step"] = 1
        return optimizer

    def body(_rank):
        model = build()
        for optimizer, options, message in [
            (torch.optim.RMSprop(model.parameters()), {}, "RMSprop"),
            (torch.optim.Adam(model.parameters(), amsgrad=True), {}, "amsgrad"),
            (used(model), {}, "has state"),
            (sgd(build()), {}, "not a parameter of the model"),
            (None, {"units": [nn.Conv1d]}, "Conv1d"),
            (None, {"units": [Block()]}, "not part of the model"),
            (None, {"units": [model.blocks]}, "'blocks' can't be a unit"),
            (None, {"units": "Block"}, "modules or classes"),
            (None, {"dtype": torch.int8}, "dtype"),
            (None, {"stage": 4}, "stage"),
            (sgd(model), {"offload_ratio": 1.5}, "offload_ratio"),
            (sgd(model), {"offload_ratio": "auto"}, "needs device_limit_bytes"),
            (torch.optim.SGD([{"params": model.parameters(), "lr": -1.0}]), {}, "lr"),
        ]:
            with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
                swt.shard(model, optimizer, **options)
        aliased = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
        aliased[1].weight.data = aliased[0].weight.data.t()
        for other, message in [
            (aliased, "'0.weight' and '1.weight' are two parameters in the same memory"),
            (nn.Embedding(3, 3, sparse=True), "sparse"),
            (nn.Linear(2, 2).double(), "'weight' is torch.float64"),
            (nn.LazyLinear(2), "UninitializedParameter"),
            (nn.Linear(2, 2, device="meta"), "weights="),
        ]:
            with pytest.raises((ValueError, NotImplementedError), match=message):
                swt.shard(other, sgd(other), device=DEVICE)
        with pytest.raises(ValueError, match="not sharded"):
            swt.full_state_dict(model)
        model, optimizer = swt.shard(model, sgd(model), units=model.blocks)
        with pytest.raises(ValueError, match="already sharded"):
            swt.shard(model)
        assert_trains_like(build(), model, optimizer)

    run_ranks(2, body)


@pytest.mark.skipif(
    not hasattr(getattr(torch, "jit", None), "script"), reason="this PyTorch has no TorchScript"
)
def test_torchscript_is_refused_by_name():
    def body(_rank):
        model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
        with pytest.raises(NotImplementedError, match="TorchScript"):
            swt.shard(model, sgd(model), device=DEVICE)

    run_ranks(2, body)


def test_shard_does_not_need_the_class_of_torchscript():
    def body(_rank):
        model = build()
        optimizer = sgd(model)
        # PyTorch's own optimizer.step looks the class up, so it is hidden from shard alone.
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(torch.jit, "ScriptModule", raising=False)
            swt.shard(model, optimizer, device=DEVICE)
        assert_trains_like(build(), model, optimizer)

    run_ranks(2, body)


def test_ranks_with_different_models_all_fail():
    def body(rank):
        with pytest.raises(sw.Error) as failure:
            shard(partial(Net, width=WIDTH + rank))
        assert failure.value.status == sw.Status.MISMATCH

    run_ranks(2, body)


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


def test_a_model_that_another_wrapper_reduces_or_has_partitioned_is_refused(tmp_path):
    def body(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        wrapper = nn.parallel.DistributedDataParallel(build())
        for outer in (wrapper, nn.Sequential(wrapper)):
            with pytest.raises(NotImplementedError, match="inside DistributedDataParallel"):
                swt.shard(outer, sgd(outer))
        swt.shard(wrapper.module, sgd(wrapper), stage=2)
        with pytest.raises(NotImplementedError, match="inside DistributedDataParallel"):
            squares(wrapper, rank, 0)
        for mark, other in [("ds_id", "DeepSpeed"), ("_fsdp_flattened", "FSDP")]:
            model = build()
            setattr(model.last.bias, mark, 1)
            with pytest.raises(NotImplementedError, match=f"'last.bias' .* partitioned by {other}"):
                swt.shard(model, sgd(model))

    run_ranks(2, body)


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
