"""save_pretrained(), beside what Transformers and PEFT write for the unsharded model."""

import json
import resource
import signal
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from transformers import NomicBertConfig, NomicBertModel, ViTConfig, ViTModel

import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from system import sync_files_only
from test_torch_memory import MIB, MODEL_BYTES, kibibytes, large_net, tied
from test_torch_transformers import gpt2, llama, mixtral, next_token, t5
from unsharded import build, compare, shard, tokens

peft = pytest.importorskip("peft")

ENCODER = {"hidden_size": 8, "intermediate_size": 5, "num_hidden_layers": 2}


def vit():
    return ViTModel(ViTConfig(image_size=4, patch_size=2, num_attention_heads=2, **ENCODER))


def nomic():
    """Its files hold q, k and v as one tensor."""
    return NomicBertModel(NomicBertConfig(vocab_size=37, num_attention_heads=2, **ENCODER))


def contents(folder):
    """The tensors in each folder, however they are split into files, and the configs."""
    tensors, configs = {}, {}
    for path in folder.rglob("*"):
        name = path.relative_to(folder)
        if path.suffix == ".safetensors":
            tensors |= {str(name.parent / key): t for key, t in load_file(path).items()}
        elif path.name.endswith("config.json"):
            configs[name] = json.loads(path.read_text())
    return tensors, configs


def assert_same_folders(actual, expected):
    (tensors, configs), (expected_tensors, expected_configs) = contents(actual), contents(expected)
    assert configs == expected_configs
    torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)


def files(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("error:the saving rules")
@pytest.mark.parametrize(
    ("world_size", "make", "options"),
    [
        (1, t5, {"stage": 1}),
        (2, mixtral, {}),
        (2, nomic, {"units": nn.Linear}),
        (3, gpt2, {"dtype": torch.bfloat16}),
        pytest.param(4, vit, {"stage": 2}, marks=pytest.mark.large),
    ],
)
def test_the_folder_is_the_one_that_transformers_writes(tmp_path, world_size, make, options):
    def body(rank):
        model, _ = shard(make, **options)
        reference = build(make).to(options.get("dtype"))
        if rank == 0:
            reference.save_pretrained(tmp_path / "expected")
        for limit in (300, 1 << 20, 2000):  # Each save must clear the one before.
            swt.save_pretrained(model, tmp_path / "saved", max_file_bytes=limit)
            if rank == 0:
                assert_same_folders(tmp_path / "saved", tmp_path / "expected")
                for path in (tmp_path / "saved").glob("*.safetensors"):
                    sizes = [tensor.nbytes for tensor in load_file(path).values()]
                    assert sum(sizes) <= limit or len(sizes) == 1
                loaded = type(model).from_pretrained(tmp_path / "saved").to(DEVICE)
                expected = reference.state_dict()
                torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)

    run_ranks(world_size, body)


def test_a_trained_and_wrapped_model_with_a_tie_of_its_own_loads(tmp_path):
    def make():
        model = llama()
        model.lm_head.weight = model.model.embed_tokens.weight
        return model

    def body(_rank):
        model, _ = compare(make, next_token, passes=[1], stages=[3])
        model.model.layers[1] = checkpoint_wrapper(model.model.layers[1])
        swt.save_pretrained(torch.compile(model, backend="eager"), tmp_path)
        loaded = type(model).from_pretrained(tmp_path).to(DEVICE)
        with torch.no_grad():
            assert torch.equal(loaded(tokens(0)).logits, model(tokens(0)).logits)

    run_ranks(2, body)


def test_adapters_are_written_as_peft_writes_them(tmp_path):
    def two_adapters():
        saved = ["lm_head", "input_layernorm"]
        model = peft.get_peft_model(llama(), lora(modules_to_save=saved, use_dora=True))
        model.add_adapter("other", lora(target_modules=["embed_tokens", "up_proj"]))
        return model

    def added_by_transformers():
        model = llama()
        model.add_adapter(lora())
        return model

    lora = partial(peft.LoraConfig, r=3, init_lora_weights=False)
    prompt = peft.PromptEncoderConfig(
        task_type="CAUSAL_LM", num_virtual_tokens=3, encoder_hidden_size=5
    )
    cases = [
        two_adapters,
        added_by_transformers,
        lambda: peft.get_peft_model(gpt2(), lora(bias="all", fan_in_fan_out=True)),
        lambda: peft.get_peft_model(llama(), prompt),
    ]

    def body(rank):
        for index, make in enumerate(cases):
            saved, expected = tmp_path / f"saved-{index}", tmp_path / f"expected-{index}"
            model, optimizer = shard(make)
            swt.save_pretrained(model, saved)
            next_token(model, rank, 0).backward()
            optimizer.step()
            if rank == 0:
                build(make).save_pretrained(expected)
                assert_same_folders(saved, expected)
                assert files(saved).keys() == files(expected).keys()
        swt.save_pretrained(shard(gpt2)[0], saved)
        assert not list(saved.glob("adapter*"))  # from_pretrained() would apply it.

    run_ranks(2, body)


def test_a_failure_reaches_every_rank_and_leaves_the_earlier_save(tmp_path):
    def body(rank):
        model, _ = shard(tied)
        swt.save_pretrained(model, tmp_path)
        before, rename = files(tmp_path), Path.rename
        assert load_file(tmp_path / "model.safetensors").keys() == {"0.weight"}
        other, _ = shard(gpt2)

        def failing_rename(source, target):
            if target == tmp_path / "model.safetensors.index.json":
                raise OSError("the last move failed")
            return rename(source, target)

        with pytest.MonkeyPatch.context() as patch, pytest.raises(OSError, match="last move"):
            patch.setattr(Path, "rename", failing_rename)
            swt.save_pretrained(other, tmp_path, max_file_bytes=1000)
        assert files(tmp_path) == before
        with pytest.raises(OSError, match="File exists"):
            swt.save_pretrained(other, tmp_path / "model.safetensors")
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (2200, 2200))  # A disk that fills midway.
        with pytest.raises(Exception, match="too large"):
            swt.save_pretrained(other, tmp_path, max_file_bytes=1000)
        assert files(tmp_path) == before
        swt.load_weights(model, tmp_path)

    run_ranks(2, body)


@host_only
@pytest.mark.large
def test_no_rank_holds_more_than_a_file_and_a_few_units(tmp_path):
    def private_peak():
        """A gather maps the other ranks' shards, which takes no new memory."""
        return 1024 * (kibibytes("status", "VmHWM") - kibibytes("status", "RssShmem"))

    def body(_rank):
        model, _ = swt.shard(build(large_net))
        Path("/proc/self/clear_refs").write_text("5")
        start = private_peak()
        swt.save_pretrained(model, tmp_path, max_file_bytes=8 * MIB)
        return private_peak() - start

    peaks = run_ranks(2, body)
    print("MiB above the sharded model:", [round(peak / MIB, 1) for peak in peaks])
    assert max(peaks) < MODEL_BYTES / 3


def test_a_file_system_that_cannot_sync_a_folder_takes_a_save(tmp_path):
    def body(_rank):
        model, _ = shard(optimizer=None)
        with mock.patch("os.fsync", sync_files_only):
            swt.save_pretrained(model, tmp_path)
        assert load_file(tmp_path / "model.safetensors").keys() == build().state_dict().keys()

    run_ranks(1, body)
