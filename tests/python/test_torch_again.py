"""A model that is sharded a second time."""

import gc
import weakref
from functools import partial

import pytest
import torch
from torch import nn

import shardwire.torch as swt
from shardwire.torch._state import state_of
from unsharded import (
    RELEASING,
    Net,
    assert_same_weights,
    assert_trains_like,
    build,
    every_world,
    reference_step,
    run,
    sgd,
    shard,
    sharded_step,
    squares,
)


class Tied(Net):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(6, 6)
        self.last.weight = self.table.weight

    def forward(self, x):
        return super().forward(x + self.table(x.argmax(-1)))

    def generate(self, x):
        return self(x)


@every_world
def test_it_keeps_its_weights_through_any_stages_and_optimizers(world_size):
    def body():
        reference = build(Tied)
        model, former = shard(Tied, optimizer=None)
        for stage, units in [(3, None), (2, None), (3, nn.Linear), (1, None), (3, None)]:
            with torch.no_grad():
                x = torch.ones(1, 6, device=reference.first.weight.device)
                torch.testing.assert_close(model.generate(x), reference.generate(x))
            library = state_of(model).library
            memory = weakref.ref(library._resource)
            model, optimizer = swt.shard(model, sgd(model), stage=stage, units=units, **RELEASING)
            assert library.closed and memory() is None
            if former is not None:
                for call in (former.step, former.zero_grad, former.state_dict):
                    with pytest.raises(
                        RuntimeError, match="ended when its model was sharded again"
                    ):
                        call()
            former = optimizer
            gc.collect()
            with model.no_sync():
                squares(model, 0, 0).backward()
            model.zero_grad()
            assert_trains_like(reference, model, optimizer)
        state = weakref.ref(state_of(model))
        del model, optimizer, former, call
        gc.collect()
        assert state() is None

    run(world_size, body)


def test_it_takes_new_modules_and_another_type():
    def body():
        def around(inner):
            return build(partial(nn.Sequential, inner, build(partial(nn.Linear, 6, 2), 1)))

        reference, model = around(build()), around(shard()[0])
        assert_trains_like(reference, *swt.shard(model, sgd(model), **RELEASING))
        expected = {key: value.bfloat16() for key, value in swt.full_state_dict(model).items()}
        swt.shard(model, dtype=torch.bfloat16, **RELEASING)
        assert_same_weights(model, expected, 0)

    run(2, body)


def test_it_takes_a_head_that_has_replaced_another():
    def body():
        reference, (model, _) = build(), shard()
        old, expected = model.last, reference.last
        for each in (reference, model):
            each.last = build(partial(nn.Linear, 6, 2), 1)
        assert_trains_like(reference, *swt.shard(model, sgd(model), **RELEASING))
        torch.testing.assert_close(old.state_dict(), expected.state_dict(), rtol=0, atol=0)

    run(2, body)


def test_a_refusal_leaves_it_as_it_was():
    def body():
        model, optimizer = shard()
        with pytest.raises(ValueError, match="in a larger model"):
            swt.shard(model.blocks)
        with swt.gathered(model), pytest.raises(ValueError, match="while gathered"):
            swt.shard(model)
        with pytest.raises(NotImplementedError, match="LBFGS"):
            swt.shard(model, torch.optim.LBFGS(model.parameters()))
        assert_trains_like(build(), model, optimizer)

    run(2, body)


@pytest.mark.parametrize("kind", ["Adagrad", "RMSprop"])
def test_a_released_model_takes_an_optimizer_that_is_not_fused(kind):
    def optimizer(model):
        return getattr(torch.optim, kind)(model.parameters(), lr=0.01)

    def body():
        reference = build()
        model, _ = shard(optimizer=None)
        model, sharded = swt.shard(model, optimizer(model), **RELEASING)
        reference_step(reference, optimizer(reference), squares, 0)
        sharded_step(model, sharded, squares, 0)
        assert_same_weights(model, reference)

    run(2, body)
