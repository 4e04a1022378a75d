"""Arrays in and out of the library, with no copy."""

from __future__ import annotations

import math
import sys
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np

from . import _abi, _dlpack
from ._convert import DTYPE, integer
from .errors import ArgumentError

_ITEM_BYTES = dict(zip(_abi.DTYPES, (4, 2, 2, 8, 4, 8, 1, 1, 1, 1, 1, 4, 8), strict=True))
_NOT_IN_NUMPY = ("bfloat16", "float8_e4m3fn", "float8_e5m2")
_NOT_CONTIGUOUS = "its elements are not contiguous; pass a copy in row-major order"


class Array:
    """Contiguous memory that NumPy can't stand for: bfloat16, 8-bit floats, or a GPU's.

    torch.from_dlpack() and its like take it with no copy. Make one to pass a raw address to any
    call that takes an array. The arguments are also its attributes, and `size` is the number of
    elements.

    Args:
        address: Of the first element.
        shape: The length of each dimension, in row-major order.
        dtype: The element type, as a name such as "bfloat16", or as NumPy's or PyTorch's.
        device: "cpu" or "cuda:N".
        owner: Any object, which the array keeps alive.
        writable: With False, calls refuse it as an output.
    """

    __slots__ = ("address", "device", "dtype", "owner", "shape", "size", "writable")

    def __init__(
        self,
        address: int,
        shape: int | Iterable[int],
        dtype: Any,
        device: str = "cpu",
        *,
        owner: object = None,
        writable: bool = True,
    ) -> None:
        self.address = address
        self.shape = shape if type(shape) is tuple else as_shape(shape)
        self.size: int = math.prod(self.shape)
        self.dtype = _abi.DTYPES[DTYPE[dtype]]
        self.device = device
        self.owner = owner
        self.writable = writable

    @property
    def itemsize(self) -> int:
        """The bytes of one element."""
        return _ITEM_BYTES[self.dtype]

    @property
    def nbytes(self) -> int:
        """The bytes of all elements."""
        return self.size * self.itemsize

    def __repr__(self) -> str:
        return f"Array(shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __reduce__(self) -> Any:
        raise TypeError("an Array is only an address; copy it through NumPy or DLPack")

    def view(self, dtype: Any) -> Array:
        """The same memory as the type `dtype`, which must have the same width."""
        other = Array(
            self.address, self.shape, dtype, self.device, owner=self, writable=self.writable
        )
        if other.itemsize != self.itemsize:
            raise ArgumentError(
                f"{self.dtype} can't be viewed as {other.dtype}: their widths differ"
            )
        return other

    def numpy(self) -> np.ndarray[Any, Any]:
        """The same memory as a NumPy array. A type that NumPy lacks appears as unsigned bits."""
        if self.device != "cpu":
            raise ArgumentError(f"NumPy can't read memory on {self.device}; use comm.copy()")
        return self._as_numpy(bits=self.dtype in _NOT_IN_NUMPY)

    def _as_numpy(self, *, bits: bool) -> np.ndarray[Any, Any]:
        dtype = np.dtype(f"u{self.itemsize}" if bits else self.dtype)
        if self.size == 0:
            return np.empty(self.shape, dtype)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "shape": self.shape,
            "typestr": dtype.str,
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface, owner=self))

    def __dlpack_device__(self) -> tuple[int, int]:
        kind, _, index = self.device.partition(":")
        return _dlpack.CPU if kind == "cpu" else _dlpack.CUDA, int(index or 0)

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        """Waits for nothing: the caller orders its streams, as for any of the library's memory."""
        if copy or dl_device not in (None, self.__dlpack_device__()):
            raise BufferError("a Shardwire array is exported only in place")
        # NumPy makes the capsule without reading the memory, and its deleter is native code, which
        # is safe on any thread and at exit. Only the labels need correcting.
        export = self._as_numpy(bits=self.dtype in _dlpack.RELABELLED).__dlpack__
        capsule = export() if self.writable else export(max_version=max_version)
        tensor, _ = _dlpack.open_capsule(capsule)
        tensor.device_type, tensor.device_id = self.__dlpack_device__()
        tensor.code = _dlpack.RELABELLED.get(self.dtype, tensor.code)
        return capsule


