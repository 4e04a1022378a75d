"""A sharded job and a plain one, for programs that use their gradients."""

import math
from functools import partial

import torch
from torch import nn

import shardwire.torch as swt
from unsharded import RELEASING, Net, assert_same_weights, batch, build, ranks, sgd


class Odd(Net):
    """`gain` is smaller than the world, no rank uses `idle`, and only rank 0 uses `rare`."""

    def __init__(self, depth=1):
        super().__init__(depth=depth)
        self.gain = nn.Parameter(torch.ones(1))
        self.idle = nn.Parameter(torch.ones(5))
        self.rare = nn.Parameter(torch.ones(6))

    def forward(self, x, rank=0):
        y = super().forward(x) * self.gain
        return y * self.rare if rank == 0 else y


class Job:
    """The plain one takes the batches of all ranks. `optimizers(model)` makes a list."""

    def __init__(self, optimizers=lambda model: [sgd(model)], depth=1, dtype=None, **options):
        self.model = build(partial(Odd, depth)).to(dtype)
        self.optimizers = optimizers(self.model)
        self.is_sharded = bool(options)
        if options:
            given = self.optimizers if len(self.optimizers) > 1 else self.optimizers[0]
            swt.shard(self.model, given, **RELEASING, **options)
        self.parameters = list(self.model.parameters())

    def backward(self, seed, scale=None, spoil=None):
        """`spoil` names a parameter whose gradient overflows on the last rank."""
        rank, world_size = ranks()
        for index in [rank] if self.is_sharded else range(world_size):
            loss = self.model(batch(index, seed), index).float().square().mean()
            loss = self.optimizers[0].scale(loss) if self.is_sharded else loss / world_size
            hooks = []
            if spoil is not None and index == world_size - 1:
                hooks.append(self.model.get_parameter(spoil).register_hook(overflow))
            (loss if scale is None else scale(loss)).backward()
            for hook in hooks:
                hook.remove()

    def gradients(self):
        return [p.grad for p in self.parameters if p.grad is not None]

    def whole(self):
        return [swt.full_grad(p) for p in self.parameters]

    def step(self):
        for optimizer in self.optimizers:
            optimizer.step()
            optimizer.zero_grad()


def two(model):
    """A rule of the caller's for the last layer, and the fused one for the rest."""
    rest = [p for name, p in model.named_parameters() if not name.startswith("last.")]
    return [
        torch.optim.RMSprop(model.last.parameters(), lr=0.05, eps=1, weight_decay=0.1),
        torch.optim.SGD(rest, lr=0.05, momentum=0.9, weight_decay=0.1),
    ]


def overflow(gradient):
    gradient = gradient.clone()
    gradient.view(-1)[-1] = math.inf
    return gradient


def same(program, tolerance=2e-5, sharding=None, **options):
    """Runs program(job), a generator, on both jobs, and compares what it yields and the weights."""
    plain, sharded = Job(**options), Job(**options, **(sharding or {"stage": 3}))
    for index, pair in enumerate(zip(program(sharded), program(plain), strict=True)):
        torch.testing.assert_close(
            *pair,
            rtol=tolerance,
            atol=tolerance / 4,
            equal_nan=True,
            msg=lambda text, index=index: f"{sharding}, result {index}: {text}",
        )
    assert_same_weights(sharded.model, plain.model, tolerance)
    return sharded
