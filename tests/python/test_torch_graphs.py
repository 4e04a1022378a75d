"""Backward finds each unit again, whatever the shape of the autograd graph."""

import dataclasses
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint, set_checkpoint_early_stop

from unsharded import (
    WIDTH,
    Block,
    Net,
    batch,
    compare,
    every_world,
    penalized,
    penalties,
    ranks,
    run,
    squares,
)


def spilled(optimizer):
    return optimizer.stats()["spilled_units"]


def checkpointed(reentrant):
    save = partial(checkpoint, use_reentrant=reentrant)

    def each_block(net, x):
        for block in net.blocks:
            x = save(block, x)
        return net.last(x)

    def one_block_three_times(net, x):
        for _ in range(3):
            x = save(net.blocks[1], x)
        return x

    def several_blocks_and_the_head(net, x):
        return save(lambda x: net.last(net.blocks[2](net.blocks[1](x))) * x, net.blocks[0](x))

    def nested(net, x):
        return save(lambda x: net.blocks[2](save(net.blocks[1], net.blocks[0](x))), x)

    return each_block, one_block_three_times, several_blocks_and_the_head, nested


@every_world
@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(world_size, reentrant):
    def whole_model(model, rank, step):
        x = batch(rank, step).requires_grad_()
        return checkpoint(model, x, use_reentrant=reentrant).square().mean()

    def body():
        for forward in checkpointed(reentrant):
            _, optimizer = compare(partial(Net, run=forward))
            assert spilled(optimizer) == 0, forward.__name__
        compare(loss=whole_model)
        compare(partial(Net, run=checkpointed(reentrant)[0]), units=[Block, nn.Linear])

    run(world_size, body)


def two_forwards(model, rank, step):
    return (model(batch(rank, step)) * model(batch(step, rank, 1))).mean()


def a_forward_that_is_dropped(model, rank, step):
    model(batch(7))
    return squares(model, rank, step)


def two_backwards_of_one_graph(model, rank, step):
    y = model(batch(rank, step))
    # The reference divides only the returned loss by the number of ranks.
    (y.mean() / (1 if hasattr(model, "no_sync") else ranks()[1])).backward(retain_graph=True)
    return y.square().mean()


def modules_called_from_outside(model, rank, step):
    x = model.blocks[2](model.blocks[0](model.first(batch(rank, step))))
    return model.last(x).square().mean()


