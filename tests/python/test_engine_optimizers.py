"""The config's optimizers that torch.optim lacks: their formulas, and the engine that runs them."""

import copy
import warnings

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

import shardwire.torch as deepspeed
from ranks import DEVICE, run_ranks
from shardwire.cli import plan, shapes
from shardwire.dsconfig import ConfigError, ConfigWarning, read_config
from shardwire.torch.deepspeed import _optimizers, ops
from shardwire.torch.deepspeed.ops import _muon

# Optimizers import this on first use, which would cost every rank seconds.
torch.optim.SGD([torch.zeros(1)])


def config_of(kind, params, **keys):
    return {"optimizer": {"type": kind, "params": params}, "gradient_clipping": 0} | keys


def make(kind, params, model, parameters=None):
    recipe = read_config(config_of(kind, params)).optimizer
    return _optimizers.make(recipe, model, parameters or list(model.parameters()))


# Each formula takes float64 arrays, updates the averages m and v in place, and returns the weights.
def lion(w, g, m, _v, _step, lr=1e-3, betas=(0.9, 0.999), weight_decay=0):
    direction = np.sign(betas[0] * m + (1 - betas[0]) * g)
    m[...] = betas[1] * m + (1 - betas[1]) * g
    return w - lr * (direction + weight_decay * w)


def advance(g, m, v, betas=(0.9, 0.999)):
    m[...] = betas[0] * m + (1 - betas[0]) * g
    v[...] = betas[1] * v + (1 - betas[1]) * g * g


def adam(w, g, m, v, _step, bias_correction, lr=1e-3, weight_decay=0, adam_w_mode=True):
    advance(g if adam_w_mode else g + weight_decay * w, m, v)
    return w - lr * (m / (np.sqrt(v) + 1e-8) + adam_w_mode * weight_decay * w)


def adagrad(w, g, _m, v, _step):
    v += g * g
    return w - 1e-2 * g / (np.sqrt(v) + 1e-10)


def lamb(w, g, m, v, step, lr=1e-3, eps=1e-8, weight_decay=0, **options):
    advance(g, m, v)
    root = np.sqrt(v + eps) if options.get("eps_inside_sqrt") else np.sqrt(v) + eps
    update = m / root + weight_decay * w
    limits = options.get("min_coeff", 0.01), options.get("max_coeff", 10)
    trust = np.clip(np.linalg.norm(w) / np.linalg.norm(update), *limits) if w.any() else 1
    if options.get("bias_correction", True):
        lr *= np.sqrt(1 - 0.999**step) / (1 - 0.9**step)
    return w - lr * trust * update


def muon(w, g, m, _v, _step, lr=0.02, momentum=0.95, weight_decay=0, ns_method=None):
    """The iteration is a polynomial in the singular values."""
    m[...] = momentum * m + (1 - momentum) * g
    update = (1 - momentum) * g + momentum * m
    matrices = update.reshape(len(w), -1) if w.ndim == 4 else update
    left, values, right = np.linalg.svd(matrices, full_matrices=False)
    values /= np.linalg.norm(values, axis=-1, keepdims=True) + 1e-7
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    scale = max(1, matrices.shape[-2] / matrices.shape[-1]) ** 0.5
    direction = (left * values[..., None, :] @ right).reshape(w.shape)
    return w - lr * (scale * direction + weight_decay * w)


@pytest.mark.parametrize(
    ("formula", "params"),
    [
        (lion, {}),
        (lion, {"lr": 0.01, "betas": [0.5, 0.8], "weight_decay": 0.3}),
        (adam, {"bias_correction": False, "weight_decay": 0.3}),
        (adam, {"bias_correction": False, "weight_decay": 0.3, "adam_w_mode": False, "lr": 0.01}),
        (adagrad, {}),
        (lamb, {}),
        (lamb, {"lr": 0.1, "weight_decay": 0.3, "max_coeff": 0.2, "bias_correction": False}),
        (lamb, {"lr": 0.1, "eps": 0.01, "eps_inside_sqrt": True, "min_coeff": 2}),
        (muon, {}),
        (muon, {"lr": 0.1, "momentum": 0.5, "weight_decay": 0.3}),
        (muon, {"ns_method": "standard"}),
    ],
)
def test_each_optimizer_follows_its_formula_with_deepspeeds_defaults(formula, params):
    random = np.random.default_rng(0)
    sizes = [(9, 23), (23, 9), (16, 16), (3, 14, 5), (20, 2, 3, 2), (1, 7)]
    starts = [random.standard_normal(size) * bool(index) for index, size in enumerate(sizes)]
    model = nn.ParameterList(torch.tensor(start, dtype=torch.float32) for start in starts)
    optimizer = make(formula.__name__, params, model)
    expected = [[start, np.zeros_like(start), np.zeros_like(start)] for start in starts]
    for step in range(1, 5):
        for parameter, arrays in zip(model, expected, strict=True):
            gradient = random.standard_normal(parameter.shape)
            parameter.grad = torch.tensor(gradient, dtype=torch.float32)
            arrays[0] = formula(arrays[0], gradient, *arrays[1:], step, **params)
        optimizer.step()
    for parameter, start, (weights, _, _) in zip(model, starts, expected, strict=True):
        error = np.linalg.norm(parameter.detach().numpy() - weights)
        assert error < 1e-3 * np.linalg.norm(weights - start)


