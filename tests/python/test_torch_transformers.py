"""Models of Transformers and PEFT, small and with random weights."""

import contextlib
import importlib
from functools import partial

import pytest
import torch
from transformers import (
    Adafactor,
    BartConfig,
    BartForConditionalGeneration,
    GPT2Config,
    GPT2LMHeadModel,
    GPT2Model,
    LlamaConfig,
    LlamaForCausalLM,
    MixtralConfig,
    MixtralForCausalLM,
    T5Config,
    T5ForConditionalGeneration,
)

import rules
import shardwire.torch as swt
from groups import gloo
from ranks import DEVICE, run_ranks
from unsharded import RELEASING, assert_same_weights, build, compare, sgd, shard, tokens

with contextlib.suppress(ModuleNotFoundError):
    importlib.import_module("peft")  # Here, or every forked rank would pay for it.

TOKENS = {"vocab_size": 37, "bos_token_id": 0, "eos_token_id": None, "pad_token_id": None}
LOADING = {"device": DEVICE, **RELEASING}
every_world = pytest.mark.parametrize("world_size", [1, 2, 3])


def gpt2(kind=GPT2LMHeadModel):
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return kind(GPT2Config(n_positions=16, n_embd=12, n_layer=3, n_head=2, **dropout, **TOKENS))


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 3}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return LlamaForCausalLM(LlamaConfig(**sizes, **heads, **TOKENS))


def mixtral():
    sizes = {"hidden_size": 8, "intermediate_size": 4, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2}
    # Expert 10 sorts before expert 2 as text.
    return MixtralForCausalLM(MixtralConfig(num_local_experts=11, **sizes, **heads, **TOKENS))


def t5():
    sizes = {"d_model": 8, "d_kv": 4, "d_ff": 11, "num_layers": 2, "num_heads": 2}
    config = T5Config(vocab_size=37, dropout_rate=0.0, decoder_start_token_id=0, **sizes)
    return T5ForConditionalGeneration(config)


def lora(make=llama):
    peft = pytest.importorskip("peft")
    config = peft.LoraConfig(r=2, task_type="CAUSAL_LM", init_lora_weights=False)
    return peft.get_peft_model(make(), config)


def checkpointing(make, reentrant):
    model = make()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    return model


def next_token(model, rank, step):
    x = tokens(rank, step)
    return model(input_ids=x, labels=x).loss


def generate(model, count):
    prompt = {"input_ids": tokens(1), "attention_mask": torch.ones_like(tokens(1))}
    return model.eval().generate(**prompt, max_new_tokens=count, do_sample=False, pad_token_id=0)


@every_world
@pytest.mark.parametrize("make", [gpt2, llama, lora])
def test_training_with_and_without_gradient_checkpointing(make, world_size):
    def body(_rank):
        compare(make, next_token, passes=(1, 2), clip_norm=1.0)
        for reentrant in (False, True):
            _, optimizer = compare(
                partial(checkpointing, make, reentrant), next_token, passes=(1, 1)
            )
            assert optimizer.stats()["spilled_units"] == 0

    run_ranks(world_size, body)


def test_peft_switches_to_a_frozen_adapter_and_back_and_merges_in_a_reading_gather():
    peft = pytest.importorskip("peft")

    def make():
        model = lora()
        model.add_adapter("reference", peft.LoraConfig(r=3, init_lora_weights=False))
        model.set_adapter("default")
        return model

    def loss(model, rank, step):
        with torch.no_grad():
            model.set_adapter("reference")
            baseline = next_token(model, rank, step)
            model.set_adapter("default")
            with swt.gathered(model) if hasattr(model, "no_sync") else contextlib.nullcontext():
                model.merge_adapter()
                merged = next_token(model, rank, step)
                model.unmerge_adapter()
        return next_token(model, rank, step) * merged / baseline

    run_ranks(2, lambda _: compare(make, loss) and None)


def test_adalora_reads_the_weights_of_blocks_for_its_penalty():
    peft = pytest.importorskip("peft")
    config = peft.AdaLoraConfig(init_r=4, target_r=2, total_step=9, task_type="CAUSAL_LM")
    run_ranks(
        2, lambda _: compare(lambda: peft.get_peft_model(llama(), config), next_token) and None
    )


def test_an_encoder_and_decoder_that_share_their_embedding():
    run_ranks(2, lambda _: compare(t5, next_token, passes=(1, 1)) and None)


@every_world
def test_generate_runs_for_as_long_as_each_rank_likes(world_size, tmp_path):
    def body(rank):
        with gloo(tmp_path):
            for make in (gpt2, llama, lora, t5):
                reference, count = build(make), 2 + 3 * rank
                expected = generate(reference, count)
                for stage in (2, 3):
                    model, _ = shard(make, stage=stage)
                    assert torch.equal(generate(model, count), expected)
                    torch.distributed.barrier()
                    with swt.gathered(model):
                        assert rank != 0 or torch.equal(generate(model, count), expected)

    run_ranks(world_size, body)


