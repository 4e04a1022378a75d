"""The models that are trained, with the same random weights in every process."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import GPT2Config, GPT2LMHeadModel, LlamaConfig, LlamaForCausalLM

HEAD_WIDTH = 64


@dataclass(frozen=True)
class Model:
    module: Any
    blocks: list[torch.nn.Module]
    rate: float
    # Batches use only this many tokens, so that the loss falls and a wrong update shows.
    tokens_in_use: int


def gpt2(layers: int) -> Model:
    config = GPT2Config(n_layer=layers, use_cache=False)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    module = GPT2LMHeadModel(config)
    return Model(module, list(module.transformer.h), 1e-4, 500)


def llama(layers: int, width: int) -> Model:
    """22 layers of width 2048 have 1.1e9 parameters."""
    heads = width // HEAD_WIDTH
    config = LlamaConfig(
        vocab_size=16 * width,
        hidden_size=width,
        intermediate_size=width * 11 // 4,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 8 if heads % 8 == 0 else 1,
        use_cache=False,
    )
    module = LlamaForCausalLM(config)
    # At a rate that is inverse to the width, a narrow model learns about as fast as a wide one.
    return Model(module, list(module.model.layers), 0.2 / width, width // 4)
