"""The routes on which the caller's own class does the arithmetic, on shards or on whole tensors."""

from __future__ import annotations

import contextlib
import copy
import numbers
import zlib
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import shardwire as sw

from .. import _abi
from ._backend import return_freed_memory
from ._common_state import CommonState, Task
from ._memory import as_tensor
from ._pieces import Piece, cut
from ._private import tensors_in, tree_map_only, unguarded, version_of
from ._route import Entry, Route, copied_to_host
from ._state import State
from ._traits import Traits, placed
from ._trial import USES_MODEL, first_state
from ._twin import Common, Position, StandIn, Twins, copied, method, same, stand_in_for
from ._unit import Member

# One call takes about this many elements, which bounds the temporary tensors of a foreach step.
_CALL_ELEMENTS = 1 << 24


@dataclass(eq=False, slots=True)
class Kept:
    """A parameter's state on this rank: the library's arrays that are in use, and the rest."""

    arrays: list[str]
    rest: Entry


@dataclass(eq=False, slots=True)
class _Views:
    """A piece's memory, as tensors. They are made anew only if it moves."""

    values: torch.Tensor
    weights: nn.Parameter
    arrays: dict[str, torch.Tensor]
    # All pieces of a tensor start from the same scalars, and the last one's are kept.
    is_last: bool
    gradient: torch.Tensor | None = None