def test_ranks_drop_different_layers():
    def bart():
        sizes = {"d_model": 8, "encoder_layers": 3, "decoder_layers": 3, "dropout": 0.0}
        for half in ("encoder", "decoder"):
            sizes |= {f"{half}_attention_heads": 2, f"{half}_ffn_dim": 9, f"{half}_layerdrop": 0.4}
        return BartForConditionalGeneration(BartConfig(vocab_size=37, use_cache=False, **sizes))

    def loss(model, rank, step):
        torch.manual_seed(10 * step + rank)
        return next_token(model, rank, step)

    def body(_rank):
        for make in (bart, partial(checkpointing, bart, False)):
            compare(make, loss, stages=[3])

    run_ranks(2, body)


def test_a_meta_model_loads_what_transformers_saved(tmp_path):
    def body(rank):
        # Tied names and an index; a rotary buffer that is not saved; a missing and a spare prefix.
        # Then tensors that Transformers 5 renames and fuses as it loads them.
        bare = partial(gpt2, GPT2Model)
        cases = [(gpt2, gpt2), (llama, llama), (bare, gpt2), (gpt2, bare), (mixtral, mixtral)]
        for index, (make_saved, make) in enumerate(cases):
            folder = tmp_path / f"{rank}-{index}"
            build(make_saved).save_pretrained(folder, max_shard_size="8KB")
            assert (folder / "model.safetensors.index.json").exists()
            with torch.device("meta"):
                model = make()
            reference = type(model).from_pretrained(folder).to(DEVICE)
            swt.shard(model, sgd(model), weights=folder, **LOADING)
            assert_same_weights(model, reference, tolerance=0)
            torch.testing.assert_close(model(tokens(0))[0], reference(tokens(0))[0])

    run_ranks(2, body)


def test_a_folder_loads_as_stored_when_the_rules_of_transformers_have_moved(tmp_path):
    def body(_rank):
        reference = build(gpt2)
        reference.register_buffer("spare", torch.ones(1))
        reference.save_pretrained(tmp_path)
        del reference.spare
        del pytest.importorskip("transformers.core_model_loading").rename_source_key
        with torch.device("meta"):
            model = gpt2()
        with pytest.warns(UserWarning, match="as they are stored"):
            swt.shard(model, sgd(model), weights=tmp_path, **LOADING)
        assert_same_weights(model, reference, tolerance=0)

    run_ranks(1, body)


def test_lora_adapters_keep_their_values_on_a_base_that_is_loaded_from_a_folder(tmp_path):
    def body(rank):
        build(llama).save_pretrained(tmp_path / str(rank))
        reference, model = build(lora), build(lora)
        for module in model.modules():
            for name, p in module.named_parameters(recurse=False):
                if not p.requires_grad:
                    setattr(module, name, torch.nn.Parameter(p.to("meta"), requires_grad=False))
        swt.shard(model, sgd(model), weights=tmp_path / str(rank), **LOADING)
        assert_same_weights(model, reference, tolerance=0)
        assert all("lora_" in name for name in swt.full_state_dict(model, trained_only=True))

    run_ranks(2, body)


def test_save_pretrained_works_while_gathered(tmp_path):
    def body(rank):
        model, _ = shard(gpt2)
        with swt.gathered(model):
            model.save_pretrained(tmp_path / str(rank))
        assert_same_weights(model, GPT2LMHeadModel.from_pretrained(tmp_path / str(rank)), 0)

    run_ranks(2, body)


def test_adafactor_matches_one_process_and_resumes_at_another_size(tmp_path):
    def make(model):
        return Adafactor([p for p in model.parameters() if p.numel()], beta1=0.9, weight_decay=0.1)

    def loss(model, _rank, step):
        return rules.awkward_loss(model, 0, step)

    def body(_rank, world_size):
        reference = rules.plain(make, world_size=1)
        for step in range(2 * world_size):
            reference.step(loss, step)
        for stage in (1, 2, 3):
            model, optimizer = rules.sharded(make, stage=stage, offload_ratio=stage / 4)
            if world_size > 1:
                swt.load(tmp_path / f"{world_size - 1}-{4 - stage}", model, optimizer)
            rules.train(model, optimizer, range(2 * world_size - 2, 2 * world_size), loss)
            assert_same_weights(model, reference.model)
            swt.save(tmp_path / f"{world_size}-{stage}", model, optimizer)

    for world_size in (1, 2, 3):
        run_ranks(world_size, body, world_size)
