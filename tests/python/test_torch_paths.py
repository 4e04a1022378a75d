"""Ranks that take different paths through a model, or make different numbers of passes."""

import contextlib
import copy
import os
import random
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwire.torch as swt
from ranks import run_ranks
from unsharded import (
    RELEASING,
    STAGES,
    WIDTH,
    Block,
    Net,
    adamw,
    assert_same_weights,
    at_each_stage,
    batch,
    build,
    ranks,
    sgd,
    shard,
    squares,
    tokens,
)


def call(module, x, checkpointed=None):
    if checkpointed is None or not torch.is_grad_enabled():
        return module(x)
    return checkpoint(module, x, use_reentrant=checkpointed == "reentrant")


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(WIDTH, WIDTH)
        self.experts = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, chosen):
        y = torch.tanh(self.gate(x))
        for index in chosen:
            y = self.experts[index](y)
        return x + self.gate(y)


class Routed(nn.Module):
    """A route has a block's number and a kind of checkpoint, or the experts of the mixture."""

    def __init__(self):
        super().__init__()
        self.first = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(4))
        self.mixture = Mixture()
        self.last = nn.Linear(WIDTH, 2)

    def forward(self, x, route):
        x = self.first(x)
        for stop in route:
            if isinstance(stop, list):
                x = self.mixture(x, stop)
            elif stop == "penalty":  # The root reads another unit's weight.
                x = x * self.blocks[0].up.weight.square().mean().add(1)
            else:
                x = call(self.blocks[stop[0]], x, stop[1])
        return self.last(x)


def random_route(choose):
    oddness = choose.choice([0, 0.15, 0.5])
    route = []
    for index in range(4):
        if choose.random() >= oddness:
            block = choose.randrange(4) if choose.random() < oddness else index
            kind = choose.choice(["reentrant", "plain"]) if choose.random() < oddness else None
            route.append((block, kind))
        if index == 1:
            route.append(choose.choices(range(3), k=choose.randrange(3)))
        if choose.random() < oddness / 3:
            route.append("penalty")
    return route


def random_batches(seed, step, rank):
    """What one rank does in a step: a kind of pass, an input and a route for each batch."""
    choose = random.Random(f"{seed} {step} {rank}")
    kinds = ["train"] * 5 + ["defer", "evaluate", "forward"]
    count = choose.choice([0, 1, 1, 1, 2, 3])
    return [
        (choose.choice(kinds), batch(seed, step, rank, index), random_route(choose))
        for index in range(count)
    ]


def work(model, batches, share=1.0):
    outputs = []
    for kind, x, route in batches:
        with torch.set_grad_enabled(kind != "evaluate"):
            outputs.append(model(x, route))
        if kind in ("train", "defer"):
            defers = kind == "defer" and hasattr(model, "no_sync")
            with model.no_sync() if defers else contextlib.nullcontext():
                (outputs[-1].square().mean() * share).backward()
    return outputs


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_random_paths_match_one_process(world_size):
    """SHARDWIRE_TEST_SEEDS=200 explores further."""
    seeds = int(os.environ.get("SHARDWIRE_TEST_SEEDS", "4"))

    def body(rank):
        for seed in range(world_size * seeds, (world_size + 1) * seeds):
            choose = random.Random(seed)
            reference = build(Routed)
            plain, model = sgd(reference), copy.deepcopy(reference)
            options = {
                "stage": (3, 3, 3, choose.choice([1, 2]))[seed % 4],
                "units": [*model.blocks, model.mixture, *model.mixture.experts],
                "keep_bytes": choose.choice([0, 512]),
                "prefetch_bytes": choose.choice([0, None, 1 << 20]),
                "offload_ratio": choose.choice([0, 0.5]),
                "shard_size": 2 if world_size == 4 and seed % 2 else None,
            }
            model, optimizer = swt.shard(model, sgd(model), **(RELEASING | options))
            clips = choose.random() < 0.5
            for step in range(4):
                expected = [
                    work(reference, random_batches(seed, step, peer), 1 / world_size)
                    for peer in range(world_size)
                ]
                outputs = work(model, random_batches(seed, step, rank))
                torch.testing.assert_close(outputs, expected[rank], rtol=1e-4, atol=1e-4)
                if clips:
                    norms = [
                        nn.utils.clip_grad_norm_(m.parameters(), 0.5) for m in (model, reference)
                    ]
                    assert float(norms[0]) == pytest.approx(float(norms[1]), rel=1e-4), seed
                for each in (plain, optimizer):
                    each.step()
                    each.zero_grad()
            assert_same_weights(model, reference, 1e-4)

    run_ranks(world_size, body, timeout=120 + 2 * seeds)


def train_both(make, loss, steps=3, optimizer=sgd, before_step=None, **options):
    """`loss(model, rank, step)` may be None, for a rank with no batch."""
    rank, world_size = ranks()
    reference = build(make)
    plain = optimizer(reference)
    model, sharded = shard(make, optimizer, **options)
    for step in range(steps):
        for peer in range(world_size):
            if (value := loss(reference, peer, step)) is not None:
                (value / world_size).backward()
        if (value := loss(model, rank, step)) is not None:
            sharded.scale(value).backward()
        for module, each in ((reference, plain), (model, sharded)):
            if before_step is not None:
                before_step(module)
            each.step()
            each.zero_grad()
    assert_same_weights(model, reference)
    return model, sharded


