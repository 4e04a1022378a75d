"""Optimizers as people write them, and a model with the tensors that are hard to shard."""

import abc
import copy

import torch
from torch import nn

import shardwire.torch as swt
from unsharded import RELEASING, Net, assert_same_weights, batch, build, ranks


def with_gradients(optimizer):
    for group in optimizer.param_groups:
        yield from ((group, p, optimizer.state[p]) for p in group["params"] if p.grad is not None)


class Rule(abc.ABC, torch.optim.Optimizer):
    def __init__(self, params, lr=0.01, **defaults):
        super().__init__(params, {"lr": lr, **defaults})

    @torch.no_grad()
    def step(self, closure=None):
        for group, p, state in with_gradients(self):
            self.update(group, p, state)


class Smooth(Rule):
    """Element by element, with a state of integers, ones that it replaces, and a Python count."""

    def update(self, group, p, state):
        if not state:
            state.update(
                n=0,
                spare=None,
                mean=torch.ones_like(p),
                seen=torch.zeros_like(p, dtype=torch.int32),
            )
        state["n"] += 1 if state["spare"] is None else 0
        state["seen"] += 1
        state["mean"] = 0.5 * state["mean"] + p.grad
        drift, state["before"] = p - state.get("before", p), p.data
        p.data = (
            p + drift / 2 - group["lr"] * state["mean"].tanh() * state["seen"] / state["n"] ** 2
        )


class Trust(Rule):
    """It needs whole tensors, keeps its last gradient uncopied, and has state in a list."""

    def update(self, group, p, state):
        last, norms = state.get("history", [torch.zeros_like(p), torch.zeros(())])
        state["history"] = [p.grad, 0.5 * norms + p.grad.norm().cpu()]
        p -= group["lr"] * (p.norm() + 0.1) * (p.grad + last) / (state["history"][1] + 1e-3)


class Counting(Rule):
    """It counts steps in its groups, in its state and in attributes, and knows names."""

    def __init__(self, model):
        matrices = [p for p in model.parameters() if p.dim() > 1]
        super().__init__([{"params": matrices}, {"params": vectors(model), "lr": 0.02}])
        self.names = {p: name for name, p in model.named_parameters()}
        self.calls, self.grad_norm, self.move = torch.zeros(()), 2, self.update
        self.state["k"] = 0
        for p in matrices:
            self.state[p]["is_matrix"], p.mark = True, 3

    @torch.no_grad()
    def step(self, closure=None, *, boost=1):
        self.calls += 1
        self.grad_norm += 1
        self.state["k"] += 1
        for group in self.param_groups:
            if any(p.grad is not None for p in group["params"]):
                group["step"] = group.get("step", 0) + 1
        for group, p, state in with_gradients(self):
            self.move(group, p, state, boost)

    def update(self, group, p, state, boost):
        pace = (group["step"] + self.calls + self.state["k"] + self.grad_norm) / 10
        pace = pace * (p.mark if state.get("is_matrix") else len(self.names[p]) / 10)
        p -= boost * group["lr"] * float(pace) * p.grad


class Decaying(Rule):
    """It gives an idle parameter a gradient of zero, and so decays it."""

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in group["params"]:
                p.mul_(0.9).sub_(0 if p.grad is None else group["lr"] * p.grad)


class Averaging(Rule):
    """Like a schedule-free optimizer, it shows other weights in eval() than in train()."""

    def __init__(self, params):
        super().__init__(params, training=False)

    def update(self, group, p, state):
        assert group["training"]
        z = state.setdefault("z", p.clone())
        z -= group["lr"] * 5 * p.grad
        p.lerp_(z, 0.3)

    @torch.no_grad()
    def _switch(self, training, weight):
        for group in self.param_groups:
            if group["training"] != training:
                group["training"] = training
                for p in group["params"]:
                    if "z" in self.state[p]:
                        p.lerp_(self.state[p]["z"], weight)

    def train(self):
        self._switch(True, 0.5)

    def eval(self):
        self._switch(False, -1.0)


class Awkward(Net):
    """With a scalar, an empty tensor, one that only rank 0 uses, and one that no rank does."""

    def __init__(self):
        super().__init__(depth=2)
        self.gain = nn.Parameter(torch.tensor(1.5))
        self.pair = nn.Parameter(torch.tensor([0.5, -0.25]))
        self.rare = nn.Parameter(torch.randn(3, 70) / 10)
        self.idle = nn.Parameter(torch.randn(5, 3))
        self.nothing = nn.Parameter(torch.empty(0, 4))

    def forward(self, x, rare=False):
        y = super().forward(x) * self.gain + self.pair[0] * self.pair[1]
        return y + self.rare.sin().mean(0)[:6] + self.rare.square().mean() if rare else y


def awkward_loss(model, rank, step):
    return model(batch(rank, step), rare=rank == 0 and step != 1).float().square().mean()


def vectors(model):
    return [p for p in model.parameters() if p.dim() < 2]


def matrices(model):
    return [p for p in model.parameters() if p.dim() == 2]


def of(kind, **settings):
    return lambda model: kind(model.parameters(), **settings)


