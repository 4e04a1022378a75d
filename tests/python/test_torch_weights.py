"""Whole weights in and out of a sharded model."""

import contextlib
import io
import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from unsharded import (
    RELEASING,
    STAGES,
    Block,
    Net,
    assert_same_weights,
    batch,
    build,
    reference_step,
    sgd,
    shard,
    sharded_step,
    squares,
    standstill,
)


def with_buffer():
    net = Net()
    net.register_buffer("noise", torch.randn(3))
    return net


def test_gathered_weights_are_plain_tensors_that_outlive_the_block():
    def body(rank):
        for stage in STAGES:
            reference = build()
            model, optimizer = shard(stage=stage)
            loss = squares(model, rank, 0)
            with swt.gathered(model), swt.gathered(model.blocks[1]):
                kept = model.state_dict()
                torch.save(kept, file := io.BytesIO())
                with torch.no_grad():
                    for index in range(1 + 2 * rank):
                        assert torch.equal(model(batch(index)), reference(batch(index)))
            torch.testing.assert_close(kept, reference.state_dict(), rtol=0, atol=0)
            saved = torch.load(io.BytesIO(file.getvalue()))
            torch.testing.assert_close(saved, reference.state_dict(), rtol=0, atol=0)
            loss.backward()
            optimizer.step()
            reference_step(reference, sgd(reference), squares, 0)
            assert_same_weights(model, reference)

    run_ranks(2, body)


def test_a_model_trains_while_it_is_gathered():
    def body(_rank):
        for stage in STAGES:
            reference = build()
            plain = sgd(reference)
            model, optimizer = shard(stage=stage)
            for step in range(3):
                with swt.gathered(model) if step < 2 else contextlib.nullcontext():
                    sharded_step(model, optimizer, squares, step)
                    reference_step(reference, plain, squares, step)
                    torch.testing.assert_close(model(batch(0)), reference(batch(0)))
            assert_same_weights(model, reference)

    run_ranks(2, body)


def test_gathering_one_module_leaves_the_others_released():
    def body(_rank):
        model, _ = shard()
        with swt.gathered(model.blocks[1].up):
            assert torch.equal(model.blocks[1].up.bias, build().blocks[1].up.bias)
            with pytest.raises(RuntimeError, match="released"):
                model.blocks[0].up.bias.sum()

    run_ranks(2, body)


def test_rank_0_s_edits_are_kept_with_write_and_refused_without():
    def body(rank):
        for stage in STAGES:
            model, optimizer = shard(optimizer=standstill, stage=stage, dtype=torch.bfloat16)
            with swt.gathered(model, write=True):
                model.load_state_dict(build(seed=1 + rank).state_dict())
            sharded_step(model, optimizer, squares, 0)
            assert_same_weights(model, build(seed=1).bfloat16(), tolerance=0)
            with pytest.raises(RuntimeError, match=r"'last\.bias' changed"), swt.gathered(model):
                model.last.bias.data.zero_()

    run_ranks(3, body)


def test_full_state_dict_for_rank_0_or_trained_tensors_only():
    def make():
        net = with_buffer()
        net.blocks.requires_grad_(False)
        return net

    def body(rank):
        for stage in STAGES:
            model, optimizer = shard(make, stage=stage)
            before = swt.full_state_dict(model, rank0_only=True)
            trained = swt.full_state_dict(model, trained_only=True)
            sharded_step(model, optimizer, squares, 0)
            expected = build(make).cpu().state_dict() if rank == 0 else {}
            torch.testing.assert_close(dict(before), dict(expected), rtol=0, atol=0)
            assert list(trained) == ["first.weight", "first.bias", "last.weight", "last.bias"]
            swt.load_weights(model, trained, strict=False)
            assert_same_weights(model, build(make), tolerance=0)

    run_ranks(2, body)


def test_full_state_dict_gathers_each_unit_once():
    def body(_rank):
        model, optimizer = shard()
        memory, acquired = optimizer._state.memory, []

        def acquire(index, size, real=memory.acquire):
            acquired.append(index)
            return real(index, size)

        memory.acquire = acquire
        assert_same_weights(model, build(), tolerance=0)
        assert len(acquired) == len(set(acquired)) == 4

    run_ranks(2, body)


def test_loaded_weights_reach_the_master_copy_and_the_buffers(tmp_path):
    def body(rank):
        weights = build(with_buffer, seed=1).state_dict()
        if rank == 0:
            save_file(weights, tmp_path / "other.safetensors")
        for stage in STAGES:
            for source in (
                weights if rank == 0 else None,
                tmp_path / "other.safetensors",
                tmp_path,
            ):
                model, optimizer = shard(with_buffer, standstill, stage=stage, dtype=torch.bfloat16)
                swt.load_weights(model, source)
                sharded_step(model, optimizer, squares, 0)
                assert_same_weights(model, build(with_buffer, seed=1).bfloat16(), tolerance=0)

    run_ranks(3, body)


def test_weights_and_checkpoints_move_between_wrapped_and_plain_models(tmp_path):
    def plain():
        net = with_buffer()
        net.blocks[0].register_buffer("noise", torch.randn(3))
        return net

    def wrapped():
        net = plain()
        net.blocks[0] = checkpoint_wrapper(net.blocks[0])
        net.blocks[1] = torch.compile(net.blocks[1], backend="eager")
        return torch.compile(net, backend="eager")

    def body(_rank):
        (model, optimizer), (other, other_optimizer) = shard(wrapped), shard(plain)
        for seed, make in enumerate((plain, wrapped), 1):
            swt.load_weights(model, build(make, seed).state_dict())
            swt.save(tmp_path, model, optimizer)
            swt.load(tmp_path, other, other_optimizer)
            assert_same_weights(other, build(plain, seed), tolerance=0)

    run_ranks(2, body)


