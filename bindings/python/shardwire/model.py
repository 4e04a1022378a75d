"""A model's description: its tensors, in units."""

from __future__ import annotations

import ctypes
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from . import _abi
from ._convert import DTYPE, integer, integers, text
from ._handle import Handle, create
from ._library import check, lib
from .arrays import as_shape
from .errors import ArgumentError


class TensorSpec(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    state: dict[str, str]  # The types of its rule's arrays, by name.


class TensorSpecs(dict[int, TensorSpec]):
    """By number. The C API takes addresses, so the lengths of arrays are checked against these."""

    def __missing__(self, tensor: int) -> TensorSpec:
        raise ArgumentError(f"there is no tensor {tensor!r}; the model has {len(self)}")


@dataclass(frozen=True)
class Shard:
    """The elements [begin, begin + count) of a flattened tensor; `data` is the library's memory."""

    begin: int
    count: int
    tier: str
    data: Any


class Model(Handle):
    """Holds no values and needs no communicator. Units and tensors are numbered from 0."""

    def __init__(self, alignment: int | None = None) -> None:
        elements = _abi.AUTO if alignment is None else integer(alignment, "alignment", 64)
        super().__init__(create("model", lib.sw_model_create, elements))
        self._tensors = TensorSpecs()
        self._state_of_group: dict[int | None, dict[str, str]] = {}

    def add_unit(self, name: str, *, outer: bool = False) -> int:
        """Adds tensors that are gathered together. An outer unit stays entered while others run."""
        unit = ctypes.c_int32()
        flags = _abi.UNIT_OUTER if outer else 0
        check(lib.sw_model_add_unit(self._pointer, text(name, "name"), flags, unit))
        return unit.value

    def add_tensor(
        self,
        unit: int,
        name: str,
        shape: int | Iterable[int],
        dtype: Any = "float32",
        *,
        group: int | None = 0,
    ) -> int:
        """Adds a tensor to a parameter group, or with None a frozen one."""
        lengths = as_shape(shape)
        tensor = ctypes.c_int32()
        check(
            lib.sw_model_add_tensor(
                self._pointer,
                integer(unit, "unit"),
                text(name, "name"),
                DTYPE[dtype],
                integers(ctypes.c_int64, lengths, "a length"),
                len(lengths),
                _abi.FROZEN if group is None else integer(group, "group"),
                tensor,
            )
        )
        state = self._state_of_group.get(group, {})
        spec = TensorSpec(name, lengths, _abi.DTYPES[DTYPE[dtype]], math.prod(lengths), state)
        self._tensors[tensor.value] = spec
        return tensor.value

    def add_alias(self, tensor: int, name: str) -> None:
        """Gives a tied tensor one more name, for checkpoints."""
        check(lib.sw_model_add_alias(self._pointer, integer(tensor, "tensor"), text(name, "name")))

    def mark_replicated(self, tensor: int) -> None:
        """Says that every tensor-parallel slice has the whole tensor, so norms count it once."""
        check(lib.sw_model_mark_replicated(self._pointer, integer(tensor, "tensor")))

    def add_rule(
        self,
        name: str,
        groups: Iterable[int],
        state: Mapping[str, Any] | None = None,
        *,
        whole: bool = False,
    ) -> int:
        """Adds an update rule of the caller's own, for groups that have no tensors yet.

        `state` has the name and type of each value that it keeps for an element. With `whole`, it
        gets whole tensors, each on one rank. See rule.h.
        """
        types = {key: _abi.DTYPES[DTYPE[dtype]] for key, dtype in (state or {}).items()}
        numbers, rule = integers(ctypes.c_int32, groups, "a group"), ctypes.c_int32()
        arguments = (_abi.RULE_WHOLE if whole else 0, numbers, len(numbers), rule)
        # A rule can't be taken back, so a state that is refused must show on another model first.
        for model in (Model(), self):
            check(lib.sw_model_add_rule(model._pointer, text(name, "name"), *arguments))
            for key, dtype in types.items():
                encoded = text(key, "a state's name")
                check(lib.sw_model_add_state(model._pointer, rule, encoded, DTYPE[dtype]))
        self._state_of_group |= dict.fromkeys(numbers, types)
        return rule.value
