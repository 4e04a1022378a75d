"""The engine that DeepSpeed loops drive."""

from __future__ import annotations

import contextlib
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.data import DistributedSampler, IterableDataset

from ... import _saving
from ...dsconfig import Batch, Config
from ...errors import ArgumentError, Error
from .._backend import return_freed_memory
from .._checkpoint import poll_saves
from .._optimizer import ShardedOptimizer
from .._private import tree_leaves, tree_map_only
from .._state import state_of
from . import saving
from ._accessors import ConfigAccessors
from ._timer import ThroughputTimer
from ._whole_weights import WholeWeights
from .accumulation import Window
from .comm import _local_rank_in
from .saving import Folder
from .utils import Loader, logger


class DeepSpeedEngine(ConfigAccessors, WholeWeights, nn.Module):
    """What a DeepSpeed loop drives: call it, and then its backward() and step().

    Programs get one from initialize(). An attribute that it lacks is its module's.
    """

    #: The sharded model.
    module: nn.Module
    #: Its optimizer, or None.
    optimizer: ShardedOptimizer | None
    #: The same as `optimizer`.
    basic_optimizer: ShardedOptimizer | None
    #: The scheduler, or None.
    lr_scheduler: Any
    #: The loader of `training_data`, or None.
    training_dataloader: Loader | None
    #: The `collate_fn` of initialize().
    collate_fn: Callable[[Any], Any] | None
    #: The config, as nested dicts.
    config: dict[str, Any]
    #: Where this rank trains.
    device: torch.device
    #: This rank's number.
    global_rank: int
    #: Its number on its machine.
    local_rank: int
    #: The number of ranks.
    world_size: int
    #: The same as `world_size`.
    dp_world_size: int
    #: The updates so far.
    global_steps: int
    #: The samples so far, over all ranks.
    global_samples: int
    #: The calls of step() so far.
    micro_steps: int
    #: The updates that were skipped for an overflow.
    skipped_steps: int
    #: Its avg_samples_per_sec() gives the speed of training.
    tput_timer: ThroughputTimer

    def __init__(
        self,
        module: nn.Module,
        optimizer: ShardedOptimizer | None,
        lr_scheduler: Any,
        config: Config,
        batch: Batch,
        collate_fn: Callable[[Any], Any] | None,
    ) -> None:
        super().__init__()
        self.module = module
        self.optimizer = self.basic_optimizer = optimizer
        self.lr_scheduler = lr_scheduler
        self.training_dataloader = None
        self.collate_fn = collate_fn
        self.config = config.tree
        state = state_of(module)
        self.device = state.backend.device
        self.global_rank, self.local_rank = state.comm.rank, _local_rank_in(state.comm)
        self.world_size = self.dp_world_size = state.comm.world_size
        self.global_steps = self.global_samples = self.micro_steps = self.skipped_steps = 0
        self._settings = config
        self._micro_batch_size = batch.micro_batch_size
        self._window = Window(batch.accumulation_steps)
        self._passes = 0
        self._step_applied = False
        self._managed = config.get("managed_gradient_accumulation", True)
        self._boundary: bool | None = None
        self._destroyed = False
        self.tput_timer = ThroughputTimer(batch.train_batch_size)
        saving.scheduler_state(lr_scheduler)  # Its warning must not wait for the first save.
        for owner in (self, module, *([optimizer] if optimizer else [])):
            vars(owner)["zero_grad"] = self._window.guard(state.zero_model_grad)
        if optimizer is not None:
            self._publish_scale(optimizer)
            carry = self._window.carry
            optimizer.register_step_pre_hook(lambda *_: carry.give_back(state, everything=True))
            if not self._managed:
                optimizer.accumulation_steps = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("__") or not hasattr(super().__getattr__("module"), name):
                raise AttributeError(
                    f"neither Shardwire's engine nor its module has {name!r}"
                ) from None
            return getattr(self.module, name)

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        """Calls the module with `inputs` and `keywords`, under the config's autocast."""
        if self.module.training and torch.is_grad_enabled() and not torch.compiler.is_compiling():
            self.tput_timer.start()
        if self.fp16_enabled() and self._settings.get("fp16.auto_cast"):
            inputs = tree_map_only(torch.Tensor, _to_half, inputs)
        dtype = self._settings.autocast_dtype
        with torch.autocast(self.device.type, getattr(torch, dtype)) if dtype else _NOTHING:
            output = self.module(*inputs, **keywords)
        if torch.is_grad_enabled():
            self._notice_direct_backward(output)
        return output

    def _notice_direct_backward(self, output: Any) -> None:
        """Hooks on every parameter cost time, so only loops that skip backward() get them."""
        window, module = self._window, self.module

        def reached(_gradients: Any) -> None:
            if window.divisor != 1:
                window.divide_direct_gradients(module)

        leaves = tree_leaves(output)
        nodes = [leaf.grad_fn for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.grad_fn]
        for node in nodes:
            node.register_prehook(reached)
        if not nodes and window.steps > 1:
            window.divide_direct_gradients(module)

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """`loss` times the loss scale, for fp16 loops that call its backward() themselves."""
        return self._trained().scale(loss)

    def backward(
        self, loss: torch.Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> torch.Tensor:
        """Adds the gradients of a micro-batch, and returns the loss as it was divided.

        Args:
            loss: The micro-batch's loss.
            retain_graph: As in PyTorch.
            scale_wrt_gas: Whether to divide the loss by `gradient_accumulation_steps` first.
        """
        if scale_wrt_gas and self._window.steps > 1:
            loss = loss / self._window.steps
        scaled = self.scale(loss)
        with self._window.backward(divided=scale_wrt_gas):
            torch.autograd.backward(scaled, retain_graph=retain_graph)
        self._passes += 1
        if self._window.carry:
            self._window.carry.give_back(self._trained()._state)
        return loss

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. At the boundary it updates the weights and moves the scheduler.

        `lr_kwargs` go to the scheduler's step(). Collective.
        """
        optimizer = self._trained()
        self._step_applied = False
        boundary = not self._managed or self.is_gradient_accumulation_boundary()
        if boundary:
            self._update(optimizer, lr_kwargs or {})
        self._window.partly_filled = not boundary
        self.micro_steps += 1
        self.tput_timer.batch_size = self.train_batch_size()
        self.tput_timer.stop(global_step=boundary)
        if boundary:
            poll_saves(self.module)

    def _update(self, optimizer: ShardedOptimizer, lr_kwargs: dict[str, Any]) -> None:
        optimizer.step()
        optimizer._state.zero_model_grad()  # As in DeepSpeed, every p.grad is None now.
        self._publish_scale(optimizer)
        self._step_applied = not optimizer.step_skipped
        self.skipped_steps += optimizer.step_skipped
        if self._step_applied and self.lr_scheduler is not None:
            counts_samples = not lr_kwargs and _needs_a_count(self.lr_scheduler)
            self.lr_scheduler.step(*[self.train_batch_size()] * counts_samples, **lr_kwargs)
        self.global_steps += 1
        passes = self._window.steps if self._managed else self._passes
        self.global_samples += passes * self._micro_batch_size * self.world_size
        self._passes = 0
        every = self.steps_per_print()
        if every and self.global_rank == 0 and self.global_steps % every == 0:
            progress = (self.global_steps, self.skipped_steps, self.get_lr())
            logger.info("step %d (%d skipped), rates %s", *progress)

    def _publish_scale(self, optimizer: ShardedOptimizer) -> None:
        """The attributes that loops read from DeepSpeed's optimizer."""
        scale = optimizer._state.library.loss_scale
        vars(optimizer).update(overflow=optimizer.step_skipped, cur_scale=scale)

    def _trained(self) -> ShardedOptimizer:
        if self._destroyed:
            raise Error("this engine was destroyed, so it can't train")
        if self.optimizer is None:
            raise Error('training needs initialize(optimizer=...), or an "optimizer" in the config')
        return self.optimizer

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        """A context whose backward passes add up whole gradients locally, at any stage."""
        return self._trained().no_sync()

    def empty_partition_cache(self) -> None:
        """Gives back the memory that is kept for later gathers, and PyTorch's cache."""
        state = state_of(self.module)
        state.passes.recover()
        state.gatherer.give_back()
        state.backend.wait()
        state.memory.drop_spares()
        return_freed_memory(self.device)

    def destroy(self) -> None:
        """Ends training and a background save. The module can still be run and saved."""
        if not self._destroyed and not state_of(self.module).comm.closed:
            self.empty_partition_cache()
        self._destroyed, self.training_dataloader = True, None
        self._window.carry.clear()
        _saving.finish(_saving.of(state_of(self.module).library), closing=True)

    def is_gradient_accumulation_boundary(self) -> bool:
        """Whether the next step() updates the weights."""
        if self._boundary is not None:
            return self._boundary
        return bool(self._managed and (self.micro_steps + 1) % self._window.steps == 0)

    def set_gradient_accumulation_boundary(self, is_boundary: bool) -> None:
        """From now on, `is_boundary` decides whether step() updates the weights."""
        self._boundary = is_boundary
        self._trained().accumulation_steps = self._passes + 1 if is_boundary else None

    def was_step_applied(self) -> bool:
        """Whether the last step() changed the weights."""
        return self._step_applied

    def get_global_grad_norm(self) -> float | None:
        """The norm of the last update's whole gradient, before clipping."""
        return self._trained().grad_norm

    def get_lr(self) -> list[float]:
        """Each parameter group's learning rate."""
        return [group["lr"] for group in self.optimizer.param_groups] if self.optimizer else []

    def get_mom(self) -> list[Any]:
        """Each parameter group's betas, or else its momentum."""
        return [group.get("betas", group.get("momentum")) for group in self._trained().param_groups]

    def train_batch_size(self) -> int:
        """The samples in one update, over all ranks."""
        return self._micro_batch_size * self._window.steps * self.world_size

    def train_micro_batch_size_per_gpu(self) -> int:
        """The samples in one rank's micro-batch."""
        return self._micro_batch_size

    def gradient_accumulation_steps(self) -> int:
        """The micro-batches in one update."""
        return self._window.steps

    def get_batch_info(self) -> tuple[int, int, int]:
        """The batch size, the micro-batch size and the accumulation steps."""
        return self.train_batch_size(), self._micro_batch_size, self._window.steps

    def set_train_batch_size(self, train_batch_size: int) -> None:
        """Changes the accumulation steps, so that an update has `train_batch_size` samples."""
        steps, rest = divmod(train_batch_size, self._micro_batch_size * self.world_size)
        if rest or steps < 1:
            raise ArgumentError(
                f"train_batch_size {train_batch_size} is not a multiple of the micro-batch size "
                f"{self._micro_batch_size} x {self.world_size} ranks"
            )
        self._window.steps = self._trained().accumulation_steps = steps

    def set_train_micro_batch_size(self, micro_batch_size: int) -> None:
        """Notes a new `micro_batch_size`. The accumulation steps and existing loaders stay."""
        self._micro_batch_size = micro_batch_size

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[Any], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Loader:
        """A loader of this rank's micro-batches, in DeepSpeed's order.

        Args:
            dataset: One with a length, and not an IterableDataset.
            batch_size: None is the micro-batch size.
            route: "train" shuffles, and any other does not.
            pin_memory: Whether batches are pinned, when training on a GPU.
            data_sampler: Replaces the DistributedSampler.
            collate_fn: None is that of initialize().
            num_local_io_workers: The loader's worker processes. None is 2.
        """
        if isinstance(dataset, IterableDataset):
            raise ArgumentError("an IterableDataset can't be divided among ranks; make its loader")
        if data_sampler is None:
            shuffle = route == "train"
            data_sampler = DistributedSampler(dataset, self.world_size, self.global_rank, shuffle)
        return Loader(
            dataset,
            batch_size or self._micro_batch_size,
            sampler=data_sampler,
            num_workers=2 if num_local_io_workers is None else num_local_io_workers,
            collate_fn=collate_fn or self.collate_fn,
            pin_memory=pin_memory and self.device.type == "cuda",
            drop_last=self._settings.get("dataloader_drop_last", False),
        )

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: dict[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        wait: bool = True,
    ) -> bool:
        """Writes a checkpoint in Shardwire's format, and returns True. Collective.

        Args:
            save_dir: A folder that every rank can reach.
            tag: The name of the checkpoint's subfolder. None is "global_step" and the count.
            client_state: This rank's own data, like the `extra` of shardwire.torch.save().
            save_latest: Whether to write the tag to the file `latest` in `save_dir`.
            exclude_frozen_parameters: Leaves out the parameters that are not trained.
            wait: With False, it writes in the background, and `latest` changes in a later step.
        """
        self._window.carry.take(state_of(self.module))
        if self._window.carry:
            warnings.warn(
                "save_checkpoint() comes between the micro-batches of an update. This job keeps"
                " their gradients, but one that resumes from the checkpoint lacks them",
                stacklevel=2,
            )
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        options = {"frozen": not exclude_frozen_parameters, "latest": save_latest, "wait": wait}
        saving.save(self, save_dir, name, client_state or {}, **options)
        return True

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: None = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Restores a checkpoint, whatever layout saved it. Collective.

        It returns the path and the client state, or two Nones if it has no tag to load.

        Args:
            load_dir: The `save_dir` of save_checkpoint().
            tag: Which checkpoint. None reads it from the file `latest`.
            load_module_strict: With False, it passes over the tensors that only one side has.
            load_optimizer_states: Whether to restore the optimizer.
            load_lr_scheduler_states: Whether to restore the scheduler.
            load_module_only: Restores neither of those, nor the counts of steps.
            custom_load_fn: Must be None.
        """
        if custom_load_fn is not None:
            raise NotImplementedError(
                "custom_load_fn: a checkpoint loads by names. Write a state dict with `shardwire"
                " export`, and give that and the function to load_module_state_dict()"
            )
        name = saving.read_latest(self.module, load_dir) if tag is None else str(tag)
        if name is None:
            logger.warning(
                "%s names no checkpoint, so none is loaded", os.path.join(load_dir, "latest")
            )
            return None, None
        path = os.path.join(load_dir, name)
        client_state = saving.load(
            self,
            path,
            strict=load_module_strict,
            progress=not load_module_only,
            optimizer=load_optimizer_states and not load_module_only,
            scheduler=load_lr_scheduler_states and not load_module_only,
        )
        if self.optimizer is not None and not load_module_only:
            self._window.partly_filled, self._passes = False, 0
            self.optimizer.zero_grad()
            self.micro_steps = self.global_steps * self._window.steps
            self._publish_scale(self.optimizer)
        return path, client_state


_NOTHING = contextlib.nullcontext()


def _needs_a_count(scheduler: Any) -> bool:
    """Whether its step takes a number of samples, as Megatron's does, and not a loss."""
    if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
        return False
    parameters = inspect.signature(scheduler.step).parameters.values()
    return any(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


def _to_half(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.half() if tensor.is_floating_point() else tensor
