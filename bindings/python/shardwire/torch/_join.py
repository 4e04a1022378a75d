"""How a rank that has no more passes to make waits for those that have."""

from __future__ import annotations

import functools
import inspect
import types
import weakref
from typing import Any

import torch
from torch import nn

from ._private import never_compiled
from ._state import State, by_state, states_of


def join(model: nn.Module | torch.optim.Optimizer) -> None:
    """Takes part in the other ranks' passes until all have called it. Collective.

    Call it after a loop that ranks may run different numbers of times, before they meet in a call
    of torch.distributed. A step, save(), load() and gathered() need none. Inside forward or
    backward, call it before a collective call of the model's own.

    Args:
        model: The sharded model, or its optimizer.
    """
    for state in states_of(model):
        state.join()


class Generation:
    """Has every `generate` method of a model end with a join, since ranks stop at other lengths."""

    def __init__(self, state: State, model: nn.Module) -> None:
        self._state = state
        self._running = False
        for module in model.modules():
            if inspect.isfunction(inspect.getattr_static(type(module), "generate", None)):
                members = by_state(module.parameters()).get(state, [])
                if not all(state.units[member.unit].resident for member in members):
                    self._wrap(module)

    def _wrap(self, module: Any) -> None:
        """The module must not own itself through its attribute."""
        owner, custom = weakref.ref(module), vars(module).get("generate")

        @functools.wraps(type(module).generate)
        def generate(_: Any, /, *arguments: Any, **options: Any) -> Any:
            if (module := owner()) is None:
                raise RuntimeError("generate belongs to a sharded model that no longer exists")
            method = custom or types.MethodType(type(module).generate, module)
            if self._running or self._state.library.closed:  # The model was sharded again.
                return method(*arguments, **options)
            gathers, self._running = self._gathers(), True
            try:
                result = method(*arguments, **options)
            finally:
                self._running = False
            self._join(gathers)
            return result

        vars(module)["generate"] = types.MethodType(generate, weakref.proxy(module))

    @never_compiled
    def _gathers(self) -> int:
        return self._state.library.stats()["gathers"]

    @never_compiled
    def _join(self, gathers_before: int) -> None:
        """Inside gathered(), a rank that has needed no other may be the only one to generate."""
        holds = any(unit.presence.holds for unit in self._state.units)
        if not holds or self._gathers() > gathers_before:
            self._state.join("forward")
