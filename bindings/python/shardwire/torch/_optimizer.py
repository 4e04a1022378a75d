"""A torch.optim optimizer whose steps the library takes."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

import shardwire as sw

from ._loss_scale import Scaling
from ._private import seen_by_schedulers, tell_schedulers_of_step, wrap_step_in_hooks
from ._state import State

_ELSEWHERE = (
    "the optimizer's state is sharded over the ranks; use shardwire.torch.save() and load()"
)
_NO_RESET = (
    "the optimizer's state is sharded over the ranks, so it can't be reset here. Load a checkpoint"
    " that was saved before the first step, and then the weights"
)


def algorithm_of(optimizer: torch.optim.Optimizer | None) -> str:
    """The library's algorithm for an optimizer. Refuses what the library would not follow."""
    if optimizer is None:
        return "no_update"
    if isinstance(optimizer, ShardedOptimizer):
        raise ValueError("the optimizer is already sharded")
    if type(optimizer) not in _SHARDED_CLASSES:
        kind = type(optimizer)
        raise NotImplementedError(
            f"{kind.__module__}.{kind.__name__} is not supported; use torch.optim's"
            " AdamW, Adam or SGD"
        )
    if any(optimizer.state.values()):
        raise ValueError("the optimizer has state, which sharding would lose; give a new one")
    groups = optimizer.param_groups
    for group in groups:
        group_settings(group)
    if isinstance(optimizer, torch.optim.SGD):
        return "sgd_momentum" if any(group["momentum"] for group in groups) else "sgd"
    default = isinstance(optimizer, torch.optim.AdamW)
    decoupled = {bool(group.get("decoupled_weight_decay", default)) for group in groups}
    if len(decoupled) > 1:
        raise NotImplementedError("decoupled_weight_decay must be the same in every group")
    return "adamw" if decoupled.pop() else "adam"


def group_settings(group: dict[str, Any]) -> sw.GroupSettings:
    for option in ("amsgrad", "differentiable"):
        if group.get(option):
            raise NotImplementedError(f"the optimizer option {option}=True is not supported")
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


def push_groups(optimizer: torch.optim.Optimizer, library: sw.Optimizer) -> None:
    if len(optimizer.param_groups) != library.config.groups:
        raise RuntimeError("parameter groups can't be added or removed after shard()")
    for index, group in enumerate(optimizer.param_groups):
        library.set_group(index, group_settings(group))


class _NoState(dict[torch.Tensor, Any]):
    """Emptying it would not reset the library's moments, so that raises once there are any."""

    def __init__(self, state: State) -> None:
        self._state = state

    def __missing__(self, parameter: torch.Tensor) -> NoReturn:
        raise RuntimeError(_ELSEWHERE)

    def clear(self) -> None:
        library = self._state.library
        steps = (library.steps(member.tensor) for member in self._state.members if member.trained)
        if library.config.algorithm != "sgd" and any(steps):
            raise RuntimeError(_NO_RESET)

    def pop(self, *arguments: Any) -> Any:
        self.clear()
        return super().pop(*arguments)


