"""Data loaders and the logger."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

import torch.distributed as dist
from torch.utils.data import DataLoader

logger = logging.getLogger("shardwire")


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on the ranks listed, or with -1 among them on all."""
    rank = dist.get_rank() if dist.is_available() and dist.is_initialized() else 0
    if {rank, -1}.intersection(ranks or ()):
        logger.log(level, "[rank %d] %s", rank, message)


class Loader(DataLoader[Any]):
    @property
    def data_sampler(self) -> Any:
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
