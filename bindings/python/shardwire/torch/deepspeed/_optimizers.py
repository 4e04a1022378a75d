"""The optimizer that a config names, and one front for several optimizers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...dsconfig.config import Recipe, takes_muon
from .ops._base import Group
from .ops._muon import Muon
from .ops.adam import _UncorrectedAdam
from .ops.lamb import FusedLamb
from .ops.lion import FusedLion

_OWN = {"Lion": FusedLion, "Lamb": FusedLamb, "Adam_uncorrected": _UncorrectedAdam}


class Combined(torch.optim.Optimizer):
    """Optimizers of different parameters, which the engine and a scheduler drive as one.

    It has their groups. What concerns the whole step, such as the norm, is read from the first.
    """

    def __init__(self, parts: list[Any], order: list[Group] | None = None) -> None:
        self.parts = parts
        places = {
            id(group): (part, index)
            for part in parts
            for index, group in enumerate(part.param_groups)
        }
        self._places = [places[id(group)] for group in order] if order else list(places.values())

    def __getattr__(self, name: str) -> Any:
        if name == "parts" or name.startswith("__"):
            raise AttributeError(name)
        if name in ("train", "eval") and (modal := [p for p in self.parts if hasattr(p, name)]):
            return lambda: [getattr(part, name)() for part in modal]
        return getattr(self.parts[0], name)

    @property
    def param_groups(self) -> list[Group]:  # type: ignore[override]
        return [part.param_groups[index] for part, index in self._places]

    @property
    def state(self) -> dict[torch.Tensor, Any]:  # type: ignore[override]
        return {key: value for part in self.parts for key, value in part.state.items()}

    @property
    def accumulation_steps(self) -> Any:
        return self.parts[0].accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, passes: int | None) -> None:
        self.parts[0].accumulation_steps = passes

    @property
    def step_skipped(self) -> bool:
        return any(part.step_skipped for part in self.parts)

    def register_step_pre_hook(self, hook: Any) -> Any:
        return self.parts[0].register_step_pre_hook(hook)

    def register_step_post_hook(self, hook: Any) -> Any:
        return self.parts[-1].register_step_post_hook(hook)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = self.parts[0].step(closure)
        for part in self.parts[1:]:
            part.step()
        return loss

    def add_param_group(self, param_group: Group) -> None:
        raise RuntimeError("parameter groups can't be added to a combination of optimizers")

    def state_dict(self) -> dict[str, Any]:
        return {"optimizers": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["optimizers"], strict=True):
            part.load_state_dict(state)


def parts_of(optimizer: Any) -> Any:
    """What shard(), save() and load() take: a list, or None for no optimizer."""
    if optimizer is None:
        return None
    return optimizer.parts if isinstance(optimizer, Combined) else [optimizer]


def make(recipe: Recipe, model: nn.Module, parameters: list[Any]) -> Any:
    name, params = recipe
    if name == "Muon":
        return _muon_and_adam(params, model, parameters)
    return (_OWN.get(name) or getattr(torch.optim, name))(parameters, **params)


def _muon_and_adam(params: dict[str, Any], model: nn.Module, parameters: list[Any]) -> Any:
    """Splits each group in two. Its own settings go before the config's."""
    matrices = _muon_matrices(model)
    muon: list[Group] = []
    adam: list[Group] = []
    order = []
    loose = [item for item in parameters if not isinstance(item, dict)]
    for group in [*(item for item in parameters if isinstance(item, dict)), {"params": loose}]:
        members = group["params"]
        members = [members] if isinstance(members, torch.Tensor) else list(members)
        for groups, others in ((muon, ("betas", "eps")), (adam, ("momentum", "ns_method"))):
            half = [p for p in members if p.requires_grad and (p in matrices) == (groups is muon)]
            if half:
                own = {key: value for key, value in group.items() if key not in others}
                groups.append(own | {"params": half})
                order.append(groups[-1])
    if not order:
        raise ValueError("the optimizer got no parameter that requires a gradient")

    def settings(rate: str, *keys: str) -> dict[str, Any]:
        shared = {key: params[key] for key in ("lr", "weight_decay", *keys) if key in params}
        return shared | ({"lr": params[rate]} if rate in params else {})

    parts: list[Any] = []
    if muon:
        parts.append(Muon(muon, **settings("muon_lr", "momentum", "ns_method")))
    if adam:
        kind = torch.optim.AdamW if params.get("adam_w_mode", True) else torch.optim.Adam
        defaults: dict[str, Any] = {"lr": 3e-4, "betas": (0.9, 0.95), "eps": 1e-10}
        parts.append(kind(adam, **(defaults | settings("adam_lr", "betas", "eps"))))
    return Combined(parts, order) if len(parts) > 1 else parts[0]


def _muon_matrices(model: nn.Module) -> set[torch.Tensor]:
    """DeepSpeed goes by names alone, which lets the embeddings of GPT-2 through."""
    named = list(model.named_parameters(remove_duplicate=False))
    tables = (m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.EmbeddingBag))
    others = {p for name, p in named if not takes_muon(name, p.ndim)}.union(tables)
    return {p for _, p in named if p not in others}
