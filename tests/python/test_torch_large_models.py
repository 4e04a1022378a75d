"""Models of Transformers and PEFT that start on the meta device."""

import os
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants as hub_constants
from transformers import (
    AutoModelForCausalLM,
    BartConfig,
    BartForConditionalGeneration,
    GPT2Config,
    GPT2LMHeadModel,
    LlamaConfig,
    LlamaForCausalLM,
    LlamaForSequenceClassification,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from test_torch_init import assert_drawn_alike, filled, on_meta
from test_torch_transformers import mixtral, next_token
from unsharded import assert_same_weights, build, tokens

peft = pytest.importorskip("peft")

TOKENS = {"bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 1}


def gpt2(vocab_size=37):
    sizes = {"n_positions": 16, "n_embd": 24, "n_layer": 3, "n_head": 2}
    return GPT2LMHeadModel(GPT2Config(vocab_size=vocab_size, **sizes, **TOKENS))


def llama(kind=LlamaForCausalLM, vocab_size=37, **options):
    sizes = {"hidden_size": 24, "intermediate_size": 21, "num_hidden_layers": 2}
    return kind(
        LlamaConfig(vocab_size=vocab_size, num_attention_heads=2, **sizes, **TOKENS, **options)
    )


def tied_llama(vocab_size=37):
    return llama(vocab_size=vocab_size, tie_word_embeddings=True)


def t5():
    sizes = {"d_model": 24, "d_kv": 4, "d_ff": 11, "num_layers": 2, "num_heads": 2}
    return T5ForConditionalGeneration(T5Config(vocab_size=37, decoder_start_token_id=0, **sizes))


def bart(vocab_size=37):
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1}
    sizes |= {"encoder_ffn_dim": 9, "decoder_ffn_dim": 9, "max_position_embeddings": 8}
    return BartForConditionalGeneration(BartConfig(vocab_size=vocab_size, **sizes))


def assert_same_logits(model, reference):
    with torch.no_grad():
        logits = [each.eval()(input_ids=tokens(0)).logits for each in (model, reference)]
    torch.testing.assert_close(*logits)


def test_a_new_model_is_drawn_as_transformers_draws_it():
    def body(_rank):
        for make in (gpt2, tied_llama, t5, mixtral, bart):
            model, reference = on_meta(make), build(make)
            weights = filled(model)
            assert_drawn_alike(weights, reference.state_dict())
            torch.testing.assert_close(dict(model.named_buffers()), dict(reference.named_buffers()))

    run_ranks(2, body)


def test_adapters_on_a_stored_base_start_as_in_peft(tmp_path):
    cases = [
        (gpt2, {"target_modules": ["c_proj", "wte"], "fan_in_fan_out": True}),
        (tied_llama, {"init_lora_weights": "gaussian", "modules_to_save": ["lm_head"]}),
        (llama, {"use_dora": True, "modules_to_save": ["embed_tokens"]}),
    ]

    def body(rank):
        for index, (make, options) in enumerate(cases):
            folder, base = tmp_path / str(index), build(make)
            if rank == 0:
                base.save_pretrained(folder)
            model = peft.get_peft_model(on_meta(make), peft.LoraConfig(**options))
            weights = filled(model, weights=folder)
            assert_same_logits(model, base)
            reference = peft.get_peft_model(base, peft.LoraConfig(**options))
            assert_drawn_alike(weights, reference.state_dict())
        model = peft.get_peft_model(on_meta(llama), peft.LoraConfig(init_lora_weights=False))
        assert all(t.any() for name, t in filled(model).items() if "lora_B" in name)
        for config in (peft.IA3Config(), peft.LoraConfig(init_lora_weights="nora")):
            with pytest.raises(ValueError, match=r"(ia3_l|lora_A)\.default.*own rule"):
                filled(peft.get_peft_model(on_meta(llama), config), weights=folder)
        model = on_meta(lambda: torch.nn.Transformer(4, 2, 1, 1, 5))  # It sets every matrix.
        config = peft.IA3Config(target_modules=["linear1"], feedforward_modules=[])
        with pytest.raises(ValueError, match=r"ia3_l\.default.*own rule"):
            filled(peft.get_peft_model(model, config))

    run_ranks(2, body)


def test_a_stored_adapter_keeps_its_values_or_is_refused(tmp_path):
    def loaded(base, **options):
        return peft.PeftModel.from_pretrained(base, adapter, low_cpu_mem_usage=True, **options)

    def body(_rank):
        build(llama).save_pretrained(tmp_path)
        options = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"]}
        trained = peft.get_peft_model(build(llama), peft.LoraConfig(use_dora=True, **options))
        for parameter in filter(lambda p: p.requires_grad, trained.parameters()):
            parameter.data.normal_()
        trained.save_pretrained(adapter, save_embedding_layers=False)
        model, plain = loaded(on_meta(llama), is_trainable=True), on_meta(llama)
        plain.load_adapter(str(adapter))
        for each in (model, loaded(on_meta(llama)), plain):
            with pytest.raises(ValueError, match=r"default.*loses its values"):
                filled(each, weights=tmp_path)
        named = ((name, p) for name, p in model.named_parameters() if ".default" in name)
        blanks = {name: torch.zeros_like(p, device="cpu") for name, p in named}
        model.load_state_dict(blanks, strict=False, assign=True)
        model.load_adapter(adapter, "default", is_trainable=True)
        for each in (model, loaded(build(llama, seed=1))):
            filled(each, None, weights=tmp_path)
            assert_same_weights(each, trained, tolerance=0)
        fresh = peft.get_peft_model(build(llama, seed=1), peft.LoraConfig(**options))
        filled(fresh, None, weights=tmp_path)
        assert_same_logits(fresh, build(llama))
        with pytest.raises(ValueError, match="is a PEFT adapter"):
            swt.load_weights(fresh, adapter / "adapter_model.safetensors", strict=False)

    adapter = tmp_path / "adapter"
    run_ranks(1, body)


def test_a_new_head_and_a_larger_vocabulary(tmp_path):
    def body(rank):
        for index, make in enumerate((gpt2, bart, llama)):
            folder, base = tmp_path / str(index), build(make, seed=1)
            for buffer in base.buffers():
                buffer += 0.5 * (buffer.dim() == 2)  # BART's bias has one row.
            if rank == 0:
                base.save_pretrained(folder)
            with pytest.warns(UserWarning, match="lacks the last rows"):
                weights = filled(on_meta(lambda: make(vocab_size=50)), weights=folder)  # noqa: B023
            base.resize_token_embeddings(50)
            if make is bart:  # Transformers pads this one with zeros.
                base.final_logits_bias.fill_(0.5)
            torch.testing.assert_close(weights, dict(base.cpu().state_dict()), rtol=0, atol=1e-5)
        model = on_meta(lambda: llama(LlamaForSequenceClassification, num_labels=5))
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS"))
        with pytest.warns(
            UserWarning, match=r"initialized: '[\w.]*score\.original_module\.weight'$"
        ):
            weights = filled(model, weights=folder)
        original, copy = (t for name, t in weights.items() if ".score." in name)
        assert torch.equal(original, copy) and 0.015 < copy.std() < 0.025

    run_ranks(2, body)


def test_a_head_for_other_labels_is_new_and_further_positions_are_drawn(tmp_path):
    def body(_rank):
        base = build(lambda: llama(LlamaForSequenceClassification, num_labels=7))
        base.save_pretrained(tmp_path)
        for labels in (5, 9):
            model = on_meta(partial(llama, LlamaForSequenceClassification, num_labels=labels))
            with pytest.raises(ValueError, match=r"score\.weight.*a new head, give shard\(init"):
                filled(model, None, weights=tmp_path)
            with pytest.warns(UserWarning, match=r"initialized: 'score\.weight'$"):
                weights = filled(model, weights=tmp_path)
            assert 0.015 < weights.pop("score.weight").std() < 0.025
            assert all(torch.equal(t, base.state_dict()[name].cpu()) for name, t in weights.items())
        with pytest.raises(ValueError, match=r"embed_tokens.*in the model$"):
            filled(on_meta(partial(llama, vocab_size=30)), weights=tmp_path)
        (base := build(gpt2)).save_pretrained(tmp_path)
        base.config.n_positions = 32
        weights = filled(on_meta(lambda: GPT2LMHeadModel(base.config)), weights=tmp_path)
        assert 0.015 < weights["transformer.wpe.weight"][16:].std(0).mean() < 0.025

    run_ranks(1, body)


def test_files_with_two_values_for_a_tied_weight_need_it_untied(tmp_path):
    def body(_rank):
        base, model = build(t5), on_meta(t5)
        base.lm_head.weight = torch.nn.Parameter(torch.randn_like(base.lm_head.weight))
        base.save_pretrained(tmp_path)
        with pytest.raises(ValueError, match=r"and 'lm_head\.weight' differ.*Untie"):
            filled(model, None, weights=tmp_path)
        model.lm_head.weight = torch.nn.Parameter(torch.empty_like(model.lm_head.weight))
        filled(model, None, weights=tmp_path)
        swt.save_pretrained(model, tmp_path / "saved")
        for reference in (base, T5ForConditionalGeneration.from_pretrained(tmp_path / "saved")):
            assert_same_weights(model, reference, tolerance=0)

    run_ranks(1, body)


def test_fused_experts_load_beside_a_larger_vocabulary_and_a_function(tmp_path):
    def body(_rank):
        base = build(mixtral)
        base.save_pretrained(tmp_path)
        base.config.vocab_size += 3
        model = on_meta(lambda: MixtralForCausalLM(base.config))
        weights = filled(model, lambda m: [p.zero_() for p in m.parameters()], weights=tmp_path)
        for name, stored in base.state_dict().items():
            assert torch.equal(weights[name][: len(stored)], stored.cpu())
            assert not weights[name][len(stored) :].any()
        torch.testing.assert_close(dict(model.named_buffers()), dict(base.named_buffers()))

    run_ranks(1, body)


def test_a_hub_name_is_looked_up_by_rank_0_alone(tmp_path):
    def cached(name):
        repository = tmp_path / f"models--some--{name}"
        (repository / "refs").mkdir(parents=True)
        (repository / "refs/main").write_text("a" * 40)
        return repository / "snapshots" / ("a" * 40)

    def body(rank):
        base = build(gpt2)
        if rank == 0:
            base.save_pretrained(cached("model"), max_shard_size="20KB")
            base.config.save_pretrained(cached("config"))
        hub_constants.HF_HUB_OFFLINE = True
        hub_constants.HF_HUB_CACHE = str(tmp_path / "empty" if rank else tmp_path)
        os.chdir(tmp_path)
        assert_same_weights(on_hub("some/model"), base, tolerance=0)
        for name, message in [
            ("some/other", "no file or folder 'some/other', and no model of that name"),
            ("some/config", "has neither model.safetensors"),
            ("./some", "no file or folder some$"),
            ("some/model.safetensors", "no file or folder some/model.safetensors$"),
            (Path("some/model"), "no file or folder some/model$"),
        ]:
            with pytest.raises(FileNotFoundError, match=message):
                on_hub(name)

    def on_hub(name):
        return swt.shard(on_meta(gpt2), weights=name, device=DEVICE)[0]

    run_ranks(2, body)


@pytest.mark.large
def test_the_examples_of_the_page_run_on_a_model_from_the_hub(tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/large-models.md").read_text()

    def body(rank):
        os.chdir(tmp_path)
        names = {}
        for code in re.findall("^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
            exec(code, names)
        model, optimizer = names["model"], names["optimizer"]
        base = AutoModelForCausalLM.from_pretrained(names["name"], dtype=torch.float32).to(DEVICE)
        assert_same_logits(model, base)
        next_token(model, rank, 0).backward()
        optimizer.step()
        swt.save_pretrained(model, "tuned")
        assert_same_logits(model, peft.PeftModel.from_pretrained(base, "tuned"))

    run_ranks(2, body, timeout=500)
