"""Turns the tensors of one torch.distributed call into calls of the C API."""

from __future__ import annotations

import ctypes
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from ..._convert import DTYPE, OP
from ...errors import ArgumentError
from .._private import premul_factor

_PLAIN = (Tensor, torch.nn.Parameter)
_TYPES = {getattr(torch, name): code for name, code in DTYPE.items() if type(name) is str}
_BYTES = DTYPE["uint8"]
_WIDENED = (torch.int16, torch.uint16)
_OPS = {  # By number, since PyTorch's enums are slow to look up.
    ReduceOp.SUM.value: OP["sum"],
    ReduceOp.AVG.value: OP["avg"],
    ReduceOp.MIN.value: OP["min"],
    ReduceOp.MAX.value: OP["max"],
    ReduceOp.PRODUCT.value: OP["prod"],
}
# The library has no bitwise reductions, so the operands move and their receiver combines them.
_BITWISE = {
    ReduceOp.BAND: torch.bitwise_and,
    ReduceOp.BOR: torch.bitwise_or,
    ReduceOp.BXOR: torch.bitwise_xor,
}
_MOVES = {"all_reduce": "all_gather", "reduce": "gather", "reduce_scatter": "all_to_all"}


def _address(tensor: Tensor | None) -> int | None:
    return None if tensor is None else tensor.data_ptr()


def _elements(count: int, dtype: torch.dtype) -> tuple[int, int]:
    """The count and type of data that only moves. A type that the library lacks goes as bytes."""
    code = _TYPES.get(dtype)
    return (count * dtype.itemsize, _BYTES) if code is None else (count, code)


def _require_same_type(out: Tensor, x: Tensor) -> None:
    if out.dtype is not x.dtype:
        raise ArgumentError(f"the input holds {x.dtype}, but the output holds {out.dtype}")


def _require_like(out: Tensor, x: Tensor, out_parts: int = 1, x_parts: int = 1) -> None:
    _require_same_type(out, x)
    if out.numel() * x_parts != x.numel() * out_parts:
        raise ArgumentError(
            f"the input has {x.numel()} elements and the output {out.numel()}, but they must be "
            f"as {x_parts} to {out_parts}"
        )


