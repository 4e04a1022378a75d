"""Saves and loads a sharded model with its optimizer."""

from __future__ import annotations

import functools
import os
import weakref
from collections.abc import Sequence
from typing import Any, Literal, overload

import torch
from torch import nn

import shardwire as sw
from shardwire import checkpoint

from .. import _saving
from .._convert import text
from .._saving import Saving
from . import _extra, _saved_rules
from ._layout import persistent_buffers, plain_name
from ._optimizer import ShardedOptimizer
from ._state import State, state_of
from ._transfer import advising, failing_together

Optimizers = torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None


def _in_order(state: State, given: Any) -> list[ShardedOptimizer]:
    if given is None:
        return []
    optimizers = list(given) if isinstance(given, (list, tuple)) else [given]
    if not all(isinstance(each, ShardedOptimizer) and each._state is state for each in optimizers):
        raise ValueError("the optimizer is not the one that shard() returned with this model")
    optimizers.sort(key=lambda each: each._route.groups.start)
    if not optimizers or [each._route for each in optimizers] != optimizers[0]._routes:
        raise ValueError("give the list of all the optimizers that shard() returned, or None")
    return optimizers


def _check(state: State, path: checkpoint.Path, model: nn.Module) -> None:
    text(path, "path")
    state.tree.refuse_replaced(state.members)
    names = {plain_name(name) for name, _ in model.named_parameters(remove_duplicate=False)}
    if odd := names ^ {name for member in state.members for name in member.names}:
        raise ValueError(
            f"the model's parameters are not those that were sharded, such as {min(odd)!r};"
            " give the module that shard() returned"
        )


def _bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _add_buffers(
    extras: checkpoint.Extras, buffers: dict[str, torch.Tensor]
) -> dict[str, torch.Tensor]:
    """Gives the library a contiguous copy of each buffer, and returns the copies."""
    copies = {}
    for name, buffer in buffers.items():
        copies[name] = copy = buffer.detach().clone(memory_format=torch.contiguous_format)
        dtype = str(copy.dtype).removeprefix("torch.")
        extras.add_buffer(name, _bytes_of(copy), dtype=dtype, shape=copy.shape)
    return copies


def _modules_with_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        plain_name(name): module
        for name, module in model.named_modules()
        if type(module).get_extra_state is not nn.Module.get_extra_state
    }


def _sections_of(data: bytes, path: checkpoint.Path) -> dict[str, Any]:
    try:
        sections = _extra.decode(data)
        groups = sections.get("param_groups", [])
        if not (
            "extra" in sections
            and isinstance(sections.get("module_state", {}), dict)
            and isinstance(groups, list)
            and all(isinstance(group, dict) and "params" not in group for group in groups)
            and _saved_rules.well_formed(sections)
        ):
            raise ValueError("the checkpoint's extra data is malformed: it has the wrong sections")
    except ValueError as error:
        raise sw.Error(f'can\'t load "{path}": {error}', sw.Status.CHECKPOINT) from error
    return sections


def _check_data(path: checkpoint.Path, rank: int, optimizers: list[ShardedOptimizer]) -> None:
    """The library loads bytes that it can't judge, so they are tried before anything changes."""
    try:
        data = checkpoint.read_data(path, rank)
    except sw.Error:
        return  # The load meets the same fault, and names it on every rank.
    _saved_rules.check(optimizers, _sections_of(data, path), path)


def _join_if_alive(reference: weakref.ref[State]) -> None:
    if (state := reference()) is not None:
        with advising("Every rank must make the same done() and wait() calls, and not only rank 0"):
            state.join()