def as_list(optimizers):
    return optimizers if isinstance(optimizers, list) else [optimizers]


class Plain:
    """One process on the batches of all ranks. A 16-bit model trains fp32 copies of its weights."""

    def __init__(self, model, masters, make, world_size):
        self.model, self.masters, self.world_size = model, masters, world_size
        self.optimizers = as_list(make(masters))

    def step(self, loss, step, clip_norm=None, **options):
        pairs = list(zip(self.model.parameters(), self.masters.parameters(), strict=True))
        for rank in range(self.world_size):
            loss(self.model, rank, step).backward()
            for p, master in pairs:
                if p.grad is not None:
                    master.grad = p.grad.float() + (0 if master.grad is None else master.grad)
                    p.grad = None
        for _, master in pairs:
            if master.grad is not None:
                master.grad /= self.world_size
        if clip_norm:
            nn.utils.clip_grad_norm_(self.masters.parameters(), clip_norm)
        for optimizer in self.optimizers:
            optimizer.step(**options)
            optimizer.zero_grad()
        self.round()

    def round(self):
        self.model.load_state_dict(self.masters.state_dict())


optim = torch.optim
ELEMENTWISE = {
    "adadelta": of(optim.Adadelta),
    "adagrad": of(optim.Adagrad, lr=0.05, initial_accumulator_value=0.125, lr_decay=0.1),
    "amsgrad": of(optim.AdamW, lr=0.01, eps=1e-4, amsgrad=True),
    "fused_amsgrad": of(optim.Adam, lr=0.01, eps=1e-4, amsgrad=True, fused=True),
    "adamax": of(optim.Adamax, eps=1e-4, foreach=True),
    "asgd": of(optim.ASGD, t0=1),
    "nadam": of(optim.NAdam, eps=1e-4, weight_decay=0.1),
    "radam": of(optim.RAdam, lr=0.01),
    "rmsprop": of(optim.RMSprop, eps=1e-3, momentum=0.5, centered=True),
    "rprop": of(optim.Rprop),
}


def muon_and_adamw(model):
    # The iteration runs in bf16, where a gradient's last bit can change the result's third digit.
    muon = optim.Muon([p for p in matrices(model) if p.numel()], lr=1e-3)
    return [muon, optim.AdamW(vectors(model), lr=0.01, eps=1e-4)]


def three_routes(model):
    first, *others = vectors(model)
    return [
        optim.SGD([first], lr=0.1, momentum=0.5),
        Trust(matrices(model)),
        optim.AdamW(others, lr=0.01, eps=1e-4),
    ]


class MyAdamW(optim.AdamW):
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None and p.dim() > 1):
                p.grad -= p.grad.mean(1, keepdim=True)
        return super().step(closure)


class MarkedSmooth(Smooth):
    elementwise = True


OPTIMIZERS = ELEMENTWISE | {
    "smooth": of(MarkedSmooth),
    "smooth on whole tensors": of(Smooth),
    "trust": of(Trust),
    "counting": Counting,
    "decaying": of(Decaying),
    "subclass": of(MyAdamW, lr=0.01, eps=1e-4),
    "three routes": three_routes,
}
if hasattr(optim, "Adafactor"):
    OPTIMIZERS["adafactor"] = lambda model: optim.Adafactor(
        p for p in model.parameters() if p.numel()
    )
if hasattr(optim, "Muon"):
    OPTIMIZERS["muon"] = muon_and_adamw
# Rounding in fp32 does not grow in these, so they follow a 16-bit model closely too.
STEADY = ("adagrad", "smooth", "trust", "counting", "three routes")


def plain(make, dtype=torch.float32, world_size=None):
    model = build(Awkward).to(dtype)
    return Plain(model, copy.deepcopy(model).float(), make, world_size or ranks()[1])


def sharded(make, dtype=torch.float32, **options):
    model = build(Awkward).to(dtype)
    return swt.shard(model, make(model), **(RELEASING | options))


def train(model, optimizers, steps, loss=awkward_loss, **options):
    for step in steps:
        as_list(optimizers)[0].scale(loss(model, ranks()[0], step)).backward()
        for optimizer in as_list(optimizers):
            optimizer.step(**options)
            optimizer.zero_grad()


def assert_same_masters(model, reference, tolerance=3e-5, name=""):
    """The ranks' shards make up the reference's fp32 weights."""
    comm = next(model.parameters())._tag.owner().comm
    for key, shard in swt.master_shards(model).items():
        expected = reference.masters.get_parameter(key).detach().reshape(-1)
        counts = torch.zeros(comm.world_size, dtype=torch.int64, device=expected.device)
        counts[comm.rank] = len(shard)
        comm.all_reduce(counts)
        assert counts.sum() == len(expected)
        own = expected.split(counts.tolist())[comm.rank]
        torch.testing.assert_close(
            shard, own, atol=tolerance, rtol=tolerance, check_device=False, msg=f"{name}: {key}"
        )


def assert_same(name, model, reference):
    try:
        assert_same_weights(model, reference.model, 2e-4 if name == "muon" else 3e-5)
    except AssertionError as error:
        raise AssertionError(f"{name}: {error}") from None