class Plan:
    """Calls that run as one, the tensors that they use, and what remains to do after them.

    The library works on a tensor's own memory if that holds its elements in order, and otherwise on
    a copy. A list of tensors becomes a call for each, which spares copying it to one buffer.
    """

    __slots__ = ("calls", "device", "held", "rank", "result", "settle", "size", "steps")

    def __init__(
        self,
        device: torch.device,
        rank: int,
        size: int,
        settle: Callable[[Tensor, bool], None] = lambda *_: None,
    ) -> None:
        """Copies are made outside the library's order. So settle(tensor, is_copied) runs before
        each use of a tensor, and waits for queued work that such a copy would overtake."""
        self.settle = settle
        self.device = device
        self.rank = rank
        self.size = size
        self.calls: list[tuple[str, tuple[Any, ...]]] = []
        self.held: list[Tensor] = []
        self.result: list[Tensor] = []
        self.steps: list[Callable[[], object]] = []

    def finish(self) -> None:
        """Brings the results from copies to the caller's tensors, innermost copy first."""
        if self.steps:
            with torch.inference_mode():  # It may write to parameters and to inference tensors.
                for step in reversed(self.steps):
                    step()

    def hold_memory(self) -> None:
        """Keeps the tensors' memory even if the caller points them elsewhere, through `.data`."""
        self.held += [tensor.detach() for tensor in self.held if type(tensor) in _PLAIN]

    def writes(self, tensor: Tensor) -> bool:
        """Whether a result lies in the same storage."""
        return type(tensor) in _PLAIN and tensor.untyped_storage().data_ptr() in (
            each.untyped_storage().data_ptr() for each in self.result if type(each) in _PLAIN
        )

    def barrier(self) -> None:
        self.calls.append(("barrier", ()))

    def message(self, name: str, tensor: Tensor, peer: int) -> None:
        plain = self._read(tensor) if name == "send" else self._write(tensor)
        self.calls.append((name, (plain.data_ptr(), *_elements(plain.numel(), plain.dtype), peer)))

    def broadcast(self, tensor: Tensor, root: int) -> None:
        if root == self.rank:
            self.result.append(tensor)
            plain = self._read(tensor)
        else:
            plain = self._write(tensor)
        self._move("broadcast", plain, plain, plain.numel(), root)

    def all_gather(self, out: Tensor, x: Tensor) -> None:
        _require_like(out, x, out_parts=self.size)
        self._move("all_gather", self._write(out), self._read(x), x.numel())

    def all_gather_list(self, outs: Sequence[Tensor], x: Tensor) -> None:
        self._require_one_for_each_rank(outs)
        _require_like(outs[self.rank], x)
        send = self._read(x, apart_from=self._others(outs))
        for root, out in enumerate(outs):
            _require_same_type(out, x)
            recv = self._write(out)
            self._move("broadcast", recv, send if root == self.rank else recv, out.numel(), root)

    def gather(self, out: Tensor, x: Tensor, root: int) -> None:
        if root == self.rank:
            _require_like(out, x, out_parts=self.size)
        recv = self._write(out) if root == self.rank else None
        self._move("gather", recv, self._read(x), x.numel(), root)

    def gather_list(self, outs: Sequence[Tensor], x: Tensor, root: int) -> None:
        self._require_root(root, outs)
        for peer in range(self.size):
            out = outs[peer] if root == self.rank else None
            self._exchange(out, peer, x if peer == self.rank else None, root, x.dtype, outs)

    def scatter_list(self, out: Tensor, xs: Sequence[Tensor], root: int) -> None:
        self._require_root(root, xs)
        for peer in range(self.size):
            x = xs[peer] if root == self.rank else None
            self._exchange(out if peer == self.rank else None, root, x, peer, out.dtype, [out])

    def all_to_all_list(self, outs: Sequence[Tensor], xs: Sequence[Tensor]) -> None:
        self._require_one_for_each_rank(outs)
        self._require_one_for_each_rank(xs)
        for distance in range(self.size):
            source, target = (self.rank - distance) % self.size, (self.rank + distance) % self.size
            self._exchange(outs[source], source, xs[target], target, xs[0].dtype, outs)
        self.result = list(outs)

    def all_to_all(
        self, out: Tensor, x: Tensor, out_rows: Sequence[int], x_rows: Sequence[int]
    ) -> None:
        recv, send = self._write(out), self._read(x, apart_from=[out])
        if out_rows or x_rows:
            _require_same_type(out, x)
            self._move_parts(
                recv, self._parts(out, out_rows), send, self._parts(x, x_rows), x.dtype
            )
        else:
            _require_like(out, x)
            self._move("all_to_all", recv, send, self._parts(x, ())[0])

    def all_reduce(self, tensor: Tensor, op: Any) -> None:
        plain = self._write(tensor, keep=True)
        self._reduce("all_reduce", plain, plain, plain.numel(), op)

    def reduce(self, tensor: Tensor, op: Any, root: int) -> None:
        if root == self.rank:
            plain = self._write(tensor, keep=True)
            self._reduce("reduce", plain, plain, plain.numel(), op, root)
        else:
            self.result.append(tensor)
            self._reduce("reduce", None, self._read(tensor), tensor.numel(), op, root)

    def reduce_scatter(self, out: Tensor, x: Tensor, op: Any) -> None:
        _require_like(out, x, x_parts=self.size)
        self._reduce("reduce_scatter", self._write(out), self._read(x), out.numel(), op)

    def reduce_scatter_list(self, out: Tensor, xs: Sequence[Tensor], op: Any) -> None:
        self._require_one_for_each_rank(xs)
        _require_like(out, xs[self.rank])
        for root, x in enumerate(xs):
            _require_same_type(out, x)
            if root == self.rank:
                self._reduce("reduce", self._write(out), self._read(x), x.numel(), op, root)
            else:
                self._reduce("reduce", None, self._read(x, apart_from=[out]), x.numel(), op, root)

    def _require_one_for_each_rank(self, tensors: Sequence[Tensor]) -> None:
        if len(tensors) != self.size:
            raise ArgumentError(f"the list has {len(tensors)} tensors for {self.size} ranks")

    def _require_root(self, root: int, tensors: Sequence[Tensor]) -> None:
        if not 0 <= root < self.size:
            raise ArgumentError(f"the root is {root}, but there are {self.size} ranks")
        if root == self.rank:
            self._require_one_for_each_rank(tensors)

    def _others(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*tensors[: self.rank], *tensors[self.rank + 1 :]]

    def _parts(self, tensor: Tensor, rows: Sequence[int]) -> list[int]:
        """The number of elements for each rank. With no `rows`, the parts are equal."""
        length = len(tensor) if tensor.ndim else 1
        if not rows and length % self.size == 0:
            return [tensor.numel() // self.size] * self.size
        if len(rows) != self.size or sum(rows) != length or min(rows) < 0:
            how = f"as {list(rows)}" if rows else "equally"
            raise ArgumentError(f"{length} rows can't be split {how} among {self.size} ranks")
        width = math.prod(tensor.shape[1:])
        return [int(count) * width for count in rows]

    def _is_plain(self, tensor: Tensor) -> bool:
        if tensor.device != self.device:
            raise ArgumentError(f"a tensor is on {tensor.device}, but must be on {self.device}")
        if tensor.layout is not torch.strided:
            raise ArgumentError(f"Shardwire takes only dense tensors, not {tensor.layout}")
        # A subclass may have no memory of its own, as the result of a functional collective has.
        return (
            type(tensor) in _PLAIN
            and tensor.is_contiguous()
            and not (tensor.is_conj() or tensor.is_neg())
        )

    def _empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        self.held.append(torch.empty(shape, dtype=dtype, device=self.device))
        return self.held[-1]

    def _copy(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        self.settle(tensor, True)
        copy = self._empty(tensor.shape, dtype or tensor.dtype)
        with torch.no_grad():
            copy.copy_(tensor)
        return copy

    def _read(self, tensor: Tensor, apart_from: Sequence[Tensor] = ()) -> Tensor:
        """Memory with the tensor's values. It is not that of an output in `apart_from`."""
        if not self._is_plain(tensor):
            return self._copy(tensor)
        if apart_from and tensor.data_ptr() in map(Tensor.data_ptr, apart_from):
            return self._copy(tensor)
        self.settle(tensor, False)
        self.held.append(tensor)
        return tensor

    def _write(self, tensor: Tensor, keep: bool = False) -> Tensor:
        """Memory for the tensor's new values, which with `keep` starts with its old ones."""
        is_plain = self._is_plain(tensor)
        self.settle(tensor, False)
        self.result.append(tensor)
        self.held.append(tensor)
        if is_plain:
            return tensor
        copy = self._copy(tensor) if keep else self._empty(tensor.shape, tensor.dtype)
        self.steps.append(functools.partial(tensor.copy_, copy))
        return copy

    def _move(self, name: str, recv: Tensor | None, send: Tensor, count: int, *root: int) -> None:
        arguments = (send.data_ptr(), _address(recv), *_elements(count, send.dtype), *root)
        self.calls.append((name, arguments))

    def _move_parts(
        self,
        recv: Tensor | None,
        recv_counts: list[int],
        send: Tensor | None,
        send_counts: list[int],
        dtype: torch.dtype,
    ) -> None:
        scale, code = _elements(1, dtype)
        counts = ctypes.c_int64 * self.size
        sent = counts(*[count * scale for count in send_counts])
        received = counts(*[count * scale for count in recv_counts])
        self.calls.append(("all_to_all_v", (_address(send), sent, _address(recv), received, code)))

    def _exchange(
        self,
        out: Tensor | None,
        source: int,
        x: Tensor | None,
        target: int,
        dtype: torch.dtype,
        outs: Sequence[Tensor],
    ) -> None:
        """A collective in which this rank takes `out` from one rank, and gives `x` to one.

        Messages would do the same, but could pair with those that the program has under way.
        """
        recv_counts, send_counts = [0] * self.size, [0] * self.size
        for tensor, counts, peer in ((out, recv_counts, source), (x, send_counts, target)):
            if tensor is not None:
                if tensor.dtype is not dtype:
                    raise ArgumentError(f"the tensors hold both {dtype} and {tensor.dtype}")
                counts[peer] = tensor.numel()
        recv = None if out is None else self._write(out)
        send = None if x is None else self._read(x, apart_from=outs)
        self._move_parts(recv, recv_counts, send, send_counts, dtype)

    def _reduce(
        self, name: str, recv: Tensor | None, send: Tensor, count: int, op: Any, *root: int
    ) -> None:
        """`recv` and `send` are plain. What the library lacks is made from what it has."""
        kind, dtype = op.op, send.dtype
        code = _OPS.get(kind.value)
        if code is not None and dtype in _TYPES:
            arguments = (send.data_ptr(), _address(recv), count, _TYPES[dtype], code, *root)
            self.calls.append((name, arguments))
        elif kind == ReduceOp.PREMUL_SUM and (dtype.is_floating_point or dtype.is_complex):
            scaled = self._copy(send).mul_(premul_factor(op, self.device))
            self._reduce(name, recv, scaled, count, ReduceOp(ReduceOp.SUM), *root)
        elif kind in (ReduceOp.SUM, ReduceOp.AVG) and dtype.is_complex:
            pairs = None if recv is None else torch.view_as_real(recv)
            self._reduce(name, pairs, torch.view_as_real(send), 2 * count, op, *root)
        elif code is not None and dtype in _WIDENED:
            wide = None if recv is None else self._empty(recv.shape, torch.int32)
            if recv is not None and wide is not None:
                self.steps.append(functools.partial(recv.copy_, wide))
            self._reduce(name, wide, self._copy(send, torch.int32), count, op, *root)
        elif kind in _BITWISE and not (dtype.is_floating_point or dtype.is_complex):
            parts = None if recv is None else self._empty((self.size, count), dtype)
            if recv is not None and parts is not None:
                self.steps.append(functools.partial(_combine, _BITWISE[kind], recv, parts))
            self._move(_MOVES[name], parts, send, count, *root)
        else:
            raise ArgumentError(f"Shardwire can't reduce {dtype} with {kind.name}")


def _combine(operation: Callable[..., Tensor], out: Tensor, parts: Tensor) -> None:
    if out.numel():  # As bytes, since PyTorch has few operations for its unsigned types.
        bits = functools.reduce(operation, parts.view(torch.uint8))
        out.copy_(bits.view(out.dtype).view(out.shape))
