"""Memory for gradient shards, from PyTorch's cache. Activations use it until backward begins."""

from __future__ import annotations

import torch

from ._backend import Backend, empty_storage


class GradientMemory:
    """The library's acquire and release callbacks. Each can be run again after Ctrl-C."""

    _repeatable = True

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._storages: dict[int, torch.UntypedStorage] = {}

    def acquire(self, index: int, size: int) -> int:
        if index not in self._storages:
            self._storages[index] = empty_storage(self._backend.device)
        storage = self._storages[index]
        if storage.nbytes() == 0:
            self._backend.allocate(storage, size)
        return storage.data_ptr()

    def release(self, index: int, _address: int) -> None:
        self._backend.retire(self._storages[index])
        self._backend.free(self._storages[index])
