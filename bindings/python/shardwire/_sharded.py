"""What partitions, reducers and optimizers have in common."""

from __future__ import annotations

import ctypes
from typing import Any, TypeVar

from . import _abi
from ._convert import DTYPE
from ._handle import Counted, Resource
from ._library import check, lib
from .arrays import Array, export, require_like, view
from .comm import Communicator
from .model import Shard, TensorSpecs
from .streams import Stream, holding

Part = TypeVar("Part", bound="Sharded")


class Sharded(Counted):
    """A handle that was made from a communicator and a model."""

    #: The ranks that it is sharded over.
    comm: Communicator

    def _open(
        self,
        resource: Resource,
        comm: Communicator,
        tensors: TensorSpecs,
        pointer: ctypes.c_void_p | None = None,
    ) -> None:
        super().__init__(resource, pointer)
        self.comm = comm
        self._tensors = tensors

    def _part(self, kind: type[Part]) -> Part:
        """The object of `kind` that belongs to this one."""
        pointer = ctypes.c_void_p()
        check(getattr(lib, f"sw_{self._kind}_{kind._kind}")(self._pointer, pointer))
        part = object.__new__(kind)
        part._open(self._resource, self.comm, self._tensors, pointer)
        return part

    def _shard(self, shard: _abi.sw_shard, dtype: str) -> Shard:
        tier = _abi.TIERS[shard.tier]
        array = self._array(shard.data, shard.count, dtype, shard.tier)
        return Shard(shard.begin, shard.count, tier, export(array))

    def _array(self, address: int | None, count: int, dtype: str, tier: int) -> Array:
        device = self.comm.device if _abi.TIERS[tier] == "device" else "cpu"
        return Array(address or 0, (count,), dtype, device, owner=self._resource)

    def _gradient(self, tensor: int, gradient: Any, stream: Stream | None) -> tuple[Any, ...]:
        """The arguments of an add_gradient function."""
        array = self._gradient_array(tensor, gradient)
        return self._pointer, tensor, array.address, DTYPE[array.dtype], holding(stream, array)

    def _gradient_array(self, tensor: int, gradient: Any) -> Array:
        spec = self._tensors[tensor]
        name = f'the gradient of "{spec.name}"'
        array = view(gradient, name, device=self.comm.device)
        require_like(array, name, spec.size)
        return array
