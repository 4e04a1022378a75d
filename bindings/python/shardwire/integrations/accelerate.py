"""Accelerate's Accelerator, which shards the models that it prepares."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

import accelerate
import torch
from accelerate.optimizer import AcceleratedOptimizer
from torch import nn

from .. import torch as swt
from ..torch._checkpoint import finish_saves
from ..torch._state import State, by_state
from ..torch._transfer import Broadcaster
from ..torch.deepspeed._optimizers import parts_of
from . import _accelerate_folders as folders
from ._hooks import require_hooks
from ._saves import CHECKPOINT, save_beside_others, when_whole

__all__ = ["Accelerator"]

require_hooks(
    "accelerate",
    accelerate.Accelerator,
    *("prepare_model", "prepare_optimizer", "no_sync", "unscale_gradients", "get_state_dict"),
    *("register_save_state_pre_hook", "register_load_state_pre_hook"),
)
require_hooks("accelerate", AcceleratedOptimizer, "step_was_skipped")

# The stock class writes it, and this one removes it. So the weights beside it are not Shardwire's.
_STOCK_STATE = "optimizer.bin"
# The settings that fit only the model they were written for, and not its teacher or reward model.
_PARTICULAR = ("weights", "init", "units", "elementwise")


def _settings_for(model: nn.Module, settings: Mapping[str, Any], is_main: bool) -> dict[str, Any]:
    left_out: Sequence[str] = () if is_main else _PARTICULAR
    if is_main and by_state(model.parameters()):
        left_out = ("weights", "init")  # It has trained or loaded since.
    return {key: value for key, value in settings.items() if key not in left_out}


def _parts(optimizer: torch.optim.Optimizer) -> list[Any]:
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return list(parts_of(optimizer))


def _parameters(optimizer: torch.optim.Optimizer) -> set[torch.Tensor]:
    return {parameter for group in optimizer.param_groups for parameter in group["params"]}


def _has_loss_scale(optimizer: swt.ShardedOptimizer) -> bool:
    """A dynamic scale may be 1 for now."""
    trained = {parameter.dtype for parameter in _parameters(optimizer) if parameter.requires_grad}
    return torch.float16 in trained or optimizer._state.library.loss_scale != 1


def _as_one(models: Sequence[nn.Module]) -> nn.Module:
    if len(models) == 1:
        return models[0]
    whole = nn.Module()  # A ModuleList would make a unit of each model.
    for index, model in enumerate(models):
        whole.add_module(str(index), model)
    return whole


def _load(folder: Path, model: nn.Module, optimizers: Any) -> None:
    if folder.with_name(_STOCK_STATE).exists():
        raise ValueError(
            f"{folder.parent} has the optimizer state of another engine ({_STOCK_STATE}), which"
            " Shardwire can't resume. To go on from its weights alone, use load_weights()"
        )
    swt.load(folder, model, optimizers)


class _Optimizer(AcceleratedOptimizer):  # type: ignore[misc]
    @property
    def step_was_skipped(self) -> bool:
        return bool(super().step_was_skipped or self.optimizer.step_skipped)


class Accelerator(accelerate.Accelerator):  # type: ignore[misc]
    """Accelerate's Accelerator, which shards models where that would wrap them in DDP.

    Its other arguments, and the methods that are not listed here, are Accelerate's.

    Args:
        shard: Keywords of shardwire.torch.shard(), such as `{"stage": 3}`. `weights`, `init`,
            `units` and `elementwise` are for the first model that is prepared.
    """

    _models: list[nn.Module]
    _optimizers: list[Any]

    def __init__(self, *args: Any, shard: Mapping[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._start(partial(self._choose_settings, dict(shard or {})))

    def _choose_settings(self, settings: dict[str, Any], model: nn.Module) -> dict[str, Any]:
        """The main model is the first."""
        own = set(model.parameters())
        is_main = not self._wholes or not own.isdisjoint(self._wholes[0].parameters())
        settings = _settings_for(model, settings, is_main)
        if settings.get("weights") is not None and not any(p.is_meta for p in own):
            raise ValueError(
                "weights is for the first model that is prepared, which must be on the meta device"
            )
        return settings

    def _start(self, settings: Callable[[nn.Module], dict[str, Any]]) -> None:
        """All that makes a stock Accelerator one of these. `settings` gives those for a model."""
        if (kind := self.distributed_type.value) in ("DEEPSPEED", "FSDP", "MEGATRON_LM", "XLA"):
            raise ValueError(
                f"Shardwire takes the place of {kind}, so leave that out of the launch"
            )
        parallel = getattr(self, "parallelism_config", None)
        if parallel is not None and parallel.total_size != parallel.dp_replicate_size:
            raise NotImplementedError("parallelism_config: Shardwire lacks model parallelism")
        if self.mixed_precision == "fp8":
            raise NotImplementedError('mixed_precision="fp8": Shardwire trains in 16 or 32 bits')
        self._settings = settings
        self._wholes: list[nn.Module] = []  # A sharded model is only referred to weakly.

    def prepare(self, *args: Any, device_placement: Any = None) -> Any:
        """Shards the models and optimizers among `args`, and prepares the rest. Collective.

        Give all the optimizers of a model in one call, with that model or after it.
        """
        models = [each for each in args if isinstance(each, nn.Module)]
        self._shard(models, [each for each in args if isinstance(each, torch.optim.Optimizer)])
        return super().prepare(*args, device_placement=device_placement)

    def prepare_model(
        self, model: nn.Module, device_placement: Any = None, evaluation_mode: bool = False
    ) -> Any:
        """Shards `model` with no optimizer, unless it is sharded already. Collective."""
        self._shard([model], [])
        # Evaluation mode adds autocast and compiling, and leaves DistributedDataParallel out.
        place = next(model.parameters(), None) is None and device_placement
        return super().prepare_model(model, device_placement=place, evaluation_mode=True)

    def prepare_optimizer(self, optimizer: Any, device_placement: Any = None) -> Any:
        """Shards `optimizer` together with its prepared model, unless that is done. Collective."""
        self._shard([], [optimizer])
        parts = [part for each in (*self._optimizers, optimizer) for part in _parts(each)]
        if any(map(_has_loss_scale, parts)):
            if len({part._state for part in parts}) > 1:  # One would get the other's scale.
                raise NotImplementedError(
                    "models in float16 need one loss scale. Put them into one module, and prepare"
                    " that with all the optimizers"
                )
            self.scaler = None  # The library scales the loss.
        if not isinstance(optimizer, _Optimizer):
            optimizer = _Optimizer(optimizer, device_placement=False, scaler=self.scaler)
        if optimizer not in self._optimizers:
            self._optimizers.append(optimizer)
        return optimizer

    def _shard(self, models: Sequence[nn.Module], optimizers: Sequence[Any]) -> None:
        """Shards what is not yet. Models that share an optimizer are sharded as one."""
        parts = [part for optimizer in optimizers for part in _parts(optimizer)]
        new = [part for part in parts if not isinstance(part, swt.ShardedOptimizer)]
        known = list(dict.fromkeys([*self._models, *models]))
        teams = {model: [model] for model in known}
        for optimizer in new:
            own = _parameters(optimizer)
            joined = {each for m in known if own & set(m.parameters()) for each in teams[m]}
            if not joined:
                raise ValueError("prepare an optimizer together with its model, or after it")
            teams |= {model: [each for each in known if each in joined] for model in joined}
        for model, team in teams.items():
            if model is not team[0]:
                continue
            own = {parameter for each in team for parameter in each.parameters()}
            theirs = [optimizer for optimizer in new if own & _parameters(optimizer)]
            if theirs or (model in models and own and not by_state(own)):
                self._shard_as_one(_as_one(team), theirs)
            for state in by_state(own):  # Also one that the caller has sharded.
                self._check_ranks(state.comm.world_size)

    def _check_ranks(self, ranks: int) -> None:
        if ranks != self.num_processes:
            raise ValueError(
                f"Accelerate knows of {self.num_processes} of the {ranks} ranks, so it would not"
                " divide the data among them. On CPUs, give Accelerator cpu=True, or the training"
                " arguments use_cpu=True"
            )

    def _shard_as_one(self, model: nn.Module, optimizers: list[Any]) -> None:
        former = by_state(model.parameters())
        kept = [each for each in self._optimizers if _parts(each)[0]._state not in former]
        taken = set().union(*map(_parameters, optimizers))
        if any(each not in kept and not taken & _parameters(each) for each in self._optimizers):
            raise ValueError("prepare all the optimizers of a model in one call")
        settings = self._settings(model)
        swt.shard(model, optimizers, **({"device": self.device} | settings))
        self._optimizers[:] = kept
        self._wholes.append(model)

    def free_memory(self, *objects: Any) -> Any:
        """Drops the references to all that was prepared, as Accelerate's does."""
        self._wholes = []
        return super().free_memory(*objects)

    def backward(self, loss: torch.Tensor, **kwargs: Any) -> None:
        """As Accelerate's. It also applies the loss scale of weights in float16."""
        for state, (optimizer, *_) in self._optimizers_by_state().items():
            loss = optimizer.scale(loss)
            if self.sync_gradients:  # Stage 1 then reduces during this pass, and not after it.
                optimizer.accumulation_steps = state.library.phase.backward_passes + 1
            else:
                optimizer.accumulation_steps = None
        super().backward(loss, **kwargs)

    def no_sync(self, model: nn.Module) -> contextlib.AbstractContextManager[None]:
        """Does nothing. Stage 1 waits for the last pass anyway, and the others save memory."""
        return contextlib.nullcontext()

    def unscale_gradients(self, optimizer: Any = None) -> None:
        """Divides out the scale of fp16 mixed precision. Weights in float16 need no such call."""
        if self.scaler is not None:  # The library's own scale never shows in a gradient.
            super().unscale_gradients(optimizer)

    def clip_grad_norm_(self, parameters: Any, max_norm: float, norm_type: float = 2) -> Any:
        """Clips the whole gradient of `parameters` to `max_norm`, and gives the norm."""
        self.unscale_gradients()
        return nn.utils.clip_grad_norm_(parameters, max_norm, norm_type)

    def wait_for_everyone(self) -> None:
        """A barrier, which also takes part in the passes of ranks that have more to evaluate."""
        for state in self._models_by_state():
            state.join()
        super().wait_for_everyone()

    def join_uneven_inputs(self, joinables: Any, even_batches: bool | None = None) -> NoReturn:
        """Always raises. A rank with no batch takes the step, and leaves out its backward pass."""
        raise NotImplementedError(
            "join_uneven_inputs is for DistributedDataParallel. Here every rank takes every step,"
            " and one that has no batch only leaves out its backward pass"
        )

    def get_state_dict(self, model: nn.Module, unwrap: bool = True) -> Any:
        """The whole state dict of `model`. At stage 3 it is collective, and only rank 0 gets it.

        The other ranks then get an empty dict.
        """
        if all(unit.resident for state in by_state(model.parameters()) for unit in state.units):
            return super().get_state_dict(model, unwrap)
        plain = self.unwrap_model(model, keep_torch_compile=False) if unwrap else model
        return swt.full_state_dict(plain, rank0_only=True)

    def save_state(self, *args: Any, wait: bool = True, **kwargs: Any) -> Any:
        """As Accelerate's, with models and optimizers in Shardwire's format. Collective.

        With `wait=False`, those are written in the background.
        """
        self._finish_saves()
        project, savings = self.project_configuration, []
        limit, rotates = project.total_limit, False

        def save(*arguments: Any) -> None:
            savings.append(save_beside_others(*arguments, wait=wait))

        if self._manages_folders():
            following = self._ask_of_folders(folders.remove_unfinished)
            if rotates := limit is not None:  # The newest needs the highest number, and a free one.
                project.iteration, project.total_limit = max(project.iteration, following), None
        try:
            with self._instead(save, self.register_save_state_pre_hook):
                folder = super().save_state(*args, **kwargs)
        finally:
            project.total_limit = limit
        if rotates:
            self.wait_for_everyone()  # Each rank writes files of its own.
        if self.is_main_process:
            Path(folder, _STOCK_STATE).unlink(missing_ok=True)
            if rotates:
                when_whole(savings, partial(folders.rotate, Path(folder).absolute(), limit))
        self.wait_for_everyone()
        return folder

    def _manages_folders(self) -> bool:
        return bool(
            self.project_configuration.automatic_checkpoint_naming and self._models_by_state()
        )

    def _ask_of_folders(self, ask: Callable[[Path], Any]) -> Any:
        """Collective. Every rank gets rank 0's answer."""
        state = next(iter(self._models_by_state()))
        state.meet_to_save()
        parent = Path(self.project_dir, "checkpoints")
        return Broadcaster(state.backend).decision(partial(ask, parent))

    def end_training(self) -> None:
        """Waits for background saves, and then ends as Accelerate's does."""
        self._finish_saves()
        super().end_training()

    def _finish_saves(self) -> None:
        for model, *_ in self._models_by_state().values():
            finish_saves(model)

    def load_state(self, input_dir: Any = None, *args: Any, **kwargs: Any) -> None:
        """Restores what save_state() wrote to `input_dir`, on any number of ranks. Collective.

        With `automatic_checkpoint_naming`, None stands for the newest checkpoint that is whole.
        """
        self._finish_saves()
        if input_dir is None and self._manages_folders():
            input_dir = self._ask_of_folders(folders.last_whole)
        with self._instead(_load, self.register_load_state_pre_hook):
            super().load_state(input_dir, *args, **kwargs)

    @contextlib.contextmanager
    def _instead(
        self, transfer: Callable[..., Any], register: Callable[..., Any]
    ) -> Iterator[None]:
        """Hides models and optimizers from the base, and takes them on once it names the folder."""
        teams, optimizers = self._models_by_state(), self._optimizers_by_state()

        def hook(*arguments: Any) -> None:
            for index, (state, team) in enumerate(teams.items()):
                folder = Path(arguments[-1], f"{CHECKPOINT}_{index}" if index else CHECKPOINT)
                transfer(folder, _as_one(team), optimizers.get(state))

        hidden = self._models, self._optimizers
        self._models = [model for model in self._models if not by_state(model.parameters())]
        self._optimizers = []
        try:
            with register(hook):
                yield
        finally:
            self._models, self._optimizers = hidden

    def _models_by_state(self) -> dict[State, list[nn.Module]]:
        found: dict[State, list[nn.Module]] = {}
        for model in self._models:
            for state in by_state(model.parameters()):
                found.setdefault(state, []).append(model)
        return found

    def _optimizers_by_state(self) -> dict[State, list[swt.ShardedOptimizer]]:
        found: dict[State, list[swt.ShardedOptimizer]] = {}
        for optimizer in self._optimizers:
            for part in _parts(optimizer):
                found.setdefault(part._state, []).append(part)
        return found