class OwnRoute(Route):
    def __init__(
        self,
        state: State,
        optimizer: torch.optim.Optimizer,
        groups: range,
        rule: int,
        twins: Twins,
        traits: Traits,
        reserved: Collection[str],
    ) -> None:
        """`reserved` are the attributes that the sharded optimizer takes for itself."""
        super().__init__(state, optimizer, groups)
        self.name, self.keys = type(optimizer).__name__, traits.keys
        self.whole, self.moves_idle = not traits.elementwise, traits.moves_idle
        self._rule, self._traits = rule, traits
        self._positions = {
            state.member(parameter).tensor: Position(index, place)
            for index, group in enumerate(self.grouped)
            for place, parameter in enumerate(group)
        }
        self._views: dict[tuple[Any, ...], _Views] = {}
        self._most_pieces = 0  # In one update.
        self.kept: dict[int, Kept] = {}
        self.common = CommonState(optimizer, twins, traits, reserved)

    def step(
        self,
        optimizer: torch.optim.Optimizer,
        scale: float | None,
        /,
        *arguments: Any,
        **options: Any,
    ) -> sw.StepResult:
        common, work = self.common.of(optimizer), method("step", *arguments, **options)
        with self._update(common, "all" if self.moves_idle else "used", scale) as result:
            if not result.skipped:
                task = self.common.probe(common, work, self._has_gradients)
                self._run(task)
                self.common.apply(optimizer, task.changes)
        return result

    def _has_gradients(self, group: int) -> bool:
        library, members = self.state.library, map(self.state.member, self.grouped[group])
        if library.phase.gradients == "none":  # The other optimizers have used them up.
            return False
        return any(member.trained and library.reducer.used(member.tensor) for member in members)

    def edit(self, optimizer: torch.optim.Optimizer, work: Callable[[Any], Any]) -> bool:
        """Runs a method other than step, unless it has nothing to do. Collective."""
        common, probes = self.common.of(optimizer), self._traits.probes
        before = [probe.weights.detach().clone() for probe in probes]
        task = self.common.probe(common, work, lambda _group: False)
        if not any(task.changes) and same(before, [probe.weights.detach() for probe in probes]):
            return False
        self.state.meet()
        with self._update(common, "edit"):
            self._run(task)
            self.common.apply(optimizer, task.changes)
        return True

    def take_first_state(self, optimizer: torch.optim.Optimizer, given: dict[Any, Any]) -> None:
        """Keeps this rank's share of the state that the optimizer was made with. Collective."""
        with self._update(self.common.of(optimizer), "edit"):
            for batch in self._batches():
                for piece in batch:
                    if first := given.get(self.state.members[piece.tensor].parameter):
                        self._take_first(piece, *first)
        given.clear()
        return_freed_memory(self.state.backend.device)

    def _take_first(self, piece: Piece, like: torch.Tensor, entry: Entry) -> None:
        views, span = self._views_of(piece), slice(piece.begin, piece.begin + piece.length)
        own = first_state(like, entry, lambda whole: whole.reshape(-1)[span].view_as(views.values))
        self._keep(piece, views, own)

    @contextlib.contextmanager
    def _update(
        self, common: Common, scope: str, scale: float | None = None
    ) -> Iterator[sw.StepResult]:
        library, stream = self.state.library, self.state.backend.stream
        options = {"scope": scope, "scale": scale, "settings_hash": _digest(common.groups)}
        passes = self.state.passes
        try:
            passes.updating = True
            yield library.begin_update(self._rule, stream(), **options)  # type: ignore[arg-type]
            library.end_update(stream())
            passes.updating = False
        finally:
            passes.end_failed_update()

    def _batches(self) -> Iterator[list[Piece]]:
        library, backend = self.state.library, self.state.backend
        widths = [dtype.itemsize for dtype in self._traits.arrays.values()]
        count = 0
        while batch := library._next_structs(backend.stream()):
            on_cpu = backend.device.type == "cpu" or _abi.TIERS[batch[0].tier] == "host"
            pieces = [
                each for piece in batch for each in cut(piece, widths, on_cpu and not self.whole)
            ]
            count += len(pieces)
            yield pieces
        # A piece from disk has another address for each choice of idle tensors.
        self._most_pieces = max(self._most_pieces, count)
        if len(self._views) > 2 * max(self._most_pieces, len(self.trained)):
            self._views.clear()

    def _run(self, task: Task) -> None:
        versions = self._versions()
        for batch in self._batches():
            pieces, room = [], _CALL_ELEMENTS
            for piece in batch:
                pieces.append(piece)
                # A first step makes state in PyTorch's memory, so it takes a piece at a time.
                room -= piece.length if piece.tensor in self.kept else _CALL_ELEMENTS
                if room <= 0 or piece is batch[-1]:
                    self._call(task, pieces)
                    pieces, room = [], _CALL_ELEMENTS
        if versions != self._versions():
            raise NotImplementedError(f"{self.name} can't be sharded: {USES_MODEL}")

    def _versions(self) -> list[int]:
        """The update would overwrite an edit of a parameter itself."""
        with unguarded():
            return [version_of(member.parameter) for member in self.trained if self._traits.probes]

    def _call(self, task: Task, pieces: list[Piece]) -> None:
        views = [self._views_of(piece) for piece in pieces]
        try:
            stand_ins = [*map(self._stand_in, pieces, views)]
            self.common.call(task, stand_ins)
            for piece, own, stand_in in zip(pieces, views, stand_ins, strict=True):
                entry = stand_in.state
                if own.weights.data_ptr() != piece.weights:  # The class has assigned to .data.
                    entry = {key: _apart_from(value, own.values) for key, value in entry.items()}
                    own.values.copy_(own.weights.detach().clone())
                    own.weights.data = own.values
                own.weights.grad = None
                self._keep(piece, own, entry)
        except BaseException:
            self._views.clear()  # Some may have left the library's memory.
            raise

    def _view(self, piece: Piece, address: int, dtype: torch.dtype, tier: int) -> torch.Tensor:
        flat = as_tensor(self.state.library._array(address, piece.length, str(dtype), tier))
        return flat.view(self.state.members[piece.tensor].shape) if self.whole else flat

    def _views_of(self, piece: Piece) -> _Views:
        place = (piece.tensor, piece.begin, piece.weights, piece.length, piece.arrays)
        if (views := self._views.get(place)) is None:
            values = self._view(piece, piece.weights, torch.float32, piece.tier)
            arrays = {
                key: self._view(piece, piece.arrays[index], dtype, piece.state_tier)
                for index, (key, dtype) in enumerate(self._traits.arrays.items())
            }
            info = self.state.library.partition.tensor_info(piece.tensor)
            is_last = piece.begin + piece.length >= info.shard_begin + info.shard_count
            weights = stand_in_for(self.state.members[piece.tensor].parameter, values)
            views = self._views[place] = _Views(values, weights, arrays, is_last)
        return views

    def _stand_in(self, piece: Piece, views: _Views) -> StandIn:
        if piece.gradient:
            if views.gradient is None or views.gradient.data_ptr() != piece.gradient:
                views.gradient = self._view(piece, piece.gradient, torch.float32, piece.tier)
            views.weights.grad = views.gradient
        if self.moves_idle:
            parameter = self.state.members[piece.tensor].parameter
            views.weights.requires_grad = bool(piece.gradient) or parameter.requires_grad
        entry: Entry = {}
        if kept := self.kept.get(piece.tensor):
            entry = kept.rest if views.is_last else copied(kept.rest, copy.deepcopy)
            entry = entry | {key: views.arrays[key] for key in kept.arrays}
            backend = self.state.backend
            if backend.has_own_memory:
                move = backend.to_device if _abi.TIERS[piece.tier] == "device" else backend.to_host
                if piece.state_tier != piece.tier:
                    entry = placed(entry, self._traits.on_host, move)
                else:
                    entry |= placed(
                        {key: entry[key] for key in kept.rest}, self._traits.on_host, move
                    )
        return StandIn(self._positions[piece.tensor], views.weights, entry)

    def _keep(self, piece: Piece, views: _Views, entry: Entry) -> None:
        """Moves the arrays that the class has made or replaced into the library's memory."""
        kept, strays = Kept([], {}), {}
        for key, value in entry.items():
            home = views.arrays.get(key)
            if home is not None and (home is value or _fits(value, home)):
                kept.arrays.append(key)
                if home is not value:
                    swapped = any(value is other for other in views.arrays.values())
                    strays[key] = value.clone() if swapped else value
            elif isinstance(value, (int, float)) or (
                type(value) is torch.Tensor and not value.dim()
            ):
                kept.rest[key] = value
            else:
                self._require_no_array(piece, key, value)
                kept.rest[key] = _apart_from(value, views.gradient)
        for key, value in strays.items():
            views.arrays[key].copy_(value.detach())
        if piece.state_tier != piece.tier:
            kept.rest = placed(kept.rest, self._traits.on_host, self.state.backend.to_host)
        if views.is_last:
            self.kept[piece.tensor] = kept

    def _require_no_array(self, piece: Piece, key: Any, value: Any) -> None:
        """The rest of a shard's state stands for all the shards of its parameter."""
        if not self.whole and any(1 < leaf.numel() == piece.length for leaf in tensors_in(value)):
            raise NotImplementedError(
                f"the state {key!r} of {self.state.members[piece.tensor].names[0]!r} has a value"
                f" for each element, but is not a plain tensor that {self.name} makes from its"
                " first steps on. If a setting such as momentum adds it, make the optimizer with"
                " that setting; otherwise give shard() elementwise=False"
            )

    def _like(self, member: Member, name: str) -> torch.Tensor:
        if name == "master":
            return super()._like(member, name)
        info = self.state.library.partition.tensor_info(member.tensor)
        count = member.shape.numel() if self.whole else info.shard_count
        return torch.empty(count, dtype=self._traits.arrays[name], device="cpu")

    def read(self, member: Member) -> Entry:
        if (kept := self.kept.get(member.tensor)) is None:
            return {}
        shape = member.shape if self.whole else (-1,)
        arrays = {key: self.local(member, key).view(shape) for key in kept.arrays}
        return {**copied_to_host(kept.rest), **arrays}

    def check(self, member: Member, entry: Entry) -> None:
        for key in self._traits.arrays.keys() & entry.keys() if not self.whole else ():
            self.require_local(member, key, entry[key], self._traits.arrays[key])

    def write(self, member: Member, entry: Entry) -> None:
        kept = Kept([], {})
        for key, value in entry.items():
            dtype = self._traits.arrays.get(key)
            fits = type(value) is torch.Tensor and value.dtype == dtype
            if fits and (not self.whole or value.shape == member.shape):
                self.set_local(member, key, value)
                kept.arrays.append(key)
            else:
                kept.rest[key] = copied_to_host(value)
        self.keep(member.tensor, kept)

    def keep(self, tensor: int, kept: Kept) -> None:
        if kept.arrays or kept.rest:
            self.kept[tensor] = kept
        else:
            self.kept.pop(tensor, None)

    def rest_bytes(self) -> tuple[int, int]:
        """The state that PyTorch's memory holds: on the device, and offloaded."""
        sizes = [0, 0]
        for leaf in tensors_in([kept.rest for kept in self.kept.values()]):
            sizes[leaf.device != self.state.backend.device] += leaf.nbytes
        return sizes[0], sizes[1]


