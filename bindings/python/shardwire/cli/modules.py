"""A Transformers config's model on the meta device, laid out as initialize() would."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from ..dsconfig import Config, ConfigError
from ..dsconfig.config import Recipe
from ..errors import ArgumentError
from ..model import Model
from ..optimizer import OptimizerConfig
from ..torch._choice import Choice
from ..torch._layout import ROOT, lay_out
from ..torch._shard import _describe
from ..torch.deepspeed import _optimizers
from ..torch.deepspeed._prepare import prepare
from .activations import Dimensions
from .shapes import Job, read_weights

# What configs call the width of an MLP.
_INNER = ("intermediate_size", "ffn_dim", "d_ff", "n_inner", "hidden_dim", "encoder_ffn_dim")


class Built:
    """From a config.json, its folder or a hub name. It runs no code that comes with the model."""

    def __init__(self, source: str, lora_rank: int | None, lora_targets: list[str] | None) -> None:
        self._lora_rank, self._lora_targets = lora_rank, lora_targets
        try:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            fields = config.to_dict()
            with torch.device("meta"):
                self._model = _class_of(config)(config)
        except Exception as error:  # A config's own checks raise errors of any class.
            raise ArgumentError(" ".join(str(error).split()) or type(error).__name__) from None
        if fields.get("quantization_config"):
            warnings.warn(f"{source} is quantized; this plan is for plain weights", stacklevel=2)
        saved = fields.get("dtype") or fields.get("torch_dtype")
        self.dtype: str | None = saved if saved in ("float32", "float16", "bfloat16") else None
        if self.dtype is None and any(Path(source).glob("*.safetensors")):
            self.dtype = read_weights(Path(source)).dtype

    def job(self, config: Config, dtype: str) -> Job:
        """It changes the model, so it can be called once."""
        model = base = self._model.to(getattr(torch, dtype))
        if self._lora_rank:
            model = _with_lora(base, self._lora_rank, self._lora_targets)
        return _job(model, base, config, getattr(torch, dtype))


def _class_of(config: Any) -> Any:
    for name in config.architectures or ():
        if hasattr(transformers, name):
            return getattr(transformers, name)
    for classes in (
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_MASKED_LM_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
    ):
        if type(config) in classes:
            return classes[type(config)]
    return transformers.AutoModel.from_config


def _with_lora(model: Any, rank: int, targets: list[str] | None) -> nn.Module:
    try:
        import peft
    except ImportError:
        raise ArgumentError("--lora-rank needs PEFT: pip install peft") from None
    chosen = "all-linear" if targets == ["all-linear"] else targets
    try:
        with torch.device("meta"), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about values, which a plan has none of.
            adapted = peft.get_peft_model(model, peft.LoraConfig(r=rank, target_modules=chosen))
    except ValueError as error:
        raise ArgumentError(f"--lora-targets: {' '.join(str(error).split())}") from None
    names = [name for name, module in model.named_modules() if hasattr(module, "lora_A")]
    for target in chosen if isinstance(chosen, list) else ():
        if not any(f".{name}".endswith(f".{target}") for name in names):
            raise ArgumentError(f"--lora-targets: the model has no module {target!r}")
    return adapted


def _job(model: nn.Module, base: Any, config: Config, dtype: torch.dtype) -> Job:
    """`base` is the model without its adapters' wrapper."""
    parameters = list(model.parameters())
    try:
        optimizer = _optimizers.make(config.optimizer or Recipe("AdamW", {}), model, parameters)
    except ValueError as error:
        raise ConfigError(f"{config.origin}: optimizer.params: {error}") from None
    sharding = prepare(model, config)
    choice = Choice(model, _optimizers.parts_of(optimizer), None)
    layout = lay_out(model, None, None, sharding["keep_bytes"])
    trained = {p: group for p, group in choice.groups.items() if p.requires_grad}
    description = Model()
    choice.add_rules(description, torch.device("cpu"))
    _describe(description, layout, trained, None)
    sharding |= {"algorithm": choice.algorithm, "groups": choice.group_count, "follow_edits": True}
    others = {ROOT, layout.embeddings, layout.heads}
    return Job(
        description,
        OptimizerConfig(**sharding),
        parameters=sum(p.numel() for p in parameters),
        trained=sum(p.numel() for p in trained),
        blocks=len(set(range(len(layout.unit_names))) - others),
        dimensions=_dimensions(base, trained, config, dtype),
    )


def _dimensions(
    model: Any, trained: Mapping[nn.Parameter, int], config: Config, dtype: torch.dtype
) -> Dimensions | None:
    """None unless the model is a transformer that reads tokens."""
    text = model.config if model.config.is_encoder_decoder else model.config.get_text_config()

    def size(*names: str) -> int:
        values = (getattr(text, name, None) for name in names)
        return next((value for value in values if type(value) is int and value > 0), 0)

    width, layers = size("hidden_size"), size("num_hidden_layers")
    if not (width and layers and size("vocab_size")):
        return None
    if model.config.is_encoder_decoder:
        # A decoder's layer also attends to the encoder.
        layers += (3 * (size("decoder_layers", "num_decoder_layers") or layers) + 1) // 2
    inner = size(*_INNER) or 4 * width
    if "gelu_new" in (getattr(text, name, None) for name in ("activation_function", "hidden_act")):
        inner += inner // 4  # It is written in Python, and keeps one tensor more.
    if experts := size("num_experts_per_tok"):
        expert = size("moe_intermediate_size") or inner
        shared = size("shared_expert_intermediate_size") or expert * size("n_shared_experts")
        inner = experts * (expert + width) + shared  # Each has its own copy of the token.
    attention = size("num_attention_heads") * size("head_dim", "d_kv") or width
    norms = [name for name, module in model.named_modules() if "Norm" in type(module).__name__]
    normed = sum(attention if name.endswith(("q_norm", "k_norm")) else width for name in norms)
    inputs = (p for name, p in model.named_parameters() if ".lora_A." in name and p.dtype != dtype)
    fused = getattr(model, "_supports_sdpa", False)
    casts = config.autocast_dtype is not None and dtype == torch.float32
    return Dimensions(
        layers=layers,
        width=width,
        attention=attention,
        normed=normed // layers,
        inner=inner,
        vocabulary=0 if model.get_output_embeddings() is None else size("vocab_size"),
        largest_gradient=max((p.numel() for p in trained), default=0),
        unfused_heads=0 if fused else size("num_attention_heads"),
        adapter_bytes=sum(p.shape[1] * p.itemsize for p in inputs) // layers,
        cast_weights=sum(p.numel() for p in model.parameters()) if casts else 0,
        longest_sequence=size("max_position_embeddings", "max_target_positions") or None,
    )
