"""A model folder as Transformers 5 reads it: with tensors renamed, split, or fused as experts are.

The rules are Transformers' own, and so are the operations that carry them out.
"""

from __future__ import annotations

import copy
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ._sources import FileSource, Source


@dataclass
class _Recipe:
    """Makes the tensor `name`, and perhaps others, from the files' tensors."""

    name: str
    converter: Any
    # Each of the files' names, with the converter's pattern that it matched.
    parts: list[tuple[str, str | None]] = field(default_factory=list)

    def make(self, model: Any, read: Callable[[str], torch.Tensor]) -> dict[str, torch.Tensor]:
        if self.converter is None:
            return {self.name: read(self.parts[0][0])}
        converter = copy.deepcopy(self.converter)
        for key, pattern in self.parts:
            converter.add_tensor(self.name, key, pattern, read(key))
        made = converter.convert(self.name, model=model, config=model.config)
        if isinstance(made, tuple):  # Transformers 5.0 adds its errors.
            made = made[0]
        return {name: t[0] if isinstance(t, list) else t for name, t in made.items()}


class _ConvertedSource:
    def __init__(self, files: FileSource, model: Any, recipes: list[_Recipe]) -> None:
        self.label = files.label
        self.outlines: dict[str, torch.Tensor] = {}
        self._files, self._model = files, model
        self._recipes: dict[str, _Recipe] = {}
        for recipe in recipes:
            for name, outline in recipe.make(model, files.outlines.__getitem__).items():
                self.outlines[name], self._recipes[name] = outline, recipe

    def read(self, name: str) -> torch.Tensor:
        return self._recipes[name].make(self._model, self._files.read)[name]


def converted(files: FileSource, model: nn.Module, wanted: Mapping[str, torch.Size]) -> Source:
    """`files` in the layout of the Transformers model in `model`, if more of `wanted` then fits."""
    fitting = {key for key, outline in files.outlines.items() if wanted.get(key) == outline.shape}
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or len(fitting) == len(files.outlines):
        return files
    base = sys.modules["transformers"].PreTrainedModel
    pretrained = next((module for module in model.modules() if isinstance(module, base)), None)
    if pretrained is None:
        return files
    try:
        recipes = _recipes(loading, pretrained, files, wanted)
        if not any(name in wanted and name not in fitting for name in recipes):
            return files  # They were written from the model as it is in memory, as by export().
        return _ConvertedSource(files, pretrained, list(recipes.values()))
    except (ImportError, AttributeError, TypeError) as error:
        # The rules are not public, and most folders need none of them.
        warnings.warn(
            f"the loading rules of this Transformers can't be followed ({error}), so the tensors"
            f" in {files.label} are taken as they are stored",
            stacklevel=2,
        )
        return files


def _recipes(
    loading: Any, model: nn.Module, files: FileSource, wanted: Mapping[str, torch.Size]
) -> dict[str, _Recipe]:
    mapping = importlib.import_module("transformers.conversion_mapping")
    rules = mapping.get_model_conversion_mapping(model)
    renamings = [rule for rule in rules if isinstance(rule, loading.WeightRenaming)]
    converters = [rule for rule in rules if isinstance(rule, loading.WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    recipes: dict[str, _Recipe] = {}
    for key in sorted(files.outlines, key=loading.dot_natural_key):
        name, pattern = loading.rename_source_key(key, renamings, converters)
        if name not in wanted:
            name, pattern = key, None
        recipe = recipes.setdefault(name, _Recipe(name, by_pattern.get(pattern)))
        recipe.parts.append((key, pattern))
    return recipes
