"""Tensors that share a parameter's memory, and parameters that are given other memory."""

import gc
import threading
import weakref
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from unsharded import (
    WIDTH,
    Block,
    Net,
    assert_trains_like,
    at_each_stage,
    batch,
    build,
    compare,
    run,
    sgd,
    shard,
    sharded_step,
    squares,
)


class Swapping(Net):
    def swap_in(self, alias):
        self.backup = [alias(p) for p in self.parameters()]
        for p in self.parameters():
            p.data = torch.zeros_like(p)

    def swap_out(self):
        for p, old in zip(self.parameters(), self.backup, strict=True):
            p.data = old.view(p.shape)


@pytest.mark.parametrize("alias", [lambda p: p.data, lambda p: p.data.view(-1)])
def test_a_backup_keeps_its_values_while_other_weights_are_swapped_in_and_saved(tmp_path, alias):
    def body(_rank, stage):
        model, optimizer = shard(lambda: Swapping(depth=2), stage=stage)
        model.swap_in(alias)
        swt.save(tmp_path, model)
        assert not any(weight.any() for weight in swt.full_state_dict(model).values())
        model.swap_out()
        assert_trains_like(build(lambda: Net(depth=2)), model, optimizer)

    at_each_stage(body)


class FakeQuantized(Block):
    def forward(self, x):
        old = self.up.weight.data
        self.up.weight.data = (old * 4).round() / 4
        result = super().forward(x)
        self.up.weight.data = old
        return result


class Clamping(Block):
    def forward(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        return super().forward(x)


class Normalizing(Block):
    def __init__(self, width):
        super().__init__(width)
        self.mean = nn.Parameter(torch.zeros(width), requires_grad=False)
        self.variance = nn.Parameter(torch.ones(width), requires_grad=False)

    def forward(self, x):
        x = F.batch_norm(x, self.mean, self.variance, training=True)
        return super().forward(x)


@pytest.mark.parametrize("block", [FakeQuantized, Clamping, Normalizing])
def test_edits_in_forward_that_pytorch_does_not_count_give_plain_weights(block):
    def twice(model, rank, step):
        return squares(model, rank, step) + squares(model, rank, step + 50)

    run(1, compare, lambda: Net(block), twice)


def test_an_edit_in_forward_that_changes_nothing_may_be_made_by_one_rank_alone():
    def clamp(layer, _inputs):
        with torch.no_grad():
            layer.weight.clamp_(-9, 9)

    def body(rank, stage):
        model, optimizer = shard(stage=stage)
        if rank == 1:
            model.blocks[1].up.register_forward_pre_hook(clamp)
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


def test_two_parameters_may_exchange_their_memory_but_not_share_it():
    def exchange(model):
        a, b = model.first.weight, model.last.weight
        a.data, b.data = b.data, a.data

    def body(_rank, stage):
        reference = build()
        model, optimizer = shard(stage=stage)
        exchange(reference)
        with swt.gathered(model, write=True):
            exchange(model)
        assert_trains_like(reference, model, optimizer)
        refusal = pytest.raises(RuntimeError, match=r"was given the memory of 'first\.weight'")
        with refusal, swt.gathered(model, write=True):
            model.last.weight.data = model.first.weight.data

    at_each_stage(body)


@host_only
def test_training_goes_on_after_a_state_dict_was_sent_to_another_process():
    def body(_rank, stage):
        model, optimizer = shard(stage=stage)
        with swt.gathered(model):
            weights = model.state_dict()
            ForkingPickler.dumps(weights)
            assert all(weight.is_shared() for weight in weights.values())
            with pytest.raises(RuntimeError, match="can't move to shared memory"):
                model.share_memory()
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body)


def test_a_parameter_can_t_be_swapped_with_another_tensor():
    def body(_rank, stage):
        model, optimizer = shard(stage=stage)
        with swt.gathered(model), pytest.raises(RuntimeError, match="Cannot swap"):
            torch.utils.swap_tensors(model.last.bias, nn.Parameter(batch(0, shape=WIDTH)))
        assert_trains_like(build(), model, optimizer)

    at_each_stage(body, world_size=1)


def test_a_buffer_in_a_parameter_s_memory_is_refused():
    model = build()
    model.register_buffer("alias", model.last.weight.detach())
    with pytest.raises(NotImplementedError, match=r"'alias' lies in the memory of 'last\.weight'"):
        swt.shard(model, sgd(model))


LATE_EDITS = [
    lambda bias: bias.zero_(),
    lambda bias: bias.data.neg_(),
    lambda bias: bias.data.copy_(bias.flip(0)),
    *([lambda bias: bias.numpy().fill(0)] if DEVICE == "cpu" else []),
]


@pytest.mark.parametrize("edit", LATE_EDITS)
def test_an_edit_through_an_alias_that_outlived_its_gather_is_refused(tmp_path, edit):
    def body(rank):
        def edit_in_a_later_gather():
            with swt.gathered(model, write=True):
                edit(kept.pop("blocks.1.up.bias"))
            optimizer.step()

        model, optimizer = shard()
        kept = {}
        for call in (
            lambda: (edit(kept["blocks.1.up.bias"]), squares(model, rank, 0)),
            lambda: (edit(kept["blocks.1.up.bias"]), kept.clear(), swt.save(tmp_path, model)),
            edit_in_a_later_gather,
        ):
            with swt.gathered(model):
                kept.update(model.state_dict())
            with pytest.raises(RuntimeError, match=r"'blocks\.1\.up\.bias' was edited after"):
                call()
        assert_trains_like(build(), model, optimizer)

    run_ranks(2, body)


def test_a_loop_that_keeps_one_unit_s_state_dict_at_a_time_does_not_collect_the_model():
    def body(_rank):
        gc.disable()
        model, _ = shard(lambda: Net(depth=30))
        storages = []
        for block in model.blocks:
            with swt.gathered(block):
                weights = block.state_dict()
            storages.append(weakref.ref(weights["up.weight"].untyped_storage()))
            assert sum(storage() is not None for storage in storages) <= 4

    run_ranks(1, body)


def test_a_read_from_another_thread_is_refused_and_leaves_the_pass_alone():
    def body(_rank):
        reference = build()
        model, optimizer = shard()
        errors = []

        def read():
            try:
                model.blocks[2].up.weight.norm()
            except RuntimeError as error:
                errors.append(str(error))

        def read_on_a_thread(*_):
            thread = threading.Thread(target=read)
            thread.start()
            thread.join(30)

        model.blocks[0].up.register_forward_hook(read_on_a_thread)
        assert_trains_like(reference, model, optimizer)
        assert errors and all("is released" in error for error in errors)

    run_ranks(1, body)


class Caching(Block):
    row = None

    def forward(self, x):
        if self.row is None:
            self.row = self.up.weight.detach()[0]
        return super().forward(x) * self.row


def test_a_view_that_a_module_cached_inside_a_gather_is_refused_once_it_is_outdated():
    def body(rank):
        model, optimizer = shard(lambda: Net(Caching))
        with swt.gathered(model), torch.no_grad():
            squares(model, rank, 0)
        sharded_step(model, optimizer, squares, 0)
        with pytest.raises(RuntimeError, match=r"'blocks\.0\.row' is a view of 'blocks\.0\.up"):
            sharded_step(model, optimizer, squares, 1)

    run_ranks(2, body)
