"""The engine's files: tagged checkpoints, `latest`, and whole weights."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import nn

from ... import _saving
from ..._checkpoint_files import LATEST, latest_tag
from ...errors import ArgumentError, Error, Status
from .. import _checkpoint, _extra
from .._folder import save_pickled, sync
from .._safetensors import write_tensors
from .._state import state_of
from .._transfer import Broadcaster
from .._whole import full_state_dict
from ._optimizers import parts_of

Folder = str | os.PathLike[str]

_PROGRESS = ("global_steps", "global_samples", "skipped_steps")


class Engine(Protocol):
    """It also has the attributes in _PROGRESS."""

    module: nn.Module
    lr_scheduler: Any

    @property
    def optimizer(self) -> torch.optim.Optimizer | None: ...


def scheduler_state(scheduler: Any) -> tuple[Any, list[str]]:
    """What a checkpoint can hold of it, and the names of the rest, which get a warning."""
    if scheduler is None:
        return None, []
    state = scheduler.state_dict() if hasattr(scheduler, "state_dict") else scheduler
    if _extra.can_encode(state):
        return state, []
    if isinstance(state, dict):
        lost = [str(key) for key, value in state.items() if not _extra.can_encode({key: value})]
        state = {key: value for key, value in state.items() if str(key) not in lost}
    else:
        state, lost = None, ["its state"]
    warnings.warn(
        f"checkpoints leave out {', '.join(lost)} of the scheduler, since they hold no pickled"
        " objects. To resume with all of it, have its state_dict() give numbers, text and tensors",
        stacklevel=4,
    )
    return state, lost


def save(
    engine: Engine,
    folder: Folder,
    tag: str,
    client_state: dict[str, Any],
    *,
    frozen: bool,
    latest: bool,
    wait: bool,
) -> None:
    if not os.fspath(folder) or not tag or tag != tag.strip() or tag == LATEST:
        raise ArgumentError(f"can't save to the folder {os.fspath(folder)!r} with the tag {tag!r}")
    scheduler, lost = scheduler_state(engine.lr_scheduler)
    extra = {
        "progress": {name: getattr(engine, name) for name in _PROGRESS},
        "scheduler": scheduler,
        "scheduler_lacks": lost,
        "client_state": client_state,
    }
    path = os.path.join(folder, tag)
    optimizers = parts_of(engine.optimizer)
    state = state_of(engine.module)
    if earlier := _saving.within(folder, state.comm.world_size):  # They would set `latest` back.
        state.meet_to_save()
        _saving.finish_before_saving(earlier, state.comm)
    saving = _checkpoint.save(path, engine.module, optimizers, extra, frozen=frozen, wait=wait)
    if not latest:
        return
    backend, file = state.backend, Path(folder, LATEST).absolute()

    def write_latest() -> None:
        Broadcaster(backend).decision(lambda: _replace(file, lambda f: f.write_text(tag, "utf-8")))

    if saving is None:
        write_latest()
    else:
        saving._then(write_latest)


def load(
    engine: Engine,
    path: str,
    *,
    strict: bool,
    progress: bool,
    optimizer: bool,
    scheduler: bool,
) -> dict[str, Any]:
    """Restores the weights and the parts named, and returns the client state."""
    if any(Path(path).glob("*_model_states.pt")):
        raise Error(
            f"{path} is in DeepSpeed's format. Convert it with the zero_to_fp32.py beside it, and "
            "give the result to shardwire.torch.load_weights()",
            Status.CHECKPOINT,
        )
    target = parts_of(engine.optimizer) if optimizer else None
    extra = _checkpoint.load(path, engine.module, target, strict=strict)
    if not (isinstance(extra, dict) and "client_state" in extra):
        return extra or {}  # It was written by shardwire.torch.save().
    if progress:
        vars(engine).update({name: extra["progress"][name] for name in _PROGRESS})
    if scheduler and engine.lr_scheduler is not None:
        _load_scheduler(engine.lr_scheduler, extra["scheduler"], extra.get("scheduler_lacks"))
    return dict(extra["client_state"])


def _load_scheduler(scheduler: Any, state: Any, lost: list[str] | None) -> None:
    if lost:
        message = f"the checkpoint lacks {', '.join(lost)} of the scheduler, which is not restored"
        warnings.warn(message, stacklevel=4)
    if state is not None:
        scheduler.load_state_dict(scheduler.state_dict() | state if lost else state)


def read_latest(model: nn.Module, folder: Folder) -> str | None:
    def read() -> str | None:
        return latest_tag(folder) if Path(folder, LATEST).exists() else None

    state = state_of(model)
    if earlier := _saving.within(folder, state.comm.world_size):  # Of any engine.
        state.meet()
        _saving.finish(earlier)
    _checkpoint.finish_saves(model)
    tag: str | None = _on_rank_0(model, read)
    return tag


def save_weights(model: nn.Module, path: str, *, frozen: bool) -> None:
    weights = full_state_dict(model, rank0_only=True, trained_only=not frozen)

    def write(file: Path) -> None:
        if not path.endswith(".safetensors"):
            save_pickled(weights, file)
            return
        if odd := [name for name, value in weights.items() if not isinstance(value, torch.Tensor)]:
            raise TypeError(f"{odd[0]!r} is no tensor, so only a .bin or .pt file can hold it")
        write_tensors(weights, file)

    _on_rank_0(model, lambda: _replace(Path(path), write))


def _on_rank_0(model: nn.Module, action: Callable[[], Any]) -> Any:
    """Every rank waits for it, and gets its result or its error."""
    return Broadcaster(state_of(model).backend).decision(action)


def _replace(path: Path, write: Callable[[Path], object]) -> None:
    """After a crash the file is the old one or the new one, whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.partial")
    try:
        write(partial)
        sync(partial)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
    sync(path.parent)
