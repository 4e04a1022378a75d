"""Makes a Trainer class of Transformers or TRL train a sharded model."""

from __future__ import annotations

import functools
import inspect
import json
import shutil
import warnings
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
import transformers
from torch import nn
from transformers.trainer import (
    OPTIMIZER_NAME,
    OPTIMIZER_NAME_BIN,
    SCHEDULER_NAME,
    TRAINER_STATE_NAME,
    TRAINING_ARGS_NAME,
)
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, rotate_checkpoints

from .. import torch as swt
from ..torch._checkpoint import finish_saves
from ..torch._folder import save_pickled
from ..torch._state import state_of
from ._config import TrainerConfig
from ._hooks import require_hooks
from ._saves import CHECKPOINT, holds_unfinished, numbered, save_beside_others, warn_of_passing_over
from ._trl import mixins_for
from .accelerate import Accelerator, _parts, _settings_for

__all__ = ["sharded"]

TrainerClass = TypeVar("TrainerClass", bound=type)

# The training arguments that must be off, and what to do instead.
_REFUSED = {
    "deepspeed": "give the config to sharded(config=...)",
    "fsdp": "Shardwire takes its place",
    "auto_find_batch_size": "ranks run out of memory one by one, so set the batch size",
    "fp16_full_eval": "give sharded() dtype=torch.float16",
    "bf16_full_eval": "give sharded() dtype=torch.bfloat16",
    "save_on_each_node": "a checkpoint needs a folder that all ranks share",
    "enable_jit_checkpoint": "ranks would save apart and in the middle of a step; use save_steps",
    "use_transformers_continuous_batching": "it converts the model, so generate without it",
    "use_transformers_paged": "it converts the model, so generate without it",
}
# What Trainer's checkpoints have of the optimizer under DDP, FSDP and DeepSpeed.
_OTHERS_STATE = (OPTIMIZER_NAME, OPTIMIZER_NAME_BIN, "optimizer_0", "global_step*")
# A stock Trainer fails at a file of that name. With none, it would silently start a new optimizer.
_POINTER = f"The optimizer's state is in {CHECKPOINT}/. Resume it with sharded(Trainer).\n"


def sharded(
    trainer_class: TrainerClass,
    *,
    config: Any = None,
    background_saves: bool = False,
    **settings: Any,
) -> TrainerClass:
    """Makes a subclass of a Trainer that shards its model. It takes the same arguments.

    Args:
        trainer_class: Transformers' Trainer or any subclass of it, such as TRL's SFTTrainer.
        config: A DeepSpeed config, as a path or a dict. Its "auto" values come from the training
            arguments.
        background_saves: Whether training goes on while a checkpoint's optimizer state is written.
        settings: Keywords of shardwire.torch.shard(), such as `stage`. They override the config.
    """
    if not (isinstance(trainer_class, type) and issubclass(trainer_class, transformers.Trainer)):
        raise TypeError(f"expected the class Trainer or a subclass of it, not {trainer_class!r}")
    if issubclass(trainer_class, _Trainer):
        raise TypeError(f"{trainer_class.__name__} is already a class from sharded()")
    inspect.signature(swt.shard).bind(None, None, **settings)
    # Ours come after the class's own overrides, which reach them through super().
    bases = (_Trainer,) if trainer_class is transformers.Trainer else (trainer_class, _Trainer)
    members = {"_config_source": config, "_shard_settings": settings, "__module__": __name__}
    members["_background_saves"] = background_saves
    return type(trainer_class.__name__, (*mixins_for(trainer_class), *bases), members)  # type: ignore[return-value]


class _FinishSaves(transformers.TrainerCallback):
    """Trainer's last steps may load or remove any checkpoint, so a save ends before them."""

    def on_step_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        finish_saves(given["model"], wait=control.should_training_stop)

    on_epoch_end = on_step_end

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **given: Any) -> None:
        """If the data ends first, the summary is the only event before those steps."""
        if "train_runtime" in (logs or ()):
            finish_saves(given["model"])

    def on_train_end(self, args: Any, state: Any, control: Any, **given: Any) -> None:
        finish_saves(given["model"])


def _checkpoints(parent: Path) -> list[Path]:
    return list(numbered(parent, f"{PREFIX_CHECKPOINT_DIR}-"))


def _is_whole(folder: Path) -> bool:
    """Trainer writes its state last, and a full disk may cut that short."""
    try:
        json.loads((folder / TRAINER_STATE_NAME).read_bytes())
    except (FileNotFoundError, ValueError):
        return False
    return not holds_unfinished(folder)


