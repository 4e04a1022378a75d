"""Gives a model what a config asks of it before it is sharded: its types, and its leaf modules."""

from __future__ import annotations

import re
import warnings
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ...dsconfig import Config, ConfigWarning
from .._layout import LEAF, ROOT, lay_out
from .utils import set_z3_leaf_modules

_LEAVES = "zero_optimization.leaf_module."


def prepare(model: nn.Module, config: Config, units: Any = None) -> dict[str, Any]:
    """Changes the model, and returns the config's arguments for shard()."""
    _mark_leaves(model, config)
    if config.dtype is not None:
        _convert(model, config, getattr(torch, config.dtype))
    return config.sharding(config.dtype or _trained_type(model), _largest_unit(model, units))


def _mark_leaves(model: nn.Module, config: Config) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for key, entries in config.settings.under(_LEAVES).items():
        for entry in entries:
            if key == "classes":
                found = set_z3_leaf_modules(model, [entry], raise_if_not_found=False)
            else:
                matches = str.endswith if key == "name_suffixes" else str.__eq__
                found = [module for name, module in modules.items() if matches(name, entry)]
            for module in found:
                vars(module)[LEAF] = True
            if not found:
                message = f"{config.origin}: {_LEAVES}{key}: no module matches {entry!r}"
                warnings.warn(message, ConfigWarning, stacklevel=4)


def _convert(model: nn.Module, config: Config, dtype: torch.dtype) -> None:
    """Unlike shard(dtype=), DeepSpeed leaves buffers alone: rotary frequencies need their bits."""
    buffer_type = config.get("data_types.buffer_dtype")
    kept = set(_kept_in_fp32(model, config, dtype))
    for tensors, kind in (
        (model.parameters(), dtype),
        (model.buffers(), buffer_type and getattr(torch, buffer_type)),
    ):
        for tensor in tensors:
            wanted = torch.float32 if tensor in kept else kind
            if tensor.is_floating_point() and wanted not in (None, tensor.dtype):
                tensor.data = tensor.data.to(wanted)


def _kept_in_fp32(model: nn.Module, config: Config, dtype: torch.dtype) -> Iterator[torch.Tensor]:
    """Those that the config names, or else those that the models of Transformers in it name."""
    given = config.get("data_types.keep_in_fp32_modules")
    lists = ["_keep_in_fp32_modules_strict", *["_keep_in_fp32_modules"] * (dtype == torch.float16)]
    for module in model.modules() if given is None else [model]:
        own = [pattern for name in lists for pattern in getattr(module, name, None) or ()]
        if patterns := own if given is None else given:
            wanted = re.compile("|".join(pattern.replace("*", ".*") for pattern in patterns))
            named = (*module.named_parameters(), *module.named_buffers())
            yield from (tensor for name, tensor in named if wanted.search(name))


def _trained_type(model: nn.Module) -> str:
    """That of most trained elements."""
    sizes = Counter({"float32": 0})
    for parameter in model.parameters():
        if parameter.requires_grad:
            sizes[str(parameter.dtype).removeprefix("torch.")] += parameter.numel()
    return sizes.most_common(1)[0][0]


def _largest_unit(model: nn.Module, units: Any) -> int:
    sizes: Counter[int] = Counter()
    layout = lay_out(model, units)
    for placement in layout.placements:
        if placement.unit not in (ROOT, layout.embeddings, layout.heads):
            sizes[placement.unit] += placement.parameter.numel()
    return max(sizes.values(), default=0)
