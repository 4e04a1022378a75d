"""Saves and loads the state of a shardwire.Optimizer, and exports its weights."""

from __future__ import annotations

import ctypes
import os
import pathlib
from collections.abc import Callable, Iterable
from typing import Any

from . import _abi, _saving
from ._callback import Callback
from ._checkpoint_files import LATEST, MANIFEST, latest_tag
from ._convert import DTYPE, integer, integers, text
from ._handle import Handle, create
from ._library import check, lib
from ._saving import Saving
from .arrays import view
from .errors import ArgumentError
from .optimizer import Optimizer
from .streams import Stream, pointer_of

__all__ = ["Extras", "Saving", "export", "load", "read_data", "save"]

Path = str | os.PathLike[str]

# The safetensors name and the size of each type that a buffer may have.
_BUFFER_TYPES = {
    "bool": ("BOOL", 1),
    "uint8": ("U8", 1),
    "int8": ("I8", 1),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "float8_e5m2": ("F8_E5M2", 1),
    "uint16": ("U16", 2),
    "int16": ("I16", 2),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "uint32": ("U32", 4),
    "int32": ("I32", 4),
    "float32": ("F32", 4),
    "uint64": ("U64", 8),
    "int64": ("I64", 8),
    "float64": ("F64", 8),
    "complex64": ("C64", 8),
}
_SHORT_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16", "fp64": "float64"}


def _get_bytes(function: Callable[..., int], *arguments: Any) -> bytes:
    address, size = ctypes.c_void_p(), ctypes.c_int64()
    check(function(*arguments, address, size))
    if not size.value:
        return b""
    return bytes((ctypes.c_char * size.value).from_address(address.value or 0))


def _set_bytes(function: Callable[..., int], *arguments: Any, data: bytes) -> None:
    if not isinstance(data, bytes):
        raise ArgumentError(f"data must be bytes, not {type(data).__name__}")
    check(function(*arguments, data, len(data)))


class Extras(Handle):
    """What a rank keeps in a checkpoint beside the optimizer's state: buffers, and its own `data`.

    A rank loads what the rank of its number saved, or rank 0's if there was no such rank.
    """

    def __init__(self, data: bytes = b"") -> None:
        super().__init__(create("extras", lib.sw_extras_create))
        self.data = data

    @property
    def data(self) -> bytes:
        """The caller's own bytes, as last set or loaded."""
        return _get_bytes(lib.sw_extras_get_data, self._pointer)

    @data.setter
    def data(self, data: bytes) -> None:
        _set_bytes(lib.sw_extras_set_data, self._pointer, data=data)

    def set_tensor_data(self, tensor: int, data: bytes) -> None:
        """Sets `data` that is part of a trained `tensor`'s state, and follows it to any rank.

        It is for what is not one value for each element, such as a rule's scalars. A save stores
        the data of the first rank that holds some of that state.
        """
        _set_bytes(
            lib.sw_extras_set_tensor_data, self._pointer, integer(tensor, "tensor"), data=data
        )

    def tensor_data(self, tensor: int) -> bytes:
        """The data of `tensor`, as last set or loaded. A load gives it to the state's holders."""
        return _get_bytes(lib.sw_extras_get_tensor_data, self._pointer, integer(tensor, "tensor"))

    def add_buffer(
        self, name: str, array: Any, *, dtype: str | None = None, shape: Iterable[int] | None = None
    ) -> None:
        """Adds an `array` under a `name`. A save reads it, and a load fills it.

        For a type that the library has no arrays of, such as "int16", give the array's bytes, and
        its true `dtype` and `shape`.
        """
        label = f'the buffer "{name}"'
        memory = view(array, label, write=True)
        dtype = dtype or memory.dtype
        if dtype not in _BUFFER_TYPES:
            raise ArgumentError(f"{label} has the type {dtype}, which safetensors can't hold")
        type_name, size = _BUFFER_TYPES[dtype]
        extents = integers(ctypes.c_int64, memory.shape if shape is None else shape, "shape")
        for extent in extents:
            size *= extent
        if size != memory.nbytes:
            raise ArgumentError(f"{label} has {memory.nbytes} bytes, but its shape needs {size}")
        arguments = (text(name, "name"), type_name.encode(), extents, len(extents), memory.address)
        check(lib.sw_extras_add_buffer(self._pointer, *arguments))
        self._resource.needs.append(memory)