def _resumable(wanted: Any, output_dir: str) -> Any:
    """Goes back from a checkpoint that a kill or a failed save has left unfinished."""
    folders = _checkpoints(Path(output_dir) if wanted is True else Path(wanted).parent)
    if wanted is not True:
        folders = folders[: folders.index(Path(wanted)) + 1] if Path(wanted) in folders else []
    if not folders:
        return wanted
    for folder in reversed(folders):
        if _is_whole(folder):
            if folder != folders[-1]:
                warn_of_passing_over(folders[-1], folder)
            return str(folder)
    raise ValueError(
        f"the save to {folders[-1]} never finished, and there is no whole checkpoint before it."
        " To start anew, remove that folder and don't resume"
    )


class _Trainer(transformers.Trainer):
    _config_source: ClassVar[Any]
    _shard_settings: ClassVar[dict[str, Any]]
    _background_saves: ClassVar[bool]
    _saving: swt.Saving | None = None

    def train(self: Any, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        if self._background_saves:
            self.remove_callback(_FinishSaves)
            self.add_callback(_FinishSaves)
        if resume_from_checkpoint:
            self.accelerator._finish_saves()  # Or ranks might find different ones whole.
            resume_from_checkpoint = _resumable(resume_from_checkpoint, self.args.output_dir)
        return super().train(resume_from_checkpoint, *args, **kwargs)

    def create_accelerator_and_postprocess(self: Any) -> None:
        for name, advice in _REFUSED.items():
            if getattr(self.args, name, None):
                raise ValueError(f"the training argument {name} can't be used here: {advice}")
        if self.args.n_gpu > 1:
            raise ValueError("Shardwire needs a process for each GPU: start it with torchrun")
        super().create_accelerator_and_postprocess()
        source = self._config_source
        self._config = None if source is None else TrainerConfig(source, self.args)
        stage = self._shard_settings.get("stage", self._config.stage if self._config else 3)
        if stage == 3 and getattr(self.args, "use_vllm", False):
            raise ValueError("the training argument use_vllm needs whole weights: use stage 1 or 2")
        self.accelerator.__class__ = Accelerator
        self.accelerator._start(self._settings_for)

    def _settings_for(self: Any, model: nn.Module) -> dict[str, Any]:
        settings = _settings_for(model, self._shard_settings, is_main=model is self.model)
        if self._config is not None:
            settings = self._config.adapt(model, settings.get("units")) | settings
        return settings

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """Sharding moves it, a tensor at a time."""

    def create_optimizer(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.optimizer is None and self._config is not None:
            self.optimizer = self._config.make_optimizer(self.model)
        return super().create_optimizer(*args, **kwargs)

    def create_scheduler(self: Any, num_training_steps: int, optimizer: Any = None) -> Any:
        if self.lr_scheduler is None and self._config is not None:
            optimizer = optimizer or self.optimizer
            self.lr_scheduler = self._config.make_scheduler(optimizer, num_training_steps)
            self._created_lr_scheduler = True
        return super().create_scheduler(num_training_steps, optimizer)

    def _wrap_model(self: Any, model: Any, training: bool = True, dataloader: Any = None) -> Any:
        """The base leaves out prepare() for a model that it has compiled, or beside another."""
        optimizers = [self.optimizer] if training and self.optimizer is not None else []
        self.accelerator._shard([self.model], optimizers)
        return super()._wrap_model(model, training, dataloader)

    def save_model(self: Any, output_dir: str | None = None, _internal_call: bool = False) -> None:
        """Collective. No rank holds the whole model, unless a subclass has its own `_save`."""
        folder = self.args.output_dir if output_dir is None else output_dir
        self.accelerator._shard([self.model], [])
        if type(self)._save is not transformers.Trainer._save:
            weights = swt.full_state_dict(self.model, rank0_only=True)
            if self.args.should_save:
                self._save(folder, state_dict=weights)
        else:
            swt.save_pretrained(self.model, folder)
            if self.args.should_save:
                self._save_companions(folder)
        if self.args.push_to_hub and not _internal_call:
            self.push_to_hub(commit_message="Model save", revision=self.args.hub_revision)

    def _save_companions(self: Any, folder: str) -> None:
        for tokenizer in (self.processing_class, getattr(self.data_collator, "tokenizer", None)):
            if tokenizer is not None:
                tokenizer.save_pretrained(folder)
                break
        save_pickled(self.args, Path(folder, TRAINING_ARGS_NAME))

    def _save_checkpoint(self: Any, model: nn.Module, trial: Any) -> None:
        if (earlier := vars(self).pop("_saving", None)) is not None:
            earlier.wait()  # Its rotation must not count this checkpoint.
        name = f"{PREFIX_CHECKPOINT_DIR}-{self.state.global_step}"
        folder = Path(self._get_output_dir(trial), name)
        if self.args.should_save and self.args.save_total_limit:  # They would count as checkpoints.
            for other in filter(holds_unfinished, _checkpoints(folder.parent)):
                if other not in (folder, Path(self.state.best_model_checkpoint or folder)):
                    shutil.rmtree(other, ignore_errors=True)
        if self.args.should_save:  # What an earlier run left there would pass for this one's.
            (folder / OPTIMIZER_NAME).unlink(missing_ok=True)
            if self.args.save_only_model:
                (folder / SCHEDULER_NAME).unlink(missing_ok=True)
                (folder / OPTIMIZER_NAME_BIN).unlink(missing_ok=True)
                shutil.rmtree(folder / CHECKPOINT, ignore_errors=True)
        if self.control.should_training_stop:  # That may have been between two steps.
            self.model.zero_grad()
        if self.args.save_only_model and self._has_adapters():  # For _load_weights().
            self._write(folder, None)
        limit = self.args.save_total_limit
        try:
            super()._save_checkpoint(model, trial)
        finally:
            self.args.save_total_limit = limit
        if self._saving is not None and self.args.should_save:
            best = self.state.best_model_checkpoint
            rotate = functools.partial(rotate_checkpoints, str(folder.parent), limit, best, True)
            self._saving._then(rotate)

    def _save_optimizer_and_scheduler(self: Any, output_dir: str) -> None:
        pushed = self.args.push_to_hub and "checkpoint" in self.args.hub_strategy
        goes_on = self.is_in_train and not self.control.should_training_stop
        wait = pushed or not (self._background_saves and goes_on)
        self._saving = self._write(output_dir, _parts(self.optimizer), wait=wait)
        if self._saving is not None:  # Older checkpoints stay until this one is whole.
            self.args.save_total_limit = None
        if self.args.should_save:
            save_pickled(self.lr_scheduler.state_dict(), Path(output_dir, SCHEDULER_NAME))
            Path(output_dir, OPTIMIZER_NAME_BIN).write_text(_POINTER)

    def _load_from_checkpoint(self: Any, resume_from_checkpoint: str, model: Any = None) -> None:
        """In train(), the weights come later, with the optimizer's state."""
        if not self.is_in_train:
            self._load_weights(resume_from_checkpoint)
            return
        folder = Path(resume_from_checkpoint)
        # A save removes DDP's file, so one that lies beside ours is newer.
        names = (OPTIMIZER_NAME,) if (folder / CHECKPOINT).is_dir() else _OTHERS_STATE
        if others := [path.name for name in names for path in folder.glob(name)]:
            raise ValueError(
                f"{folder} has the optimizer state of another engine ({others[0]}), which Shardwire"
                " can't resume. To go on from its weights alone, load them with from_pretrained()"
            )

    def _load_optimizer_and_scheduler(self: Any, checkpoint: str | None) -> None:
        if checkpoint is None:
            return
        if (schedule := Path(checkpoint, SCHEDULER_NAME)).exists():
            self._read(checkpoint, _parts(self.optimizer))
            self.lr_scheduler.load_state_dict(torch.load(schedule, weights_only=True))
        else:
            warnings.warn(f"{checkpoint} has weights only; the optimizer starts anew", stacklevel=2)
            self._load_weights(checkpoint)

    def _load_best_model(self: Any) -> None:
        self._load_weights(self.state.best_model_checkpoint)

    def _load_weights(self: Any, folder: str) -> None:
        self.accelerator._shard([self.model], [])
        if Path(folder, CHECKPOINT).is_dir():
            self._read(folder, None)
        else:
            swt.load_weights(self.model, folder)

    def _has_adapters(self: Any) -> bool:
        """Its checkpoints then leave the frozen weights out, as PEFT's own do."""
        return bool(getattr(self.model, "peft_config", None))

    def _trained(self: Any) -> list[str]:
        """Before there is an optimizer, those that it would train."""
        members = state_of(self.model).members
        trained = [member.names[0] for member in members if member.trained]
        return trained or [member.names[0] for member in members if member.parameter.requires_grad]

    def _write(self: Any, folder: str | Path, optimizers: Any, wait: bool = True) -> Any:
        whole = not self._has_adapters()
        extra = {} if whole else {"trained": self._trained()}
        path = Path(folder, CHECKPOINT)
        return save_beside_others(path, self.model, optimizers, extra, frozen=whole, wait=wait)

    def _read(self: Any, folder: str, optimizers: Any) -> None:
        finish_saves(self.model)
        path = Path(folder, CHECKPOINT)
        trained = swt.read_extra(path).get("trained")
        if trained is not None and (odd := set(trained) ^ set(self._trained())):
            raise ValueError(f"{folder} is of a model that trains other weights: {min(odd)!r}")
        swt.load(path, self.model, optimizers, strict=trained is None)


require_hooks(
    "transformers",
    transformers.Trainer,
    *("create_accelerator_and_postprocess", "_move_model_to_device", "_get_output_dir", "_save"),
    *("_save_checkpoint", "_save_optimizer_and_scheduler", "_load_optimizer_and_scheduler"),
    *("_load_from_checkpoint", "_load_best_model", "_wrap_model"),
)
