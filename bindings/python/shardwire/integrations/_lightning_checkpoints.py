"""Lightning's checkpoints as Shardwire's, and the ways of saving that can't work.

Lightning's own state is a part of `extra`, so that one rename commits it with the weights.
"""

from __future__ import annotations

import copy
import io
import math
import os
import pathlib
import shutil
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.trainer.states import TrainerFn
from torch import nn
from torchmetrics import Metric

import shardwire.torch as swt

from .._checkpoint_files import MANIFEST
from ..torch._layout import persistent_buffers
from ..torch._state import state_of
from ..torch._transfer import failing_together
from . import _saves

Path = str | pathlib.Path
_KEY = "lightning"
_METRICS = "persistent_metrics"


class Restore(NamedTuple):
    folder: str
    strict: bool
    with_optimizers: bool


def save(
    path: Path,
    module: nn.Module,
    optimizers: Sequence[torch.optim.Optimizer],
    checkpoint: dict[str, Any],
    *,
    wait: bool,
) -> swt.Saving | None:
    """Keeps rank 0's `checkpoint`, as DDPStrategy does. Collective."""
    state, data = state_of(module), io.BytesIO()
    with failing_together(state.backend):
        _refuse_url(path)
        refuse_edited(checkpoint, "on_save_checkpoint")
        if state.comm.rank == 0:
            metrics = {key: getattr(*place) for key, place in _metric_states(module).items()}
            torch.save(checkpoint | {_METRICS: metrics}, data)
    return _saves.save(path, module, optimizers or None, extra={_KEY: data.getvalue()}, wait=wait)


def last_whole(path: str, trainer: Trainer) -> str:
    """`path`, or the newest whole checkpoint beside it if it is an unfinished "last" one."""
    wanted = pathlib.Path(path)
    names = (each.CHECKPOINT_NAME_LAST for each in _savers(trainer))
    is_last = wanted.name.startswith((ModelCheckpoint.CHECKPOINT_NAME_LAST, "hpc_ckpt_", *names))
    if not (is_last and _saves.is_unfinished(wanted)):
        return path
    manifests = list(wanted.parent.glob(f"*{wanted.suffix}/{MANIFEST}"))
    if not manifests:
        return path
    whole = max(manifests, key=os.path.getmtime).parent
    _saves.warn_of_passing_over(wanted, whole)
    is_ours = all(_saves.CHECKPOINT in name for name in os.listdir(wanted))
    if is_ours and trainer.state.fn == TrainerFn.FITTING:  # Or the next would be "last-v1".
        shutil.rmtree(wanted, ignore_errors=True)
    return str(whole)


def read(path: str, weights_only: bool | None) -> dict[str, Any]:
    """What Lightning gave save(). It has no weights and no optimizer state."""
    _refuse_url(path)
    if not os.path.exists(path):
        raise FileNotFoundError(f"there is no checkpoint {path}")
    if not os.path.isdir(path):
        raise ValueError(
            f"{path} is a file, and ShardwireStrategy's checkpoints are folders. To start from its"
            " weights, build the model with load_from_checkpoint(), and give no ckpt_path"
        )
    if _saves.is_unfinished(pathlib.Path(path)):
        raise FileNotFoundError(
            f"{path} holds no whole checkpoint. If a save to it never finished, remove it, and give"
            " another ckpt_path or none"
        )
    extra = swt.read_extra(path)
    if not (isinstance(extra, dict) and _KEY in extra):
        raise ValueError(
            f"{path} was not saved by ShardwireStrategy. To start from its weights, convert it with"
            " `shardwire export`, and give ShardwireStrategy(weights=...)"
        )
    checkpoint: dict[str, Any] = torch.load(
        io.BytesIO(extra[_KEY]), map_location="cpu", weights_only=weights_only
    )
    return checkpoint


def restore_metrics(module: nn.Module, checkpoint: Mapping[str, Any]) -> None:
    saved = checkpoint.get(_METRICS, {})
    for key, (metric, name) in _metric_states(module).items():
        if key in saved:
            setattr(metric, name, saved[key])
            metric.to(metric.device)


