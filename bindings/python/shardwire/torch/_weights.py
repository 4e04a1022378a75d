"""Sets weights and buffers from rank 0's, a tensor at a time."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import nn

from ._converted import converted
from ._core import Core
from ._layout import plain_name
from ._parameters import ShardedParameter
from ._sources import DictSource, FileSource, Source, Spellings, Weights, open_source
from ._state import persistent_buffers, state_of
from ._transfer import Broadcaster


@dataclass(eq=False)
class Target:
    """A parameter or persistent buffer, with every name it goes by."""

    tensor: torch.Tensor
    names: list[str]


def targets_of(model: nn.Module) -> list[Target]:
    found: dict[int, Target] = {}
    named = (*model.named_parameters(remove_duplicate=False), *persistent_buffers(model).items())
    for name, tensor in named:
        found.setdefault(id(tensor), Target(tensor, [])).names.append(plain_name(name))
    return list(found.values())


def listing(names: Sequence[str]) -> str:
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return ", ".join(map(repr, names[:5])) + more


class Loader:
    """Matches rank 0's source to the model, and fails on every rank before anything changes."""

    def __init__(
        self,
        broadcaster: Broadcaster,
        model: nn.Module,
        weights: Weights | None,
        *,
        required: Callable[[Target], bool],
        refuse_unused: bool = False,
    ) -> None:
        self.targets = targets_of(model)
        self._source: Source | None = None

        def match() -> list[str | None]:
            source, spellings = open_source(weights), Spellings(model)
            if isinstance(source, FileSource):
                shapes = {name: t.tensor.shape for t in self.targets for name in t.names}
                wanted = {way: shapes[name] for name in shapes for way in spellings.of(name)}
                source = converted(source, model, wanted)
            self._source = source
            keys = _match(source, spellings, self.targets, refuse_unused)
            pairs = zip(self.targets, keys, strict=True)
            lacking = [target.names[0] for target, key in pairs if not key and required(target)]
            if lacking:
                raise ValueError(f"{source.label} lacks {listing(lacking)}")
            return keys

        keys = broadcaster.decision(match)
        if len(keys) != len(self.targets):
            raise ValueError(
                f"the model has {len(self.targets)} tensors, but {len(keys)} on rank 0"
            )
        self._keys = {id(t.tensor): key for t, key in zip(self.targets, keys, strict=True) if key}

    def has(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._keys

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The source's value for one of the model's tensors; None on the other ranks."""
        return None if self._source is None else self._source.read(self._keys[id(tensor)])


def _match(
    source: Source, spellings: Spellings, targets: list[Target], refuse_unused: bool
) -> list[str | None]:
    keys: list[str | None] = []
    known = set()
    saved = {plain_name(key): key for key in source.shapes}
    for target in targets:
        found = [
            key
            for name in target.names
            if (key := next((saved[way] for way in spellings.of(name) if way in saved), None))
        ]
        known.update(found)
        keys.append(found[0] if found else None)
        if found and source.shapes[found[0]] != tuple(target.tensor.shape):
            raise ValueError(
                f"{found[0]!r} has the shape {source.shapes[found[0]]} in {source.label},"
                f" but {tuple(target.tensor.shape)} in the model"
            )
    unused = [key for key in source.shapes if key not in known and not spellings.is_leftover(key)]
    if not known:
        raise ValueError(f"{source.label} has none of the model's names; it has {listing(unused)}")
    if unused:
        message = f"{source.label} has tensors that the model lacks: {listing(unused)}"
        if refuse_unused and isinstance(source, DictSource):
            raise ValueError(message)
        warnings.warn(message, stacklevel=6)
    return keys


def write_tensor(
    core: Core,
    broadcaster: Broadcaster,
    tensor: int,
    like: torch.Tensor,
    source: torch.Tensor | None,
) -> None:
    """Sets one of the library's tensors to rank 0's `source`. Collective."""
    # Master weights take the precision that a 16-bit parameter can't.
    dtype = torch.float32 if like.dtype in (torch.float16, torch.bfloat16) else like.dtype
    for begin, chunk in broadcaster.chunks(source, like.numel(), dtype):
        core.partition.write(tensor, chunk, begin=begin, stream=core.stream())


def load_weights(model: nn.Module, weights: Weights | None, *, strict: bool = True) -> None:
    """Sets a sharded model's parameters, master weights and buffers. Collective.

    `weights` is a state dict, a safetensors file or a Hugging Face model folder. Only rank 0's is
    read, so the others may give None. With `strict`, it must have every tensor of the model, and a
    state dict must have no others. Optimizer moments are left as they are.
    """
    state = state_of(model)
    state.settle()
    broadcaster = Broadcaster(state.core.backend)
    loader = Loader(broadcaster, model, weights, required=lambda _: strict, refuse_unused=strict)
    written = []
    for target in loader.targets:
        tensor = target.tensor
        if not loader.has(tensor):
            continue
        if isinstance(tensor, ShardedParameter):
            slot = state.slots[tensor._tag.tensor]
            write_tensor(state.core, broadcaster, slot.tensor, tensor, loader.read(tensor))
            written.append(slot)
        else:
            broadcaster.copy(tensor, loader.read(tensor))
    state.core.weights_changed(written)
