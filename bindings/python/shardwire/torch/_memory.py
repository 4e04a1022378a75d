"""Memory for the gathered parts of units. A part is what the C API calls a partitioned buffer.

Autograd saves views of weights in forward and reads them in backward, after the unit was released
and gathered again. So each part keeps one storage for good, and only the memory behind it comes
and goes.

Ctrl-C may cut a method short at any point, so each one here can be run again.
"""

from __future__ import annotations

import torch

import shardwire as sw

from ._aliases import Leftover, on_storage
from ._backend import Backend, empty_storage
from ._pool import GatherPool
from ._private import forbid_reading, lies_in, raw_data, revive, swap_memory
from ._weak import WeakList

_RELEASED = "this weight is released; use it inside `with shardwire.torch.gathered(model):`"


def as_tensor(values: object) -> torch.Tensor:
    """The library's memory, with no copy."""
    if isinstance(values, sw.Array) and values.itemsize == 1:  # Older DLPack has no 8-bit floats.
        return torch.from_dlpack(values.view("uint8")).view(getattr(torch, values.dtype))  # type: ignore[attr-defined]
    return torch.from_dlpack(values)  # type: ignore[attr-defined]


def placeholder(like: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Stands in for released values, where code that gets past the guards must not find numbers.

    Reading it raises if PyTorch can forbid that, or gives NaN.
    """
    filler = float("nan") if like.is_floating_point() else 0
    with torch.inference_mode(False):
        # PyTorch 2.4 can convert to 8-bit floats, but not fill them.
        values = torch.full((), filler, device=device).to(like.dtype).expand(like.shape)
    forbid_reading(values.untyped_storage(), _RELEASED)
    return values


class Part:
    """A unit's tensors of one type, end to end, as PyTorch sees them when they are gathered."""

    def __init__(self, device: torch.device) -> None:
        self.storage = empty_storage(device)
        # Set when an alias that no guard watches may outlive the gather.
        self.escaped = False
        # The bytes as they were before something that may edit them, to tell whether it did.
        self._snapshot: torch.Tensor | None = None
        # Those that lie in the present storage.
        self.leftovers: list[Leftover] = []
        # False only if it has no snapshot, and the caller no views. Most parts never have either.
        self.involved = False
        self._views: dict[int, torch.Tensor] = {}
        # The views that the caller made. Parked ones have their offset and strides beside them.
        self._aliases = WeakList[torch.Tensor]()
        self._parked: dict[int, tuple[torch.Tensor, int, tuple[int, ...]]] = {}

    def view(self, tensor: int, offset_bytes: int, like: torch.Tensor) -> torch.Tensor:
        """A tensor's place in the part, which must be gathered."""
        view = self._views.get(tensor)
        if view is None:
            with torch.inference_mode(False):
                begin = offset_bytes // like.element_size()
                view = self._as(like.dtype)[begin : begin + like.numel()].view(like.shape)
            self._views[tensor] = view
        return view

    @property
    def watched(self) -> bool:
        return self._snapshot is not None

    def watch(self) -> None:
        self.involved = True
        self._snapshot = self._as(torch.uint8).clone()

    def changed(self) -> bool:
        return self._snapshot is not None and not self._snapshot.equal(self._as(torch.uint8))

    def accept(self) -> None:
        """The library has the bytes as they are now."""
        if self.watched:
            self.watch()
        for leftover in self.leftovers:
            leftover.accept()

    def aliases(self) -> list[torch.Tensor]:
        alive = self._aliases.alive()
        for alias in alive:
            revive(alias)
        return [alias for alias in alive if lies_in(alias, self.storage)]

    def track(self, alias: torch.Tensor) -> None:
        self.involved = True
        self._aliases.add(alias)

    def park_aliases(self) -> list[torch.Tensor]:
        """Takes the caller's views off the storage, since reading an emptied one would crash."""
        self._snapshot = None
        for alias in self.aliases() if self._aliases else ():
            self._parked[id(alias)] = alias, int(alias.storage_offset()), alias.stride()
            raw_data.__set__(alias, placeholder(alias, alias.device))
        self._aliases.clear()
        return [alias for alias, _, _ in self._parked.values()]

    def restore_aliases(self) -> list[torch.Tensor]:
        """Puts them back, on a storage that may be new. The part must be gathered."""
        restored = []
        for alias, offset, strides in self._parked.values():
            raw_data.__set__(alias, on_storage(self.storage, alias, offset, strides))
            self.track(alias)
            restored.append(alias)
        self._parked.clear()
        return restored

    def forget_aliases(self) -> None:
        """A view's autograd node leads back here, by a cycle that Python can't see."""
        self._parked.clear()

    def abandon(self) -> None:
        """Leaves the storage and its values to whoever still refers to them."""
        self._views.clear()
        for leftover in self.leftovers:
            leftover.present = False
        self.leftovers.clear()
        self.storage = empty_storage(self.storage.device)
        self.escaped = False

    def _as(self, dtype: torch.dtype) -> torch.Tensor:
        return torch.empty(0, dtype=dtype, device=self.storage.device).set_(self.storage)


class PooledPart(Part):
    """One that leaves the pool before it escapes: an escaped alias may be a bare address."""

    def __init__(self, device: torch.device, pool: GatherPool, index: int) -> None:
        self._pool, self._index = pool, index
        super().__init__(device)

    @property
    def escaped(self) -> bool:
        return self._escaped

    @escaped.setter
    def escaped(self, escaped: bool) -> None:
        if escaped:
            self._pool.move_out(self._index, self.storage)
        self._escaped = escaped


class GatherMemory:
    """The library's acquire and release callbacks."""

    _repeatable = True  # The bindings run a callback again if Ctrl-C cuts it short.

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._device = backend.device
        self._parts: dict[int, Part] = {}
        self._spares: list[torch.UntypedStorage] = []
        self._emptied: list[torch.UntypedStorage] = []  # A new one costs more than a small gather.
        self._bytes_in_use = 0
        self._bytes_peak = 0
        self.pool: GatherPool | None = None

    def open_pool(self, partition: sw.Partition) -> None:
        """Has gathers land in the library's registered memory, if it has any. Collective."""
        address, size = partition.gather_pool() if self._backend.registers else (0, 0)
        if size:
            self.pool = GatherPool(partition, self._backend, address, size)

    def part(self, index: int) -> Part:
        if index not in self._parts:
            device, pool = self._device, self.pool
            self._parts[index] = PooledPart(device, pool, index) if pool else Part(device)
        return self._parts[index]

    def acquire(self, index: int, size: int) -> int:
        storage = self.part(index).storage
        if storage.nbytes() == 0 and not (self.pool and self.pool.place(index, storage, size)):
            for spare in self._spares:
                if spare.nbytes() == size:
                    self._spares.remove(spare)
                    swap_memory(storage, spare)
                    self._emptied.append(spare)
                    break
            else:
                self._trim_spares(size)
                self._backend.allocate(storage, size)
            self._bytes_in_use += size
        return storage.data_ptr()

    def release(self, index: int, _address: int) -> None:
        part = self._parts[index]
        if self.pool:
            self.pool.remove(index, part.storage)
        self._bytes_peak = max(self._bytes_peak, self._bytes_in_use)
        self._bytes_in_use -= part.storage.nbytes()
        self._backend.retire(part.storage)
        if part.escaped or not part.storage.resizable():
            part.abandon()
        elif self._backend.recycles:
            spare = self._emptied.pop() if self._emptied else empty_storage(self._device)
            swap_memory(part.storage, spare)
            self._spares.append(spare)
        else:
            self._backend.free(part.storage)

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
