"""`shardwire plan` with a model's config, against what initialize() plans and what passes take."""

import json
import weakref

import numpy as np
import peft
import pytest
import torch
import transformers
from safetensors.numpy import save_file
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import shardwire.torch as deepspeed
from ranks import host_only, run_ranks
from shardwire.torch._state import state_of
from test_cli import plan  # noqa: F401

SIZES = {"hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4, "vocab_size": 1031}
NO_TOKENS = {"bos_token_id": 0, "eos_token_id": 0}
MODELS = {
    "llama": (transformers.LlamaForCausalLM, {"intermediate_size": 223, "num_key_value_heads": 2}),
    "gpt2": (transformers.GPT2LMHeadModel, {"attn_pdrop": 0.0, "n_positions": 96}),
}


def build(name, lora=None, dtype=torch.float32):
    kind, fields = MODELS[name]
    model = kind(kind.config_class(**SIZES, **NO_TOKENS, **fields)).to(dtype)
    return peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=lora)) if lora else model


@pytest.fixture
def folders(tmp_path):
    for name, (kind, fields) in MODELS.items():
        config = kind.config_class(**SIZES, **NO_TOKENS, **fields, architectures=[kind.__name__])
        config.save_pretrained(tmp_path / name)
    return {name: tmp_path / name for name in MODELS}


@host_only
def test_the_plan_is_the_one_that_initialize_makes(plan, folders, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    releasing = {"stage3_param_persistence_threshold": 100}
    offload = {"offload_optimizer": {"device": "cpu", "ratio": 0.3}}
    muon = {"optimizer": {"type": "Muon"}, "gradient_clipping": 0}
    jobs = []
    for name, stage, lora, keys in (
        ("llama", 3, None, {"zero": releasing | offload}),
        ("llama", 3, "all-linear", {"zero": releasing, "bf16": {"enabled": False}}),
        ("llama", 2, ["q_proj", "down_proj"], {}),
        ("gpt2", 3, None, {"zero": releasing | {"leaf_module": {"names": "transformer"}}}),
        ("gpt2", 1, None, muon),
    ):
        targets = ",".join(lora) if isinstance(lora, list) else lora
        flags = ["--lora-rank", 3, "--lora-targets", targets] if lora else []
        keys = {"optimizer": {"type": "AdamW"}} | keys
        report = plan(stage, "--model", folders[name] / "config.json", "--ranks", 3, *flags, **keys)
        jobs.append((name, lora, json.loads((tmp_path / "ds.json").read_text()), report))

    def body(_rank):
        for name, lora, config, report in jobs:
            model = build(name, lora)
            deepspeed.initialize(model=model, config=config, dist_init_required=False)
            made = vars(state_of(model).library.plan)
            for key in ("device_bytes", "host_bytes", "state_bytes", "offload_ratio"):
                assert report[key] == made[key], (name, lora, key)
            assert report["parameters"] == model.num_parameters()
            assert report["trained_parameters"] == model.num_parameters(only_trainable=True)

    run_ranks(3, body)


class Peak(TorchDispatchMode):
    """The most bytes that the tensors made inside it have held at one time."""

    def __init__(self, model):
        super().__init__()
        self.now = self.most = 0
        self.seen = weakref.WeakSet(p.untyped_storage() for p in model.parameters())

    def add(self, size):
        self.now += size
        self.most = max(self.most, self.now)

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        for leaf in tree_leaves(result):
            if (
                isinstance(leaf, torch.Tensor)
                and (memory := leaf.untyped_storage()) not in self.seen
            ):
                self.seen.add(memory)
                self.add(memory.nbytes())
                weakref.finalize(memory, self.add, -memory.nbytes())
        return result


def measured(model, shape, checkpointing):
    if checkpointing:
        enable = getattr(model, "activation_checkpointing_enable", None)
        (enable or model.gradient_checkpointing_enable)()
    for parameter in filter(lambda p: p.requires_grad, model.parameters()):
        # A sharded model hands each gradient over at once.
        parameter.register_post_accumulate_grad_hook(lambda p: setattr(p, "grad", None))
    tokens = torch.randint(1, 50, shape)
    with Peak(model) as peak:
        output = model(input_ids=tokens, labels=tokens)
        output.loss.backward()
    return peak.most


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(
    ("name", "dtype", "lora"),
    [("llama", "bfloat16", None), ("llama", "bfloat16", "all-linear"), ("gpt2", "float32", None)],
)
def test_the_estimate_of_activations_is_a_little_above_their_peak(
    plan,  # noqa: F811
    folders,
    name,
    dtype,
    lora,
    checkpointing,
):
    flags = ["--dtype", dtype, "--sequence-length", 67, *["--checkpointing"] * checkpointing]
    flags += ["--lora-rank", 3, "--lora-targets", lora] if lora else []
    report = plan(3, "--model", folders[name], *flags, bf16={}, train_batch_size=3)
    peak = measured(build(name, lora, getattr(torch, dtype)), (3, 67), checkpointing)
    assert 0.95 < report["activations"]["bytes"] / peak < 1.4


def test_what_cant_be_built_or_estimated_is_said(plan, folders, tmp_path):  # noqa: F811
    gpt2 = ("--model", folders["gpt2"])
    assert plan(3, *gpt2)["activations"]["sequence_length"] == 96
    assert "has no module 'q_proj'" in plan(3, *gpt2, "--lora-rank=2", "--lora-targets=c_fc,q_proj")
    assert "trained: 2,048" in plan(3, *gpt2, "--lora-rank", 2, as_json=False)

    transformers.ResNetConfig(depths=[1], hidden_sizes=[8]).save_pretrained(tmp_path / "resnet")
    assert plan(3, "--model", tmp_path / "resnet", "--device-memory", "2G")["room_bytes"] == 1 << 30

    (folders["gpt2"] / "config.json").write_text('{"model_type": "unheard_of"}')
    assert "can't be built from its config" in plan(3, *gpt2)
    save_file({"embed": np.zeros(77, "f2")}, folders["gpt2"] / "model.safetensors")
    assert plan(3, *gpt2)["parameters"] == 77


@pytest.mark.large
def test_a_hub_name_is_planned_from_its_config(plan):  # noqa: F811
    report = plan(3, "--model", "distilbert/distilgpt2")
    assert (report["parameters"], report["blocks"]) == (81_912_576, 6)
