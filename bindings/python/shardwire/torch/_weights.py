"""Sets weights and buffers from rank 0's, a tensor at a time."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import shardwire as sw

from ._converted import converted, is_pretrained
from ._gatherer import Hold
from ._layout import persistent_buffers, plain_name
from ._parameters import ShardedParameter
from ._sources import DictSource, FileSource, Source, Spellings, Weights, open_source
from ._state import State, state_of
from ._transfer import Broadcaster
from ._unit import Member

_ROUNDED_DTYPES = (torch.float16, torch.bfloat16)


@dataclass(eq=False)
class Target:
    """A parameter or persistent buffer, with every name it goes by."""

    tensor: torch.Tensor
    names: list[str]
    # The names of a tensor whose values it takes, if the source has none of its own.
    copy_of: Sequence[str] = ()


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
        advice: str = "",
        refuse_unused: bool = False,
        copies: Mapping[torch.Tensor, torch.Tensor] | None = None,
        may_grow: bool = False,
    ) -> None:
        """With `may_grow`, the meta device may have a larger vocabulary, or another head."""
        self.targets = targets_of(model)
        names = {target.tensor: target.names for target in self.targets}
        for target in self.targets:
            if copies and target.tensor in copies and _is_copy(target.tensor, copies):
                target.copy_of = names.get(copies[target.tensor], ())
        self._source: Source | None = None

        def match() -> dict[str, Any]:
            source, spellings = open_source(weights), Spellings(model)
            if isinstance(source, FileSource):
                shapes = {name: t.tensor.shape for t in self.targets for name in t.names}
                wanted = {way: shapes[name] for name in shapes for way in spellings.of(name)}
                source = converted(source, model, wanted)
            self._source = source
            keys, unused = _match(source, spellings, self.targets)
            if unused and refuse_unused and isinstance(source, DictSource):
                raise ValueError(_unused_message(source.label, unused))
            pairs, grown = _fit_shapes(source, model, self.targets, keys, may_grow)
            keys = [key for _, key in pairs]
            lacking = [target.names[0] for target, key in pairs if not key and required(target)]
            if lacking:
                raise ValueError(f"{source.label} lacks {listing(lacking)}{advice}")
            alike = [bool(key) and source.outlines[key].dtype == t.tensor.dtype for t, key in pairs]
            found = {"keys": keys, "unused": unused, "alike": alike, "grown": grown}
            return found | {"label": source.label}

        found = broadcaster.decision(match)
        keys, self._label = found["keys"], found["label"]
        if len(keys) != len(self.targets):
            raise ValueError(
                f"the model has {len(self.targets)} tensors, but {len(keys)} on rank 0"
            )
        ids = [id(target.tensor) for target in self.targets]
        self._keys = {tensor: key for tensor, key in zip(ids, keys, strict=True) if key}
        self._alike = set(itertools.compress(ids, found["alike"]))
        self._grown = set(itertools.compress(ids, found["grown"]))
        if found["unused"]:
            warnings.warn(_unused_message(self._label, found["unused"]), stacklevel=3)

    def warn_of_lacking(
        self, initialized: Container[torch.Tensor], expected: Container[torch.Tensor]
    ) -> None:
        """Initialized tensors that are `expected` to be lacking would only hide the others."""
        lacking: dict[str, list[str]] = {}
        for target in self.targets:
            if id(target.tensor) in self._grown:
                what = "the last rows of tensors, which are initialized"
            elif self.has(target.tensor):
                continue
            elif target.tensor not in initialized:
                what = "tensors, which keep their values"
            elif target.tensor not in expected:
                what = "tensors, which are initialized"
            else:
                continue
            lacking.setdefault(what, []).append(target.names[0])
        for what, names in lacking.items():
            warnings.warn(f"{self._label} lacks {what}: {listing(names)}", stacklevel=3)

    def has_in_its_type(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._alike

    def has(self, tensor: torch.Tensor) -> bool:
        return id(tensor) in self._keys and id(tensor) not in self._grown

    def read_rows(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The first rows of a tensor whose vocabulary has grown."""
        return self.read(tensor) if id(tensor) in self._grown else None

    def read(self, tensor: torch.Tensor) -> torch.Tensor | None:
        """The source's value for one of the model's tensors; None on the other ranks."""
        return None if self._source is None else self._source.read(self._keys[id(tensor)])


