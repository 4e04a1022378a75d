import argparse
import collections
import math
import pathlib
import pickle
import random

import numpy as np
import pytest
import torch
import torch._dynamo  # Optimizers import it on first use, which every forked rank would pay for.
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from shardwire.torch import _extra
from shardwire.torch._state import state_of

FIXTURE = pathlib.Path(__file__).parents[1] / "checkpoint" / "fixtures" / "version1"


class Net(nn.Module):
    """Has tied and frozen weights, dropout, buffers of several kinds, and extra state."""

    def __init__(self, width=9):
        super().__init__()
        self.embed = nn.Embedding(11, width)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, width), nn.BatchNorm1d(width), nn.Dropout(0.2))
                for _ in range(2)
            )
        )
        self.head = nn.Linear(width, 11, bias=False)
        self.head.weight = self.embed.weight
        self.blocks[0][0].bias.requires_grad_(False)
        self.register_buffer("mask", (torch.rand(3, 4) < 0.5).t())
        self.register_buffer("positions", torch.randperm(4).expand(2, 4))
        self.calls = 0

    def forward(self, tokens):
        self.calls += 1
        return self.head(self.blocks(self.embed(tokens))).float().square().mean()

    def get_extra_state(self):
        return {"calls": self.calls}

    def set_extra_state(self, state):
        self.calls = state["calls"]


def make(seed, width=9, **options):
    torch.manual_seed(seed)
    model = Net(width).to(DEVICE)
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [{"params": trained[:2], "name": "first"}, {"params": trained[2:], "lr": 0.05}]
    return swt.shard(model, torch.optim.AdamW(groups, lr=0.01 * seed), keep_bytes=0, **options)


def train(model, optimizer, steps, scheduler=None):
    for _ in range(steps):
        model(torch.randint(11, (6,), device=DEVICE)).backward()
        optimizer.step()
        if scheduler:
            scheduler.step()


def state(model):
    tensors = {k: v for k, v in swt.full_state_dict(model).items() if torch.is_tensor(v)}
    return {name: tensor.cpu().double().tolist() for name, tensor in tensors.items()}


def make_scheduler(optimizer):
    warm_up = lr_scheduler.LinearLR(optimizer, 0.1, total_iters=2)
    decay = lr_scheduler.MultiStepLR(optimizer, [2, 2, 3])
    return lr_scheduler.SequentialLR(optimizer, [warm_up, decay], [2])


def test_a_resumed_run_has_the_bits_of_an_unbroken_one(tmp_path):
    rng = torch.cuda if DEVICE == "cuda" else torch

    def body(rank, resume):
        results = []
        for stage, dtype in [(1, None), (3, torch.bfloat16)]:
            path = tmp_path / str(stage)
            model, optimizer = make(1 + resume, stage=stage, dtype=dtype)
            scheduler = make_scheduler(optimizer)
            if resume:
                extra = swt.load(path, model, optimizer)
                scheduler.load_state_dict(extra["scheduler"])
                rng.set_rng_state(extra["rng"])
            else:
                torch.manual_seed(100 + rank)
                train(model, optimizer, 3, scheduler)
                extra = {"scheduler": scheduler.state_dict(), "rng": rng.get_rng_state()}
                swt.save(path, model, optimizer, extra=extra)
            train(model, optimizer, 3, scheduler)
            groups = [group | {"params": None} for group in optimizer.param_groups]
            own = model.blocks[0][1].running_mean.tolist()
            results.append((state(model), own, groups, model.calls))
        return results

    unbroken = run_ranks(2, body, False)
    assert unbroken[0][0][1] != unbroken[1][0][1], "each rank has its own running statistics"
    assert run_ranks(2, body, True) == unbroken