@overload
def save(
    path: checkpoint.Path,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    frozen: bool = True,
    wait: Literal[False],
) -> Saving: ...
@overload
def save(
    path: checkpoint.Path,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    frozen: bool = True,
    wait: bool = True,
) -> Saving | None: ...
def save(
    path: checkpoint.Path,
    model: nn.Module,
    optimizer: Optimizers = None,
    extra: Any = None,
    *,
    frozen: bool = True,
    wait: bool = True,
) -> Saving | None:
    """Writes a checkpoint. An earlier one there stays whole until this one is. Collective.

    Args:
        path: A folder that every rank can reach.
        model: The module that shard() returned.
        optimizer: Its optimizer, or the list of all of them. With None, only weights and buffers
            are saved.
        extra: This rank's own data, such as a scheduler's state dict and RNG state: numbers, text,
            bytes, NumPy arrays and tensors, in lists, tuples, sets and dicts. Nothing is pickled.
        frozen: With False, the parameters that are not trained are left out.
        wait: With False, it returns a Saving as soon as it has a snapshot in host memory, and
            training may go on. Later steps commit the checkpoint. The next save or load and the end
            of the program wait for it, and report its failure if nothing else has.
    """
    state = state_of(model)
    state.meet_to_save()
    with checkpoint.Extras() as extras:
        with failing_together(state.backend):
            _check(state, path, model)
            optimizers = _in_order(state, optimizer)
            modules = _modules_with_state(model).items()
            sections = {
                "extra": {} if extra is None else extra,
                "module_state": {name: module.get_extra_state() for name, module in modules},
            }
            sections |= _saved_rules.store(optimizers, extras)
            extras.data = _extra.encode(sections)
            _add_buffers(extras, persistent_buffers(model))
        flags = {"weights_only": optimizer is None, "partial": not frozen}
        stream = state.backend.stream()
        saving = checkpoint.save(path, state.library, extras, stream=stream, wait=wait, **flags)
    if saving is not None:
        saving._meet = functools.partial(_join_if_alive, weakref.ref(state))
    return saving


def _saves_of(model: nn.Module) -> list[Saving]:
    """Every step asks, so with no save it must cost nothing."""
    return _saving.of(state_of(model).library) if _saving.any_under_way() else []


def finish_saves(model: nn.Module, *, wait: bool = True) -> None:
    """Waits for the model's background save, or only polls it. Collective, if there is one."""
    for saving in _saves_of(model):
        saving._ask(wait=wait)


def poll_saves(model: nn.Module) -> None:
    """Moves the model's background save on, and leaves its failure to the next save or load."""
    for saving in _saves_of(model):
        saving._poll_quietly()


def load(
    path: checkpoint.Path,
    model: nn.Module,
    optimizer: Optimizers = None,
    *,
    strict: bool = True,
) -> Any:
    """Restores a checkpoint, whatever layout saved it, and returns its `extra`. Collective.

    A rank gets the `extra` and the buffers of the rank of its number, or rank 0's if the saving job
    had no such rank. Tensors in `extra` come back on the CPU. A damaged or mismatched checkpoint
    raises shardwire.Error on every rank, and changes nothing.

    Args:
        path: The checkpoint's folder.
        model: The module that shard() returned.
        optimizer: Its optimizer, or the list of all of them. With None, only weights and buffers
            are loaded.
        strict: With False, it passes over the tensors that only one side has.
    """
    state = state_of(model)
    state.meet()
    buffers = persistent_buffers(model)
    if isinstance(path, (str, os.PathLike)):  # Any other is refused below, on every rank.
        _saving.finish(_saving.before(state.library, path, loading=True))
    with checkpoint.Extras() as extras:
        with failing_together(state.backend):
            _check(state, path, model)
            optimizers = _in_order(state, optimizer)
            _check_data(path, state.comm.rank, optimizers)
            copies = _add_buffers(extras, buffers)
        flags = {"weights_only": optimizer is None, "partial": not strict}
        checkpoint.load(path, state.library, extras, stream=state.backend.stream(), **flags)
        sections = _sections_of(extras.data, path)
        _saved_rules.restore(optimizers, sections, extras)
    state.gatherer.weights_changed(state.members)
    for name, buffer in buffers.items():
        if 0 not in buffer.stride():
            buffer.detach().copy_(copies[name])
        elif not torch.equal(buffer, copies[name]):
            buffer.data = copies[name]  # An expanded buffer can't be written to.
    saved = sections.get("module_state", {})
    for name, module in _modules_with_state(model).items():
        if name in saved:
            module.set_extra_state(saved[name])
    for each in optimizers:
        each.zero_grad()
    return sections["extra"]


def read_extra(path: checkpoint.Path, rank: int = 0) -> Any:
    """The `extra` that `rank` would load from `path`. It needs no model, and is not collective."""
    return _sections_of(checkpoint.read_data(path, rank), path)["extra"]