class Captioner(nn.Module):
    """Its embedding and its head are large enough to be units."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(2048, 32)
        self.tower = nn.ModuleList(Block(32) for _ in range(2))
        self.layers = nn.ModuleList(Block(32) for _ in range(10))
        self.head = nn.Linear(32, 2048)

    def forward(self, text, image, kept):
        x = self.embedding(text)
        if image is not None:
            for block in self.tower:
                image = block(image)
            x = x + image
        for index in kept:
            x = self.layers[index](x)
        return self.head(x)


def test_layer_drop_and_a_batch_with_no_image_stay_prefetched_and_within_the_plan():
    def loss(model, rank, step, regular=False):
        choose = random.Random(f"{rank} {step}")
        kept = [index for index in range(10) if regular or choose.random() >= 0.1]
        if not regular and (rank, step) == (1, 3):
            kept = kept[:-2]
        image = batch(rank, step, shape=(32,)) if regular or (rank + step) % 3 else None
        return model(tokens(rank, step), image, kept).square().mean()

    def body(_rank):
        _, regular = train_both(Captioner, partial(loss, regular=True))
        _, optimizer = train_both(Captioner, loss, steps=12, optimizer=adamw)
        stats = optimizer.stats()
        assert stats["prefetch_hits"] >= 4 * stats["prefetch_misses"]
        assert stats["gathered_bytes_peak"] <= regular.stats()["gathered_bytes_peak"]
        assert stats["spill_bytes"] <= regular.stats()["spill_bytes"]

    run_ranks(2, body)


def no_last_batch(model, rank, step):
    return None if rank == step % 2 else squares(model, rank, step)


def constant_loss(model, rank, step):
    loss = squares(model, rank, step)
    return torch.zeros((), requires_grad=True) if rank == step % 2 else loss


def reads_a_weight(model, rank, step):
    if (loss := no_last_batch(model, rank, step)) is None:
        return None
    return loss + sum(block.up.weight.square().mean() for block in model.blocks)


def reads_two_weights_alone(model, rank, step):
    loss = squares(model, rank, step)
    if rank != step % 2:
        return loss
    return loss + (model.blocks[0].up.weight - model.blocks[1].up.weight).square().mean()


def log_norms(model):
    if hasattr(model, "no_sync"):
        swt.join(model)
    total = sum(float(p.grad.norm()) for p in model.parameters() if p.grad is not None)
    for parameter in model.parameters():
        parameter.grad.div_(total)


def test_a_rank_with_no_gradients_counts_as_zero():
    def clip(model):
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)

    def body(_rank):
        for stage in STAGES:
            train_both(Net, no_last_batch, stage=stage, accumulation_steps=1, optimizer=adamw)
            train_both(Net, constant_loss, stage=stage, before_step=clip)
            train_both(Net, no_last_batch, stage=stage, before_step=log_norms)
        for loss in (reads_a_weight, reads_two_weights_alone):
            train_both(Net, loss)
        rmsprop = lambda model: torch.optim.RMSprop(model.parameters(), 1e-3, eps=1e-3)  # noqa: E731
        train_both(Net, no_last_batch, optimizer=rmsprop, before_step=clip)

    run_ranks(2, body)


def test_a_rank_has_no_batch_in_one_of_two_optimizers_turns():
    def body(rank, stage):
        def optimizers(model):
            return [sgd(model.blocks), sgd(nn.ModuleList([model.first, model.last]))]

        reference = build()
        model, sharded = shard(Net, optimizers, stage=stage)
        for turn, pair in enumerate([*zip(optimizers(reference), sharded, strict=True)] * 3):
            reference.zero_grad()
            pair[1].zero_grad()
            peers = [1] if turn % 3 == 0 else [0, 1]
            sum(squares(reference, peer, turn) / 2 for peer in peers).backward()
            if rank in peers:
                squares(model, rank, turn).backward()
            for each in pair:
                each.step()
        assert_same_weights(model, reference)

    at_each_stage(body)


def test_models_that_are_sharded_as_one_may_be_called_in_any_way():
    def make():
        teacher = Net().requires_grad_(False)
        return nn.ModuleDict({"teacher": teacher, "encoder": Net(), "decoder": Net()})

    def loss(both, rank, step):
        if (rank, step) == (1, 1):
            return None
        x = batch(rank, step)
        with torch.no_grad():
            target = both["teacher"](x) if (rank + step) % 2 else x
        return (both["decoder"](both["encoder"](x)) - target).square().mean()

    run_ranks(2, lambda _rank: train_both(make, loss, steps=4) and None)


def test_a_rank_with_no_batch_need_not_scale_a_loss():
    def body(rank):
        model, optimizer = shard(loss_scale=8, loss_scale_window=0)
        if rank == 0:
            optimizer.scale(squares(model, rank, 0)).backward()
        gradient = swt.full_grad(model.last.bias)
        optimizer.step()
        reference = build()
        (squares(reference, 0, 0) / 2).backward()
        torch.testing.assert_close(gradient, reference.last.bias.grad)

    run_ranks(2, body)