@pytest.mark.parametrize(("method", "tolerance"), [("gram", 0.02), ("standard", 0.06)])
def test_muons_iteration_holds_in_the_types_of_a_gpu(method, tolerance):
    torch.manual_seed(0)
    x = torch.randn(3, 32, 96) * torch.logspace(0, -3, 32)[:, None]
    x /= torch.linalg.matrix_norm(x, keepdim=True)
    exact = _muon._orthogonalize(x.double(), "standard")
    found = _muon._orthogonalize(x.to(_muon._GPU_TYPES[method]), method)
    assert torch.dist(found.double(), exact) < tolerance * exact.norm()


def test_the_classes_that_scripts_import_are_the_configs():
    model = nn.Linear(2, 2)
    for kind, params, classes in [
        ("Lion", {}, [ops.lion.FusedLion, ops.lion.DeepSpeedCPULion]),
        ("Lamb", {}, [ops.lamb.FusedLamb]),
        ("Adagrad", {}, [ops.adagrad.DeepSpeedCPUAdagrad]),
        ("Adam", {"amsgrad": True}, [ops.adam.FusedAdam, ops.adam.DeepSpeedCPUAdam]),
        ("Adam", {"bias_correction": False}, [ops.adam.FusedAdam, ops.adam.DeepSpeedCPUAdam]),
    ]:
        expected = make(kind, params, model)
        for made in (create(model.parameters(), **params) for create in classes):
            assert (type(made), made.defaults) == (type(expected), expected.defaults)
    with pytest.raises(NotImplementedError, match="gradient_clipping"):
        ops.lamb.FusedLamb(model.parameters(), max_grad_norm=1)
    with pytest.raises(NotImplementedError, match="amsgrad without bias correction"):
        ops.adam.FusedAdam(model.parameters(), bias_correction=False, amsgrad=True)


@pytest.mark.parametrize(
    ("kind", "params", "message"),
    [
        ("Muon", {"per_head_muon": True}, "per_head_muon: .* Muon for each attention head"),
        ("Lamb", {"amsgrad": True}, "amsgrad: .* AMSGrad for Lamb"),
        ("Adam", {"amsgrad": True, "bias_correction": False}, "amsgrad: .* without bias"),
        ("Lion", {"eps": 1e-8}, "eps: unknown key"),
    ],
)
def test_an_option_that_is_not_built_is_refused_by_name(kind, params, message):
    with pytest.raises(ConfigError, match=message):
        read_config(config_of(kind, params))


def test_muon_warns_that_deepspeed_clips_something_else():
    with pytest.warns(ConfigWarning, match="clips Muon's gradients"):
        read_config({"optimizer": {"type": "Muon"}, "zero_optimization": {"stage": 2}})


class Net(nn.Module):
    def __init__(self, width=7):
        super().__init__()
        torch.manual_seed(0)
        self.wte = nn.Embedding(11, width)
        self.blocks = nn.Sequential(
            *(
                nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))
                for _ in range(3)
            )
        )
        self.lm_head = nn.Linear(width, 1)

    def forward(self, step, rank):
        tokens = torch.randint(11, (16,), generator=torch.Generator().manual_seed(9 * step + rank))
        tokens = tokens.to(self.wte.weight.device)
        return (self.lm_head(self.blocks(self.wte(tokens)))[:, 0] - tokens).square().mean()


def test_muon_takes_the_hidden_matrices_of_each_group_and_adam_the_rest():
    model = Net()
    early = [model.wte.weight, *model.blocks[0].parameters()]
    late = [*model.blocks[1:].parameters(), *model.lm_head.parameters()]
    groups = [{"params": iter(early)}, {"params": late, "lr": 0.5, "betas": (0.1, 0.2)}]
    params = {"lr": 0.3, "muon_lr": 0.4, "weight_decay": 0.1}
    found = [
        (len(group["params"]), group["lr"], group["weight_decay"], group.get("betas"))
        for group in make("Muon", params, model, groups).param_groups
    ]
    assert found == [
        (2, 0.4, 0.1, None),
        (3, 0.3, 0.1, (0.9, 0.95)),
        (4, 0.5, 0.1, None),
        (6, 0.5, 0.1, (0.1, 0.2)),
    ]
    adam_half = make("Muon", {"adam_w_mode": False}, model).parts[1]
    assert type(adam_half) is torch.optim.Adam
    assert (adam_half.defaults["lr"], adam_half.defaults["eps"]) == (3e-4, 1e-10)