def test_weights_that_do_not_fit_are_refused_on_every_rank_before_any_change(tmp_path):
    (tmp_path / "cut.safetensors").write_bytes(b"\x40\0\0\0\0\0\0\0{")
    for name, index in [("broken", "{"), ("outside", json.dumps({"weight_map": {"a": "../x"}}))]:
        (tmp_path / name).mkdir()
        (tmp_path / name / "model.safetensors.index.json").write_text(index)

    def body(_rank):
        model, _ = shard()
        other = build(seed=1).state_dict()
        for source, message in [
            (other | {"last.bias": torch.zeros(2)}, r"'last.bias' has the shape \(2,\)"),
            (other | {"spare": torch.zeros(2)}, "model lacks: 'spare'"),
            ({k: v for k, v in other.items() if k != "last.bias"}, "lacks 'last.bias'"),
            ({"a": torch.zeros(1)}, "none of the model's names"),
            (tmp_path / "absent", "there is no file"),
            (tmp_path / "cut.safetensors", "cut.safetensors is not a whole"),
            (tmp_path / "broken", "is not JSON"),
            (tmp_path / "outside", "not a file in its folder"),
            (3, "a state dict or a path"),
        ]:
            with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
                swt.load_weights(model, source)
        assert_same_weights(model, build(), tolerance=0)

    run_ranks(2, body)


def test_a_meta_model_is_filled_from_a_file_or_from_rank_0(tmp_path):
    path = tmp_path / "model.safetensors"

    def body(rank):
        if rank == 0:
            save_file(build(with_buffer).state_dict(), path)
        for stage in STAGES:
            for weights in (path, None):
                with torch.device("meta"):
                    model = with_buffer()
                if weights is None and rank == 0:
                    model = build(with_buffer)
                options = {"stage": stage, "weights": weights, "device": DEVICE, **RELEASING}
                model, optimizer = swt.shard(model, sgd(model), **options)
                reference = build(with_buffer)
                reference_step(reference, sgd(reference), squares, 0)
                sharded_step(model, optimizer, squares, 0)
                assert_same_weights(model, reference)

    run_ranks(3, body)


def test_a_meta_tensor_that_nothing_fills_is_named():
    def body(_rank):
        weights = build().state_dict()
        with torch.device("meta"):
            unsaved, deeper = Net(), Net(depth=4)
            unsaved.blocks[1].register_buffer("table", torch.ones(2), persistent=False)
        with pytest.raises(ValueError, match=r"'blocks\.1\.table'"):
            swt.shard(unsaved, weights=weights, device=DEVICE)
        with pytest.raises(ValueError, match=r"lacks 'blocks\.3\.norm\.weight'"):
            swt.shard(deeper, weights=weights, device=DEVICE)

    run_ranks(2, body)


def test_tensors_that_the_weights_lack_are_listed_on_every_rank():
    def body(_rank):
        weights = {
            name: value for name, value in build().state_dict().items() if "last" not in name
        }
        with pytest.warns(UserWarning, match="lacks tensors.*: 'last.weight', 'last.bias'$"):
            model, _ = swt.shard(build(seed=1), weights=weights)
        assert_same_weights(model, build(seed=1).state_dict() | weights, tolerance=0)

    run_ranks(2, body)


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.int8, torch.int32])
def test_quantized_weights_are_refused_instead_of_losing_their_scales(tmp_path, dtype):
    def body(rank):
        weights = build().state_dict()
        weights["last.weight"] = (weights["last.weight"] * 100).to(dtype)
        quantized = weights | {"last.weight_scale": torch.tensor(0.01)}
        if rank == 0:
            save_file(quantized, tmp_path / "model.safetensors")
        for source in (quantized, tmp_path):
            with pytest.raises(ValueError, match=r"'last\.weight' .* quantized.*weight_scale"):
                swt.shard(build(), weights=source)
        model, _ = swt.shard(build(), weights=weights)
        assert_same_weights(model, {name: t.float() for name, t in weights.items()}, tolerance=0)

    run_ranks(2, body)


def test_frozen_parameters_of_one_byte_are_sharded_saved_and_loaded(tmp_path):
    dtypes = [torch.uint8, torch.int8, torch.bool, torch.float8_e4m3fn, torch.float8_e5m2]

    class Quantized(Block):
        def __init__(self, width):
            super().__init__(width)
            values = [torch.randint(-3, 4, (3, width)).to(dtype) for dtype in dtypes]
            self.tables = nn.ParameterList(nn.Parameter(value, False) for value in values)

        def forward(self, x):
            return super().forward(x) + sum(table.float()[1] for table in self.tables) / 256

    def as_floats(weights):
        return {name: (t.dtype, t.float().tolist()) for name, t in weights.items() if "tab" in name}

    def body(rank):
        for stage in STAGES:
            reference, model = build(make), build(make)
            model, optimizer = swt.shard(model, sgd(model), stage=stage, **RELEASING)
            reference_step(reference, sgd(reference), squares, 0)
            sharded_step(model, optimizer, squares, 0)
            swt.save(tmp_path, model)
            other, _ = swt.shard(build(make, seed=1 + rank), **RELEASING)
            swt.load(tmp_path, other)
            assert as_floats(swt.full_state_dict(other)) == as_floats(reference.state_dict())
            torch.testing.assert_close(other(batch(1)), reference(batch(1)))

    make = partial(Net, Quantized)
    run_ranks(3, body)


def test_a_tensor_larger_than_the_transfer_buffer_arrives_whole():
    def make():
        return nn.Linear(1051, 2053)

    def body(rank):
        model, _ = swt.shard(build(make, seed=rank))
        assert_same_weights(model, build(make), tolerance=0)

    run_ranks(2, body)
