"""After Ctrl-C at any moment, a program can clear its gradients, save, and train on."""

import gc
import os
import random
import signal
import threading
from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwire.torch as swt
from interrupting import interrupted_at
from ranks import run_ranks
from unsharded import (
    Block,
    Net,
    assert_same_weights,
    build,
    reference_step,
    shard,
    sharded_step,
    squares,
)

# The step between the places that are tried, which a thorough run sets to 1.
STRIDE = int(os.environ.get("SHARDWIRE_TEST_STRIDE", "7"))


def plain_sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05)


def assert_next_step_is_plain(model, optimizer, reference, folder=None):
    optimizer.zero_grad()
    if folder is not None:
        swt.save(folder, model, optimizer)
    reference.load_state_dict(swt.full_state_dict(model))
    reference_step(reference, plain_sgd(reference), squares, 1)
    sharded_step(model, optimizer, squares, 1)
    assert optimizer.stats()["gathered_bytes"] == 0
    assert_same_weights(model, reference, tolerance=1e-6)


class Viewing(Block):
    def forward(self, x):
        self.rows = self.up.weight[3:7]
        return super().forward(x) * self.rows


def recomputing_and_borrowing(net, x):
    x = checkpoint(net.blocks[0], x, use_reentrant=False)
    return net.last(net.blocks[1](x) * net.blocks[0].norm.weight)


class Ended(Net):
    """Its embedding and head are units, and it reads the embedding again after the blocks."""

    def __init__(self):
        super().__init__(depth=2)
        self.embed = torch.nn.Embedding(11000, 6)
        self.last = torch.nn.Linear(6, 11000)

    def forward(self, x):
        x = self.blocks[1](self.blocks[0](self.first(x) + self.embed.weight[:4]))
        return self.last(x * self.embed.weight[4])


def train(model, optimizer):
    sharded_step(model, optimizer, squares, 0)


def gather(model, _optimizer):
    with swt.gathered(model.blocks[0], write=True):
        model.blocks[0].up.bias.data.mul_(0.99)


@pytest.mark.parametrize(
    ("stage", "make", "work"),
    [
        (2, partial(Net, depth=2), train),
        (3, partial(Net, depth=2), train),
        (3, partial(Net, Viewing, depth=2, run=recomputing_and_borrowing), train),
        (3, partial(Net, depth=2), gather),
        (3, Ended, train),
    ],
)
def test_an_interrupt_at_each_place_leaves_training_right(stage, make, work):
    def body(_rank):
        gc.disable()  # Python drops an interrupt in a destructor.
        model, optimizer = shard(make, plain_sgd, stage=stage)
        reference = build(make)
        for _ in range(3):
            with interrupted_at(None) as counted:
                work(model, optimizer)
        assert counted.places_seen > 100
        for place in range(0, counted.places_seen, STRIDE):
            with interrupted_at(place):
                work(model, optimizer)
            try:
                assert_next_step_is_plain(model, optimizer, reference)
            except Exception as error:
                raise AssertionError(f"after the interrupt at place {place}") from error

    run_ranks(1, body, timeout=600)


@pytest.mark.parametrize("stage", [2, 3])
def test_a_real_ctrl_c_at_a_random_moment_is_raised_and_leaves_training_right(tmp_path, stage):
    def body(_rank):
        signal.signal(signal.SIGINT, signal.default_int_handler)
        model, optimizer = shard(optimizer=plain_sgd, stage=stage)
        moments = random.Random(stage)
        for _ in range(30):
            with pytest.raises(KeyboardInterrupt):
                ctrl_c = partial(os.kill, os.getpid(), signal.SIGINT)
                threading.Timer(moments.uniform(0.005, 0.015), ctrl_c).start()
                for _ in range(5000):
                    train(model, optimizer)
            assert_next_step_is_plain(model, optimizer, build(), tmp_path)

    run_ranks(1, body)
