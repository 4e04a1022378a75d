"""Places gathered parts in the library's registered memory, for SHARDWIRE_NCCL_REGISTER.

A place depends only on the order of gathers and releases, so ranks choose alike. Ctrl-C may cut a
method short at any point, so each one here can be run again.
"""

from __future__ import annotations

import weakref
from typing import NamedTuple

import torch

import shardwire as sw

from ._backend import Backend, empty_storage
from ._private import memory_swapper, outside_func_transforms, storage_at

_ALIGNMENT = 256


class _Block(NamedTuple):
    begin: int
    end: int
    # Has the part's own, empty memory while the part lies here.
    exchanged: torch.UntypedStorage


class GatherPool:
    def __init__(self, partition: sw.Partition, backend: Backend, address: int, size: int) -> None:
        self._swap = memory_swapper()
        self._partition = weakref.proxy(partition)  # It keeps its callbacks, and so this, alive.
        self._backend = backend
        self.addresses = range(address, address + size)
        self._blocks: dict[int, _Block] = {}

    def place(self, index: int, storage: torch.UntypedStorage, size: int) -> bool:
        """Points a part's empty storage at the first room, if there is any."""
        if index not in self._blocks:
            begin = self.addresses.start
            for block in sorted(self._blocks.values()):
                if begin + size <= block.begin:
                    break
                begin = block.end
            end = begin + size + -size % _ALIGNMENT
            if end > self.addresses.stop:
                return False
            self._blocks[index] = _Block(begin, end, storage_at(begin, size, self._backend.device))
        self._swap(storage, self._blocks[index].exchanged)
        return True

    def remove(self, index: int, storage: torch.UntypedStorage) -> None:
        """Frees the part's place, and empties its storage unless that has moved out."""
        if storage.data_ptr() in self.addresses:
            self._swap(storage, self._blocks[index].exchanged)
        self._blocks.pop(index, None)

    def move_out(self, index: int, storage: torch.UntypedStorage) -> None:
        """Puts a gathered part into PyTorch's memory, where its aliases can outlive the gather.

        Its place stays taken, because other ranks may still have the part there.
        """
        if storage.data_ptr() not in self.addresses:
            return
        self._backend.stream()
        copy = empty_storage(storage.device)
        self._backend.allocate(copy, storage.nbytes())
        with outside_func_transforms():
            copy.copy_(storage)
        try:
            self._swap(storage, copy)
            self._partition.move_gathered(index, storage.data_ptr())
        except KeyboardInterrupt:
            self._partition.move_gathered(index, storage.data_ptr())
            raise
