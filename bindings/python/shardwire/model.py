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
    """The part of a flattened tensor that this rank owns."""

    #: The index of its first element in the tensor.
    begin: int
    #: The number of its elements, which may be 0.
    count: int
    #: Where they are: "device" or "host".
    tier: str
    #: A flat array of the library's own memory.
    data: Any


class Model(Handle):
    """A description of a model's tensors, in units. It has no values, and needs no communicator.

    Units, tensors and rules are numbered from 0 as they are added. Other calls take those numbers
    as `unit`, `tensor` and `rule`.

    Args:
        alignment: Tensors and shards start at multiples of this many elements, a power of two up to
            4096. None is 64.
    """

    def __init__(self, alignment: int | None = None) -> None:
        elements = _abi.AUTO if alignment is None else integer(alignment, "alignment", 64)
        super().__init__(create("model", lib.sw_model_create, elements))
        self._tensors = TensorSpecs()
        self._state_of_group: dict[int | None, dict[str, str]] = {}

    def add_unit(self, name: str, *, outer: bool = False) -> int:
        """Adds a unit, whose tensors are gathered together, and returns its number.

        Args:
            name: Appears in errors and traces.
            outer: Whether it stays entered while the others run, as a model's root does.
        """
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
        """Adds a tensor, and returns its number.

        Args:
            unit: The unit that it belongs to.
            name: Its own name, by which checkpoints know it.
            shape: The length of each dimension.
            dtype: Its type. A trained tensor is "float32", "float16" or "bfloat16".
            group: Its parameter group. None freezes it.
        """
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
        """Gives a tied `tensor` one more `name`, for checkpoints."""
        check(lib.sw_model_add_alias(self._pointer, integer(tensor, "tensor"), text(name, "name")))

    def mark_replicated(self, tensor: int) -> None:
        """Says that every tensor-parallel slice has the whole `tensor`, so norms count it once."""
        check(lib.sw_model_mark_replicated(self._pointer, integer(tensor, "tensor")))

    def add_rule(
        self,
        name: str,
        groups: Iterable[int],
        state: Mapping[str, Any] | None = None,
        *,
        whole: bool = False,
    ) -> int:
        """Adds an update rule of the caller's own, and returns its number.

        Optimizer.begin_update() runs it.

        Args:
            name: Checkpoints know the rule by it.
            groups: The parameter groups that it updates. They must have no tensors yet.
            state: The name and type of each value that it keeps for an element. They start as zero.
            whole: Whether it needs whole tensors, each on one rank. Otherwise it gets shards.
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
