"""Plain tensors that the caller has of the library's memory, whose edits nothing reports."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Callable, Container, Iterable
from typing import Any

import torch

from ._private import is_alias_of, raw_data, storage_users

# A prime, so that the rows of a weight don't line up in it.
_COLUMNS = 1021
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fold(values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A few sums that change with almost any edit, also one that only moves values."""
    flat = values.flatten()
    rest = len(flat) % _COLUMNS
    sums = flat[rest:].view(-1, _COLUMNS).sum(0, dtype=dtype)
    sums[:rest] += flat[:rest]
    return sums


def fold_bits(values: torch.Tensor) -> torch.Tensor:
    """As fold, but exact."""
    integers = _INTEGERS[values.element_size()]
    return fold(values.view(-1).view(integers), integers)


def on_storage(
    storage: torch.UntypedStorage, like: torch.Tensor, offset: int, strides: tuple[int, ...]
) -> torch.Tensor:
    with torch.inference_mode(False):
        blank = torch.empty(0, dtype=like.dtype, device=like.device)
        return blank.set_(storage, offset, like.shape, strides)


class Exposure:
    """One tensor's memory, under a storage of its own, which is all that the caller gets.

    The storage's users are then that tensor's aliases. And when PyTorch moves a storage, as it does
    to send it to another process, the library's memory stays where it is.
    """

    def __init__(self, values: torch.Tensor, name: str) -> None:
        begin = int(values.storage_offset()) * values.element_size()
        self.storage = values.untyped_storage()[begin : begin + values.nbytes]
        self.tensor = on_storage(self.storage, values, 0, values.stride())
        self.name = name
        vars(self.storage)["exposes"] = name

    @staticmethod
    def name_under(tensor: torch.Tensor) -> str | None:
        """The sharded parameter whose memory a tensor lies in."""
        return vars(tensor.untyped_storage()).get("exposes")

    def end(self) -> None:
        vars(self.storage).pop("exposes", None)

    @property
    def aliased(self) -> bool:
        return storage_users(self.storage) > 2  # Its two attributes are users too.

    def move_aliases(self, known: Iterable[torch.Tensor]) -> None:
        """Puts the aliases on a copy, before the memory gets other values. Use it `unguarded`."""
        if self.aliased:
            copy = self.storage.clone()
            self._move(known, copy)
            if self.aliased:  # Views of views are known to nobody, so this is slow but rare.
                self._move((o for o in gc.get_objects() if issubclass(type(o), torch.Tensor)), copy)

    def _move(self, tensors: Iterable[torch.Tensor], copy: torch.UntypedStorage) -> None:
        for tensor in tensors:
            with contextlib.suppress(RuntimeError):  # Some kinds of tensor have no storage.
                if tensor is not self.tensor and is_alias_of(tensor, self.tensor):
                    offset = int(tensor.storage_offset())
                    raw_data.__set__(tensor, on_storage(copy, tensor, offset, tensor.stride()))


class Leftover:
    """An exposure whose aliases have outlived its gather."""

    def __init__(self, exposure: Exposure, unit: int) -> None:
        self.exposure = exposure
        self.unit = unit
        # The library still uses this memory, as it may between a forward and a backward pass.
        self.present = True
        self.outdated = False  # A step has changed the weight since.
        self.accept()

    def accept(self) -> None:
        self._sums = fold_bits(self.exposure.tensor)

    def edited(self) -> bool:
        return not fold_bits(self.exposure.tensor).equal(self._sums)


class Leftovers:
    """It holds them until they were checked, since an alias may be edited just before it dies."""

    def __init__(self) -> None:
        self._all: list[Leftover] = []
        self._checked = 0

    def __bool__(self) -> bool:
        return bool(self._all)

    def add(self, leftover: Leftover) -> None:
        self._all.append(leftover)

    def outdate(self, names: Container[str]) -> None:
        for leftover in self._all:
            leftover.outdated |= leftover.exposure.name in names and not leftover.present

    def refuse_outdated(self, attributes: Iterable[tuple[str, Any]]) -> None:
        """A module that cached a view inside a gather would go on computing with old values."""
        outdated = [leftover.exposure for leftover in self._all if leftover.outdated]
        names = {id(exposure.storage): exposure.name for exposure in outdated}
        for path, value in attributes if names else ():
            is_plain = type(value) is torch.Tensor and value.layout is torch.strided
            if is_plain and (name := names.get(id(value.untyped_storage()))):
                raise RuntimeError(
                    f"{path!r} is a view of {name!r} from an earlier gather, so it has missed the"
                    " steps since. Take the view anew in each forward, or clone() it"
                )

    @property
    def grown(self) -> bool:
        """A loop of gathers that checks only then is linear, and does not collect the model."""
        return len(self._all) > 2 * self._checked

    def check(self, write_back: Callable[[int], None]) -> None:
        """Saves the edits that it can, and raises for others. Frees those with no aliases left."""
        edited = [leftover for leftover in self._all if leftover.edited()]
        for leftover in edited:
            if leftover.present:
                write_back(leftover.unit)
            leftover.accept()
        self._all = [leftover for leftover in self._all if leftover.exposure.aliased]
        self._checked = len(self._all)
        if lost := [leftover.exposure.name for leftover in edited if not leftover.present]:
            raise RuntimeError(
                f"{lost[0]!r} was edited after it was released, through a view or a state dict that"
                " was kept, so the edit did not reach the model. Edit it inside `with"
                " shardwire.torch.gathered(model, write=True):`, or clone() what you keep"
            )
