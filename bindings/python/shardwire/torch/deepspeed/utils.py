"""What scripts use of deepspeed.utils."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

from .._layout import LEAF
from ._full import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_grad,
    safe_set_full_optimizer_state,
)

__all__ = [
    "Loader",
    "RepeatingLoader",
    "log_dist",
    "logger",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "set_z3_leaf_modules",
]

logger = logging.getLogger("shardwire")


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """Logs `message` at `level` on the `ranks` listed, or with -1 among them on all."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    if {rank, -1}.intersection(ranks or ()):
        logger.log(level, "[rank %d] %s", rank, message)


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    """Has some modules gathered whole, with all inside them, and returns them.

    Call it before initialize().

    Args:
        model: The module to search.
        leaf_module_classes: Their classes. One may go by its name, with or without its Python
            module's.
        raise_if_not_found: Whether finding none is an error.
    """
    wanted = list(leaf_module_classes)
    classes = tuple(kind for kind in wanted if not isinstance(kind, str))

    def matches(kind: type) -> bool:
        names = (kind.__name__, f"{kind.__module__}.{kind.__qualname__}")
        return issubclass(kind, classes) or any(name in wanted for name in names)

    leaves = [module for module in model.modules() if matches(type(module))]
    if not leaves and raise_if_not_found:
        raise ValueError(f"the model has no module of the classes {wanted}")
    for leaf in leaves:
        vars(leaf)[LEAF] = True
    return leaves


class Loader(DataLoader[Any]):
    """The DataLoader that the engine makes."""

    @property
    def data_sampler(self) -> Any:
        """DeepSpeed's name for `sampler`."""
        return self.sampler


class RepeatingLoader:
    """Starts `loader` again whenever it ends."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches = iter(loader)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        for batch in self._batches:
            return batch
        self._batches = iter(self.loader)
        return next(self._batches)
