"""The route of PyTorch's AdamW, Adam and SGD, whose steps the library's kernels take."""

from __future__ import annotations

from typing import Any

import torch

import shardwire as sw

from ._route import Entry, Route
from ._state import State
from ._unit import Member

# PyTorch's names for the library's moments.
_MOMENTS = {
    "adamw": {"exp_avg": "moment1", "exp_avg_sq": "moment2"},
    "adam": {"exp_avg": "moment1", "exp_avg_sq": "moment2"},
    "sgd_momentum": {"momentum_buffer": "moment1"},
    "sgd": {},
}


def algorithm_of(optimizer: torch.optim.Optimizer) -> str | None:
    """The library's algorithm that gives the optimizer's results, if there is one."""
    kind, groups = type(optimizer), optimizer.param_groups
    if kind is torch.optim.SGD:
        return "sgd_momentum" if any(group["momentum"] for group in groups) else "sgd"
    if kind not in (torch.optim.AdamW, torch.optim.Adam) or any(g["amsgrad"] for g in groups):
        return None
    default = kind is torch.optim.AdamW
    decoupled = {bool(group.get("decoupled_weight_decay", default)) for group in groups}
    if len(decoupled) > 1:
        return None
    return "adamw" if decoupled.pop() else "adam"


def group_settings(group: dict[str, Any]) -> sw.GroupSettings:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise NotImplementedError(f"the option {option}=True can't be set after shard()")
    settings: dict[str, Any] = {"maximize": bool(group.get("maximize"))}
    numbers = ["lr", "weight_decay"]
    if "betas" in group:
        settings["beta1"], settings["beta2"] = map(float, group["betas"])
        numbers += ["eps"]
    else:
        settings["nesterov"] = bool(group["nesterov"])
        numbers += ["momentum", "dampening"]
    settings |= {key: float(group[key]) for key in numbers}
    return sw.GroupSettings(**settings)


class FusedRoute(Route):
    def __init__(self, state: State, optimizer: torch.optim.Optimizer, groups: range) -> None:
        super().__init__(state, optimizer, groups)
        self.name = state.library.config.algorithm
        self._moments = _MOMENTS[self.name]
        self.keys = {"step", *self._moments} if self._moments else set()

    def push_groups(self, optimizer: torch.optim.Optimizer) -> None:
        super().push_groups(optimizer)
        for index, group in zip(self.groups, optimizer.param_groups, strict=True):
            self.state.library.set_group(index, group_settings(group))

    def pull_groups(self, optimizer: torch.optim.Optimizer) -> None:
        for index, group in zip(self.groups, optimizer.param_groups, strict=True):
            settings = vars(self.state.library.get_group(index))
            settings = settings | {"betas": (settings["beta1"], settings["beta2"])}
            group.update({key: value for key, value in settings.items() if key in group})

    def step(self, optimizer: torch.optim.Optimizer, scale: float | None, /) -> sw.StepResult:
        library, stream = self.state.library, self.state.backend.stream()
        return library.step(stream) if scale is None else library.apply(scale, stream)

    def read(self, member: Member) -> Entry:
        steps = self.state.library.steps(member.tensor)
        if not (steps and self._moments):
            return {}
        moments = {key: self.local(member, name) for key, name in self._moments.items()}
        return {"step": torch.tensor(float(steps), device="cpu"), **moments}

    def check(self, member: Member, entry: Entry) -> None:
        for key in self._moments if entry else ():
            self.require_local(member, key, entry.get(key), torch.float32)

    def write(self, member: Member, entry: Entry) -> None:
        for key, name in self._moments.items():
            self.set_local(member, name, entry.get(key))
        if self._moments:
            self.state.library._set_steps(member.tensor, int(entry.get("step", 0)))
