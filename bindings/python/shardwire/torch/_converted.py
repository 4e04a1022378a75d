"""A model folder as Transformers 5 reads and writes it: with tensors renamed, split or fused.

The rules are Transformers' own, and so are the operations that carry them out.
"""

from __future__ import annotations

import contextlib
import copy
import importlib
import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from ._sources import FileSource, Source

Tensors = dict[str, torch.Tensor]


def is_pretrained(module: nn.Module) -> bool:
    base = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return isinstance(module, base)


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
    pretrained = next(filter(is_pretrained, model.modules()), None)
    if pretrained is None:
        return files
    try:
        recipes = _recipes(loading, pretrained, files, wanted)
        changed = (name for name, recipe in recipes.items() if recipe.parts != [(name, None)])
        if not any(name in wanted and name not in fitting for name in changed):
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


def stored_form(
    model: nn.Module, units: list[Tensors]
) -> tuple[list[Tensors], Callable[[Tensors], Tensors]]:
    """Groups of the units' outlines, and what turns a group into the tensors that files hold."""
    loading = sys.modules.get("transformers.core_model_loading")
    if loading is None or not is_pretrained(model):
        return units, dict
    try:
        revert = partial(loading.revert_weight_conversion, model)
        return _closed_groups(units, revert), revert
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        warnings.warn(
            f"the saving rules of this Transformers can't be followed ({error}), so the tensors are"
            " stored as the model has them, as by save_original_format=False",
            stacklevel=2,
        )
        return units, dict


def _closed_groups(units: list[Tensors], revert: Callable[[Tensors], Tensors]) -> list[Tensors]:
    """Joins units for as long as a stored tensor lacks some of its parts."""

    def shapes(tensors: Tensors) -> set[tuple[str, torch.Size]]:
        return {(name, tensor.shape) for name, tensor in revert(dict(tensors)).items()}

    left = shapes({name: tensor for unit in units for name, tensor in unit.items()})
    groups: list[Tensors] = []
    group: Tensors = {}
    for unit in units:
        group |= unit
        with contextlib.suppress(LookupError, ValueError, RuntimeError):  # A part is missing.
            if (made := shapes(group)) <= left:
                left -= made
                groups.append(group)
                group = {}
    if group or left:
        raise ValueError("they need the whole model at once")
    return groups