RECIPES = [
    ("Muon", {"muon_lr": 0.02, "adam_lr": 0.01, "weight_decay": 0.1}),
    ("Lion", {"lr": 0.01, "weight_decay": 0.1}),
    ("Lamb", {"lr": 0.05, "weight_decay": 0.1}),
    ("Adagrad", {"initial_accumulator_value": 0.1, "lr_decay": 0.1}),
    ("Adam", {"lr": 0.01, "amsgrad": True, "betas": [0.5, 0.5]}),
    ("Adam", {"bias_correction": False}),
]


def halving(optimizer):
    return torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)


def test_the_engine_trains_and_resumes_each_as_one_process_does(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", DEVICE)
    expected = []
    for kind, params in RECIPES:
        model = Net()
        optimizer = make(kind, params, model)
        scheduler = halving(optimizer)
        for step in range(4):
            model.zero_grad()
            (sum(model(step, share) for share in range(6)) / 6).backward()
            norm = nn.utils.clip_grad_norm_(model.parameters(), 2.0)
            optimizer.step()
            scheduler.step()
        assert norm > 2
        expected.append((copy.deepcopy(model.state_dict()), float(norm)))

    def run(rank, world, first):
        warnings.filterwarnings("ignore", ".*clips Muon's gradients")
        for index, (kind, params) in enumerate(RECIPES):
            zero = {"stage": 1 + (index + first) % 3, "stage3_param_persistence_threshold": 0}
            zero["offload_optimizer"] = {"device": "cpu", "ratio": first / 4}
            keys = {"gradient_clipping": 2, "gradient_accumulation_steps": 6 // world}
            config = config_of(kind, params, zero_optimization=zero, **keys)
            engine = deepspeed.initialize(model=Net(), lr_scheduler=halving, config=config)[0]
            if first:
                engine.load_checkpoint(tmp_path / str(index))
            for step in (first, first + 1):
                for share in range(rank, 6, world):
                    engine.backward(engine(step, share))
                    engine.step()
            if not first:
                engine.save_checkpoint(tmp_path / str(index))
                continue
            weights, norm = expected[index]
            found = deepspeed.full_state_dict(engine.module)
            torch.testing.assert_close(found, weights, msg=lambda text, k=kind: f"{k}: {text}")
            assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)

    run_ranks(3, lambda rank: run(rank, 3, first=0))
    run_ranks(2, lambda rank: run(rank, 2, first=2))


def test_the_plan_is_what_the_largest_rank_holds(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", DEVICE)
    safetensors.torch.save_file(Net(128).state_dict(), tmp_path / "model.safetensors")
    configs = [config_of(*recipe, zero_optimization={"stage": 3}) for recipe in RECIPES]

    def body(rank):
        held = []
        for config in configs:
            engine = deepspeed.initialize(model=Net(128), config=config)[0]
            engine.backward(engine(0, rank))
            engine.step()
            held.append(engine.optimizer.stats()["state_bytes"])
        return held

    for config, *held in zip(configs, *run_ranks(2, body), strict=True):
        report = plan.make_report(read_config(config), shapes.read_weights(tmp_path), 2, None, None)
        assert report["state_bytes"] == pytest.approx(max(held), rel=0.01), config


def test_a_list_of_optimizers_is_scaled_skipped_and_restored_as_one(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", DEVICE)

    def both(parameters):
        return [ops.lion.FusedLion(parameters[:3]), torch.optim.AdamW(parameters[3:])]

    def body(rank):
        fp16 = {"enabled": True, "initial_scale_power": 4, "hysteresis": 1}
        config = {"fp16": fp16, "scheduler": {"type": "WarmupLR", "params": {"warmup_min_lr": 0.1}}}
        engine, optimizer, *_ = deepspeed.initialize(model=Net(), optimizer=both, config=config)

        def moved(factor):
            before = deepspeed.full_state_dict(engine.module)
            engine.backward(engine(0, rank) * factor)
            engine.step()
            after = deepspeed.full_state_dict(engine.module)
            return {not torch.equal(before[name], after[name]) for name in before}

        assert moved(float("inf") if rank else 1) == {False}
        assert (optimizer.overflow, optimizer.cur_scale, engine.get_lr()) == (True, 8, [0.1, 0.1])
        assert moved(1) == {True} and not optimizer.overflow
        saved = copy.deepcopy(optimizer.state_dict())
        moved(1)
        optimizer.load_state_dict(saved)
        for part, state in zip(optimizer.parts, saved["optimizers"], strict=True):
            torch.testing.assert_close(part.state_dict()["state"], state["state"])
        assert engine.get_lr() == [0.1, 0.1] and len(optimizer.state) == 15

    run_ranks(2, body)
