"""shard(init=...) on models of plain PyTorch."""

from pathlib import Path

import pytest
import torch
from torch import nn

import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from test_torch_memory import DEPTH, MIB, MODEL_BYTES, kibibytes, large_net, tied
from unsharded import RELEASING, Net, adamw, assert_same_weights, assert_trains_like, build, sgd


def on_meta(make=Net, seed=0):
    torch.manual_seed(seed)
    with torch.device("meta"):
        return make()


def filled(model, init=True, **options):
    swt.shard(model, init=init, device=DEVICE, **(RELEASING | options))
    return swt.full_state_dict(model)


def varied():
    net = Net(width=33)
    net.attention = nn.MultiheadAttention(32, 2)
    net.statistics = nn.BatchNorm1d(5)
    net.words = nn.Sequential(nn.Linear(32, 51), nn.Embedding(51, 32, padding_idx=2))
    net.words[0].weight = net.words[1].weight
    return net


def assert_drawn_alike(weights, reference):
    """Constants are equal, and random tensors have the same spread."""
    assert list(weights) == list(reference)
    for name, expected in reference.items():
        actual, expected = weights[name].double(), expected.double().cpu()
        assert torch.equal(actual == 0, expected == 0), name
        if expected.unique().numel() == 1:
            assert torch.equal(actual, expected), name
        else:
            ratio = actual.square().mean().sqrt() / expected.square().mean().sqrt()
            assert abs(ratio.log()) < 4 / expected.numel() ** 0.5, name


def test_one_seed_gives_one_model_at_any_size_and_stage():
    def body(rank, stage):
        weights = filled(on_meta(varied), stage=stage, keep_bytes=100 * stage)
        draw = torch.rand(1).item()
        again = filled(on_meta(varied, seed=rank), stage=stage)  # Only rank 0's seed counts.
        torch.testing.assert_close(again, weights, rtol=0, atol=0)
        with torch.device("meta"):
            second = varied()
        assert not torch.equal(filled(second)["last.weight"], weights["last.weight"])
        return weights, draw

    results = [r for w, stage in [(1, 1), (2, 2), (3, 3)] for r in run_ranks(w, body, stage)]
    torch.testing.assert_close(results, results[:1] * len(results), rtol=0, atol=0)
    weights = results[0][0]
    assert_drawn_alike(weights, varied().state_dict())
    assert not torch.equal(weights["blocks.0.up.weight"], weights["blocks.1.up.weight"])


def test_a_function_acts_as_in_apply_on_what_has_no_values():
    def rule(module):
        for parameter in module.parameters(recurse=False):
            parameter.copy_(torch.arange(parameter.numel()).sin().view_as(parameter))
        if isinstance(module, nn.LayerNorm):
            module.bias = nn.Parameter(module.weight / 3)
        if isinstance(module, Net):
            for depth, block in enumerate(module.blocks):
                block.down.weight.data.mul_(0.5**depth)

    def body(_rank):
        model, reference, other = on_meta(), build(), build(seed=1)
        with torch.no_grad():
            reference.apply(rule)
        model.first, reference.first = build(seed=1).first, other.first
        stored = {"blocks.1.down.weight": other.blocks[1].down.weight}
        reference.load_state_dict(stored, strict=False)
        options = {"weights": stored, "init": rule, "device": DEVICE, **RELEASING}
        with pytest.warns(UserWarning) as caught:
            model, optimizer = swt.shard(model, sgd(model), **options)
        kept, initialized = (str(warning.message) for warning in caught)
        assert kept.endswith("keep their values: 'first.weight', 'first.bias'")
        assert "are initialized: 'blocks.0.norm.weight'" in initialized
        assert_same_weights(model, reference, tolerance=0)
        assert_trains_like(reference, model, optimizer)

    run_ranks(3, body)