def _flags(weights_only: bool, partial: bool) -> int:
    return (_abi.CHECKPOINT_WEIGHTS_ONLY if weights_only else 0) | (
        _abi.CHECKPOINT_PARTIAL if partial else 0
    )


def _transfer(
    path: Path,
    optimizer: Optimizer,
    extras: Extras | None,
    flags: int,
    stream: Stream | None,
    *,
    loading: bool,
) -> None:
    arguments = (text(path, "path"), flags, extras and extras._pointer, pointer_of(stream))
    if earlier := _saving.before(optimizer, path, loading=loading):
        optimizer.partition.join(stream)
        if loading:
            _saving.finish(earlier)
        else:
            _saving.finish_before_saving(earlier, optimizer.comm)
    function = lib.sw_checkpoint_load if loading else lib.sw_checkpoint_save
    check(function(optimizer._pointer, *arguments))


def save(
    path: Path,
    optimizer: Optimizer,
    extras: Extras | None = None,
    *,
    weights_only: bool = False,
    partial: bool = False,
    stream: Stream | None = None,
    wait: bool = True,
) -> Saving | None:
    """Writes a checkpoint. An earlier one there stays whole until this one is. Collective.

    Args:
        path: A folder that every rank can reach.
        optimizer: Whose state to save.
        extras: This rank's buffers and own data.
        weights_only: Leaves out optimizer state, master weights, settings and the loss scale.
        partial: Leaves out frozen tensors.
        stream: Work to wait for first.
        wait: With False, it returns a Saving as soon as it has a snapshot in host memory, and a
            thread writes that.
    """
    flags = _flags(weights_only, partial) | (0 if wait else _abi.CHECKPOINT_BACKGROUND)
    _transfer(path, optimizer, extras, flags, stream, loading=False)
    return None if wait else _saving.track(optimizer, path)


def load(
    path: Path,
    optimizer: Optimizer,
    extras: Extras | None = None,
    *,
    weights_only: bool = False,
    partial: bool = False,
    stream: Stream | None = None,
) -> None:
    """Restores a checkpoint, whatever layout saved it. Collective.

    One that is damaged or made for another model raises on every rank, and changes nothing.

    Args:
        path: The checkpoint's folder.
        optimizer: Whose state to set.
        extras: Gets this rank's buffers and own data.
        weights_only: Loads the weights, and leaves the optimizer state as it is.
        partial: Passes over the tensors and buffers that only one side has.
        stream: Work to wait for first.
    """
    _transfer(path, optimizer, extras, _flags(weights_only, partial), stream, loading=True)


def read_data(path: Path, rank: int = 0) -> bytes:
    """The Extras.data that `rank` would load from `path`. It needs no model or communicator."""
    with Extras() as extras, _saving.reading(path):
        arguments = (text(path, "path"), integer(rank, "rank"), extras._pointer)
        check(lib.sw_checkpoint_read_data(*arguments))
        return extras.data


def export(
    checkpoint: Path,
    out: Path,
    dtype: Any = None,
    progress: Callable[[int, int], object] | None = None,
) -> None:
    """Streams a checkpoint's whole weights and buffers to one safetensors file.

    It needs no communicator, and the file appears complete or not at all.

    Args:
        checkpoint: Its folder, or a DeepSpeed engine's folder with a file `latest`.
        out: The file to write or replace.
        dtype: The type for floating-point tensors of 16 bits or more. None keeps each type.
        progress: Called as progress(done, total), in bytes. It may raise to end the export.
    """

    # Also with no `progress`: running Python code now and then is what lets Ctrl-C in.
    def report(_user: int, done: int, total: int) -> int:
        if progress is not None:
            progress(done, total)
        return 0

    callback = Callback(report, ctypes.c_void_p, ctypes.c_int64, ctypes.c_int64, failure=1)
    code = _abi.AUTO if dtype is None else DTYPE[_SHORT_TYPES.get(dtype, dtype)]
    folder = pathlib.Path(os.fsdecode(text(checkpoint, "checkpoint")))
    if (folder / LATEST).is_file() and not (folder / MANIFEST).exists():
        checkpoint = folder / latest_tag(folder)
    paths = (text(checkpoint, "checkpoint"), text(out, "out"))
    with _saving.reading(checkpoint):
        check(lib.sw_checkpoint_export(*paths, code, callback.address, None))
