#!/usr/bin/env python3
"""Runs examples/pytorch/finetune.py at stage 3, eager and compiled, and compares the losses."""

import argparse
import runpy
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

import graphs
import losses
import models
import torch
from tokenizers import ByteLevelBPETokenizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

EXAMPLE = Path(__file__).parents[2] / "examples/pytorch/finetune.py"


def save_small_model(folder: str, text: str) -> None:
    """Its blocks are large enough for stage 3 to release them."""
    torch.manual_seed(0)
    models.llama(layers=2, width=128).module.save_pretrained(folder)
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train(text, vocab_size=512, special_tokens=["<end>"], show_progress=False)
    tokenizer.save(f"{folder}/tokenizer.json")
    PreTrainedTokenizerFast(  # type: ignore[no-untyped-call]
        tokenizer_file=f"{folder}/tokenizer.json",
        eos_token="<end>",
        model_input_names=["input_ids", "attention_mask"],
    ).save_pretrained(folder)


def count_block_weights(folder: str) -> int:
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(folder)
        model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
    blocks = next(part for part in model.modules() if isinstance(part, torch.nn.ModuleList))
    return len(list(blocks.parameters()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options are the example's.")
    parser.add_argument("text", help="a UTF-8 text file")
    parser.add_argument("--model", help="a folder; by default a small new Llama")
    parser.add_argument("--backend", choices=graphs.BACKENDS, default="inductor")
    arguments, others = parser.parse_known_args()
    finetune = runpy.run_path(str(EXAMPLE))["main"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.model or scratch
        if not arguments.model:
            save_small_model(folder, arguments.text)
        options = [arguments.text, "--model", folder, "--stage", "3", *others]
        eager = finetune(options)

        backend, weights = graphs.WatchedBackend(arguments.backend), count_block_weights(folder)
        register_optimizer_step_post_hook(lambda *_: backend.end_step(weights))
        with mock.patch("torch.compile", partial(torch.compile, backend=backend)):
            compiled = finetune([*options, "--compile"])

    gap = losses.gap(eager, compiled)
    print(f"loss {eager[0]:.2f} to {eager[-1]:.2f}; compiled within {gap:.0e}")
    if gap > losses.tolerance(eager, "--bf16" in others):
        sys.exit(f"the losses differ: eager {eager}, compiled {compiled}")


if __name__ == "__main__":
    main()
