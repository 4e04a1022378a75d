"""Tiny models, data and training arguments for the tests of Transformers' and TRL's trainers."""

import os

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import shardwire.torch as swt
from ranks import DEVICE
from shardwire.integrations.transformers import sharded
from unsharded import RELEASING

WORDS = ["<pad>", "<eos>", *"abcdefghijklmnopq"]
TOKENS = {"vocab_size": len(WORDS), "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 1}


def tokenizer():
    words = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
    )


def llama(**options):
    torch.manual_seed(0)
    sizes = {"hidden_size": 12, "intermediate_size": 17, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        num_attention_heads=2, initializer_range=0.2, **sizes, **TOKENS, **options
    )
    return transformers.LlamaForCausalLM(config)


def rows(count, seed=0, length=6):
    """Each has another number of labels, so a wrong average over passes or ranks would show."""
    ids = torch.randint(
        2, len(WORDS), (count, length), generator=torch.Generator().manual_seed(seed)
    )
    unlabelled = torch.arange(length) < (torch.arange(count) % (length - 1))[:, None]
    return [
        {"input_ids": row, "labels": labels}
        for row, labels in zip(ids, ids.masked_fill(unlabelled, -100), strict=True)
    ]


def arguments(folder, kind=transformers.TrainingArguments, **options):
    defaults = {
        "max_steps": 4,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.02,
        "adam_epsilon": 1e-3,  # So that Adam shows a gradient of the wrong scale.
        "weight_decay": 0.1,
        "max_grad_norm": 0.5,
        "logging_steps": 1,
        "save_strategy": "no",
        "bf16": False,
        "use_cpu": DEVICE == "cpu",
        "ddp_timeout": 100,
        "report_to": [],
        "disable_tqdm": True,
    }
    if DEVICE == "cuda":  # The ranks may share a GPU.
        os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    return kind(output_dir=str(folder), **(defaults | options))


def at_stage(kind, stage, **settings):
    """Stage 0 is the stock class, which uses DistributedDataParallel."""
    return sharded(kind, stage=stage, **(RELEASING | settings)) if stage else kind


def weights(trainer):
    if type(trainer).__module__.startswith("shardwire"):
        return dict(swt.full_state_dict(trainer.model))
    return {key: value.cpu().clone() for key, value in trainer.model.state_dict().items()}


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def assert_alike(trainer, reference, keys=("loss", "grad_norm", "learning_rate"), tolerance=2e-5):
    limits = {"rtol": tolerance, "atol": tolerance}
    torch.testing.assert_close(weights(trainer), weights(reference), **limits)
    for key in keys:
        assert logged(reference, key), key
        torch.testing.assert_close(logged(trainer, key), logged(reference, key), **limits, msg=key)


def assert_like_ddp_and_resumes(make, folder, keys=(), resumed_stages=(2, 3), **options):
    """`make(stage, folder, **arguments)` gives a trainer for four steps. Returns stage 3's."""
    reference = make(0, folder / "ddp")
    before = weights(reference)
    reference.train()
    assert any(
        (before[key] - value).abs().max() > 0.01 for key, value in weights(reference).items()
    )
    for stage in (2, 3):
        trainer = make(stage, folder / str(stage), save_strategy="steps", save_steps=2)
        trainer.train()
        assert_alike(trainer, reference, ("loss", "grad_norm", *keys), **options)
        assert ("released" in repr(list(trainer.model.parameters()))) == (stage == 3)
        if stage in resumed_stages:
            resumed = make(stage, folder / "resumed")
            resumed.train(str(folder / f"{stage}/checkpoint-2"))
            assert_alike(resumed, trainer, ("grad_norm",), tolerance=0)
    return trainer
