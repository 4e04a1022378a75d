"""Writes a sharded model as Transformers or PEFT would, a unit at a time."""

from __future__ import annotations

import contextlib
import copy
import importlib
import json
import os
import shutil
import sys
import warnings
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .._weight_files import INDEX, SINGLE
from ._converted import Tensors, is_pretrained, stored_form
from ._folder import replacing
from ._layout import plain_name
from ._parameters import ShardedParameter
from ._private import WRAPPED_CHILDREN, child_table
from ._safetensors import write_tensors
from ._stand_ins import outline, slots_of, standing_in
from ._state import State, state_of
from ._transfer import Broadcaster
from ._whole import copy_members

# What an earlier save may have left, and a loader would take.
_WEIGHT_FILES = r"model\.safetensors(\.index\.json)?|model-\d+-of-\d+\.safetensors"
_ADAPTER_FILES = r"adapter_config\.json|adapter_model\.(safetensors|bin)"
_MODEL_FILES = rf"{_WEIGHT_FILES}|{_ADAPTER_FILES}|generation_config\.json"


def save_pretrained(
    model: nn.Module, folder: str | os.PathLike[str], *, max_file_bytes: int = 2 << 30
) -> None:
    """Writes a sharded model to a folder that from_pretrained() loads. Collective.

    Rank 0 writes, and holds about one file and one unit at a time.

    Args:
        model: The sharded model. One of PEFT writes its adapters, and one that is not of
            Transformers only its tensors.
        folder: Where to write. An earlier save there stays whole until this one is.
        max_file_bytes: A file is larger only if one tensor is.
    """
    if max_file_bytes < 1:
        raise ValueError(f"max_file_bytes must be at least 1, not {max_file_bytes}")
    state = state_of(model)
    state.meet_to_save()
    state.library.compare_weights(state.backend.stream())
    reader = _Reader(state)

    def write() -> None:
        state.tree.refuse_replaced(state.members)
        inner = _unwrapped(model, state)
        if _has_adapters(inner):
            with replacing(Path(folder), _ADAPTER_FILES) as new:
                _write_adapters(inner, reader, new, Path(folder))
            return
        with replacing(
            Path(folder), _MODEL_FILES if is_pretrained(inner) else _WEIGHT_FILES
        ) as new:
            if is_pretrained(inner):
                _write_configs(inner, new)
            _write_weights(inner, reader, new, max_file_bytes)

    with torch.no_grad():
        # Rank 0 makes its requests inside write(), and ends with None or its error.
        while (request := reader.broadcaster.decision(write)) is not None:
            reader.serve(request)


class _Reader:
    """Rank 0 asks for tensors, and the other ranks serve its requests."""

    def __init__(self, state: State) -> None:
        self.state = state
        self.broadcaster = Broadcaster(state.backend)

    def unit_of(self, tensor: torch.Tensor) -> int:
        return self.state.member(tensor).unit if isinstance(tensor, ShardedParameter) else 0

    def read(self, tensors: Collection[torch.Tensor]) -> dict[torch.Tensor, torch.Tensor]:
        """A copy of each on the CPU."""
        members = {self.state.member(t) for t in tensors if isinstance(t, ShardedParameter)}
        self.broadcaster.decision(lambda: [member.tensor for member in members])
        whole = copy_members(self.state, members, wanted=True)
        copies: dict[torch.Tensor, torch.Tensor] = {m.parameter: t for m, t in whole.items()}
        return copies | {t: t.detach().to("cpu", copy=True) for t in tensors if t not in copies}

    @contextlib.contextmanager
    def running_modules(self) -> Iterator[None]:
        """The other ranks take part in any pass that rank 0 makes."""
        self.broadcaster.decision(lambda: "join")
        try:
            yield
        finally:
            self.state.join()

    def serve(self, request: Any) -> None:
        if request == "join":
            self.state.join()
        else:
            copy_members(self.state, {self.state.members[i] for i in request}, wanted=False)


def _unwrapped(model: nn.Module, state: State) -> nn.Module:
    """What lies inside torch.compile's wrapper or an engine."""
    for name, child in child_table(model).items():
        is_engine = name == "module" and child is state.tree.model()
        if child is not None and (is_engine or name in WRAPPED_CHILDREN):
            return _unwrapped(child, state)
    return model


def _has_adapters(model: nn.Module) -> bool:
    is_peft = isinstance(model, getattr(sys.modules.get("peft"), "PeftModel", ()))
    return is_peft or bool(getattr(model, "_hf_peft_config_loaded", False))