def _is_copy(tensor: torch.Tensor, copies: Mapping[torch.Tensor, torch.Tensor]) -> bool:
    """It no longer is one if it was trained or loaded since."""
    original = copies[tensor]
    if tensor.is_meta or original.is_meta or isinstance(original, ShardedParameter):
        return tensor.is_meta
    return torch.equal(tensor.to(original), original)


def _unused_message(label: str, unused: list[str]) -> str:
    return f"{label} has tensors that the model lacks: {listing(unused)}"


def _match(
    source: Source, spellings: Spellings, targets: list[Target]
) -> tuple[list[str], list[str]]:
    """The source's key for each target, which is empty if it has none, and its other keys."""
    keys = []
    known = set()
    saved = {plain_name(key): key for key in source.outlines}

    def keys_of(names: Sequence[str]) -> list[str]:
        ways = ((saved[way] for way in spellings.of(name) if way in saved) for name in names)
        return [key for each in ways if (key := next(each, None))]

    for target in targets:
        found = keys_of(target.names) or keys_of(target.copy_of)
        known.update(found)
        if isinstance(source, DictSource):
            found.reverse()  # Of a tied weight's names, load_state_dict() leaves the last's values.
        else:
            _refuse_untied(source, found)
        keys.append(found[0] if found else "")
    unused = [key for key in source.outlines if key not in known and not spellings.is_leftover(key)]
    _refuse_adapter(source, targets, unused)
    if not known:
        raise ValueError(f"{source.label} has none of the model's names; it has {listing(unused)}")
    _refuse_quantized(source, {k: t for k, t in zip(keys, targets, strict=True) if k}, unused)
    return keys, unused


def _refuse_untied(source: Source, keys: list[str]) -> None:
    """Transformers builds T5 1.1 with a tied head, and unties it only as it reads the files."""
    for key in keys[1:]:
        first = source.read(keys[0])
        if not torch.equal(first, source.read(key).to(first.dtype)):
            raise ValueError(
                f"{keys[0]!r} and {key!r} differ in {source.label}, but are one tied tensor in the"
                " model. Untie them before you make the optimizer, as with model.lm_head.weight ="
                " torch.nn.Parameter(torch.empty_like(model.lm_head.weight))"
            )


def _refuse_adapter(source: Source, targets: list[Target], unused: list[str]) -> None:
    names = (name for target in targets for name in target.names if ".default" in name)
    if stored := {name.replace(".default", "") for name in names}.intersection(unused):
        raise ValueError(
            f"{source.label} is a PEFT adapter, with names such as {min(stored)!r}."
            " Load it with load_adapter(), as docs/how-to/large-models.md shows"
        )


def _fit_shapes(
    source: Source, model: nn.Module, targets: list[Target], keys: list[str], may_grow: bool
) -> tuple[list[tuple[Target, str]], list[bool]]:
    """Drops the keys of heads that have another shape.

    Also tells which targets have more rows than their keys: as an embedding has, and so its head.
    """
    tables = (module for module in model.modules() if isinstance(module, nn.Embedding))
    embeddings = {parameter for table in tables for parameter in table.parameters()}
    pairs = list(zip(targets, keys, strict=True))
    growths = [
        None if not key else _growth(source.outlines[key].shape, target.tensor.shape)
        for target, key in pairs
    ]
    vocabularies = {
        g for g, t in zip(growths, targets, strict=True) if g and t.tensor in embeddings
    }
    grown, heads = [growth in vocabularies for growth in growths], _heads(model)
    for index, (target, key) in enumerate(pairs):
        if not key or source.outlines[key].shape == target.tensor.shape:
            continue
        fillable = target.tensor.is_meta and (grown[index] or target.tensor in heads)
        if not (fillable and may_grow):
            new = "the new rows" if grown[index] else "a new head"
            raise ValueError(
                f"{key!r} has the shape {tuple(source.outlines[key].shape)} in {source.label}, but"
                f" {tuple(target.tensor.shape)} in the model"
                + (f". To fill {new}, give shard(init=True)" if fillable else "")
            )
        if not grown[index]:
            pairs[index] = target, ""
    return pairs, grown


