"""At stage 3, code outside a unit may read its weights where all ranks run that code alike."""

import contextlib
import os
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwire.torch as swt
from ranks import run_ranks
from unsharded import (
    Net,
    assert_same_weights,
    assert_trains_like,
    batch,
    build,
    compare,
    every_world,
    ranks,
    run,
    shard,
    squares,
)


def whole(model):
    return swt.gathered(model) if hasattr(model, "no_sync") else contextlib.nullcontext()


class FusedHead(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        return gradient @ weight, gradient.T @ x


def blocks_only(net, x):
    for block in net.blocks:
        x = block(x)
    return x


@every_world
@pytest.mark.parametrize("context", [whole, contextlib.nullcontext])
def test_a_custom_function_may_save_the_weight_of_a_head_that_is_never_called(world_size, context):
    def loss(model, rank, step):
        hidden = model(batch(rank, step))
        with context(model):
            return FusedHead.apply(hidden, model.last.weight).square().mean()

    run(world_size, compare, partial(Net, run=blocks_only), loss)


class TwoWays(Net):
    """As CLIP has get_text_features(), and Lightning's modules have training_step()."""

    def loss(self, x):
        self.last.bias.data.clamp_(-0.1, 0.1)
        x = blocks_only(self, x @ self.first.weight.T) * self.last.bias
        return (x @ self.last.weight).square().mean()


@every_world
def test_a_method_other_than_forward_may_read_and_edit_the_weights_of_the_root(world_size):
    run(world_size, compare, TwoWays, lambda model, *seeds: model.loss(batch(*seeds)))


def orthogonality(block):
    return (block.up.weight.T @ block.up.weight).square().mean() + block.down.bias.square().sum()


def penalized_in_forward(net, x, call=lambda block, x: block(x)):
    penalty = 0
    for block in net.blocks:
        x = call(block, x)
        penalty = penalty + orthogonality(block) + orthogonality(net.blocks[0])
    return net.last(x) * penalty


def penalized_after_forward(model, rank, step):
    loss = squares(model, rank, step)
    return loss + torch.cat([p.flatten() for p in model.parameters()]).square().sum() / 50


@every_world
def test_a_loss_may_read_the_weights_of_blocks_between_their_calls(world_size):
    def body():
        compare(partial(Net, run=penalized_in_forward), passes=(1, 2, 1))
        for reentrant in (False, True):
            call = partial(checkpoint, use_reentrant=reentrant)
            compare(partial(Net, run=partial(penalized_in_forward, call=call)), stages=[3])
        compare(loss=penalized_after_forward, passes=(1, 2, 1))

    run(world_size, body)


def test_weights_are_lent_one_unit_at_a_time_and_never_to_code_that_one_rank_may_run_alone():
    class Saving(Net):
        def save_pretrained(self):
            return self.state_dict()

    def body(rank):
        model, optimizer = shard(partial(Saving, depth=8), prefetch_bytes=0)
        loss = squares(model, rank, 0)
        before = optimizer.stats()
        assert sum(p.sum() for p in model.parameters()).isfinite()
        after = optimizer.stats()
        assert after["gathered_bytes_peak"] == before["gathered_bytes_peak"]
        assert after["gathers"] - before["gathers"] <= 10
        logging = [mode()(model.last.bias.sum) for mode in (torch.no_grad, torch.inference_mode)]
        for read in (model.state_dict, model.save_pretrained, *logging):
            with pytest.raises(RuntimeError, match="released"):
                read()
        loss.backward()
        with pytest.raises(RuntimeError, match="released"):
            model.last.bias.sum()
        optimizer.step()
        assert optimizer.stats()["gathered_bytes"] == 0

    run_ranks(2, body)


TRANSFORMS = {
    "grad": lambda model, x: torch.func.grad(lambda x: model(x).square().sum())(x),
    "jvp": lambda model, x: torch.func.jvp(model, (x,), (torch.ones_like(x),))[1],
    "jacrev": lambda model, x: torch.func.jacrev(model)(x),
    "vmap": lambda model, x: torch.func.vmap(model)(x),
    "hessian": lambda model, x: torch.func.hessian(lambda x: model(x).square().sum())(x[0]),
}


@pytest.mark.parametrize("transform", TRANSFORMS.values(), ids=TRANSFORMS)
def test_the_transforms_of_torch_func_give_plain_results(transform):
    maps_backward = transform in (TRANSFORMS["jacrev"], TRANSFORMS["hessian"])
    if maps_backward and os.environ.get("SHARDWIRE_TEST_DEVICE") == "like-a-gpu":
        pytest.skip("unlike PyTorch's, the imitated autograd thread does not inherit vmap's state")

    def loss(model, rank, step):
        return transform(model, batch(rank, step)).square().mean()

    def body():
        model, optimizer = compare(loss=loss)
        assert optimizer.stats()["gathered_bytes"] == 0
        model, optimizer = shard()
        x = batch(ranks()[0])
        with torch.no_grad():
            torch.testing.assert_close(transform(model, x), transform(build(), x))
        assert_same_weights(model, build(), tolerance=0)
        assert_trains_like(build(), model, optimizer)

    run(2, body)