def a_gradient_penalty(model, rank, step):
    x = batch(rank, step).requires_grad_()
    y = model(x)
    (slope,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    return y.square().mean() + 0.1 * slope.square().mean()


@every_world
def test_loops_that_are_not_one_forward_and_one_backward(world_size):
    def forces(net, x):
        energy = net.blocks[1](net.blocks[0](x)).square().mean()
        return net.blocks[2](torch.autograd.grad(energy, x, create_graph=True)[0])

    def body():
        compare(loss=two_forwards)
        compare(loss=a_forward_that_is_dropped)
        compare(loss=two_backwards_of_one_graph)
        compare(loss=modules_called_from_outside)
        compare(loss=a_gradient_penalty)
        compare(partial(Net, run=forces))

    run(world_size, body)


@every_world
def test_below_stage_3_ranks_may_skip_units_and_read_weights_anywhere(world_size):
    def loss(model, rank, step):
        x = model.first(batch(rank, step))
        for index in [[0, 1, 2], [2, 0], [1, 1]][(rank + step) % 3]:
            x = model.blocks[index](x)
        return x.square().mean() + sum(p.square().sum() for p in model.blocks[2].parameters()) / 9

    run(world_size, compare, loss=loss, stages=[1, 2])


# A program is a block's number, or a way to run a list of programs.
programs = st.recursive(
    st.integers(0, 3),
    lambda inner: st.tuples(
        st.sampled_from(["chain", "branches", "reentrant", "recomputed", "no_grad"]),
        st.lists(inner, min_size=1, max_size=3),
    ),
    max_leaves=6,
)


def interpret(program, net, x):
    if isinstance(program, int):
        return net.blocks[program](x)
    way, parts = program
    if way == "branches":
        return sum(interpret(part, net, x) for part in parts) / len(parts)
    if way == "chain":
        for part in parts:
            x = interpret(part, net, x)
        return x
    chain = partial(interpret, ("chain", parts), net)
    if way == "no_grad":
        with torch.no_grad():
            gate = chain(x).sigmoid()
        return x * gate
    return checkpoint(chain, x, use_reentrant=way == "reentrant")


@settings(max_examples=20)
@given(
    program=st.lists(programs, min_size=1, max_size=3),
    frozen=st.sets(st.integers(0, 3)),
    units=st.sampled_from([None, [Block, nn.Linear], [nn.LayerNorm]]),
    prefetch_bytes=st.sampled_from([0, None, 1 << 20]),
    loss=st.sampled_from([squares, two_forwards]),
)
def test_any_arrangement_of_blocks_trains_as_unsharded(program, frozen, loss, **options):
    def make():
        net = Net(depth=4, run=partial(interpret, ("chain", program)))
        for index in frozen:
            net.blocks[index].requires_grad_(False)
        return net

    run(2, compare, make, loss, passes=(1, 2), stages=[2, 3], **options)


@dataclasses.dataclass
class Output:
    value: torch.Tensor
    note: str = ""


class Opaque(torch.autograd.Function):
    """Uses a weight where no guard sees it, so that only the unit's output leads back to it."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight.T, x.T @ gradient


@every_world
def test_outputs_may_be_in_any_container(world_size):
    boxes = [
        (lambda y: {"a": [None, (y,)]}, lambda box: box["a"][1][0]),
        (Output, lambda box: box.value),
        (lambda y: SimpleNamespace(y=y), lambda box: box.y),
    ]

    def check(pack, unpack):
        class Boxed(nn.Module):
            def __init__(self, width):
                super().__init__()
                self.weight = nn.Parameter(torch.randn(width, width) / 2)

            def forward(self, box):
                return pack(Opaque.apply(unpack(box), self.weight))

        def forward(net, x):
            return net.blocks[2](box=net.blocks[1](net.blocks[0](pack(x))))

        def loss(model, rank, step):
            return unpack(model(batch(rank, step))).square().mean()

        compare(partial(Net, Boxed, run=forward), loss)

    run(world_size, lambda: [check(*box) for box in boxes])


@every_world
def test_units_may_edit_inputs_stash_losses_and_return_weights(world_size):
    class InPlace(Block):
        def forward(self, x):
            # The result is a view, which the next block changes in place.
            return self.down(self.up(x.relu_().reshape(2, 2, WIDTH)))

    class Stashing(Block):
        def forward(self, x):
            y = super().forward(x)
            self.penalty = (self.up.weight.t() @ self.up.weight).square().mean()
            return y

    class Table(Block):
        def forward(self, x):
            return self.up.weight[:4], x

    def tables(net, x):
        for block in net.blocks:
            table, x = block(x)
            x = x * table + x
        return x

    def body():
        compare(partial(Net, InPlace))
        compare(partial(Net, Stashing), penalized)
        compare(partial(Net, Table, run=tables))

    run(world_size, body)


@every_world
def test_stock_layers(world_size):
    class Recurrent(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.cell = nn.GRUCell(width, width)
            self.convolution = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 3, padding=1))

        def forward(self, x):
            return self.convolution(self.cell(x, self.cell(x)))

    def encoder():
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 8, dropout=0.0, batch_first=True)
        return nn.Sequential(nn.TransformerEncoder(layer, 2), nn.Linear(WIDTH, 2))

    run(world_size, lambda: [compare(partial(Net, Recurrent)), compare(encoder)])


def test_a_recomputed_unit_is_not_entered_for_an_input_that_it_hands_back():
    class Passing(Block):
        def forward(self, x, older):
            return super().forward(x), older

    def forward(net, x):
        older = x.exp()
        with set_checkpoint_early_stop(False):
            for block in net.blocks:
                x, older = checkpoint(block, x, older, use_reentrant=False)
        return x * older

    def body():
        _, optimizer = compare(partial(Net, Passing, run=forward), stages=[3], prefetch_bytes=0)
        # A step gathers the root and three blocks twice at most, and reading the weights once more.
        assert optimizer.stats()["gathers"] <= 4 * (3 * 2 + 1)

    run(2, body)


def test_backward_finds_a_custom_function_whose_result_a_unit_does_not_return():
    class Stashing(Block):
        def forward(self, x):
            y = super().forward(x)
            self.penalty = Opaque.apply(y, self.down.weight).square().mean()
            return y

    run(2, compare, partial(Net, Stashing), penalties)