def _heads(model: nn.Module) -> set[torch.Tensor]:
    """The parameters of a model of Transformers that lie outside its base model."""
    outermost: Any = next(filter(is_pretrained, model.modules()), None)
    if outermost is None:
        return set()
    return set(outermost.parameters()) - set(outermost.base_model.parameters())


def _growth(stored: Sequence[int], shape: Sequence[int]) -> tuple[int, int] | None:
    """The numbers of rows, if those are more and all else is equal. A bias may be one row."""
    while len(shape) > 1 and len(stored) > 1 and stored[0] == shape[0] == 1:
        stored, shape = stored[1:], shape[1:]
    if len(stored) == len(shape) > 0 and stored[0] < shape[0] and stored[1:] == shape[1:]:
        return stored[0], shape[0]
    return None


def _refuse_quantized(source: Source, targets: dict[str, Target], unused: list[str]) -> None:
    """Quantized values mean nothing without the scales that lie beside them in their module."""
    beside = {key.rpartition(".")[0]: key for key in unused}
    for key, target in targets.items():
        dtype, other = source.outlines[key].dtype, beside.get(key.rpartition(".")[0])
        is_narrow = dtype.itemsize == 1 or not dtype.is_floating_point
        if other and is_narrow and target.tensor.is_floating_point():
            raise ValueError(
                f"{key!r} in {source.label} is quantized, and the model has no place for"
                f" {other!r} beside it. Dequantize the weights first"
            )


def write_tensor(
    state: State,
    broadcaster: Broadcaster,
    tensor: int,
    like: torch.Tensor,
    source: torch.Tensor | None,
) -> None:
    """Sets a tensor of the library, and its master weights, to rank 0's `source`. Collective."""
    # Master weights take the precision that a 16-bit parameter can't.
    dtype = torch.float32 if like.dtype in _ROUNDED_DTYPES else like.dtype
    for begin, chunk in broadcaster.chunks(source, like.numel(), dtype):
        state.library.partition.write(tensor, chunk, begin=begin, stream=state.backend.stream())


def load_weights(model: nn.Module, weights: Weights | None, *, strict: bool = True) -> None:
    """Sets a sharded model's parameters and buffers, and leaves its optimizer state. Collective.

    Args:
        model: The sharded model.
        weights: A state dict, a safetensors file, or a Hugging Face model's folder or name. Only
            rank 0's is read, so the others may give None.
        strict: Whether `weights` must have every tensor of the model, and a state dict no others.
    """
    state = state_of(model)
    state.meet()
    broadcaster = Broadcaster(state.backend)
    loader = Loader(broadcaster, model, weights, required=lambda _: strict, refuse_unused=strict)
    written: set[Member] = set()
    # Values that are no more exact than a 16-bit parameter are an edit of it. Where they are the
    # ones that it had at the last step, its master weights stay as they are.
    edits: dict[int, list[Member]] = {}
    for tensor in filter(loader.has, (target.tensor for target in loader.targets)):
        if not isinstance(tensor, ShardedParameter):
            broadcaster.copy(tensor, loader.read(tensor))
            continue
        member = state.member(tensor)
        written.add(member)
        if member.trained and tensor.dtype in _ROUNDED_DTYPES and loader.has_in_its_type(tensor):
            edits.setdefault(member.unit, []).append(member)
        else:
            write_tensor(state, broadcaster, member.tensor, tensor, loader.read(tensor))
    for index, members in edits.items():
        with state.gatherer.holding(Hold([state.units[index]])):
            for member in members:
                broadcaster.copy(member.values(), loader.read(member.parameter))
    try:
        state.library.compare_weights(state.backend.stream())
    except sw.Error as error:
        if error.status != sw.Status.MISMATCH:
            raise
        # Ranks had edited weights differently. That is mended in the units that are now all new.
        for unit in filter(lambda unit: written.issuperset(unit.members), state.units):
            with state.gatherer.holding(Hold([unit])):
                state.gatherer.commit([unit])
    state.gatherer.weights_changed(written)
