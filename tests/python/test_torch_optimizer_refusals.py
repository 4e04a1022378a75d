"""Optimizers that sharding would change, which shard() refuses."""

import types

import pytest
import torch
from torch import nn

import rules
import shardwire.torch as swt
from rules import (
    Awkward,
    of,
    optim,
    sharded,
    three_routes,
    train,
    vectors,
)
from unsharded import build, run


class SharedNorm(rules.Rule):
    def update(self, group, p, state):
        norm = torch.stack([q.grad.norm() for _, q, _ in rules.with_gradients(self)]).norm()
        state["mean"] = state.get("mean", 0) * 0.9 + p.grad / norm.clamp(min=1)
        p -= group["lr"] * state["mean"].sign()


class SharedEstimate(rules.Rule):
    """As in Prodigy, the estimate takes many steps to show in the weights."""

    def update(self, group, p, state):
        group["d"] = group.get("d", 0) + float(p.grad.abs().sum())
        p -= group["lr"] * p.grad * (2 if group["d"] > 1e9 else 1)


class SlightlyCoupled(rules.Rule):
    def update(self, group, p, state):
        total = sum(q.grad.abs().mean() for _, q, _ in rules.with_gradients(self))
        p -= group["lr"] * p.grad * (1 + 1e-3 * total.tanh() + 1e-6 * total)


class Centred(rules.Rule):
    """It is very nearly element-wise."""

    def update(self, group, p, state):
        p -= group["lr"] * (p.grad - 1e-3 * p.grad.mean())


class WithClock(rules.Rule):
    def __init__(self, params):
        super().__init__(params)
        self.clock = types.SimpleNamespace(ticks=0)

    def update(self, group, p, state):
        self.clock.ticks += 1
        p -= group["lr"] * p.grad * (0.1 if self.clock.ticks > 10**6 else 1)


class ByPosition(rules.Rule):
    def update(self, group, p, state):
        p -= group["lr"] * p.grad * (1 + [q is p for q in group["params"]].index(True))


class StateOutside(rules.Rule):
    def __init__(self, params):
        super().__init__(params)
        self.means = {p: torch.zeros_like(p) for p in self.param_groups[0]["params"]}

    def update(self, group, p, state):
        p -= group["lr"] * self.means[p].add_(p.grad)


class Wrapper(rules.Rule):
    def __init__(self, params):
        super().__init__(params)
        self.inner = optim.SGD(self.param_groups)


class NeedsClosure(rules.Rule):
    def step(self, closure):
        closure()


class Communicating(rules.Rule):
    def update(self, group, p, state):
        torch.distributed.all_reduce(p.grad)


class Late(rules.Rule):
    def update(self, group, p, state):
        state["n"] = state.get("n", 0) + 1
        if state["n"] > 3:
            state["late"] = p.grad.clone()
        p -= group["lr"] * p.grad


class Switching(rules.Rule):
    """As in SWATS, one tensor can switch its whole group to another rule."""

    def update(self, group, p, state):
        state["n"] = state.get("n", 0) + 1
        if state["n"] > 4 and p.shape == (3, 70):
            group["phase"] = "sgd"
        p -= group["lr"] * p.grad


class Clipping(rules.Rule):
    def __init__(self, params, after=0):
        super().__init__(params)
        first = self.param_groups[0]["params"][0]
        self.clip, self.after = lambda: first.clamp_(max=1), after

    def update(self, group, p, state):
        state["n"] = state.get("n", 0) + 1
        p -= group["lr"] * p.grad
        if state["n"] > self.after:
            self.clip()


class Noisy(rules.Rule):
    def update(self, group, p, state):
        p -= group["lr"] * (p.grad + 1e-3 * torch.randn_like(p))


def test_rules_that_sharding_would_change_are_refused_by_name():
    def body():
        torch.distributed.init_process_group("shardwire")
        for kind, reason in {
            optim.LBFGS: "couples tensors",
            optim.SparseAdam: "sparse gradients",
            SharedNorm: "couples tensors",
            SharedEstimate: "couples tensors",
            SlightlyCoupled: "couples tensors",
            WithClock: "outside of optimizer.state",
            ByPosition: "couples tensors",
            StateOutside: "couples tensors|outside of optimizer.state",
            Wrapper: r"wraps another optimizer, in \.inner",
            NeedsClosure: "raised TypeError.*closure",
            Clipping: "reaches parameters past its param_groups",
            Communicating: "communicates by itself",
        }.items():
            model = build(Awkward)
            with pytest.raises(NotImplementedError, match=f"{kind.__name__} can't.*({reason})"):
                swt.shard(model, kind(model.parameters()))
            assert {type(p) for p in model.parameters()} == {nn.Parameter}
            assert model.gain == 1.5
        with pytest.raises(NotImplementedError, match="reaches parameters past"):
            train(*sharded(of(Clipping, after=4), stage=2), range(6))
        with pytest.raises(NotImplementedError, match=r"Trust .* does not work element by element"):
            sharded(of(rules.Trust), elementwise=True)
        with pytest.raises(NotImplementedError, match="does not work element by element"):
            sharded(of(Centred), elementwise=True)
        with pytest.raises(ValueError, match="in two of the optimizers"):
            sharded(lambda model: [optim.SGD(model.parameters()), optim.Rprop(vectors(model))])
        with pytest.raises(ValueError, match="one for each optimizer"):
            sharded(three_routes, elementwise=[True])

        with pytest.raises(NotImplementedError, match=r"'late' of 'pair' .* elementwise=False"):
            train(*sharded(of(Late), elementwise=True), range(4))

        with pytest.raises(NotImplementedError, match="couples tensors, since it has set 'phase'"):
            train(*sharded(of(Switching)), range(6))

        model = build(Awkward)
        random_state = torch.get_rng_state()
        swt.shard(model, Noisy(model.parameters()), elementwise=True)
        assert torch.equal(torch.get_rng_state(), random_state)

    run(1, body)