def _fits(value: Any, home: torch.Tensor) -> bool:
    return type(value) is torch.Tensor and (value.shape, value.dtype) == (home.shape, home.dtype)


def _apart_from(value: Any, memory: torch.Tensor | None) -> Any:
    """Copies what lies in memory that is reused, such as a gradient that the class has kept."""
    if memory is None:
        return value
    begin = memory.data_ptr()

    def apart(leaf: torch.Tensor) -> torch.Tensor:
        inside = type(leaf) is torch.Tensor and 0 <= leaf.data_ptr() - begin < memory.nbytes
        return leaf.clone() if inside else leaf

    if isinstance(value, torch.Tensor):
        return apart(value)
    copies = any(apart(leaf) is not leaf for leaf in tensors_in(value))
    return tree_map_only(torch.Tensor, apart, value) if copies else value


def _digest(groups: list[dict[str, Any]]) -> int:
    """Of the settings that are numbers. Others, such as a device, may differ between ranks."""
    values = [value for group in groups for key, value in group.items() if key != "params"]
    leaves = [
        leaf for value in values for leaf in (value if type(value) in (list, tuple) else [value])
    ]
    numeric = [
        float(leaf)
        for leaf in leaves
        if isinstance(leaf, numbers.Real) or (type(leaf) is torch.Tensor and leaf.numel() == 1)
    ]
    return zlib.crc32(repr(numeric).encode())
