"""What a parameter shows is what the next step starts from, and what a save stores."""

import contextlib
import copy
import sys

import pytest
import torch
from torch import nn

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from unsharded import (
    RELEASING,
    STAGES,
    WIDTH,
    Net,
    assert_same_weights,
    assert_trains_like,
    at_each_stage,
    batch,
    build,
    every_world,
    sgd,
    shard,
    sharded_step,
    squares,
    standstill,
)

# Master weights are the parameters themselves, a wider copy, a copy on the host, and both.
MASTERS = [{}, {"dtype": torch.bfloat16}, {"offload_ratio": 1}]
MASTERS.append({"dtype": torch.float16, "offload_ratio": 0.5, "loss_scale": 1})


def clamp(model):
    with torch.no_grad():
        model.weight.clamp_(0, 4.6052)


def swap_through_data(model):
    kept = model.weight.data
    model.weight.data = torch.zeros_like(kept)
    model(torch.ones(1, dtype=torch.bfloat16, device=DEVICE))
    model.weight.data = kept


def swap_through_state_dicts(model):
    kept = copy.deepcopy(model.state_dict())
    model.load_state_dict({"weight": torch.zeros(1, 1)})
    model.load_state_dict(kept)


def swap_through_load_weights(model):
    kept = swt.full_state_dict(model)
    swt.load_weights(model, {"weight": torch.zeros(1, 1, dtype=torch.bfloat16)})
    swt.load_weights(model, kept)


@pytest.mark.parametrize(
    "habit", [clamp, swap_through_data, swap_through_state_dicts, swap_through_load_weights]
)
def test_an_edit_that_changes_nothing_does_not_stop_a_bf16_parameter_from_learning(habit):
    def body(_rank, stage):
        model = nn.Linear(1, 1, bias=False, device=DEVICE)
        nn.init.constant_(model.weight, 2.6592)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-3, weight_decay=0)
        swt.shard(model, optimizer, stage=stage, dtype=torch.bfloat16, **RELEASING)
        for _ in range(300):
            (-model(torch.ones(1, dtype=torch.bfloat16, device=DEVICE))).sum().backward()
            optimizer.step()
            with swt.gathered(model, write=True) if stage == 3 else contextlib.nullcontext():
                habit(model)
        assert swt.full_state_dict(model)["weight"].item() == 2.953125

    at_each_stage(body)


def as_numpy(weight):
    weight.detach().view(torch.uint8).numpy()[0] = 0


ROW_EDITS = [
    lambda layer: layer.weight.data[0].zero_(),
    lambda layer: layer.weight[0].data.zero_(),
    lambda layer: layer.state_dict()["weight"].data[0].zero_(),
    lambda layer: torch.from_dlpack(layer.weight.detach())[0].zero_(),
    *([lambda layer: as_numpy(layer.weight)] if DEVICE == "cpu" else []),
]


@pytest.mark.parametrize("where", ["between steps", "in forward"])
@pytest.mark.parametrize("options", MASTERS, ids=str)
def test_an_edit_through_any_alias_is_kept(options, where):
    def body(_rank, stage):
        expected = build().to(options.get("dtype"))
        expected.blocks[1].up.weight.data[0] = 0
        for edit in ROW_EDITS:
            model, optimizer = shard(optimizer=standstill, stage=stage, **options)
            sharded_step(model, optimizer, squares, 0)
            if where == "in forward":
                model.blocks[1].up.register_forward_pre_hook(lambda up, _, f=edit: (f(up), None)[1])
            else:
                with swt.gathered(model, write=True) if stage == 3 else contextlib.nullcontext():
                    edit(model.blocks[1].up)
            sharded_step(model, optimizer, squares, 1)
            assert_same_weights(model, expected, tolerance=0)

    at_each_stage(body)


@host_only
def test_one_rank_may_read_weights_through_numpy_in_forward():
    def body(rank):
        model, optimizer = shard()
        seen = []
        if rank == 0:
            model.last.register_forward_hook(lambda m, *_: seen.append(m.bias.detach().numpy()))
        assert_trains_like(build(), model, optimizer)
        assert [array.tolist() for array in seen] == [build().last.bias.tolist()][rank:]

    run_ranks(2, body)


@pytest.mark.parametrize("options", MASTERS[:3], ids=str)
def test_a_save_and_a_step_inside_a_writing_gather_see_rank_0_s_edit(tmp_path, options):
    def body(rank, stage):
        expected = build().to(options.get("dtype"))
        expected.last.weight.data.fill_(7)
        model, optimizer = shard(optimizer=standstill, stage=stage, **options)
        with swt.gathered(model, write=True):
            if rank == 0:
                model.last.weight.data.fill_(7)
            swt.save(tmp_path, model)
            sharded_step(model, optimizer, squares, 0)
        assert_same_weights(model, expected, tolerance=0)
        other, _ = shard(stage=stage, **options)
        swt.load(tmp_path, other)
        assert_same_weights(other, expected, tolerance=0)

    at_each_stage(body)


def test_edits_that_differ_between_ranks_are_refused_by_the_next_step_or_save(tmp_path):
    def body(rank, stage):
        def edit(layer, _inputs):
            layer.bias.data.add_(rank)

        for call in ("step", "save"):
            model, optimizer = shard(stage=stage)
            model.blocks[1].up.register_forward_pre_hook(edit)
            squares(model, rank, 0).backward()
            with pytest.raises(sw.Error, match=r"rank 0 and rank 1 edited .*blocks\.1"):
                optimizer.step() if call == "step" else swt.save(tmp_path / "never", model)
        assert not (tmp_path / "never").exists()

    at_each_stage(body)