def _metric_states(module: nn.Module) -> dict[str, tuple[Metric, str]]:
    """What TorchMetrics adds to a state dict. These are neither parameters nor buffers."""
    return {
        f"{path}.{name}": (metric, name)
        for path, metric in module.named_modules()
        if isinstance(metric, Metric)
        for name, is_saved in metric._persistent.items()
        if is_saved
    }


def blanks_for_meta_tensors(module: nn.Module) -> dict[str, torch.Tensor] | None:
    """Weights that take no memory, to shard a model from that a checkpoint is about to fill."""
    tensors = dict(module.named_parameters()) | persistent_buffers(module)
    if not any(tensor.is_meta for tensor in tensors.values()):
        return None
    return {
        name: torch.zeros((), dtype=tensor.dtype, device="cpu").expand(tensor.shape)
        for name, tensor in tensors.items()
    }


def refuse_edited(checkpoint: Mapping[str, Any], hook: str) -> None:
    for key in ("state_dict", "optimizer_states"):
        if any(checkpoint.get(key, ())):
            raise NotImplementedError(
                f"{hook} has put values into checkpoint[{key!r}], which ShardwireStrategy leaves"
                " empty and would ignore. Keep your own values under another key"
            )


def _savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint)]


def resumable_savers(trainer: Trainer) -> list[ModelCheckpoint]:
    return [each for each in _savers(trainer) if not each.save_weights_only]


def records(trainer: Trainer) -> dict[int, dict[str, Any]]:
    """What each ModelCheckpoint takes for its best and last checkpoints."""
    return {
        index: ModelCheckpoint.state_dict(each) | {"best_k_models": dict(each.best_k_models)}
        for index, each in enumerate(_savers(trainer))
    }


def restore_records(trainer: Trainer, saved: Mapping[int, dict[str, Any]]) -> None:
    for index, each in enumerate(_savers(trainer)):
        if index in saved:
            ModelCheckpoint.load_state_dict(each, copy.deepcopy(saved[index]))


def links_to_last(trainer: Trainer) -> bool:
    """The link is made as the save returns, so the checkpoint must be whole by then."""
    return any(getattr(each, "save_last", None) == "link" for each in trainer.checkpoint_callbacks)


def check_storage(trainer: Trainer, checkpoint_io: object) -> None:
    if type(checkpoint_io) is not TorchCheckpointIO:
        raise NotImplementedError(
            f"ShardwireStrategy writes its own checkpoints, so it can't use"
            f" {type(checkpoint_io).__name__}"
        )
    for callback in trainer.checkpoint_callbacks:
        _refuse_url(getattr(callback, "dirpath", None) or "")


def check_validation_interval(trainer: Trainer) -> None:
    """Refuses at the start a save that would come in the middle of an accumulation window."""
    window, every = trainer.accumulate_grad_batches, trainer.val_check_batch
    batches = trainer.num_training_batches
    if window == 1 or not trainer.enable_validation or every in (batches, math.inf):
        return
    # Windows start anew in each epoch, and so does the count, unless it runs across epochs.
    drifts = trainer.check_val_every_n_epoch is None and batches < math.inf and batches % window
    if every is not None and every % window == 0 and (not drifts or every % batches == 0):
        return
    for saver in resumable_savers(trainer):
        if saver.every_n_epochs and not saver._should_save_on_train_epoch_end(trainer):
            raise NotImplementedError(
                "ModelCheckpoint would save after a validation between two optimizer steps, and a"
                " checkpoint can't hold gradients. Make val_check_interval a number of batches that"
                f" is a multiple of accumulate_grad_batches={window}"
                f"{', and the length of an epoch too' if drifts else ''}, or give ModelCheckpoint"
                " every_n_train_steps, save_on_train_epoch_end=True or save_weights_only=True"
            )


def _refuse_url(path: Path) -> None:
    if "://" in str(path):
        raise NotImplementedError(
            f"{path} is a URL, but ShardwireStrategy needs a folder that all ranks have mounted"
        )
