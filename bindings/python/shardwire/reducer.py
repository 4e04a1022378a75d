"""Gradient sync: whole gradients go in, and each rank gets its shard of their reduction."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from . import _abi
from ._convert import DTYPE, OP, PASS, SYNC, TIER, integer, make_config, wire_code
from ._handle import create
from ._library import check, lib
from ._sharded import Sharded
from .arrays import Array, export
from .comm import Communicator
from .model import Model, Shard, TensorSpecs
from .streams import Stream, holding, pointer_of


def _new_lists(count: int) -> tuple[Any, Any, Any]:
    return (ctypes.c_int32 * count)(), (ctypes.c_void_p * count)(), (ctypes.c_int32 * count)()


class Reducer(Sharded):
    """Takes whole gradients, and gives each rank its shard of their reduction.

    Gradients add up in float32 over all passes, until they are cleared. Creation is collective. An
    Optimizer has its own, as `reducer`.

    Args:
        comm: The ranks to reduce over.
        model: The tensors.
        bucket_bytes: The most bytes in one reduction, as in OptimizerConfig.
        reduce_dtype: The type of gradients on the wire. "auto" sends them as they arrive.
        op: "avg" or "sum", over the ranks.
        defer: Whether passes by default only add up whole gradients locally.
        overlap: Whether reductions run on a side stream.
    """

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
        config = make_config(
            _abi.sw_reducer_config,
            bucket_bytes=bucket_bytes,
            reduce_dtype=wire_code(reduce_dtype),
            op=OP[op],
            defer=defer,
            overlap=overlap,
        )
        arguments = (comm._pointer, model._pointer, config)
        resource = create("reducer", lib.sw_reducer_create, *arguments, needs=[comm])
        self._open(resource, comm, TensorSpecs(model._tensors))

    def begin_pass(self, kind: str, stream: Stream | None = None, *, sync: str = "default") -> None:
        """Starts a pass.

        Args:
            kind: "forward" or "backward".
            sync: When a backward pass's gradients are reduced: "now", "defer" for later, or
                "default" for what the reducer was made with.
        """
        queue = pointer_of(stream)
        check(lib.sw_reducer_begin_pass(self._pointer, PASS[kind], SYNC[sync], queue))

    def enter(self, unit: int) -> None:
        """Says that the pass begins to use `unit`."""
        check(lib.sw_reducer_enter(self._pointer, integer(unit, "unit")))

    def leave(self, unit: int, stream: Stream | None = None) -> None:
        """Says that the pass is done with `unit`, which may start the reduction of a bucket."""
        queue = pointer_of(stream)
        check(lib.sw_reducer_leave(self._pointer, integer(unit, "unit"), queue))

    def add_gradient(self, tensor: int, gradient: Any, stream: Stream | None = None) -> None:
        """Adds the whole `gradient` of `tensor`, at any time in a backward pass. Not collective."""
        check(lib.sw_reducer_add_gradient(*self._gradient(tensor, gradient, stream)))

    def add_gradients(self, gradients: Mapping[int, Any], stream: Stream | None = None) -> None:
        """As add_gradient(), for a dict of `gradients` by tensor. If one is refused, all are."""
        arrays = [self._gradient_array(*item) for item in gradients.items()]
        holding(stream, *arrays)
        addresses, dtypes = [a.address for a in arrays], [DTYPE[a.dtype] for a in arrays]
        self._add_gradients_at(list(gradients), addresses, dtypes, stream)

    def _add_gradients_at(
        self,
        tensors: Sequence[int],
        addresses: Sequence[int],
        dtypes: Sequence[int],
        stream: Stream | None,
    ) -> None:
        """For a caller that vouches for the memory. The checks take longer than a small add."""
        count = len(tensors)
        if count > len(self._lists[0]):
            self._lists = _new_lists(count)
        numbers, pointers, codes = self._lists
        numbers[:count], pointers[:count], codes[:count] = tensors, addresses, dtypes
        queue = None if stream is None else pointer_of(stream)
        check(lib.sw_reducer_add_gradients(self._pointer, numbers, pointers, codes, count, queue))

    @functools.cached_property
    def _lists(self) -> tuple[Any, Any, Any]:
        return _new_lists(0)

    def gradient_buffer(self, tensor: int, dtype: Any = None, stream: Stream | None = None) -> Any:
        """Lends an array for the next gradient of `tensor`, in `dtype` or the tensor's own type.

        Its unit must be entered in a backward pass. Fill the array, and give it to add_gradient()
        before leaving the unit. That mostly saves a copy.
        """
        spec, data = self._tensors[tensor], ctypes.c_void_p()
        code = DTYPE[spec.dtype if dtype is None else dtype]
        check(lib.sw_reducer_gradient_buffer(self._pointer, tensor, code, data, pointer_of(stream)))
        layout = (spec.shape, _abi.DTYPES[code], self.comm.device)
        return export(Array(data.value or 0, *layout, owner=self._resource))

    def end_pass(self, stream: Stream | None = None) -> None:
        """Ends the pass. If it reduces, this starts what is left, and waits for every rank."""
        check(lib.sw_reducer_end_pass(self._pointer, pointer_of(stream)))

    def finish(self, stream: Stream | None = None) -> None:
        """Reduces what was deferred, so that the shards can be read. Collective, between passes."""
        check(lib.sw_reducer_finish(self._pointer, pointer_of(stream)))

    def shard(self, tensor: int, tier: str = "device") -> Shard:
        """After finish(): this rank's float32 gradient of `tensor`, as far as it is in `tier`.

        Only an optimizer that offloads has any in the tier "host".
        """
        shard = _abi.sw_shard()
        number = integer(tensor, "tensor")
        check(lib.sw_reducer_shard(self._pointer, number, TIER[tier], shard, None))
        return self._shard(shard, "float32")

    def used(self, tensor: int) -> bool:
        """After finish(): whether any rank gave `tensor` a gradient."""
        used = ctypes.c_int32()
        number = integer(tensor, "tensor")
        check(lib.sw_reducer_shard(self._pointer, number, TIER["device"], None, used))
        return bool(used.value)

    def norms(self, stream: Stream | None = None) -> np.ndarray[Any, Any]:
        """After finish(): the norm of each tensor's gradient over all ranks. Collective.

        Any loss scale is still in them.
        """
        norms = (ctypes.c_double * len(self._tensors))()
        check(lib.sw_reducer_norms(self._pointer, norms, pointer_of(stream)))
        return np.array(norms)

    def clear(self, stream: Stream | None = None) -> None:
        """Discards all gradients. Every rank must do so at the same point."""
        check(lib.sw_reducer_clear(self._pointer, pointer_of(stream)))