def test_it_loads_into_other_layouts_types_and_a_model_with_no_optimizer(tmp_path):
    def save(rank):
        model, optimizer = make(1, offload_ratio=0.5)
        train(model, optimizer, 2)
        swt.save(tmp_path / "all", model, optimizer, {"rank": rank})
        swt.save(tmp_path / "trained", model, frozen=False)
        return state(model)

    def load(rank, saved):
        model, optimizer = make(2, stage=2, units=[nn.BatchNorm1d])
        model(torch.arange(4, device=DEVICE)).backward()
        assert swt.load(tmp_path / "all", model, optimizer) == {"rank": rank % 2}
        assert state(model) == saved[rank % 2]
        train(model, optimizer, 1)

        half, _ = swt.shard(Net().to(DEVICE), None, dtype=torch.bfloat16)
        swt.load(tmp_path / "all", half)
        rounded = torch.tensor(saved[0]["head.weight"]).bfloat16().tolist()
        assert state(half)["head.weight"] == rounded

        with pytest.raises(sw.Error, match=r"blocks\.0\.0\.bias.* is not in the checkpoint"):
            swt.load(tmp_path / "trained", model)
        assert swt.load(tmp_path / "trained", model, strict=False) == {}
        assert state(model)["head.weight"] == saved[0]["head.weight"]

    run_ranks(3, load, run_ranks(2, save))
    assert swt.read_extra(tmp_path / "all", rank=1) == {"rank": 1}


def test_a_refusal_reaches_every_rank_and_changes_nothing(tmp_path):
    def body(rank):
        model, optimizer = make(1)
        swt.save(tmp_path, model, optimizer, extra={"step": 0})
        with pytest.raises((TypeError, sw.Error), match=r"extra\['a'\]\[1\] is a builtins.func"):
            swt.save(tmp_path, model, optimizer, extra={"a": [0, body if rank else 1]})
        with pytest.raises(ValueError, match="the module that shard"):
            swt.save(tmp_path, model.blocks, optimizer)
        model(torch.arange(4, device=DEVICE)).backward()
        with pytest.raises(sw.Error, match="accumulation"):
            swt.save(tmp_path, model, optimizer)
        model.zero_grad()
        swt.save(tmp_path, model, optimizer, extra={"step": 1})

        other, other_optimizer = make(2, width=10)
        before = state(other)
        with pytest.raises(sw.Error, match=r'"embed.weight" is F32 \[11, 9\]') as caught:
            swt.load(tmp_path, other, other_optimizer)
        assert caught.value.status == sw.Status.CHECKPOINT
        assert state(other) == before
        assert other_optimizer.param_groups[0]["lr"] == 0.02
        with pytest.raises(ValueError, match="optimizer is not the one"):
            swt.load(tmp_path, model, other_optimizer)

    run_ranks(2, body)
    assert swt.read_extra(tmp_path) == {"step": 1}


def test_extra_that_one_rank_cannot_decode_changes_nothing_on_any(tmp_path):
    def body(rank):
        source, _ = make(1)
        model, optimizer = make(2)
        before = state(model)
        for text in (b'{"extra": {"dtype": "float3"}}', b"{}", b'{"extra": 1, "param_groups": 1}'):
            with sw.checkpoint.Extras(b"shardwire.torch 1\n%s\n" % text if rank else b"") as extras:
                sw.checkpoint.save(tmp_path, state_of(source).library, extras)
            with pytest.raises(sw.Error, match="extra data is malformed"):
                swt.load(tmp_path, model, optimizer, strict=False)
            assert state(model) == before

    run_ranks(2, body)


def test_transformers_loads_an_export(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=31, n_positions=8, n_embd=12, n_layer=2, n_head=2)
    tokens = torch.arange(8)[None]

    def body(rank):
        model = GPT2LMHeadModel(config).to(DEVICE)
        model, optimizer = swt.shard(model, torch.optim.AdamW(model.parameters()), keep_bytes=0)
        model(tokens.to(DEVICE), labels=tokens.to(DEVICE)).loss.backward()
        optimizer.step()
        swt.save(tmp_path / "checkpoint", model, optimizer)
        return state(model)

    trained = run_ranks(2, body)[0]
    config.save_pretrained(tmp_path / "model")
    sw.export(tmp_path / "checkpoint", tmp_path / "model" / "model.safetensors")

    # Loading starts threads, which the process that forks the other tests' ranks must not have.
    def load(_rank):
        model, info = GPT2LMHeadModel.from_pretrained(tmp_path / "model", output_loading_info=True)
        assert not any(info.values()), info
        assert model.lm_head.weight is model.transformer.wte.weight
        return {name: value.double().tolist() for name, value in model.state_dict().items()}

    assert run_ranks(1, load) == [trained]


def round_trip(value):
    return _extra.decode(_extra.encode({"extra": value}))["extra"]


