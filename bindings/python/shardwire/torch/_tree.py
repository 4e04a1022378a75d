"""The sharded model's place among modules, and whether it still has its parameters."""

from __future__ import annotations

import weakref
from collections.abc import Iterator

from torch import nn

from ._layout import ROOT, Layout, plain_name
from ._private import buffer_table, child_table, frames, parameter_table
from ._unit import Member


class Tree:
    """It refers to modules weakly, since they own the state that owns it."""

    def __init__(self, model: nn.Module, layout: Layout) -> None:
        self.model = weakref.ref(model)
        self._root_modules = weakref.WeakSet(
            site.module for site in layout.sites if site.unit in (None, ROOT)
        )
        self._checked = _parameter_ids(model)

    def lies_in(self, module: nn.Module) -> bool:
        model = self.model()
        return any(inner is model for inner in module.modules())

    def in_own_method(self) -> bool:
        """Whether a method of the model is running, or of a module around it or in its root."""
        for frame in frames():
            if frame.f_code.co_varnames[:1] == ("self",):
                owner = frame.f_locals.get("self")
                if isinstance(owner, nn.Module) and (
                    owner in self._root_modules or self.lies_in(owner)
                ):
                    return True
        return False

    def attributes(self) -> Iterator[tuple[str, object]]:
        """What the modules keep beside their parameters and children, by name."""
        model = self.model()
        for path, module in model.named_modules() if model is not None else ():
            for name, value in (vars(module) | buffer_table(module)).items():
                yield f"{path}.{name}".lstrip("."), value

    def refuse_replaced(self, members: list[Member]) -> None:
        """A parameter that took a sharded one's name would be neither trained nor saved."""
        model = self.model()
        if model is None or (found := _parameter_ids(model)) == self._checked:
            return
        sharded = {name: member.parameter for member in members for name in member.names}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if sharded.get(plain_name(name), parameter) is not parameter:
                raise RuntimeError(
                    f"{name!r} was replaced or tied to another parameter after shard(). Do that"
                    " before shard(); to set its values, copy into it or use load_weights()"
                )
        self._checked = found


def _parameter_ids(model: nn.Module) -> list[int]:
    """Several times faster than named_parameters(), which matters at every step."""
    modules: list[nn.Module | None] = [model]
    found: list[int] = []
    for module in modules:
        if module is not None:
            modules += child_table(module).values()
            found += map(id, parameter_table(module).values())
    return found
