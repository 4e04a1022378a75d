"""What shard() turns an optimizer into."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch

import shardwire as sw

from . import _local_state
from ._loss_scale import Scaling
from ._own import OwnRoute
from ._private import (
    leave_unscaling_to_scalers,
    never_compiled,
    seen_by_schedulers,
    tell_schedulers_of_step,
    wrap_step_in_hooks,
)
from ._route import Route
from ._state import State
from ._state_view import ELSEWHERE, StateView
from ._trial import has_modes
from ._twin import Common, method


class ShardedOptimizer(torch.optim.Optimizer):
    """What shard() turns an optimizer into. Programs don't make one themselves.

    The optimizer stays an instance of its own class too. Its `param_groups` are read at every step,
    so schedulers work as before.
    """

    #: The last step's norm of the whole gradient, before clipping. None before the first step.
    grad_norm: float | None
    #: Whether a gradient was not finite, so that the last step changed no weight.
    step_skipped: bool
    _state: State
    _route: Route
    # These two belong to all the optimizers of the model.
    _routes: list[Route]
    _scaling: Scaling

    def step(
        self, closure: Callable[[], Any] | None = None, *arguments: Any, **options: Any
    ) -> Any:
        """Clips and applies its gradients since the last step, and clears them. Collective.

        A `closure` is called once beforehand, and its result is returned. Further `arguments` and
        `options` go to the step() of the optimizer's own class.
        """
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        self._take_step((None, *arguments) if arguments else (), options)
        return loss

    seen_by_schedulers(step)  # One that was made before shard() has marked the stock step.

    @never_compiled
    def _take_step(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> None:
        state = self._state
        self._refuse_if_replaced()
        state.tree.refuse_replaced(state.members)
        state.catch_up()
        state.gatherer.leftovers.refuse_outdated(state.tree.attributes())
        state.passes.forget_graphs()
        if (
            not self._scaling.applied
            and state.library.loss_scale != 1
            and state.gradients.untouched
        ):
            raise RuntimeError(
                f"the step divides gradients by the loss scale, {state.library.loss_scale:g}, but"
                " the loss was not scaled. Call optimizer.scale(loss).backward(), or give shard()"
                " loss_scale=1 and loss_scale_window=0"
            )
        self._route.push_groups(self)
        self._refuse_regrouping()
        self._keep_state_view()
        tell_schedulers_of_step(self)
        if state.gradients.were_cleared(self._route.trained) and not self._route.moves_idle:
            return
        scale = state.gradients.before_step(self._route.members)
        try:
            result = self._route.step(self, scale, *arguments, **options)
        except sw.Error as error:
            if error.status == sw.Status.NUMERIC:
                self._finish_step(sw.StepResult(grad_norm=float("inf"), skipped=True))
            raise
        factor = 1 if scale is None else abs(scale)
        self._finish_step(sw.StepResult(result.grad_norm * factor, result.skipped))

    def _refuse_if_replaced(self) -> None:
        if self._state.library.closed:
            raise RuntimeError("this optimizer ended when its model was sharded again")

    def _keep_state_view(self) -> None:
        self._refuse_if_replaced()
        if not isinstance(self.state, StateView):  # Replacing it is another way to empty it.
            vars(self)["state"] = StateView(self._route, {})
            self.state.clear()

    def _refuse_regrouping(self) -> None:
        for index, (group, before) in enumerate(
            zip(self.param_groups, self._route.grouped, strict=True)
        ):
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
        self._state.gradients.after_step(self._route.members)
        self._scaling.applied = False
        if not result.skipped:
            self._state.gatherer.weights_changed(self._route.trained)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients that no step has used. Every rank must do so at the same point.

        `set_to_none` has no effect.
        """
        self._refuse_if_replaced()
        self._state.zero_grad(self._route.members)

    @property
    def loss_scale(self) -> float:
        """What to multiply the loss by before backward. The step divides it out again."""
        scale = self._state.library.loss_scale
        if scale != 1:
            self._scaling.note_read(scale)
        return scale

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss` times the loss scale. Call backward() on it, so that fp16 gradients survive."""
        self._scaling.applied = True
        scale = self._state.library.loss_scale
        return loss if scale == 1 else loss.float() * scale

    @property
    def accumulation_steps(self) -> int | None:
        """As in shard(), and it may be set between steps. It never changes the gradients' sum."""
        return self._state.gradients.accumulation_steps

    @accumulation_steps.setter
    def accumulation_steps(self, passes: int | None) -> None:
        self._state.gradients.accumulation_steps = passes

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A context whose backward passes add up whole gradients locally, to be reduced later."""
        return no_sync(self._state)

    def stats(self) -> dict[str, int]:
        """The library's counters, by key. Their bytes include state in PyTorch's memory."""
        counters = self._state.library.stats()
        for route in self._routes:
            near, far = route.rest_bytes() if isinstance(route, OwnRoute) else (0, 0)
            counters["device_bytes"] += near
            counters["host_bytes"] += far
            counters["state_bytes"] += near + far
        return counters

    def add_param_group(self, param_group: dict[str, Any]) -> NoReturn:
        """Always raises. To train more parameters, give shard() a new optimizer."""
        raise RuntimeError("parameter groups can't be added after shard()")

    def state_dict(self) -> dict[str, Any]:
        """This rank's share of the state. Not collective. save() stores all of it."""
        self._keep_state_view()
        return _local_state.state_dict(self, self._route)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes what state_dict() gave on this rank, in the same layout. Not collective."""
        self._keep_state_view()
        _local_state.load_state_dict(self, self._route, state_dict)

    def __getstate__(self) -> NoReturn:
        raise TypeError(ELSEWHERE)


_OVERRIDING = {"__getstate__", *(name for name in vars(ShardedOptimizer) if name[:2] != "__")}
# The attributes that an optimizer's own must make way for.
RESERVED = frozenset([*_OVERRIDING, *ShardedOptimizer.__annotations__])


def _mode_switch(name: str) -> Callable[..., None]:
    def switch(self: ShardedOptimizer, *arguments: Any, **options: Any) -> None:
        assert isinstance(self._route, OwnRoute)
        if self._route.edit(self, method(name, *arguments, **options)):
            self._state.gatherer.weights_changed(self._route.trained)

    return switch


@functools.cache
def _sharded_class(kind: type) -> type:
    """`kind` is the first base, so that its objects can take on the class whatever its layout."""
    ours = {name: value for name, value in vars(ShardedOptimizer).items() if name in _OVERRIDING}
    ours |= {name: _mode_switch(name) for name in ("train", "eval") if has_modes(kind)}
    return type(f"Sharded{kind.__name__}", (kind, ShardedOptimizer), ours)


@contextlib.contextmanager
def no_sync(state: State) -> Iterator[None]:
    before, state.gradients.defers = state.gradients.defers, True
    try:
        yield
    finally:
        state.gradients.defers = before


def take_over(
    optimizer: Any, route: Route, routes: list[Route], scaling: Scaling
) -> ShardedOptimizer:
    """Converts an optimizer in place, so that schedulers and other references to it stay good."""
    entries = Common.of(optimizer).entries
    optimizer.__class__ = _sharded_class(optimizer.__class__)
    for name in RESERVED:  # Among them is a scheduler's wrapper of the stock step.
        vars(optimizer).pop(name, None)
    wrap_step_in_hooks(optimizer)
    leave_unscaling_to_scalers(optimizer)
    optimizer.state = StateView(route, entries)
    optimizer.grad_norm = None
    optimizer.step_skipped = False
    optimizer._state = route.state
    optimizer._route, optimizer._routes, optimizer._scaling = route, routes, scaling
    assert isinstance(optimizer, ShardedOptimizer)
    return optimizer
