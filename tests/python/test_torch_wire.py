"""How gradients get to the library, and what travels from there."""

from functools import partial

import pytest
import torch
from torch import nn

import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from unsharded import (
    STAGES,
    WIDTH,
    Block,
    Net,
    adamw,
    assert_same_weights,
    batch,
    build,
    ranks,
    sgd,
    shard,
    sharded_step,
    squares,
    tokens,
)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(37, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, 37, bias=False)
        self.head.weight = self.embed.weight

    def forward(self, x):
        return self.head(self.blocks(self.embed(x)))


def tied_loss(model, rank, step):
    return model(tokens(rank, step)).float().square().mean()


def spill(optimizer):
    stats = optimizer.stats()
    return stats["spill_bytes"], stats["spilled_units"]


@pytest.mark.parametrize(("dtype", "world_size"), [(torch.bfloat16, 3), (torch.float16, 2)])
def test_16_bit_gradients_take_half_the_bytes_and_give_the_same_bits(dtype, world_size):
    def train(make, loss, stage, passes, **options):
        model, optimizer = shard(make, adamw, stage=stage, dtype=dtype, loss_scale=4, **options)
        for step in range(2):
            for index in range(passes):
                optimizer.scale(loss(model, ranks()[0], step + 100 * index)).backward()
                assert spill(optimizer) == (0, 0)
            optimizer.step()
            assert not optimizer.step_skipped
        sent = optimizer.stats()["gradient_bytes_sent"]
        return sent, optimizer.grad_norm, swt.full_state_dict(model)

    def body(_rank):
        for make, loss in ((Net, squares), (Tied, tied_loss)):
            for stage in STAGES:
                for passes in (1, 3):
                    sent, *lean = train(make, loss, stage, passes)
                    sent_wide, *wide = train(make, loss, stage, passes, reduce_dtype=torch.float32)
                    # Stage 1 adds its passes up in fp32, and sends that sum once.
                    assert sent_wide == (sent if stage == 1 and passes > 1 else 2 * sent) > 0
                    tolerance = 0 if DEVICE == "cpu" else 2e-2
                    torch.testing.assert_close(lean, wide, rtol=tolerance, atol=tolerance)

    run_ranks(world_size, body)


# A number is a micro-batch's forward the first time, and its backward the second.
ORDERS = ["01021323", "0101", "0110"]


def in_order(order, model, rank, after_backward=lambda: None):
    losses = {}
    for micro in map(int, order):
        if micro in losses:
            losses.pop(micro).backward()
            after_backward()
        else:
            losses[micro] = squares(model, rank, micro)


def test_pipeline_orders_spill_nothing_and_send_each_pass_once():
    make = partial(Net, depth=8)

    def check(optimizer):
        assert spill(optimizer) == (0, 0)

    def body(rank):
        for stage in (2, 3):
            model, optimizer = shard(make, stage=stage)
            sharded_step(model, optimizer, squares, 0)
            one_pass = optimizer.stats()["gradient_bytes_sent"]

            model, optimizer = shard(make, stage=stage)
            for step in (1, 2):
                (squares(model, rank, 0) + squares(model, rank, 1)).backward()
                optimizer.step()
                assert optimizer.stats()["gradient_bytes_sent"] == step * one_pass

            for order in ORDERS:
                model, optimizer = shard(make, stage=stage)
                reference = build(make)
                plain = sgd(reference)
                for step in (1, 2):
                    in_order(order, model, rank, partial(check, optimizer))
                    optimizer.step()
                    sent = optimizer.stats()["gradient_bytes_sent"]
                    assert sent == step * one_pass * len(order) // 2
                    losses = (squares(reference, r, int(m)) for r in (0, 1) for m in set(order))
                    (sum(losses) / 2).backward()
                    plain.step()
                    plain.zero_grad()
                assert_same_weights(model, reference)

    run_ranks(2, body)


def test_a_units_gradients_go_in_one_call_unless_they_are_large():
    def body(_rank):
        for limit, expected in ((1 << 20, 4), (0, 22)):
            model, optimizer = shard()
            state, calls = optimizer._state, []
            state.backend.waiting_bytes = limit
            reducer = state.library.reducer
            reducer._add_gradients_at = partial(counted, calls, reducer._add_gradients_at)
            sharded_step(model, optimizer, squares, 0)
            assert sum(calls) == 22 and len(calls) == expected

    def counted(calls, add, tensors, *rest):
        calls.append(len(tensors))
        add(tensors, *rest)

    run_ranks(1, body)


class Doubling(torch.autograd.Function):
    """Its backward reuses the memory of the gradient that it is given, as fused kernels do."""

    @staticmethod
    def forward(_context, x):
        return x * 2

    @staticmethod
    def backward(_context, gradient):
        return gradient.mul_(2)


class Positioned(Block):
    double = staticmethod(lambda x: x * 2)

    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.positions = nn.Parameter(torch.zeros(batch(0).numel()))

    def forward(self, x):
        return super().forward(self.double(x) + self.positions.view(x.shape))


def test_a_gradient_that_is_a_view_of_an_activations_is_taken_before_backward_overwrites_it():
    def body(_rank):
        reference = build(partial(Net, Positioned))
        squares(reference, 0, 0).backward()
        Positioned.double = staticmethod(Doubling.apply)
        model, optimizer = shard(partial(Net, Positioned))
        sharded_step(model, optimizer, squares, 0)
        norm = nn.utils.clip_grad_norm_(reference.parameters(), 1e9)
        assert optimizer.grad_norm == pytest.approx(float(norm), rel=1e-5)

    run_ranks(1, body)
