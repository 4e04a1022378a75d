"""initialize(): from a DeepSpeed config to a sharded model and its engine."""

from __future__ import annotations

import argparse
import math
import sys
import warnings
from collections.abc import Callable, Sized
from typing import Any

from torch import nn

from ...dsconfig import Batch, Config, ConfigError, ConfigWarning, auto, read_config
from .._connect import connect
from .._refusals import SLICES_ADVICE
from .._shard import shard
from .._state import state_of
from . import _optimizers
from ._prepare import prepare
from .comm import init_distributed, local_device
from .engine import DeepSpeedEngine
from .runtime import lr_schedules


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    """Adds `--deepspeed` and `--deepspeed_config` to `parser`, and returns it."""
    group = parser.add_argument_group("DeepSpeed")
    group.add_argument("--deepspeed", "--deepscale", action="store_true", help="has no effect")
    group.add_argument("--deepspeed_config", "--deepscale_config", help="the ds_config.json")
    return parser


def initialize(
    args: Any = None,
    model: nn.Module | None = None,
    optimizer: Any = None,
    model_parameters: Any = None,
    training_data: Any = None,
    lr_scheduler: Any = None,
    distributed_port: int = 29500,
    mpu: Any = None,
    dist_init_required: bool | None = None,
    collate_fn: Callable[[Any], Any] | None = None,
    config: Any = None,
    mesh_param: Any = None,
    config_params: Any = None,
    **shard_options: Any,
) -> tuple[DeepSpeedEngine, Any, Any, Any]:
    """Shards a model as a DeepSpeed config says. Collective.

    It returns the engine, the optimizer, the data loader and the scheduler. Each of the last three
    is None if nothing asks for one.

    Args:
        args: The program's parsed arguments. They may name the config, as `deepspeed_config`, and
            give its "auto" values.
        model: The module to shard.
        optimizer: Replaces the config's: an optimizer, a list of them, or a function that makes one
            from the parameters.
        model_parameters: The parameters or groups to make the optimizer from. None is all.
        training_data: A dataset, for which it makes this rank's loader.
        lr_scheduler: Replaces the config's: a scheduler, or a function that makes one from the
            optimizer.
        distributed_port: Has no effect.
        mpu: Must be None.
        dist_init_required: With False, it makes no process group.
        collate_fn: For the data loader.
        config: The config, as a path or a dict.
        mesh_param: Must be None.
        config_params: An older name of `config`.
        shard_options: Keywords of shard(), such as `units` and `weights`. They override the config.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if isinstance(lr_scheduler, (list, tuple)):
        raise TypeError(
            "lr_scheduler must be one scheduler, or a function that makes one for the optimizer"
        )
    if mpu is not None or mesh_param is not None:
        raise NotImplementedError(f"mpu, mesh_param: {SLICES_ADVICE}")
    settings = read_config(_config_source(args, config, config_params), args)
    optimizer = make_optimizer(settings, model, optimizer, model_parameters)

    comm = shard_options.pop("comm", None)
    if comm is None:
        init_distributed(dist_init_required=dist_init_required)
        device = shard_options.pop("device", None) or local_device()
        comm = connect(device, shard_options.pop("timeout", None))
    batch = settings.batch(comm.world_size)
    if lr_scheduler is None:
        length = auto.total_steps(args, _steps_per_epoch(settings, batch, training_data))
        scheduler = make_scheduler(settings, optimizer, args, length)
    else:
        scheduler = lr_scheduler(optimizer) if callable(lr_scheduler) else lr_scheduler
    options = prepare(model, settings, shard_options.get("units"))
    options["accumulation_steps"] = batch.accumulation_steps
    options |= shard_options
    shard(model, _optimizers.parts_of(optimizer), comm=comm, **options)
    if options["stage"] == 3:
        _mark_as_partitioned(model)

    engine = DeepSpeedEngine(model, optimizer, scheduler, settings, batch, collate_fn)
    if hasattr(args, "local_rank") and args.local_rank != engine.local_rank:
        args.local_rank = engine.local_rank  # torchrun doesn't pass --local_rank.
    if training_data is not None:
        engine.training_dataloader = engine.deepspeed_io(training_data)
    return engine, optimizer, engine.training_dataloader, scheduler


def _mark_as_partitioned(model: nn.Module) -> None:
    """Scripts gather only the parameters that have these attributes."""
    for member in state_of(model).members:
        marks = {"ds_id": member.tensor, "ds_numel": member.shape.numel(), "ds_shape": member.shape}
        vars(member.parameter).update(marks)


def _config_source(args: Any, config: Any, config_params: Any) -> Any:
    from_args = getattr(args, "deepspeed_config", None) or getattr(args, "deepscale_config", None)
    given = config_params if config is None else config
    if given is None and from_args is None:
        raise ConfigError("initialize() needs config=, or args.deepspeed_config")
    if given is not None and from_args is not None and given != from_args:
        raise ConfigError("initialize() got both config= and args.deepspeed_config; give one")
    return from_args if given is None else given


def make_optimizer(config: Config, model: nn.Module, given: Any, parameters: Any) -> Any:
    parameters = list(model.parameters() if parameters is None else parameters)
    if given is not None:
        made = given(parameters) if callable(given) else given
        return _optimizers.Combined(list(made)) if isinstance(made, list | tuple) else made
    if config.optimizer is None:
        return None
    try:
        return _optimizers.make(config.optimizer, model, parameters)
    except ValueError as error:
        raise ConfigError(f"{config.origin}: optimizer.params: {error}") from None


def _steps_per_epoch(config: Config, batch: Batch, data: Any) -> float | None:
    """Not a whole number, since accumulation runs on from one epoch into the next."""
    if not isinstance(data, Sized):
        return None
    ranks = batch.train_batch_size // batch.micro_batch_size // batch.accumulation_steps
    rounded = math.floor if config.get("dataloader_drop_last") else math.ceil
    return rounded(math.ceil(len(data) / ranks) / batch.micro_batch_size) / batch.accumulation_steps


def make_scheduler(config: Config, optimizer: Any, args: Any, length: int | None) -> Any:
    """`length` is the run's number of updates, if `args` tell it."""
    if config.scheduler is None or optimizer is None:
        return None
    name, params = config.scheduler
    length = params.get("total_num_steps", length)
    try:
        open_warmup = "scheduler.params.warmup_num_steps" in config.settings.auto
        if open_warmup and (warmup := auto.warmup_steps(args, length)) is not None:
            params["warmup_num_steps"] = warmup
        if name != "WarmupLR":
            params["total_num_steps"] = length or sys.maxsize
        scheduler = getattr(lr_schedules, name)(optimizer, **params)
    except ValueError as error:
        raise ConfigError(f"{config.origin}: scheduler.params: {error}") from None
    if name != "WarmupLR" and not length:
        warnings.warn(
            f'{config.origin}: scheduler.params.total_num_steps is "auto" and nothing tells the '
            "run's length, so the rate stays at its peak after the warm-up. Write a number there, "
            "or give args.max_steps, or args.num_train_epochs and training_data",
            ConfigWarning,
            stacklevel=3,
        )
    return scheduler
