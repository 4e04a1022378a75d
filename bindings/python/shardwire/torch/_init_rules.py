"""How a model gives its tensors their first values: as Transformers, PEFT or PyTorch does."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from ._converted import is_pretrained
from ._private import RESET_METHODS

# The children of PEFT's modules that belong to the base model.
_ADAPTED = ("base_model", "model", "base_layer", "original_module")
Rule = Callable[[nn.Module], object]
# Gives a tensor of the base model the values that it will start with.
Final = Callable[[torch.Tensor], torch.Tensor]


class Step(NamedTuple):
    """Sets tensors of a module, and perhaps of those inside it."""

    module: nn.Module
    run: Callable[[], object]


@dataclass(frozen=True)
class _Context:
    # The `_init_weights` of the model around a module.
    initialize: Rule | None = None
    adapters: Any = None
    in_adapter: bool = False


def function_steps(model: nn.Module, function: Rule) -> list[Step]:
    return [Step(module, partial(function, module)) for module, _ in _walk(model)]


def own_steps(model: nn.Module, final: Final, *, quick: bool) -> list[Step]:
    """`quick` leaves out the large draws that `_init_weights` nearly always overwrites."""
    steps, adapter_steps = [], []
    for module, context in _walk(model):
        if _is_of_peft(module):
            if "base_layer" in dict(module.named_children()):
                adapter_steps.append(Step(module, partial(_unset_adapters, module)))
            if context.adapters and hasattr(type(module), "reset_lora_parameters"):
                reset = partial(_reset_lora, module, context.adapters, final)
                adapter_steps.append(Step(module, reset))
        elif not context.in_adapter:  # The base model's rule would give an adapter an effect.
            if not (quick and context.initialize and type(module) in (nn.Linear, nn.Embedding)):
                methods = [name for name in RESET_METHODS if hasattr(type(module), name)]
                steps += [Step(module, getattr(module, name)) for name in methods[:1]]
            if context.initialize:
                steps.append(Step(module, partial(context.initialize, module)))
    return steps + adapter_steps


def copies_in(model: nn.Module) -> dict[torch.Tensor, torch.Tensor]:
    """The tensors of PEFT's modules_to_save, each with the one that it starts as a copy of."""
    found: dict[torch.Tensor, torch.Tensor] = {}
    for wrapper in filter(_is_of_peft, model.modules()):
        children = dict(wrapper.named_children())
        if {"original_module", "modules_to_save"} <= children.keys():
            originals = _tensors(children["original_module"])
            for module in children["modules_to_save"].children():
                found |= {t: originals[n] for n, t in _tensors(module).items() if n in originals}
    return {copy: source for copy, source in found.items() if copy is not source}


def adapter_tensors(model: nn.Module) -> set[torch.Tensor]:
    modules = (module for module, context in _walk(model) if context.in_adapter)
    return {tensor for module in modules for tensor in _tensors(module, recurse=False).values()}


def stored_adapters(model: nn.Module) -> dict[str, torch.Tensor]:
    """The tensors of the adapters whose config PEFT has read from files, as it does to load one."""
    adapters = {
        name
        for module in model.modules()
        for name, config in (vars(module).get("peft_config") or {}).items()
        # A load on the meta device leaves no trace but these two.
        if config.inference_mode or hasattr(config, "_peft_version_missing")
    }
    return {name: t for name, t in _tensors(model).items() if adapters & set(name.split("."))}


def _tensors(module: nn.Module, recurse: bool = True) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(recurse=recurse)),
        **dict(module.named_buffers(recurse=recurse)),
    }


def _is_of_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _walk(model: nn.Module) -> Iterator[tuple[nn.Module, _Context]]:
    """Each module once, after its children."""
    seen = {model}

    def visit(module: nn.Module, context: _Context) -> Iterator[tuple[nn.Module, _Context]]:
        # Of the modules inside a model, Transformers asks only other models for their rule.
        if context.initialize is None or is_pretrained(module):
            context = replace(context, initialize=_rule_of(module))
        context = replace(context, adapters=vars(module).get("peft_config", context.adapters))
        of_peft = _is_of_peft(module)
        for name, child in module.named_children():
            if child not in seen:
                seen.add(child)
                in_adapter = name not in _ADAPTED if of_peft else context.in_adapter
                yield from visit(child, replace(context, in_adapter=in_adapter))
        yield module, context

    return visit(model, _Context())


def _rule_of(module: nn.Module, name: str = "_init_weights") -> Rule | None:
    # Wrappers pass on the attributes of what they wrap, so it is the class that is asked.
    if not hasattr(type(module), name):
        return None
    method = getattr(module, name)
    takes_module = bool(inspect.signature(method).parameters)
    return method if takes_module else lambda inner: inner is module and method()


def _unset_adapters(layer: nn.Module) -> None:
    """A parent's rule may have gone over all the parameters below it."""
    for name, parameter in layer.named_parameters():
        if not name.startswith("base_layer.") and parameter.is_floating_point():
            parameter.fill_(math.nan)


def _reset_lora(layer: Any, adapters: Any, final: Final) -> None:
    """An adapter that needs more than this, as PiSSA's does, is left unset."""
    for name in layer.r:
        config = adapters[name]
        magnitude = dict(layer.lora_magnitude_vector.items()).get(name)
        is_dora = type(magnitude).__name__ == "DoraLinearLayer"
        if (
            str(config.init_lora_weights).lower() not in ("true", "false", "gaussian")
            or (name in getattr(layer, "lora_variant", ()) and not is_dora)
            or getattr(config, "target_modules_to_tie", None)
        ):
            continue
        if config.init_lora_weights:
            layer.reset_lora_parameters(name, config.init_lora_weights)
        elif name in layer.lora_A and isinstance(layer.lora_A[name], nn.Module):
            layer.lora_A[name].reset_parameters()
            layer.lora_B[name].reset_parameters()
        if is_dora and magnitude is not None and not magnitude.weight.is_meta:
            change = final(layer.lora_B[name].weight) @ final(layer.lora_A[name].weight)
            weight = final(layer.get_base_layer().weight).to(change.dtype)
            magnitude.weight.copy_(magnitude.get_weight_norm(weight, change, layer.scaling[name]))
