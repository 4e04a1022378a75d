"""All that the adapter does differently on the CPU and on a GPU."""

from __future__ import annotations

import ctypes
from collections.abc import Sequence

import torch

import shardwire as sw

from ._private import CAN_SWAP_MEMORY


def return_freed_memory(device: torch.device) -> None:
    """Gives back what allocators have cached, which the library can neither use nor see as free."""
    if device.type == "cuda":
        torch.cuda.empty_cache()
    # glibc keeps freed tensors of up to 32 MiB in its heap, which is most of a model's.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def empty_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)  # type: ignore[no-untyped-call]


class Backend:
    """The CPU. It has no streams, so the library's calls block."""

    # How many bytes of gradients may wait for the rest of their unit. More would leave the cache.
    waiting_bytes = 1 << 18
    # Whether gathers should reuse memory. Faulting fresh pages in costs more than the gather.
    recycles = CAN_SWAP_MEMORY
    # Whether PyTorch's allocator keeps what is freed, so that taking it again costs nothing.
    caches = False
    # Whether SHARDWIRE_NCCL_REGISTER applies.
    registers = False
    # Whether offloaded state has to be copied for the device to use it.
    has_own_memory = False

    def __init__(self, comm: sw.Communicator) -> None:
        self.comm = comm
        self.device = torch.device(comm.device)

    def stream(self) -> sw.Stream | None:
        """The stream for a call that may gather, release or change weights."""
        return None

    def reading_stream(self) -> sw.Stream | None:
        """The stream for work that at most reads weights. The next stream() comes after it."""
        return None

    def wait(self) -> None:
        """Blocks until the work so far has ended. Unlike PyTorch's waits, it sees a peer fail."""
        if (stream := self.stream()) is not None:
            stream.synchronize()

    def exchange(self, numbers: Sequence[float]) -> torch.Tensor:
        """Each rank's numbers, as a row of float64 on the CPU. Collective."""
        mine = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        rows = mine.new_empty(self.comm.world_size, len(numbers))
        self.comm.all_gather(rows, mine, stream=self.stream())
        self.wait()
        return rows.cpu()

    def to_device(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.to(self.device)

    def to_host(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.cpu()

    def allocate(self, storage: torch.UntypedStorage, size: int) -> None:
        storage.resize_(size)

    def retire(self, storage: torch.UntypedStorage) -> None:
        """Makes it safe to free memory from allocate() that queued work still uses."""

    def free(self, storage: torch.UntypedStorage) -> None:
        storage.resize_(0)


class CudaBackend(Backend):
    """Follows PyTorch's current stream, which a model may change inside a unit.

    Weights arrive and go on the main stream: the one that was current at the last stream(). Any
    other waits for it before reading them, and is waited for before they go.
    """

    waiting_bytes = 1 << 25  # Here it is launches that cost.
    recycles = False
    caches = True
    registers = True
    has_own_memory = True

    def __init__(self, comm: sw.Communicator) -> None:
        super().__init__(comm)
        self._main = torch.cuda.current_stream(self.device)
        self._readers: set[torch.cuda.Stream] = set()
        # PyTorch never destroys its streams, so a wrapper stays valid.
        self._wrappers: dict[torch.cuda.Stream, sw.Stream] = {}
        self._allocated_on: dict[int, torch.cuda.Stream] = {}

    def stream(self) -> sw.Stream:
        current = torch.cuda.current_stream(self.device)
        for other in {self._main, *self._readers} - {current}:
            current.wait_stream(other)
        self._main = current
        self._readers.clear()
        return self._wrapper(current)

    def reading_stream(self) -> sw.Stream:
        current = torch.cuda.current_stream(self.device)
        if current != self._main and current not in self._readers:
            current.wait_stream(self._main)
            self._readers.add(current)
        return self._wrapper(current)

    def allocate(self, storage: torch.UntypedStorage, size: int) -> None:
        super().allocate(storage, size)
        self._allocated_on[storage.data_ptr()] = self._main

    def retire(self, storage: torch.UntypedStorage) -> None:
        # The allocator reuses memory at once on the stream that took it, and knows of no other.
        if (owner := self._allocated_on.pop(storage.data_ptr(), self._main)) != self._main:
            owner.wait_stream(self._main)

    def _wrapper(self, stream: torch.cuda.Stream) -> sw.Stream:
        if stream not in self._wrappers:
            self._wrappers[stream] = self.comm.stream(stream.cuda_stream)
        return self._wrappers[stream]


def backend_for(comm: sw.Communicator) -> Backend:
    return Backend(comm) if comm.device == "cpu" else CudaBackend(comm)
