"""Python values as C arguments. ctypes alone would cut an integer or a string short in silence."""

from __future__ import annotations

import ctypes
import dataclasses
import operator
import os
from collections.abc import Iterable
from typing import Any, TypeVar

from . import _abi
from ._library import check, lib
from .errors import ArgumentError

Struct = TypeVar("Struct", bound=ctypes.Structure)
Record = TypeVar("Record")


class Codes(dict[Any, int]):
    """An enum's values by name."""

    def __init__(self, what: str, names: tuple[str, ...]) -> None:
        super().__init__((name, code) for code, name in enumerate(names))
        self._what = what
        self._names = names

    def __missing__(self, name: object) -> int:
        raise ArgumentError(f"{self._what} must be one of {', '.join(self._names)}, not {name!r}")


class _DtypeCodes(Codes):
    """Also knows NumPy's and PyTorch's types, by the names that they print."""

    def __missing__(self, dtype: object) -> int:
        numpy_scalar = isinstance(dtype, type) and dtype.__module__ == "numpy"
        name = getattr(dtype, "__name__", "") if numpy_scalar else str(dtype)
        name = name.removeprefix("torch.")
        if name not in self:
            return super().__missing__(name)
        return self.setdefault(dtype, self[name])


DTYPE = _DtypeCodes("the element type", _abi.DTYPES)
OP = Codes("op", _abi.OPS)
TIER = Codes("tier", _abi.TIERS)
PASS = Codes("the kind of pass", _abi.PASSES)
JOIN = Codes("until", _abi.JOINS)
SYNC = Codes("sync", _abi.SYNCS)
ALGORITHM = Codes("algorithm", _abi.ALGORITHMS)
STATE = Codes("state", _abi.STATES)
SCOPE = Codes("scope", _abi.SCOPES)


def wire_code(reduce_dtype: Any) -> int | None:
    if reduce_dtype is None:
        return None
    is_auto = isinstance(reduce_dtype, str) and reduce_dtype == "auto"
    return _abi.AUTO if is_auto else DTYPE[reduce_dtype]


def integer(value: Any, name: str, bits: int = 32) -> int:
    """A signed integer of `bits` bits. A whole float, such as 5e8, is one too."""
    if type(value) is int and 0 <= value < 1 << 31:  # As nearly all are.
        return value
    try:
        whole = isinstance(value, float) and value.is_integer()
        number = int(value) if whole else operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be an integer, not {value!r}") from None
    if not -(1 << bits - 1) <= number < 1 << bits - 1:
        raise ArgumentError(f"{name} is {number}, which does not fit in {bits} bits")
    return number


def integers(kind: Any, values: Iterable[int], name: str) -> ctypes.Array[Any]:
    """A C array of the integer type `kind`."""
    numbers = [integer(value, name, 8 * ctypes.sizeof(kind)) for value in values]
    array: ctypes.Array[Any] = (kind * len(numbers))(*numbers)
    return array


def real(value: Any, name: str) -> float:
    if not hasattr(value, "__float__"):
        raise ArgumentError(f"{name} must be a number, not {value!r}")
    return float(value)


def text(value: str | os.PathLike[str], name: str) -> bytes:
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if not isinstance(value, str):
        raise ArgumentError(f"{name} must be a string, not {value!r}")
    if "\0" in value:
        raise ArgumentError(f"{name} holds a NUL character")
    return value.encode(errors="surrogateescape")


def make_config(kind: type[Struct], /, **values: Any) -> Struct:
    """A struct from its init function, with those of `values` set that are not None."""
    config = kind()
    check(getattr(lib, f"{kind.__name__}_init")(config, ctypes.sizeof(kind)))
    types = {field[0]: field[1] for field in kind._fields_}
    for name, value in values.items():
        if value is not None:
            setattr(config, name, _field_value(types[name], value, name))
    return config


def _field_value(kind: Any, value: Any, name: str) -> Any:
    if kind is ctypes.c_double:
        return real(value, name)
    if kind is ctypes.c_char_p:
        return text(value, name)
    if kind in (ctypes.c_int32, ctypes.c_int64):
        return integer(value, name, 8 * ctypes.sizeof(kind))
    return value


def read_struct(record: type[Record], struct: ctypes.Structure) -> Record:
    """The dataclass `record`, from the struct's fields of the same names."""
    values = {}
    for field in dataclasses.fields(record):  # type: ignore[arg-type]
        value = getattr(struct, field.name)
        values[field.name] = bool(value) if field.type == "bool" else value
    return record(**values)