def test_what_a_rule_cannot_fill_is_named_on_every_rank_and_the_model_stays():
    def after_reset(edit):
        def rule(module):
            getattr(module, "reset_parameters", lambda: None)()
            if isinstance(module, Net):
                edit(module)

        return rule

    def body(_rank):
        for dtype in (torch.float32, torch.int64, torch.bool, torch.uint8):
            model = on_meta()
            model.blocks[2].register_buffer("table", torch.ones(3, dtype=dtype, device="meta"))
            with pytest.raises(ValueError, match=r"'blocks\.2\.table': the model's own rule"):
                filled(model)
        model = on_meta()
        model.scale = nn.Parameter(torch.ones(3, device="meta"))
        parameters = list(model.parameters())
        for edit, message in [
            (lambda net: net.scale[:2].zero_(), "'scale': the function"),
            (lambda net: net.scale.mul_(0), "'scale': the function"),
            (lambda net: net.scale.zero_().add_(net.blocks[0].up.bias[:3]), "has no values there"),
            (lambda net: setattr(net, "scale", nn.Parameter(torch.ones(2))), r"the shape \(2,\)"),
            (lambda net: net.absent, "no attribute 'absent'"),
        ]:
            with pytest.raises((ValueError, AttributeError, RuntimeError), match=message):
                filled(model, after_reset(edit))
        assert all(
            p is q and p.is_meta for p, q in zip(model.parameters(), parameters, strict=True)
        )
        with pytest.raises(TypeError, match="init must be"):
            filled(model, "normal")
        with pytest.raises(ValueError, match="init=True"):
            filled(model, False)
        assert (
            filled(model, after_reset(lambda net: net.scale.fill_(2)))["scale"].tolist() == [2] * 3
        )
        adding = after_reset(lambda net: net.register_buffer("late", torch.ones(1)))
        with pytest.raises(ValueError, match="init adds 'late'"):
            filled(on_meta(), adding)

    run_ranks(2, body)


def test_only_a_vocabulary_may_grow():
    def body(_rank):
        rows = torch.rand(30, 8, generator=torch.Generator().manual_seed(1))
        with pytest.warns(UserWarning, match=r"last rows .*'0\.weight'"):
            weight = filled(on_meta(tied), weights={"1.weight": rows})["0.weight"]
        assert torch.equal(weight, torch.cat([rows, filled(on_meta(tied))["0.weight"][30:]]))
        for model, init, name, stored, end in [
            (on_meta(tied), None, "0.weight", rows, r"init=True\)"),
            (on_meta(tied), True, "0.weight", torch.ones(38, 8), "model"),
            (on_meta(tied), True, "0.weight", torch.ones(37, 7), "model"),
            (tied(), True, "0.weight", rows, "model"),
            (on_meta(), True, "last.weight", torch.ones(5, 6), "model"),
        ]:
            with pytest.raises(ValueError, match=f"has the shape .*{end}$"):
                filled(model, init, weights={name: stored})

    run_ranks(2, body)


def test_zero_init_says_what_to_do_instead_and_that_works():
    def body(_rank):
        warns = pytest.warns(UserWarning, match="does not shard.*init=True")
        with warns as caught, swt.zero.Init(enabled=False), swt.zero.Init():
            assert not Net().last.weight.is_meta
        assert [warning.filename for warning in caught] == [__file__]
        config = {
            "train_batch_size": 2,
            "bf16": {"enabled": True},
            "zero_optimization": {"stage": 3},
        }
        engine, *_ = swt.initialize(model=on_meta(), config=config, init=True)
        assert_same_weights(engine.module, filled(on_meta().bfloat16()), tolerance=0)

    run_ranks(2, body)


@host_only
@pytest.mark.parametrize("optimizer", [None, pytest.param(adamw, marks=pytest.mark.large)])
def test_no_rank_passes_its_plan_by_more_than_two_units(optimizer):
    def body(_rank):
        filled(on_meta())  # What PyTorch sets up at its first use is no part of the model.
        model = on_meta(large_net)
        Path("/proc/self/clear_refs").write_text("5")
        start = kibibytes("status", "VmHWM")
        swt.shard(model, optimizer and optimizer(model), init=True, device="cpu")
        plan = swt._state.state_of(model).library.plan
        return 1024 * (kibibytes("status", "VmHWM") - start), plan.device_bytes + plan.host_bytes

    for rank, (peak, planned) in enumerate(run_ranks(4, body)):
        print(f"rank {rank}: peak {peak / MIB:.1f} MiB, planned {planned / MIB:.1f} MiB")
        assert peak <= planned + 2 * MODEL_BYTES / DEPTH
        assert optimizer or peak < MODEL_BYTES / 2
