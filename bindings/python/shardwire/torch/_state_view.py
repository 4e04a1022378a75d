"""What `optimizer.state` shows of a sharded optimizer: the form of its state, but no shards.

Whatever a program computed from a shard there would silently differ from plain PyTorch's result.
"""

from __future__ import annotations

from collections.abc import Iterator, MutableMapping
from typing import Any, NoReturn

import torch

from ._private import unguarded
from ._route import Route
from ._unit import Member

ELSEWHERE = (
    "the optimizer's state is sharded over the ranks. optimizer.state_dict() has this rank's share,"
    " and shardwire.torch.save() and load() keep all of it"
)
_NO_RESET = (
    "the optimizer's state is sharded over the ranks, so it can't be reset here. On every rank,"
    " give load_state_dict() a copy of its state_dict() from before the first step"
)
_DESCRIBING = {"__get__", "size", "dim", "numel", "nelement", "element_size", "is_floating_point"}
_MOVING = {"to", "cpu", "cuda", "detach"}


class _Sharded(torch.Tensor):
    """It has a shape. Moving it does nothing, since the state is where the step needs it."""

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _MOVING and not any(isinstance(each, torch.dtype) for each in args):
            return args[0]
        if name not in _DESCRIBING:
            raise RuntimeError(ELSEWHERE)
        with unguarded():
            result = func(*args, **(kwargs or {}))
        return args[0] if isinstance(result, torch.Tensor) else result

    def __repr__(self) -> str:  # type: ignore[override]
        return "<sharded state>"


class _Entry(MutableMapping[Any, Any]):
    def __init__(self, route: Route, member: Member) -> None:
        steps = route.state.library.steps(member.tensor) if member.trained else 0
        sharded = torch.empty((), device=member.device).expand(member.shape).as_subclass(_Sharded)
        self._values: dict[Any, Any] = dict.fromkeys(route.keys if steps else (), sharded)
        if "step" in self._values:
            self._values["step"] = torch.tensor(float(steps), device="cpu")

    def __getitem__(self, key: Any) -> Any:
        return self._values[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self._values or not (
            value is self[key] or (key == "step" and float(value) == float(self[key]))
        ):
            raise RuntimeError(ELSEWHERE)

    def __delitem__(self, key: Any) -> NoReturn:
        raise RuntimeError(_NO_RESET)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)


class StateView(MutableMapping[Any, Any], dict[Any, Any]):  # type: ignore[metaclass, misc]
    def __init__(self, route: Route, entries: dict[Any, Any]) -> None:
        self._route = route
        self._members = {member.parameter: member for member in route.members}
        # What the optimizer keeps under keys other than its parameters.
        self.entries = entries

    def __getitem__(self, key: Any) -> Any:
        if key in self._members:
            return _Entry(self._route, self._members[key])
        return self.entries[key]

    def __contains__(self, key: object) -> bool:
        return bool(self[key]) if key in self._members else key in self.entries

    def __setitem__(self, key: Any, value: Any) -> None:
        if key not in self._members:
            self.entries[key] = value
        elif not value:
            del self[key]
        else:
            self[key].update(value)

    def __delitem__(self, key: Any) -> None:
        if key not in self._members:
            del self.entries[key]
        elif self[key]:
            raise RuntimeError(_NO_RESET)

    def __iter__(self) -> Iterator[Any]:
        yield from (parameter for parameter in self._members if self[parameter])
        yield from self.entries

    def __len__(self) -> int:
        return sum(1 for _ in self)
