"""A strategy that trains a LightningModule with Shardwire."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Generator, Mapping
from datetime import timedelta
from functools import partial
from typing import Any

import torch
from lightning.fabric.plugins.environments.cluster_environment import ClusterEnvironment
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loops.evaluation_loop import _EvaluationLoop
from lightning.pytorch.loops.prediction_loop import _PredictionLoop
from lightning.pytorch.loops.training_epoch_loop import _TrainingEpochLoop
from lightning.pytorch.strategies import DDPStrategy
from lightning.pytorch.trainer.connectors.signal_connector import _SignalConnector
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus

import shardwire.torch as swt

from ..errors import Error
from ..torch._layout import dtype_of, persistent_buffers
from ..torch._parameters import ShardedParameter
from ..torch._state import by_state, state_of
from ..torch._transfer import Broadcaster
from . import _lightning_checkpoints as checkpoints
from ._hooks import require_hooks
from ._saves import when_whole

__all__ = ["ShardwireStrategy"]

# The precisions, and the type that each converts the weights to.
_DTYPES = {
    "32-true": None,
    "bf16-mixed": None,
    "16-mixed": None,
    "bf16-true": torch.bfloat16,
    "16-true": torch.float16,
}
# By name, since older releases lack some.
_REFUSED_CALLBACKS = {
    "BaseFinetuning": "adds parameter groups during training",
    "ModelPruning": "replaces parameters during training",
    "StochasticWeightAveraging": "keeps a whole copy of the model",
    "WeightAveraging": "keeps a whole copy of the model",
}


class ShardwireStrategy(DDPStrategy):
    """Shards the LightningModule and its optimizers, where DDPStrategy would replicate them.

    Give it to Lightning's Trainer as `strategy`. Its methods are hooks for that Trainer.

    Args:
        timeout: How long to wait for an absent rank, as a timedelta or in seconds.
        process_group_backend: For Lightning's own collectives, such as those of logged metrics.
        cluster_environment: As in DDPStrategy.
        background_saves: Whether fit() goes on while a checkpoint is written.
        options: Keywords of shardwire.torch.shard(), such as `stage`. The Trainer's `precision` and
            `accelerator` take the place of `dtype` and `device`.
    """

    def __init__(
        self,
        *,
        timeout: timedelta | float | None = None,
        process_group_backend: str | None = None,
        cluster_environment: ClusterEnvironment | None = None,
        background_saves: bool = False,
        **options: Any,
    ) -> None:
        for name, instead in {"dtype": "precision", "device": "accelerator"}.items():
            if name in options:
                raise TypeError(f"ShardwireStrategy takes its {name} from Trainer({instead}=...)")
        inspect.signature(swt.shard).bind(None, None, **options)
        limit: dict[str, Any] = {}
        if timeout is not None:
            limit["timeout"] = timeout if isinstance(timeout, timedelta) else timedelta(0, timeout)
            if options.get("comm") is None:
                options["timeout"] = limit["timeout"].total_seconds()
        super().__init__(
            process_group_backend=process_group_backend,
            cluster_environment=cluster_environment,
            **limit,
        )
        self._options = options
        self._wrappers = contextlib.ExitStack()
        self._is_set_up = False
        self._background_saves, self._waits = background_saves, True
        self._saving: swt.Saving | None = None
        self._records: dict[int, dict[str, Any]] = {}  # As of the last save that is whole.
        # The folder that Lightning has last read, and the weights that wait for setup().
        self._folder = ""
        self._restore: checkpoints.Restore | None = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _sharded_optimizers(self) -> list[swt.ShardedOptimizer]:
        return [each for each in self.optimizers if isinstance(each, swt.ShardedOptimizer)]

    @property
    def _has_gradients(self) -> bool:
        return state_of(self._module).gradients.pending

    # Setting up.

    @contextlib.contextmanager
    def tensor_init_context(self, empty_init: bool | None = None) -> Generator[None, None, None]:
        """Lightning would have configure_model() build the whole model on the GPU."""
        with super().tensor_init_context(empty_init), torch.device("cpu"):
            yield

    def model_to_device(self) -> None:
        """shard() moves the model, a tensor at a time."""

    def setup(self, trainer: Trainer) -> None:
        """Makes the optimizers, shards the module with them, and loads any checkpoint."""
        module, fitting = self._module, trainer.state.fn == TrainerFn.FITTING
        self._refuse_unsupported(trainer)
        assert self.accelerator is not None
        self.accelerator.setup(trainer)
        if (dtype := _DTYPES[self.precision_plugin.precision]) is None:
            self.precision_plugin.convert_module(module)
        if fitting:
            self.setup_optimizers(trainer)
        self._shard(trainer, fitting, dtype)
        module.to(self.root_device, dtype)  # For module.dtype, and the states of metrics.
        self.setup_precision_plugin()
        self._is_set_up = True
        self._load_weights()
        if not all(unit.resident for unit in state_of(module).units):
            self._join_after_evaluation(trainer)
        if fitting and module.automatic_optimization:
            for callback in checkpoints.resumable_savers(trainer):
                self._wrap(callback, "on_train_batch_end", self._unless_accumulating)
        if getattr(self.cluster_environment, "auto_requeue", False):
            self._requeue_between_steps(trainer)

    def _refuse_unsupported(self, trainer: Trainer) -> None:
        if (precision := self.precision_plugin.precision) not in _DTYPES:
            raise NotImplementedError(
                f"ShardwireStrategy has no precision {precision!r}; use one of {[*_DTYPES]}"
            )
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            for kind in type(callback).__mro__:
                if kind.__module__.startswith("lightning.") and kind.__name__ in _REFUSED_CALLBACKS:
                    raise NotImplementedError(
                        f"{type(callback).__name__} {_REFUSED_CALLBACKS[kind.__name__]}, which"
                        " ShardwireStrategy does not support"
                    )
        checkpoints.check_storage(trainer, self.checkpoint_io)

    def _shard(self, trainer: Trainer, fitting: bool, dtype: torch.dtype | None) -> None:
        """A model that is sharded stays so, unless it has new optimizers, parameters or types."""
        module, options = self._module, dict(self._options)
        # Lightning's stand-in for no optimizer has no groups.
        optimizers = [each for each in self.optimizers if fitting and each.param_groups]
        taken = [isinstance(each, swt.ShardedOptimizer) for each in optimizers]
        states = by_state(module.parameters())
        was_sharded = any(state.tree.model() is module for state in states)
        if was_sharded and all(taken) and all(_is_ready(p, dtype) for p in module.parameters()):
            if optimizers and self._layer_sync:
                raise NotImplementedError(
                    "sync_batchnorm=True can't replace the modules of a sharded model. Call"
                    " SyncBatchNorm.convert_sync_batchnorm() before shard() instead"
                )
            return
        if any(taken):
            raise NotImplementedError(
                "configure_optimizers() returned a sharded optimizer, but shard() was not given"
                " this whole LightningModule, in the Trainer's precision. Return a new optimizer"
            )
        if was_sharded:
            options.pop("weights", None)  # They would undo the training so far.
        elif self._restore and self._restore.strict and options.get("weights") is None:
            options["weights"] = checkpoints.blanks_for_meta_tensors(module)
        if fitting and self._layer_sync:
            self._layer_sync.apply(module)
        if fitting and module.automatic_optimization:
            options.setdefault("accumulation_steps", trainer.accumulate_grad_batches)
        if not optimizers:
            options.pop("elementwise", None)
        swt.shard(module, optimizers or None, device=self.root_device, dtype=dtype, **options)
        if not fitting:  # Those of an earlier fit() have ended, or are another model's.
            self.optimizers, self.lr_scheduler_configs = [], []

    def teardown(self) -> None:
        """The base class would also move the model and the optimizers' state to the CPU."""
        self._wrappers.close()
        self._is_set_up, self._restore, self._waits = False, None, True
        for part in (self.cluster_environment, self.precision_plugin, self.accelerator):
            assert part is not None
            part.teardown()

    # Running.

    def on_train_start(self) -> None:
        """Decides whether this fit() can save in the background."""
        checkpoints.check_validation_interval(self._module.trainer)
        self._waits = not self._background_saves or checkpoints.links_to_last(self._module.trainer)
        self._records = checkpoints.records(self._module.trainer)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        """Moves a background save on."""
        if self._saving is not None:
            with self._forgetting_a_failed_save():
                if self._saving.done():
                    self._saving = None

    def on_train_end(self) -> None:
        """Waits for a background save."""
        self._waits = True
        self._finish_save()

    def on_validation_start(self) -> None:
        """Metrics must be those of the model that is exported, which has rank 0's buffers."""
        if buffers := persistent_buffers(self._module):
            broadcaster = Broadcaster(state_of(self._module).backend)
            for buffer in buffers.values():
                broadcaster.copy(buffer, buffer)

    on_test_start = on_predict_start = on_validation_start

    def reduce(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        """Lightning averages batch sizes, and the "shardwire" back end averages no integers."""
        is_integer = isinstance(tensor, torch.Tensor) and tensor.dtype in (torch.int32, torch.int64)
        if is_integer and reduce_op in ("mean", "avg"):
            total = super().reduce(tensor, group, "sum")
            return total.div_(torch.distributed.get_world_size(group), rounding_mode="trunc")
        return super().reduce(tensor, group, reduce_op)

    @contextlib.contextmanager
    def block_backward_sync(self) -> Generator[None, None, None]:
        """The base class would enter the model's no_sync(), which keeps whole gradients."""
        yield

    def backward(
        self,
        closure_loss: torch.Tensor,
        optimizer: torch.optim.Optimizer | None,
        *args: Any,
        **kwargs: Any,
    ) -> torch.Tensor:
        """Applies the library's loss scale, which is 1 unless the weights are float16."""
        if optimizers := self._sharded_optimizers:
            closure_loss = optimizers[0].scale(closure_loss)
        return super().backward(closure_loss, optimizer, *args, **kwargs)

    def optimizer_step(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
        """Steps, and discards the gradients of a step that the scaler has skipped."""
        result = super().optimizer_step(optimizer, *args, **kwargs)
        if getattr(self.precision_plugin, "scaler", None) and self._has_gradients:
            optimizer.zero_grad()  # A step that the scaler skips leaves them, which stops a save.
        return result

    def _wrap(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        """Until teardown(), wrapper(the method, its arguments) runs in the method's place."""
        method = getattr(owner, name)
        if name in vars(owner):
            self._wrappers.callback(setattr, owner, name, method)
        else:
            self._wrappers.callback(delattr, owner, name)
        setattr(owner, name, lambda *args, **kwargs: wrapper(method, *args, **kwargs))

    def _join_after_evaluation(self, trainer: Trainer) -> None:
        """A rank with fewer batches must serve the others' gathers before metrics are reduced.

        No public hook lies between a loader's last batch and that reduction.
        """

        def joined(method: Callable[[], Any]) -> Any:
            swt.join(self._module)
            return method()

        for loop in (
            trainer.fit_loop.epoch_loop.val_loop,
            trainer.validate_loop,
            trainer.test_loop,
        ):
            self._wrap(loop, "_store_dataloader_outputs", joined)
        self._wrap(trainer.predict_loop, "on_run_end", joined)

    def _unless_accumulating(self, method: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        """A checkpoint holds no gradients, so one that is due waits for the step."""
        if not self._has_gradients:
            method(*args, **kwargs)

    def _requeue_between_steps(self, trainer: Trainer) -> None:
        """SLURM's signal finds each rank somewhere else, so its handler's save has to wait."""
        waiting: list[Callable[[], None]] = []

        def note(handler: Callable[..., None], *args: Any) -> None:
            waiting.append(partial(handler, *args))

        def after_batch(method: Callable[..., None], *args: Any) -> None:
            method(*args)
            accumulates = self._module.automatic_optimization and self._has_gradients
            if self.reduce_boolean_decision(bool(waiting) and not accumulates):
                self._waits = True  # The handler has the job killed as soon as its save returns.
                waiting.pop()()

        self._wrap(trainer._signal_connector, "_slurm_sigusr_handler_fn", note)
        self._wrap(trainer.fit_loop.epoch_loop, "on_advance_end", after_batch)

    # Checkpoints.

    def lightning_module_state_dict(self) -> dict[str, Any]:
        """Empty, since save_checkpoint() stores the weights from their shards."""
        return {}

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        """Empty, since save_checkpoint() stores the state from its shards."""
        return {}

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: checkpoints.Path, storage_options: Any = None
    ) -> None:
        """Writes a folder at `filepath`, with the shards and Lightning's `checkpoint`."""
        if storage_options is not None:
            raise TypeError("ShardwireStrategy takes no storage_options")
        module = self._module
        state_of(module).meet_to_save()
        optimizers = self._sharded_optimizers if checkpoint.get("optimizer_states") else []
        if optimizers and _has_stopped(module):
            module.zero_grad()  # That may have been between two steps.
        # A name may have a metric in it that differs between ranks.
        path = self.broadcast(filepath)
        self._finish_save()
        with self._forgetting_a_failed_save():
            self._saving = checkpoints.save(path, module, optimizers, checkpoint, wait=self._waits)
        records = checkpoints.records(module.trainer)
        when_whole([self._saving], partial(self._records.update, records))

    def remove_checkpoint(self, filepath: checkpoints.Path) -> None:
        """An older checkpoint stays until the one that replaces it is whole."""
        if self._saving is None:
            super().remove_checkpoint(filepath)
        elif self.is_global_zero:
            self._saving._then(partial(self.checkpoint_io.remove_checkpoint, filepath))

    def _finish_save(self) -> None:
        saving, self._saving = self._saving, None
        if saving is not None:
            with self._forgetting_a_failed_save():
                saving.wait()

    @contextlib.contextmanager
    def _forgetting_a_failed_save(self) -> Generator[None, None, None]:
        """ModelCheckpoint names a checkpoint as its best or last before that is written."""
        try:
            yield
        except Error:
            self._saving = None
            checkpoints.restore_records(self._module.trainer, self._records)
            raise

    def load_checkpoint(
        self, checkpoint_path: checkpoints.Path, weights_only: bool | None = None
    ) -> dict[str, Any]:
        """Reads Lightning's part of the folder at `checkpoint_path`. The weights come later."""
        self._finish_save()
        path = str(checkpoint_path)
        if self.is_global_zero:
            path = checkpoints.last_whole(path, self._module.trainer)
        self._folder = self.broadcast(path)
        return checkpoints.read(self._folder, weights_only)

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        """Lightning mostly calls it before setup(), and the weights then wait for the shards."""
        checkpoints.refuse_edited(checkpoint, "on_load_checkpoint")
        checkpoints.restore_metrics(self._module, checkpoint)
        fitting = self._module.trainer.state.fn == TrainerFn.FITTING
        resumes = fitting and bool(checkpoint.get("optimizer_states"))
        self._restore = checkpoints.Restore(self._folder, strict, resumes)
        if self._is_set_up:
            self._load_weights()

    def load_optimizer_state_dict(self, checkpoint: Mapping[str, Any]) -> None:
        """Their state has come with the weights."""

    def _load_weights(self) -> None:
        restore, self._restore = self._restore, None
        if restore is not None:
            optimizers = self._sharded_optimizers if restore.with_optimizers else []
            swt.load(restore.folder, self._module, optimizers or None, strict=restore.strict)


def _has_stopped(module: LightningModule) -> bool:
    """Whether no step will use the gradients so far."""
    loop = module.trainer.fit_loop.epoch_loop
    batches: Any = loop.batch_progress.current
    is_over = module.automatic_optimization and batches.ready == batches.processed and loop.done
    return is_over or module.trainer.state.status != TrainerStatus.RUNNING


def _is_ready(parameter: torch.Tensor, dtype: torch.dtype | None) -> bool:
    return isinstance(parameter, ShardedParameter) and dtype_of(parameter, dtype) == parameter.dtype


require_hooks(
    "lightning",
    DDPStrategy,
    *(name for name in vars(ShardwireStrategy) if not name.startswith("_")),
    "setup_optimizers",
    "setup_precision_plugin",
)
require_hooks("lightning", _EvaluationLoop, "_store_dataloader_outputs")
require_hooks("lightning", _PredictionLoop, "on_run_end")
require_hooks("lightning", _TrainingEpochLoop, "done", "on_advance_end")
require_hooks("lightning", _SignalConnector, "_slurm_sigusr_handler_fn")
require_hooks("lightning", ModelCheckpoint, "_should_save_on_train_epoch_end")
