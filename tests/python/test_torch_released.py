"""A weight whose memory comes and goes gives an error or the right value."""

import contextlib
import copy
import gc
import warnings
from functools import partial

import pytest
import torch

import shardwire.torch as swt
from ranks import run_ranks
from unsharded import (
    WIDTH,
    Block,
    Net,
    assert_same_weights,
    assert_trains_like,
    at_each_stage,
    build,
    compare,
    shard,
    sharded_step,
    squares,
)


def test_a_released_weight_gives_an_error_and_never_garbage():
    def body(rank):
        model, optimizer = shard()
        expected = build().blocks[0].up.weight
        weight, kept = model.blocks[0].up.weight, {}

        def keep(block, _inputs, _output):
            w = block.up.weight
            kept.update(copy=w.clone(), views=[w.detach(), w.data, w.T[1], w.chunk(2)[0]])
            kept.update(array=w.detach().cpu().numpy())

        model.blocks[0].register_forward_hook(keep)
        spy = model.blocks[2].register_forward_hook(lambda *_: weight.sum())
        with pytest.raises(RuntimeError, match=r"'blocks\.0\.up\.weight' is released"):
            squares(model, rank, 0)
        spy.remove()
        for tensor in (weight, weight.data, *kept["views"]):
            for read in (torch.sum, copy.deepcopy, lambda t: t.tolist(), lambda t: torch.cat([t])):
                with pytest.raises(RuntimeError, match="gathered"):
                    read(tensor)
            assert "released" in repr(tensor)
        with pytest.raises(RuntimeError, match="full_state_dict"):
            model.state_dict()
        assert torch.equal(kept["copy"], expected)
        assert (kept["array"] == expected.detach().cpu().numpy()).all()
        assert torch.zeros_like(weight).shape == expected.shape == weight.data.size()
        assert weight.type() == expected.type()  # Printing a ParameterDict asks for it.
        assert_trains_like(build(), model, optimizer)

    run_ranks(2, body)


def test_calls_that_no_guard_sees_find_no_numbers_in_a_released_weight_or_its_views():
    def body(rank):
        model, _ = shard()
        weight, views = model.blocks[0].up.weight, []
        model.blocks[0].register_forward_hook(lambda *_: views.extend([weight.T, weight.data[2:]]))
        squares(model, rank, 0)
        warnings.simplefilter("ignore")
        for tensor in (weight, *views):
            for read in (torch.tensor, torch.as_tensor, torch.asarray):
                if hasattr(torch._C, "_set_storage_data_ptr_access_error_msg"):
                    with pytest.raises(RuntimeError, match="released"):
                        read(tensor, dtype=torch.float64)
                else:
                    assert read(tensor, dtype=torch.float64).isnan().all()

    run_ranks(2, body)


def test_a_view_that_a_module_keeps_follows_its_weight():
    class Caching(Block):
        def forward(self, x):
            if "rows" not in vars(self):
                self.rows = self.up.weight.detach()[3:7]
            return super().forward(x) * self.rows + x @ self.down.weight[:, :WIDTH].T

    def loss(model, rank, step):
        with swt.gathered(model) if hasattr(model, "no_sync") else contextlib.nullcontext():
            pass
        return squares(model, rank, step)

    run_ranks(2, lambda _: compare(partial(Net, Caching), loss, stages=[3]) and None)


@pytest.mark.parametrize("before_forward", [True, False])
def test_a_penalty_computed_in_gathered_is_differentiated_after_it(before_forward):
    def penalty(model):
        with swt.gathered(model) if hasattr(model, "no_sync") else contextlib.nullcontext():
            return sum(p.square().sum() for p in model.parameters()) / 50

    def loss(model, rank, step):
        if before_forward:
            return penalty(model) + squares(model, rank, step)
        return squares(model, rank, step) + penalty(model)

    def body(rank):
        model, optimizer = compare(loss=loss, stages=[3])
        sharded_step(model, optimizer, squares, 0)
        assert all(member.saved is None for member in optimizer._state.members)

    run_ranks(2, body)


def test_a_parameter_that_is_given_other_memory_still_trains():
    def move(block, _inputs):
        with torch.no_grad():  # As an LSTM's flatten_parameters() does on a GPU.
            block.up.weight.set_(block.up.weight.clone())
            block.up.bias.set_(block.up.bias * 0.5)

    def make():
        net = Net()
        net.blocks[1].register_forward_pre_hook(move)
        return net

    run_ranks(1, lambda _: compare(make) and None)


def test_parameters_that_outlive_their_model_raise_or_keep_their_values():
    def fail_in_backward(_module, _inputs, output):
        output.register_hook(lambda _: 1 / 0)

    def body(rank, stage):
        gc.freeze()  # Only what the test makes needs collecting.
        model, optimizer = shard(stage=stage)
        weight = model.blocks[1].up.weight
        model.blocks[1].up.register_forward_hook(fail_in_backward)
        loss = squares(model, rank, 0)
        with pytest.raises(ZeroDivisionError):
            squares(model, rank, 0).backward()
        del model, optimizer
        gc.collect()
        with pytest.raises(RuntimeError, match="no longer exists"):
            loss.backward()
        if stage == 3:
            with pytest.raises(RuntimeError, match="released"):
                weight.sum()
        else:
            assert torch.equal(weight, build().blocks[1].up.weight)

    at_each_stage(body)


def test_backward_through_weights_that_a_step_has_changed_is_refused():
    def body(rank, stage):
        model, optimizer = shard(stage=stage)
        stale = squares(model, rank, 0)
        sharded_step(model, optimizer, squares, 1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            stale.backward()

    at_each_stage(body)


def test_edits_in_place_reach_the_master_weights():
    def clamp(block, _inputs):
        block.up.weight.data.clamp_(-0.125, 0.125)

    def body(_rank, stage):
        standstill = lambda model: torch.optim.SGD(model.parameters(), lr=0.0)  # noqa: E731
        model, optimizer = shard(optimizer=standstill, stage=stage, dtype=torch.bfloat16)
        expected = build().bfloat16()
        if stage < 3:
            expected = build(seed=1).bfloat16()
            model.load_state_dict(expected.state_dict())
        clamp(expected.blocks[1], ())
        model.blocks[1].register_forward_pre_hook(clamp)
        sharded_step(model, optimizer, squares, 0)
        assert_same_weights(model, expected, tolerance=0)

    at_each_stage(body)
