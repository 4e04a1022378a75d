"""The loss scale as a number that notices when a tensor is multiplied by it.

A step divides by the scale, so it must refuse a loss that was not scaled. That the scale was read
proves nothing, since scripts also log it.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from ._private import tree_leaves, tree_map_only


def _carried(operation: Callable[[float, Any], Any]) -> Callable[[LossScale, Any], Any]:
    """Loops divide the scale by the number of micro-batches before they apply it."""

    def method(scale: LossScale, other: Any) -> Any:
        result = operation(scale, other)
        return result if result is NotImplemented else LossScale(result, scale.on_use)

    return method


class LossScale(float):
    on_use: Callable[[], None]

    def __new__(cls, value: float, on_use: Callable[[], None]) -> LossScale:
        scale = super().__new__(cls, value)
        scale.on_use = on_use
        return scale

    @classmethod
    def __torch_function__(
        cls, func: Any, _types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        for value in tree_leaves((args, kwargs)):
            if isinstance(value, LossScale):
                value.on_use()
        args, kwargs = tree_map_only(LossScale, float, (args, kwargs))
        return func(*args, **(kwargs or {}))

    __mul__ = __rmul__ = _carried(float.__mul__)
    __truediv__ = _carried(float.__truediv__)

    def __reduce__(self) -> tuple[type[float], tuple[float]]:
        return float, (float(self),)
