"""Trains a model sharded and as one plain PyTorch process would, and compares the two."""

import copy
import os

import pytest
import torch
import torch._dynamo  # Optimizers import it on first use, which every forked rank would pay for.
from torch import nn

import shardwire.torch as swt
from ranks import DEVICE, run_ranks

STAGES = (1, 2, 3)
WIDTH = 6
# Small models would otherwise stay whole at stage 3, and travel in one bucket.
RELEASING = {"keep_bytes": 0, "bucket_bytes": 256}
# The imitation of a GPU runs tests for the second time, and what it changes needs no third rank.
_IMITATED = os.environ.get("SHARDWIRE_TEST_DEVICE") == "like-a-gpu"
every_world = pytest.mark.parametrize("world_size", [1, 2] if _IMITATED else [1, 2, 3])

torch.backends.cudnn.allow_tf32 = False
# An optimizer's first step enters one of these, which imports more in every forked rank.
with torch.autograd.profiler.record_function("first use"):
    pass


def ranks():
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def batch(*seeds, shape=(4, WIDTH)):
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    return torch.randn(shape, generator=generator).to(DEVICE)


def tokens(*seeds, vocabulary=37, shape=(2, 7)):
    generator = torch.Generator().manual_seed(hash(seeds) % 2**31)
    return torch.randint(vocabulary, shape, generator=generator).to(DEVICE)


class Block(nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width + 1)
        self.down = nn.Linear(2 * width + 1, width)

    def forward(self, x):
        return x + self.down(torch.tanh(self.up(self.norm(x))))


class Net(nn.Module):
    """`run(self, x)` replaces the plain loop over the blocks."""

    def __init__(self, block=Block, depth=3, run=None, width=WIDTH):
        super().__init__()
        self.first = nn.Linear(width, width)
        self.blocks = nn.ModuleList(block(width) for _ in range(depth))
        self.last = nn.Linear(width, width)
        self.run = run

    def forward(self, x):
        x = self.first(x.to(self.first.weight.dtype))
        if self.run is not None:
            return self.run(self, x)
        for block in self.blocks:
            x = block(x)
        return self.last(x)


def build(make=Net, seed=0):
    # Seeding a kind of device that has not started formats a traceback, which outlasts the rest.
    (torch.default_generator if DEVICE == "cpu" else torch).manual_seed(seed)
    return make().to(DEVICE)


def sgd(model):
    """Unlike Adam, it shows a gradient of the wrong scale."""
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def adamw(model):
    return torch.optim.AdamW(model.parameters(), lr=0.01, weight_decay=0.1, eps=1e-4)


def standstill(model):
    return torch.optim.SGD(model.parameters(), lr=0.0)


def squares(model, rank, step):
    return model(batch(rank, step)).float().square().mean()


def shard(make=Net, optimizer=sgd, **options):
    model = build(make)
    return swt.shard(model, optimizer and optimizer(model), **(RELEASING | options))


def reference_step(model, optimizer, loss, step, passes=1, clip_norm=None):
    """One step on the batches of all ranks. Returns the gradient's norm."""
    world_size = ranks()[1]
    for rank in range(world_size):
        for index in range(passes):
            (loss(model, rank, step + 100 * index) / world_size).backward()
    norm = nn.utils.clip_grad_norm_(model.parameters(), clip_norm or float("inf"))
    optimizer.step()
    optimizer.zero_grad()
    return float(norm)


def sharded_step(model, optimizer, loss, step, passes=1):
    for index in range(passes):
        optimizer.scale(loss(model, ranks()[0], step + 100 * index)).backward()
    optimizer.step()
    optimizer.zero_grad()


def assert_same_weights(model, reference, tolerance=2e-5):
    actual = swt.full_state_dict(model)
    expected = reference if isinstance(reference, dict) else reference.state_dict()
    assert list(actual) == list(expected)
    torch.testing.assert_close(
        dict(actual), dict(expected), rtol=tolerance, atol=tolerance, check_device=False
    )


def compare(make=Net, loss=squares, optimizer=sgd, passes=(1, 1, 1), stages=STAGES, **options):
    """Asserts that each stage ends with the unsharded weights. Returns the last stage's objects.

    `passes` has the number of backward passes in each step.
    """
    initial = build(make)
    reference = copy.deepcopy(initial)
    plain = optimizer(reference)
    clip_norm = options.get("clip_norm")
    norms = [
        reference_step(reference, plain, loss, step, count, clip_norm)
        for step, count in enumerate(passes)
    ]
    for stage in stages:
        model = copy.deepcopy(initial)
        model, sharded = swt.shard(model, optimizer(model), stage=stage, **(RELEASING | options))
        for step, count in enumerate(passes):
            sharded_step(model, sharded, loss, step, count)
            assert not sharded.step_skipped, f"stage {stage}, step {step}"
            assert abs(sharded.grad_norm - norms[step]) <= 1e-4 * norms[step], f"stage {stage}"
        assert_same_weights(model, reference)
    return model, sharded


def run(world_size, body, *arguments, **options):
    """Runs body(*arguments, **options) on each rank, and drops its result."""
    __tracebackhide__ = True
    run_ranks(world_size, lambda _rank: body(*arguments, **options) and None)


def at_each_stage(body, world_size=2):
    """Runs body(rank, stage) on each rank."""
    __tracebackhide__ = True
    run_ranks(world_size, lambda rank: [body(rank, stage) for stage in STAGES])


def assert_trains_like(reference, model, optimizer):
    reference_step(reference, sgd(reference), squares, 0)
    sharded_step(model, optimizer, squares, 0)
    assert_same_weights(model, reference)


def penalties(model, rank, step):
    """The loss of blocks that leave a `penalty` on themselves, and none of their output."""
    model(batch(rank, step))
    return sum(vars(block).pop("penalty") for block in model.blocks)


def penalized(model, rank, step):
    return squares(model, rank, step) + sum(vars(block).pop("penalty") for block in model.blocks)
