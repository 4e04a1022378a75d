"""Gradient sync: whole gradients go in, and each rank gets its shard of their reduction."""

from __future__ import annotations

import ctypes
from typing import Any

from . import _abi
from ._convert import DTYPE, OP, PASS, SYNC, TIER, integer, make_config
from ._handle import create
from ._library import check, lib
from ._sharded import Sharded
from .comm import Communicator
from .model import Model, Shard, TensorSpecs
from .streams import Stream, pointer_of


class Reducer(Sharded):
    """Bucketed reduce-scatter of gradients, summed over passes. See reducer.h."""

    _kind = "reducer"

    def __init__(
        self,
        comm: Communicator,
        model: Model,
        *,
        bucket_bytes: int | None = None,
        reduce_dtype: Any = "float32",
        op: str = "avg",
        defer: bool = False,
        overlap: bool = True,
    ) -> None:
        """Collective."""
        config = make_config(
            _abi.sw_reducer_config,
            bucket_bytes=bucket_bytes,
            reduce_dtype=DTYPE[reduce_dtype],
            op=OP[op],
            defer=defer,
            overlap=overlap,
        )
        arguments = (comm._pointer, model._pointer, config)
        resource = create("reducer", lib.sw_reducer_create, *arguments, needs=[comm])
        self._open(resource, comm, TensorSpecs(model._tensors))

    def begin_pass(self, kind: str, stream: Stream | None = None, *, sync: str = "default") -> None:
        """Starts a "forward" or "backward" pass. `sync` may also be "now" or "defer"."""
        queue = pointer_of(stream)
        check(lib.sw_reducer_begin_pass(self._pointer, PASS[kind], SYNC[sync], queue))

    def enter(self, unit: int) -> None:
        check(lib.sw_reducer_enter(self._pointer, integer(unit, "unit")))

    def leave(self, unit: int, stream: Stream | None = None) -> None:
        queue = pointer_of(stream)
        check(lib.sw_reducer_leave(self._pointer, integer(unit, "unit"), queue))

    def add_gradient(self, tensor: int, gradient: Any, stream: Stream | None = None) -> None:
        """Adds a whole gradient, at any time in a backward pass. Never communicates."""
        check(lib.sw_reducer_add_gradient(*self._gradient(tensor, gradient, stream)))

    def end_pass(self, stream: Stream | None = None) -> None:
        check(lib.sw_reducer_end_pass(self._pointer, pointer_of(stream)))

    def finish(self, stream: Stream | None = None) -> None:
        """Reduces what was deferred. Collective, between passes."""
        check(lib.sw_reducer_finish(self._pointer, pointer_of(stream)))

    def shard(self, tensor: int, tier: str = "device") -> Shard:
        """After finishing: this rank's fp32 gradient of a tensor, as far as it lies in `tier`."""
        return self._read(tensor, tier)[0]

    def used(self, tensor: int) -> bool:
        """After finishing: whether any rank gave the tensor a gradient."""
        return self._read(tensor, "device")[1]

    def clear(self, stream: Stream | None = None) -> None:
        """Discards all gradients. Every rank must do so at the same point."""
        check(lib.sw_reducer_clear(self._pointer, pointer_of(stream)))

    def _read(self, tensor: int, tier: str) -> tuple[Shard, bool]:
        shard, used = _abi.sw_shard(), ctypes.c_int32()
        number = integer(tensor, "tensor")
        check(lib.sw_reducer_shard(self._pointer, number, TIER[tier], shard, used))
        return self._shard(shard, "float32"), bool(used.value)
