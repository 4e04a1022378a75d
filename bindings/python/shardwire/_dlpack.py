"""The DLPack structs, and the tensor inside a capsule."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, Structure, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64

from .errors import ArgumentError

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
READ_ONLY, IS_COPIED = 1, 2
# Type codes: the kinds of number, by position, and the one-byte types that have their own.
_KINDS = ("int", "uint", "float", "handle", "bfloat", "complex")
_BYTE_TYPES = {6: "bool", 10: "float8_e4m3fn", 12: "float8_e5m2"}
# The types that NumPy can't export. It has bool, but exports it only from 1.25 on.
RELABELLED = {"bfloat16": _KINDS.index("bfloat")} | {
    name: code for code, name in _BYTE_TYPES.items()
}


class Tensor(Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", c_int32),
        ("device_id", c_int32),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )

    def dtype(self) -> str:
        """The name of the element type, as PyTorch spells it."""
        name = dict(enumerate(_KINDS)).get(self.code, f"type{self.code}_") + str(self.bits)
        if self.bits == 8:
            name = _BYTE_TYPES.get(self.code, name)
        return name if self.lanes == 1 else f"{name}x{self.lanes}"


class _Versioned(Structure):
    _fields_ = (
        ("major", c_uint32),
        ("minor", c_uint32),
        ("manager_ctx", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", c_uint64),
        ("tensor", Tensor),
    )


# Prototypes of our own, since those on ctypes.pythonapi are shared with other packages.
_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def open_capsule(capsule: object) -> tuple[Tensor, int]:
    """The tensor and its flags. The capsule is not consumed, so it goes on owning the memory."""
    name = _capsule_name(capsule)
    address = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return Tensor.from_address(address), 0
    if name == b"dltensor_versioned" and (managed := _Versioned.from_address(address)).major == 1:
        return managed.tensor, managed.flags
    raise ArgumentError(f"the DLPack capsule {name!r} is used up, or of an unknown version")
