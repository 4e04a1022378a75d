"""TRL's trainers, against themselves under DistributedDataParallel."""

import math

import datasets
import peft
import pytest
import torch
import transformers
import trl
from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

import shardwire.torch as swt
from shardwire.integrations.transformers import sharded
from trainers import (
    WORDS,
    arguments,
    assert_alike,
    assert_like_ddp_and_resumes,
    at_stage,
    llama,
    rows,
    tokenizer,
    weights,
)
from unsharded import run

datasets.disable_progress_bars()


def texts(seed, length=6):
    """They are of different lengths."""
    found = (row["labels"].tolist() for row in rows(19, seed, length))
    return [" ".join(WORDS[word] for word in words if word > 0) + " " for words in found]


def lora():
    return peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], task_type="CAUSAL_LM")


@pytest.fixture
def base(tmp_path):
    """TRL loads reference models from the folder that the model came from."""
    llama(tie_word_embeddings=True).save_pretrained(tmp_path / "base")
    return str(tmp_path / "base")


def maker(kind, config, base, data, fixed=None, **others):
    """`others` are functions that give the trainer's other arguments."""
    datasets.Dataset.from_dict(data).save_to_disk(f"{base}-data")  # Ranks share TRL's caches there.

    def make(stage, folder, **options):
        args = arguments(folder, config, **(fixed or {}), **options)
        transformers.set_seed(0)
        given = {name: other() for name, other in others.items()}
        return at_stage(kind, stage)(
            model=base,
            args=args,
            train_dataset=datasets.load_from_disk(f"{base}-data"),
            processing_class=tokenizer(),
            **given,
        )

    return make


def test_sft(base, tmp_path):
    make = maker(SFTTrainer, SFTConfig, base, {"text": texts(0)})
    run(2, assert_like_ddp_and_resumes, make, tmp_path, ["entropy", "mean_token_accuracy"])


def test_sft_with_an_adapter_saves_what_peft_loads(base, tmp_path):
    make = maker(SFTTrainer, SFTConfig, base, {"text": texts(0)}, peft_config=lora)

    def body():
        trainer = assert_like_ddp_and_resumes(make, tmp_path, resumed_stages=[3])
        trainer.save_model(str(tmp_path / "saved"))
        plain = transformers.AutoModelForCausalLM.from_pretrained(base)
        loaded = peft.PeftModel.from_pretrained(plain, tmp_path / "saved", torch_device="cpu")
        torch.testing.assert_close(dict(loaded.state_dict()), weights(trainer), rtol=0, atol=0)
        with swt.gathered(trainer.model, write=True):
            merged = trainer.model.merge_and_unload()
        swt.save_pretrained(merged, tmp_path / "merged")
        plain = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(plain.state_dict(), loaded.merge_and_unload().state_dict())

    run(2, body)


PAIRS = {"prompt": texts(0), "chosen": texts(1), "rejected": texts(2)}


def test_dpo(base, tmp_path):
    make = maker(DPOTrainer, DPOConfig, base, PAIRS, {"beta": 1.0})
    run(2, assert_like_ddp_and_resumes, make, tmp_path, ["rewards/margins"], tolerance=1e-4)


def test_a_reference_from_other_weights_than_the_models_is_refused(base, tmp_path):
    def make(weights, **given):
        config = transformers.AutoConfig.from_pretrained(base)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        given |= {"args": arguments(tmp_path, DPOConfig), "processing_class": tokenizer()}
        data = datasets.Dataset.from_dict(PAIRS)
        return sharded(DPOTrainer, weights=weights)(model, train_dataset=data, **given)

    def body():
        with pytest.raises(ValueError, match=r"reference model from .*base.* other weights"):
            make(tmp_path / "tuned")
        make(tmp_path / "tuned", ref_model=llama())
        losses = make(f"{base}/").evaluate(datasets.Dataset.from_dict(PAIRS))
        assert losses["eval_loss"] == pytest.approx(math.log(2))

    run(1, body)


@pytest.mark.parametrize(
    ("fixed", "others"),
    [
        ({"sync_ref_model": True, "ref_model_sync_steps": 2}, {}),
        ({"precompute_ref_log_probs": True}, {}),
        ({}, {"peft_config": lora}),
    ],
    ids=["synced", "precomputed", "adapter"],
)
def test_dpo_with_each_kind_of_reference(base, tmp_path, fixed, others):
    make = maker(DPOTrainer, DPOConfig, base, PAIRS, fixed | {"beta": 1.0}, **others)

    def body():
        trainers = [make(stage, tmp_path) for stage in (3, 0)]
        for trainer in trainers:
            trainer.train()
        assert_alike(*trainers, ["loss", "rewards/margins"], tolerance=1e-4)
        if trainers[0].ref_model is not None:
            with pytest.raises(RuntimeError, match="is released"):
                trainers[0].ref_model.state_dict()
            ours, theirs = (trainer.ref_model for trainer in trainers)
            torch.testing.assert_close(
                dict(swt.full_state_dict(ours)), dict(theirs.state_dict()), check_device=False
            )

    run(2, body)


@pytest.mark.parametrize("name", ["KTO", "RLOO"])
def test_related_trainers_sync_their_reference(base, tmp_path, name):
    fixed = {"sync_ref_model": True, "ref_model_sync_steps": 1, "max_steps": 2, "beta": 0.1}
    data, others = {"prompt": texts(0)}, {}
    if name == "KTO":
        data |= {"completion": texts(1), "label": [row % 2 == 0 for row in range(19)]}
    else:
        fixed |= {"num_generations": 2, "max_completion_length": 3}
        others["reward_funcs"] = lambda: letters
    kind, config = getattr(trl, f"{name}Trainer"), getattr(trl, f"{name}Config")
    make = maker(kind, config, base, data, fixed, **others)

    def body():
        trainers = []
        for stage in (3, 0):
            trainers.append(make(stage, tmp_path))
            trainers[-1].train()
        assert_alike(*trainers, ["loss"], tolerance=1e-4)

    run(2, body)


def letters(completions, **_):
    return [float(sum(map(ord, text)) % 7) for text in completions]


def grpo(base, **fixed):
    def rewards():
        config = llama(num_labels=1).config
        config.name_or_path = "judge"
        return [letters, transformers.LlamaForSequenceClassification(config)]

    fixed = {"num_generations": 2, "max_completion_length": 9, "beta": 0.1} | fixed
    others = {"reward_funcs": rewards, "reward_processing_classes": lambda: [None, tokenizer()]}
    return maker(GRPOTrainer, GRPOConfig, base, {"prompt": texts(0)}, fixed, **others)


def test_grpo_with_a_reference_and_a_reward_model(base, tmp_path):
    keys = ["reward", "kl", "completions/mean_length"]
    run(2, assert_like_ddp_and_resumes, grpo(base), tmp_path, keys, tolerance=1e-4)


def test_grpo_generates_without_gathering_the_model(base, tmp_path):
    make = grpo(base, ds3_gather_for_generation=False, max_steps=2)

    def body():
        trainers = []
        for stage in (3, 0):
            trainers.append(make(stage, tmp_path))
            trainers[-1].train()
        assert_alike(*trainers, ["reward", "completions/mean_length"], tolerance=1e-4)
        with pytest.raises(ValueError, match="use_vllm needs whole weights"):
            make(3, tmp_path, use_vllm=True)

    run(2, body)