def as_shape(shape: int | Iterable[int]) -> tuple[int, ...]:
    lengths = shape if isinstance(shape, Iterable) else (shape,)
    result = tuple(integer(length, "a length", 64) for length in lengths)
    if any(length < 0 for length in result):
        raise ArgumentError(f"the shape {result} has a negative length")
    return result


def export(array: Array) -> Any:
    """The library's memory for a caller: a NumPy array wherever NumPy can hold it."""
    return array.numpy() if array.device == "cpu" and array.dtype not in _NOT_IN_NUMPY else array


def view(value: Any, name: str, *, device: str | None = None, write: bool = False) -> Array:
    """Any array as an Array, checked for the use that a call makes of its argument `name`."""
    try:
        array = _describe(value)
    except ArgumentError as error:
        raise ArgumentError(f"{name}: {error}") from None
    if write and not array.writable:
        raise ArgumentError(f"{name} is read-only, but the call writes to it")
    if device is not None and array.device != device:
        raise ArgumentError(f"{name} is on {array.device}, but must be on {device}")
    if array.size and array.address % array.itemsize:
        raise ArgumentError(f"{name} is not aligned to its {array.dtype} elements")
    return array


def require_like(array: Array, name: str, size: int, dtype: str | None = None) -> None:
    if dtype is not None and array.dtype != dtype:
        raise ArgumentError(f"{name} holds {array.dtype}, but must hold {dtype}")
    if array.size != size:
        raise ArgumentError(f"{name} has {array.size} elements, but must have {size}")


def _describe(value: Any) -> Array:
    if isinstance(value, Array):
        return value
    if isinstance(value, np.ndarray):
        flags = value.flags
        if not flags.c_contiguous:
            raise ArgumentError(_NOT_CONTIGUOUS)
        address = value.ctypes.data
        return Array(address, value.shape, value.dtype, owner=value, writable=flags.writeable)
    if (torch := sys.modules.get("torch")) and isinstance(value, torch.Tensor):
        return _describe_tensor(value, torch.strided)
    if hasattr(value, "__dlpack__"):
        return _describe_dlpack(value)
    raise ArgumentError(f"expected a NumPy or DLPack array, not {type(value).__name__}")


def _describe_tensor(tensor: Any, strided: object) -> Array:
    """Several times faster than PyTorch's DLPack export, which also refuses parameters."""
    if tensor.layout is not strided or not (tensor.is_cpu or tensor.is_cuda):
        raise ArgumentError(f"a {tensor.layout} tensor on {tensor.device} has no plain memory")
    if not tensor.is_contiguous() or tensor.is_neg():
        raise ArgumentError(_NOT_CONTIGUOUS)
    device = "cpu" if tensor.is_cpu else str(tensor.device)
    return Array(tensor.data_ptr(), tuple(tensor.shape), tensor.dtype, device, owner=tensor)


def _describe_dlpack(value: Any) -> Array:
    try:
        try:
            capsule = value.__dlpack__(max_version=(1, 0))
        except TypeError:  # A producer from before DLPack 1.0.
            capsule = value.__dlpack__()
    except BufferError as error:
        raise ArgumentError(f"the DLPack export failed: {error}") from None
    tensor, flags = _dlpack.open_capsule(capsule)
    if tensor.device_type in (_dlpack.CPU, _dlpack.CUDA_HOST):
        device = "cpu"
    elif tensor.device_type in (_dlpack.CUDA, _dlpack.CUDA_MANAGED):
        device = f"cuda:{tensor.device_id}"
    else:
        raise ArgumentError(f"DLPack device type {tensor.device_type} is neither CPU nor CUDA")
    shape = tuple(tensor.shape[axis] for axis in range(tensor.ndim))
    if tensor.strides and 0 not in shape:
        for axis, length in enumerate(shape):
            if length > 1 and tensor.strides[axis] != math.prod(shape[axis + 1 :]):
                raise ArgumentError(_NOT_CONTIGUOUS)
    # Writing to a copy that the producer made would lose the result.
    writable = not flags & (_dlpack.READ_ONLY | _dlpack.IS_COPIED)
    address = (tensor.data or 0) + tensor.byte_offset
    return Array(address, shape, tensor.dtype(), device, owner=capsule, writable=writable)