def canonical(value):
    """Tells types, NaN and the sign of zero, but not the order of a set."""
    if isinstance(value, set | frozenset):
        return type(value), sorted(repr(canonical(item)) for item in value)
    if isinstance(value, dict):
        return type(value), [(canonical(key), canonical(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [canonical(item) for item in value]
    return repr(value)


KEYS = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.tuples(inner, inner) | st.frozensets(inner),
    max_leaves=3,
)
VALUES = st.recursive(
    KEYS | st.floats() | st.complex_numbers(),
    lambda inner: st.lists(inner) | st.tuples(inner) | st.sets(KEYS) | st.dictionaries(KEYS, inner),
    max_leaves=8,
)


@given(VALUES)
def test_plain_values_survive_in_extra(value):
    assert canonical(round_trip(value)) == canonical(value)


@pytest.mark.parametrize(
    "value",
    [
        random.Random(1).getstate(),
        np.random.RandomState(1).get_state(),
        np.random.default_rng(1).bit_generator.state,
        {"best": -math.inf, "tuple": {"float": "inf"}, 3: collections.Counter([2, 2, 5])},
        collections.OrderedDict(b=collections.deque([1], maxlen=4), a=bytearray(b"\n\0")),
        argparse.Namespace(out=pathlib.Path("a b"), dtype=torch.half, device=torch.device("cpu")),
        [np.float64(0.1), np.int8(-3), np.zeros((0, 2)), np.array(["é", "ab"]), torch.Size([2])],
        np.arange(6, dtype=">i2").reshape(2, 3).T,
        [torch.tensor(0.1), torch.ones(2, 0), torch.eye(2, 3, dtype=torch.bfloat16).t()],
        [torch.tensor([True, False]), torch.tensor([1j]).conj()],
    ],
    ids=lambda value: type(value).__name__,
)
def test_the_state_of_training_code_survives_in_extra(value):
    with np.printoptions(threshold=10_000, floatmode="unique"):
        assert repr(round_trip(value)) == repr(value)


def test_the_state_of_every_stock_scheduler_survives_in_extra():
    optimizer = torch.optim.SGD([nn.Parameter(torch.ones(1))], lr=0.1, momentum=0.9)
    step = lr_scheduler.StepLR(optimizer, 2)
    for scheduler in (
        lr_scheduler.LambdaLR(optimizer, lambda epoch: 1),
        lr_scheduler.MultiplicativeLR(optimizer, lambda epoch: 1),
        lr_scheduler.ChainedScheduler([step, lr_scheduler.ExponentialLR(optimizer, 0.9)]),
        lr_scheduler.PolynomialLR(optimizer),
        lr_scheduler.CosineAnnealingLR(optimizer, 5),
        lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 5),
        lr_scheduler.ReduceLROnPlateau(optimizer),
        lr_scheduler.CyclicLR(optimizer, 0.01, 0.1),
        lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9),
    ):
        saved = {"scheduler": scheduler.state_dict(), "version": torch.__version__}
        assert round_trip(saved) == saved


def test_extra_refuses_what_it_could_not_give_back():
    loop = []
    loop.append(loop)
    with pytest.raises(ValueError, match="holds itself"):
        round_trip(loop)
    for value in (np.array([object()]), collections.defaultdict(int), torch.eye(2).to_sparse()):
        with pytest.raises(TypeError, match=r"extra\[0\] is a"):
            round_trip([value])


def test_reading_extra_runs_no_code():
    pickled = pickle.dumps([1])
    assert _extra.decode(pickled) == {"extra": pickled}
    for value in (b'{"array": ["O", [1], [0, 8]]}', b'{"dtype": "load"}', b"[" * 100_000):
        with pytest.raises(ValueError, match="malformed"):
            _extra.decode(b'shardwire.torch 1\n{"extra": %s}\n12345678' % value)


def test_extra_cannot_name_the_same_bytes_over_and_over():
    with pytest.raises(ValueError, match="overlap"):
        _extra.decode(b'shardwire.torch 1\n{"extra": [{"bytes": [0, 4]}, {"bytes": [0, 4]}]}\n1234')


def test_the_extra_of_version_1_is_read():
    extra = swt.read_extra(FIXTURE, rank=1)
    assert extra.pop("rng").tolist() == [1, 2, 255]
    assert extra == {"rank": 1, 7: (math.inf, b"\0"), "milestones": collections.Counter([3, 3])}
