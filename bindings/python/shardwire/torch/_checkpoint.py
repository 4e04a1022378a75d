"""Saves and loads a sharded model with its optimizer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

import shardwire as sw
from shardwire import checkpoint

from .._convert import text
from . import _extra
from ._layout import persistent_buffers, plain_name
from ._optimizer import ShardedOptimizer, push_groups
from ._state import State, state_of

_MESSAGE_BYTES = 1024


@contextlib.contextmanager
def _failing_together(state: State) -> Iterator[None]:
    """Collective. An exception on one rank becomes an error on the others too."""

    def exchange(message: str) -> list[str]:
        padded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        mine = torch.frombuffer(bytearray(padded), dtype=torch.uint8).to(state.backend.device)
        everyone = mine.new_empty(state.comm.world_size, _MESSAGE_BYTES)
        state.comm.all_gather(everyone, mine, stream=state.backend.stream())
        state.backend.wait()
        rows = everyone.cpu().numpy()
        return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]

    try:
        yield
    except Exception as error:
        with contextlib.suppress(sw.Error):
            exchange(f"{type(error).__name__}: {error}")
        raise
    for rank, message in enumerate(exchange("")):
        if message:
            raise sw.Error(f"rank {rank} failed: {message}", sw.Status.PEER)


def _check(state: State, path: checkpoint.Path, model: nn.Module, optimizer: object) -> None:
    text(path, "path")
    if optimizer is not None and not (
        isinstance(optimizer, ShardedOptimizer) and optimizer._state is state
    ):
        raise ValueError("the optimizer is not the one that shard() returned with this model")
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


def _options_of(group: dict[str, Any]) -> dict[str, Any]:
    """Schedulers keep values here too. An object that code put here is left to that code."""
    return {
        key: value
        for key, value in group.items()
        if key not in ("params", "param_names") and _extra.can_encode(value)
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
        ):
            raise ValueError("the checkpoint's extra data is malformed: it has the wrong sections")
    except ValueError as error:
        raise sw.Error(f'can\'t load "{path}": {error}', sw.Status.CHECKPOINT) from error
    return sections


def _check_data(path: checkpoint.Path, rank: int) -> None:
    """The library loads bytes that it can't judge, so they are tried before anything changes."""
    try:
        data = checkpoint.read_data(path, rank)
    except sw.Error:
        return  # The load meets the same fault, and names it on every rank.
    _sections_of(data, path)


def _restore_groups(optimizer: ShardedOptimizer, saved: list[dict[str, Any]] | None) -> None:
    for index, group in enumerate(optimizer.param_groups):
        if saved is None or index >= len(saved):  # The checkpoint was saved through the C API.
            settings = vars(optimizer._state.library.get_group(index))
            settings = settings | {"betas": (settings["beta1"], settings["beta2"])}
            group.update({key: value for key, value in settings.items() if key in group})
        else:
            group.update(saved[index])


def save(
    path: checkpoint.Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    extra: Any = None,
    *,
    frozen: bool = True,
) -> None:
    """Writes a checkpoint to the folder `path`, which every rank must be able to reach. Collective.

    An earlier checkpoint there stays whole until this one is. With no optimizer, only weights and
    buffers are saved; `frozen=False` leaves out the parameters that are not trained.

    `extra` is this rank's own data, such as a scheduler's state dict and RNG state: numbers, text,
    bytes, NumPy arrays and tensors, in lists, tuples, sets and dicts. Nothing is pickled.
    """
    state = state_of(model)
    state.catch_up()
    with checkpoint.Extras() as extras:
        with _failing_together(state):
            _check(state, path, model, optimizer)
            modules = _modules_with_state(model).items()
            sections = {
                "extra": {} if extra is None else extra,
                "module_state": {name: module.get_extra_state() for name, module in modules},
            }
            if isinstance(optimizer, ShardedOptimizer):
                push_groups(optimizer, state.library)
                sections["param_groups"] = [_options_of(group) for group in optimizer.param_groups]
            extras.data = _extra.encode(sections)
            _add_buffers(extras, persistent_buffers(model))
        flags = {"weights_only": optimizer is None, "partial": not frozen}
        checkpoint.save(path, state.library, extras, stream=state.backend.stream(), **flags)


def load(
    path: checkpoint.Path,
    model: nn.Module,
    optimizer: torch.optim.Optimizer | None = None,
    *,
    strict: bool = True,
) -> Any:
    """Restores a checkpoint, whatever layout saved it, and returns `extra`. Collective.

    A rank gets the `extra` and the buffers of the rank of its number, or rank 0's if the saving job
    had no such rank. Tensors in `extra` come back on the CPU. With no optimizer, only weights and
    buffers are loaded. `strict=False` passes over the tensors that only one side has.

    A damaged or mismatched checkpoint raises shardwire.Error on every rank, and changes nothing.
    """
    state = state_of(model)
    state.catch_up()
    buffers = persistent_buffers(model)
    with checkpoint.Extras() as extras:
        with _failing_together(state):
            _check(state, path, model, optimizer)
            _check_data(path, state.comm.rank)
            copies = _add_buffers(extras, buffers)
        flags = {"weights_only": optimizer is None, "partial": not strict}
        checkpoint.load(path, state.library, extras, stream=state.backend.stream(), **flags)
        sections = _sections_of(extras.data, path)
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
    if isinstance(optimizer, ShardedOptimizer):
        optimizer.zero_grad()
        _restore_groups(optimizer, sections.get("param_groups"))
    return sections["extra"]


def read_extra(path: checkpoint.Path, rank: int = 0) -> Any:
    """The `extra` that rank `rank` would load. Needs no model, and is not collective."""
    return _sections_of(checkpoint.read_data(path, rank), path)["extra"]
