"""Memory for gathered buffers.

Autograd saves views of weights in forward and reads them in backward, after the unit was released
and gathered again. So each buffer keeps one storage for good, and only the memory behind it comes
and goes.
"""

from __future__ import annotations

import weakref

import torch

from ._backend import Backend

_RELEASED = "this weight is released; use it inside `with shardwire.torch.gathered(model):`"


def _new_storage(device: torch.device) -> torch.UntypedStorage:
    return torch.UntypedStorage(0, device=device)  # type: ignore[no-untyped-call]


def placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Stands in for released values, where code that gets past the guards must not find numbers.

    Reading it raises if PyTorch can forbid that (its CUDA builds, and all from 2.14), or gives NaN.
    """
    filler = float("nan") if like.is_floating_point() else 0
    with torch.inference_mode(False):
        values = torch.full((), filler, dtype=like.dtype, device=device).expand(like.shape)
    if forbid := getattr(torch._C, "_set_storage_data_ptr_access_error_msg", None):
        forbid(values.untyped_storage()._cdata, _RELEASED)
    return values


class Buffer:
    """One of the library's partitioned buffers, as PyTorch sees it when gathered."""

    def __init__(self, device: torch.device) -> None:
        self.storage = _new_storage(device)
        # Set when an alias that no guard watches may outlive the gather.
        self.escaped = False
        self._views: dict[int, torch.Tensor] = {}
        # The views that the caller made. Parked ones have their offset and strides beside them.
        self._aliases = weakref.WeakValueDictionary[int, torch.Tensor]()
        self._parked: list[tuple[torch.Tensor, int, tuple[int, ...]]] = []

    def view(self, tensor: int, offset_bytes: int, like: torch.Tensor) -> torch.Tensor:
        """A tensor's place in the buffer, which must be gathered."""
        view = self._views.get(tensor)
        if view is None:
            with torch.inference_mode(False):
                whole = torch.empty(0, dtype=like.dtype, device=like.device).set_(self.storage)
                begin = offset_bytes // like.element_size()
                view = whole[begin : begin + like.numel()].view(like.shape)
            self._views[tensor] = view
        return view

    def track(self, alias: torch.Tensor) -> None:
        self._aliases[id(alias)] = alias

    def park_aliases(self) -> list[torch.Tensor]:
        """Takes the caller's views off the storage, since reading an emptied one would crash."""
        while self._aliases:
            _, alias = self._aliases.popitem()
            alias._fix_weakref()  # type: ignore[attr-defined]
            if alias.untyped_storage()._cdata == self.storage._cdata:
                self._parked.append((alias, int(alias.storage_offset()), alias.stride()))
                alias.data = placeholder(alias, alias.device)
        return [alias for alias, _, _ in self._parked]

    def restore_aliases(self) -> list[torch.Tensor]:
        """Puts them back, on a storage that may be new. The buffer must be gathered."""
        restored = [alias for alias, _, _ in self._parked]
        while self._parked:
            alias, offset, strides = self._parked.pop()
            with torch.inference_mode(False):
                alias.data = alias.new_empty(0).set_(self.storage, offset, alias.shape, strides)
            self.track(alias)
        return restored

    def forget_aliases(self) -> None:
        """A view's autograd node leads back here, by a cycle that Python can't see."""
        self._parked.clear()

    def abandon(self) -> None:
        """Leaves the storage and its values to whoever still refers to them."""
        self.storage = _new_storage(self.storage.device)
        self.escaped = False
        self._views.clear()


class GatherMemory:
    """The library's acquire and release callbacks."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._device = backend.device
        self._buffers: dict[int, Buffer] = {}
        self._spares: list[torch.UntypedStorage] = []
        self._bytes_in_use = 0
        self._bytes_peak = 0

    def buffer(self, index: int) -> Buffer:
        if index not in self._buffers:
            self._buffers[index] = Buffer(self._device)
        return self._buffers[index]

    def acquire(self, index: int, size: int) -> int:
        storage = self.buffer(index).storage
        spare = next((spare for spare in self._spares if spare.nbytes() == size), None)
        if spare is None:
            self._trim_spares(size)
            self._backend.allocate(storage, size)
        else:
            self._spares.remove(spare)
            storage._swap_data_ptr_(spare)  # type: ignore[attr-defined]
        self._bytes_in_use += size
        return storage.data_ptr()

    def release(self, index: int, _address: int) -> None:
        buffer = self._buffers[index]
        self._bytes_peak = max(self._bytes_peak, self._bytes_in_use)
        self._bytes_in_use -= buffer.storage.nbytes()
        self._backend.retire(buffer.storage)
        if buffer.escaped or not buffer.storage.resizable():
            buffer.abandon()
        elif self._backend.recycles:
            spare = _new_storage(self._device)
            buffer.storage._swap_data_ptr_(spare)  # type: ignore[attr-defined]
            self._spares.append(spare)
        else:
            self._backend.free(buffer.storage)

    def drop_spares(self) -> None:
        """Forgets a peak that training will not reach again, such as a gather of every unit."""
        self._spares.clear()
        self._bytes_peak = 0

    def _trim_spares(self, incoming: int) -> None:
        """Keeps units of many sizes from collecting a spare each, which is the whole model."""
        needed = self._bytes_in_use + incoming
        room = max(self._bytes_peak * 5 // 4 - needed, 0)
        excess = sum(spare.nbytes() for spare in self._spares) - room
        while excess > 0:
            excess -= self._spares.pop(0).nbytes()