def _write_adapters(model: Any, reader: _Reader, new: Path, folder: Path) -> None:
    """The model saves itself, while only the tensors that it will store have values."""
    choose = importlib.import_module("peft").get_peft_model_state_dict
    slots = [slot for slot in slots_of(model) if isinstance(slot.tensor, ShardedParameter)]
    named, adapters = dict(model.named_parameters(remove_duplicate=False)), set(model.peft_config)
    copies = reader.read({p for name, p in named.items() if adapters & set(name.split("."))})

    @contextlib.contextmanager
    def plain() -> Iterator[None]:
        # A prompt encoder is run to find what it stores.
        with reader.running_modules(), standing_in(slots, lambda t: copies.get(t, outline(t))):
            yield

    # Biases and embeddings of the base model may belong to an adapter too.
    with plain(), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # The save gives them again.
        tensors = model.state_dict(keep_vars=True)
        chosen = {id(t) for name in adapters for t in choose(model, tensors, name).values()}
        more = {slot.tensor for slot in slots if id(slot.table[slot.name]) in chosen}
    copies |= reader.read(more - copies.keys())
    if (folder / "README.md").is_file():  # PEFT updates the model card that it finds.
        shutil.copy(folder / "README.md", new)
    with plain():
        model.save_pretrained(str(new))
    if not any(new.rglob("adapter_config.json")):
        raise RuntimeError("Transformers writes adapters only on rank 0 of torch.distributed")
    for path in list(new.rglob("*.safetensors")):  # Their writer has ignored a failed close.
        shutil.copyfile(path, again := path.with_suffix(".copy"))
        again.replace(path)


def _write_configs(model: Any, new: Path) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = str(model.dtype).removeprefix("torch.")
    config.architectures = [type(model).__name__]
    if getattr(model, "_auto_class", None) is not None:  # Its code is not part of Transformers.
        saving = importlib.import_module("transformers.dynamic_module_utils")
        saving.custom_object_save(model, new, config=config)
    config.save_pretrained(new)
    if model.can_generate():
        model.generation_config.save_pretrained(new)


def _stored_tensors(model: nn.Module) -> Tensors:
    """The state dict, without the names that a loader ties again."""
    tensors = {plain_name(name): t for name, t in model.state_dict(keep_vars=True).items()}
    for name, value in tensors.items():
        if not isinstance(value, torch.Tensor):
            raise TypeError(f"{name!r} is a {type(value).__name__}, which safetensors can't store")
    if not is_pretrained(model):
        first = {tensor: name for name, tensor in reversed(tensors.items())}
        return {name: tensor for name, tensor in tensors.items() if first[tensor] == name}
    # A tie that the config doesn't have must be stored under each name.
    ties = getattr(model, "get_expanded_tied_weights_keys", None)
    for name, source in ties(all_submodels=True).items() if ties else ():
        if name != source and tensors.get(plain_name(name)) is tensors.get(plain_name(source)):
            tensors.pop(plain_name(name), None)
    for name in getattr(model, "_keys_to_ignore_on_save", None) or ():
        tensors.pop(name, None)
    return tensors


def _write_weights(model: nn.Module, reader: _Reader, new: Path, max_file_bytes: int) -> None:
    tensors = _stored_tensors(model)
    units: dict[int, Tensors] = {}
    for name, tensor in tensors.items():
        units.setdefault(reader.unit_of(tensor), {})[name] = outline(tensor)
    groups, convert = stored_form(model, list(units.values()))

    def stream() -> Iterator[tuple[str, torch.Tensor]]:
        for group in groups:
            copies = reader.read({tensors[name] for name in group})
            stored = convert({name: copies[tensors[name]] for name in group})
            del copies
            for name in list(stored):
                yield name, stored.pop(name)

    _write_files(stream(), new, max_file_bytes)


def _write_files(tensors: Iterable[tuple[str, torch.Tensor]], new: Path, max_bytes: int) -> None:
    numbers: dict[str, int] = {}
    waiting: Tensors = {}
    count, size, total = 1, 0, 0
    for name, tensor in tensors:
        if waiting and size + tensor.nbytes > max_bytes:
            write_tensors(waiting, new / str(count))
            waiting, count, size = {}, count + 1, 0
        if tensor.untyped_storage().nbytes() > tensor.nbytes:  # A view would keep all its memory.
            tensor = tensor.clone(memory_format=torch.contiguous_format)
        waiting[name], numbers[name] = tensor, count
        size, total = size + tensor.nbytes, total + tensor.nbytes
    write_tensors(waiting, new / (SINGLE if count == 1 else str(count)))
    if count > 1:
        files = {n: f"model-{n:05}-of-{count:05}.safetensors" for n in range(1, count + 1)}
        for number, file in files.items():
            (new / str(number)).rename(new / file)
        weight_map = {name: files[number] for name, number in numbers.items()}
        index = {"metadata": {"total_size": total}, "weight_map": weight_map}
        (new / INDEX).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")
