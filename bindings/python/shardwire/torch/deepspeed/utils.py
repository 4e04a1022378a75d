"""Data loaders and the logger."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader

logger = logging.getLogger("shardwire")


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