@every_world
def test_an_embedding_with_max_norm_trains_on_one_rank_and_is_refused_on_several(world_size):
    def loss(model, _rank, step):
        return model(torch.tensor([60, step], device=DEVICE)).sum(1).mean()

    def body(_rank, stage):
        reference = build(lambda: nn.Embedding(64, 8, max_norm=1.0))
        model, plain = copy.deepcopy(reference), sgd(reference)
        if world_size > 1:
            with pytest.raises(NotImplementedError, match="max_norm"):
                swt.shard(model, sgd(model), stage=stage)
            return
        model, optimizer = swt.shard(model, sgd(model), stage=stage, **RELEASING)
        for step in range(3):
            sharded_step(model, optimizer, loss, step)
            loss(reference, 0, step).backward()
            plain.step()
            plain.zero_grad()
        assert_same_weights(model, reference)

    at_each_stage(body, world_size)


def test_mixed_shards_are_refused_until_the_weights_are_loaded_again(tmp_path):
    def body(rank, stage):
        model, optimizer = shard(stage=stage)
        with contextlib.suppress(ZeroDivisionError), swt.gathered(model, write=True):
            model.blocks[1].up.weight.data.add_(rank)
            raise ZeroDivisionError
        for call in (optimizer.step, lambda: swt.save(tmp_path, model)) * 2:
            with pytest.raises(sw.Error, match="differently"):
                call()
        with pytest.raises(sw.Error, match="differently"):
            swt.full_state_dict(model)
        swt.load_weights(model, build().state_dict())
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


@pytest.mark.parametrize("steps_before", [0, 1])
def test_a_frozen_weight_that_one_rank_edits_is_found_within_16_steps(steps_before):
    def body(rank):
        model = build()
        model.last.requires_grad_(False)
        model, optimizer = swt.shard(model, sgd(model), stage=2)
        for step in range(steps_before):
            sharded_step(model, optimizer, squares, step)
        model.last.bias.data.add_(rank)
        with pytest.raises(sw.Error, match=r'edited tensor "last\.bias" differently'):
            for step in range(1 + 15 * steps_before):
                sharded_step(model, optimizer, squares, step)

    run_ranks(2, body)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_reading_gather_refuses_an_edit_that_keeps_the_norm(dtype):
    def body(rank):
        model, _ = shard(optimizer=None, dtype=dtype)
        refusal = pytest.raises(RuntimeError, match="without write=True")
        with refusal if rank == 0 else contextlib.nullcontext(), swt.gathered(model):
            if rank == 0:
                model.blocks[1].up.weight.data.neg_()
        with pytest.raises(sw.Error, match=r'unit "blocks\.1" differently'):
            swt.full_state_dict(model)

    run_ranks(2, body)


def test_a_parameter_that_is_transposed_in_place_trains_as_it_shows():
    def body(_rank, stage):
        reference = build()
        reference.last.weight.data = reference.last.weight.data.t().contiguous()
        model, optimizer = shard(stage=stage)
        with swt.gathered(model, write=True), torch.no_grad():
            model.last.weight.t_()
        assert_trains_like(reference, model, optimizer)

    at_each_stage(body)


def test_rounding_that_a_merge_and_unmerge_leave_in_a_reading_gather_is_kept():
    def merge_and_unmerge(model):
        for block in model.blocks:
            update = batch(1, shape=(2 * WIDTH + 1, WIDTH)).to(block.up.weight.dtype)
            block.up.weight.data += update
            block.up.weight.data -= update

    def body(_rank):
        for stage in STAGES:
            for dtype in (torch.float32, torch.bfloat16):
                expected = build().to(dtype)
                merge_and_unmerge(expected)
                model, optimizer = shard(optimizer=standstill, stage=stage, dtype=dtype)
                with swt.gathered(model):
                    merge_and_unmerge(model)
                sharded_step(model, optimizer, squares, 0)
                assert_same_weights(model, expected, tolerance=0)

    run_ranks(2, body)


def test_one_gather_may_cover_two_models():
    def body(rank, stage):
        models = [shard(stage=stage)[0], shard(lambda: Net(depth=2), stage=stage)[0]]
        biases = [model.blocks[1].up.bias for model in models]
        with swt.zero.GatheredParameters(biases, modifier_rank=0):
            for bias in biases:
                bias.data.fill_(3 + rank)
        with swt.gathered(nn.ModuleList(models)):
            assert torch.cat(biases).unique().tolist() == [3]

    at_each_stage(body)


def test_gathering_one_parameter_does_the_same_work_in_a_model_of_any_size():
    def python_calls(depth, stage, modifier_rank):
        model, _ = shard(lambda: Net(depth=depth), stage=stage)
        calls = []
        sys.setprofile(lambda *_: calls.append(None))
        with swt.zero.GatheredParameters(model.blocks[1].up.bias, modifier_rank):
            pass
        sys.setprofile(None)
        return len(calls)

    def body(_rank, stage):
        for modifier_rank in (None, 0):
            _, small, large = (python_calls(depth, stage, modifier_rank) for depth in (2, 2, 50))
            assert large <= small * 1.1

    at_each_stage(body, world_size=1)