class ShardedOptimizer(torch.optim.Optimizer):
    """What shard() turns an optimizer into. Its `param_groups` are read at every step.

    After a step, `grad_norm` is the norm of the whole gradient before clipping, and `step_skipped`
    tells whether a gradient that was not finite left every weight unchanged.
    """

    grad_norm: float | None
    step_skipped: bool
    _state: State
    _scaling: Scaling
    # The parameters of each group, as they were sharded.
    _grouped: list[list[torch.Tensor]]

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Clips and applies all gradients since the last step, and clears them. Collective."""
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        state = self._state
        state.tree.refuse_replaced(state.members)
        state.catch_up()
        state.gatherer.leftovers.refuse_outdated(state.tree.attributes())
        state.passes.forget_graphs()
        if not self._scaling.applied and state.library.loss_scale != 1 and state.gradients.pending:
            raise RuntimeError(
                f"the step divides gradients by the loss scale, {state.library.loss_scale:g}, but"
                " the loss was not scaled. Call optimizer.scale(loss).backward(), or give shard()"
                " loss_scale=1 and loss_scale_window=0"
            )
        push_groups(self, state.library)
        self._refuse_regrouping()
        if not isinstance(self.state, _NoState):  # Replacing it is another way to empty it.
            vars(self)["state"] = _NoState(state)
            self.state.clear()
        tell_schedulers_of_step(self)
        try:
            result = state.library.step(state.backend.stream())
        except sw.Error as error:
            if error.status == sw.Status.NUMERIC:
                self._finish_step(sw.StepResult(grad_norm=float("inf"), skipped=True))
            raise
        self._finish_step(result)
        return loss

    seen_by_schedulers(step)  # One that was made before shard() has marked the stock step.

    def _refuse_regrouping(self) -> None:
        for index, (group, before) in enumerate(zip(self.param_groups, self._grouped, strict=True)):
            now = group["params"]
            if len(now) == len(before) and all(map(operator.is_, now, before)):
                continue
            if any(parameter.requires_grad for parameter in set(now) ^ set(before)):
                raise RuntimeError(
                    f"the parameters of group {index} have changed since shard(). To stop training"
                    " one, set its requires_grad to False"
                )

    def _finish_step(self, result: sw.StepResult) -> None:
        self.grad_norm, self.step_skipped = result.grad_norm, result.skipped
        self._scaling.applied = False
        if not result.skipped:
            self._state.gatherer.weights_changed([m for m in self._state.members if m.trained])

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients that no step has used. Every rank must do so at the same point."""
        self._state.zero_grad()

    @property
    def loss_scale(self) -> float:
        """What to multiply the loss by before backward. The step divides it out again."""
        scale = self._state.library.loss_scale
        if scale != 1:
            self._scaling.note_read(scale)
        return scale

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """The loss to call backward() on, so that fp16 gradients don't underflow."""
        self._scaling.applied = True
        scale = self._state.library.loss_scale
        return loss if scale == 1 else loss.float() * scale

    @property
    def accumulation_steps(self) -> int | None:
        """The backward pass of each step in which stage 1 reduces. It never changes the sum."""
        return self._state.gradients.accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, passes: int | None) -> None:
        self._state.gradients.accumulation_steps = passes

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """Backward passes inside it add up whole gradients locally, to be reduced later."""
        return no_sync(self._state)

    def stats(self) -> dict[str, int]:
        """The library's counters, by key."""
        return self._state.library.stats()

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        raise RuntimeError("parameter groups can't be added after shard()")

    def state_dict(self) -> NoReturn:
        raise RuntimeError(_ELSEWHERE)

    def load_state_dict(self, state_dict: dict[str, Any]) -> NoReturn:
        raise RuntimeError(_ELSEWHERE)

    def __getstate__(self) -> NoReturn:
        raise TypeError(_ELSEWHERE)


class ShardedAdamW(ShardedOptimizer, torch.optim.AdamW):
    pass


class ShardedAdam(ShardedOptimizer, torch.optim.Adam):
    pass


class ShardedSGD(ShardedOptimizer, torch.optim.SGD):
    pass


_SHARDED_CLASSES: dict[type, type[ShardedOptimizer]] = {
    torch.optim.AdamW: ShardedAdamW,
    torch.optim.Adam: ShardedAdam,
    torch.optim.SGD: ShardedSGD,
}


@contextlib.contextmanager
def no_sync(state: State) -> Iterator[None]:
    before, state.gradients.defers = state.gradients.defers, True
    try:
        yield
    finally:
        state.gradients.defers = before


def take_over(optimizer: Any, state: State) -> ShardedOptimizer:
    """Converts an optimizer in place, so that schedulers and other references to it stay good."""
    optimizer.__class__ = _SHARDED_CLASSES[type(optimizer)]
    vars(optimizer).pop("step", None)  # A scheduler's wrapper of the stock step.
    wrap_step_in_hooks(optimizer)
    optimizer.state = _NoState(state)
    optimizer.grad_norm = None
    optimizer.step_skipped = False
    optimizer._state = state
    optimizer._scaling = Scaling()
    optimizer._grouped = [list(group["params"]) for group in optimizer.param_groups]
    assert isinstance(optimizer, ShardedOptimizer)
    return optimizer
