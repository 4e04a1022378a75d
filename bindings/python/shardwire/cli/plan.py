"""`shardwire plan`: what a DeepSpeed config needs of each rank, and which settings fit."""

from __future__ import annotations

import argparse
import dataclasses
import json
import math
import os
import re
import warnings
from collections.abc import Callable
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from .._plan import OptimizerConfig, _plan_memory
from .._weight_files import HUB_NAME
from ..dsconfig import Config, ConfigError, ConfigWarning, read_config, values
from ..errors import ArgumentError
from ..model import Model
from . import shapes
from .activations import SEQUENCE, Load
from .plan_text import as_text

if TYPE_CHECKING:
    from .modules import Built

_PARAMETER_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_STAGES = (1, 2, 3)
_STAGE_3 = {"zero_optimization": {"stage": 3}}
# The optimizers that the library's kernels don't run.
_RULES = {
    "adagrad": shapes.Rule(1),
    "lion": shapes.Rule(1),
    "adam_uncorrected": shapes.Rule(2),
    "amsgrad": shapes.Rule(3),
    "lamb": shapes.Rule(2, whole=True),
    "muon": shapes.Rule(1, whole=True, only_muon_tensors=True),
}


class _PyTorchMemory:
    """shard() gathers into PyTorch's memory, which needs no pool. A plan never calls this."""

    def acquire(self, _buffer: int, _nbytes: int, /) -> int:
        return 0

    def release(self, _buffer: int, _address: int, /) -> None:
        pass


def _quantity(
    units: dict[str, int], limit: int, example: str, least: int = 1
) -> Callable[[str], int]:
    def read(text: str) -> int:
        match = re.fullmatch(r"([\d_.]+(?:e\+?\d+)?) *([a-z]*)", text.strip().lower())
        try:
            value = float(match[1]) * units[match[2]] if match else -1
        except (KeyError, ValueError):
            value = -1
        if not least <= value <= limit or (len(units) == 1 and value % 1):
            expected = f"a number such as {example}, from {least} to {limit:,}"
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return round(value)

    return read


def _dtype(text: str) -> str:
    try:
        return str(values.dtype(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_plan_command(subparsers: Any) -> None:
    summary = "print the memory and traffic of each rank for a model and its settings"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    parser.add_argument(
        "config", nargs="?", metavar="CONFIG", help="a ds_config.json (default: stage 3)"
    )
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument(
        "--params",
        type=_quantity(_PARAMETER_UNITS, 1 << 47, "7e9 or 7B"),
        metavar="N",
        help="a transformer of this many parameters, such as 7e9 or 7B",
    )
    size.add_argument(
        "--model", help="a Transformers config.json, its folder or hub name, or safetensors weights"
    )
    count = _quantity({"": 1}, 1 << 16, "8")
    parser.add_argument("--ranks", type=count, default=1, metavar="W", help="default: 1")
    parser.add_argument(
        "--shard-size", type=count, metavar="S", help="ranks in a group (default: the config's)"
    )
    parser.add_argument(
        "--layers", type=count, metavar="L", help="with --params (default: typical of that size)"
    )
    parser.add_argument(
        "--dtype", type=_dtype, metavar="TYPE", help="the model's, if the config names none"
    )
    parser.add_argument(
        "--device-memory",
        type=_quantity(_BYTE_UNITS, 1 << 56, "80G"),
        metavar="SIZE",
        help="also find the settings that fit, such as 80G (G and GiB are 2^30, GB is 10^9)",
    )
    parser.add_argument(
        "--host-memory",
        type=_quantity(_BYTE_UNITS, 1 << 56, "64G"),
        metavar="SIZE",
        help="what each rank may offload to memory; those settings put the rest on disk",
    )
    parser.add_argument("--lora-rank", type=count, metavar="R", help="train only LoRA adapters")
    parser.add_argument(
        "--lora-targets",
        type=lambda text: text.replace(",", " ").split(),
        metavar="NAMES",
        help="such as q_proj,v_proj or all-linear (default: PEFT's for the model)",
    )
    room = parser.add_argument_group("activations")
    room.add_argument("--batch-size", type=count, metavar="B", help="default: the micro-batch")
    room.add_argument(
        "--sequence-length",
        type=_quantity({"": 1}, 1 << 24, "4096"),
        metavar="T",
        help=f"default: {SEQUENCE}, or the model's limit if that is lower",
    )
    room.add_argument("--checkpointing", action="store_true", help="each layer is recomputed")
    room.add_argument(
        "--activations",
        type=_quantity(_BYTE_UNITS, 1 << 56, "20G", least=0),
        metavar="SIZE",
        help="leave exactly this much of --device-memory free, instead of an estimate",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    if args.lora_targets and not args.lora_rank:
        raise ArgumentError("--lora-targets needs --lora-rank")
    if args.host_memory and not args.device_memory:
        raise ArgumentError("--host-memory needs --device-memory")
    config = read_config(_STAGE_3 if args.config is None else args.config)
    if args.shard_size:
        config.settings.values["zero_optimization.mics_shard_size"] = args.shard_size
    model: shapes.Shapes | Built | None = None if args.model is None else _built(args)
    if model is None and args.lora_rank:
        raise ArgumentError("--lora-rank needs --model with a config.json or a hub name")
    if args.model is None:
        model = shapes.transformer(args.params, args.layers)
    elif model is None:
        model = shapes.read_weights(Path(args.model))
    load = Load(args.batch_size, args.sequence_length, args.checkpointing, args.activations)
    report = make_report(
        config, model, args.ranks, args.dtype, args.device_memory, load, args.host_memory
    )
    print(json.dumps(report, indent=2) if args.json else as_text(report))
    return 0


def make_report(
    config: Config,
    model: shapes.Shapes | Built,
    ranks: int,
    dtype: str | None,
    device_memory: int | None,
    load: Load | None = None,
    host_memory: int | None = None,
) -> dict[str, Any]:
    left_open = bool({"fp16.enabled", "bf16.enabled"} & config.settings.auto)
    dtype = config.dtype or dtype or model.dtype or ("bfloat16" if left_open else "float32")
    steps, batch = _batch(config, ranks)
    load = load or Load()
    job = (
        _job(model, config, dtype) if isinstance(model, shapes.Shapes) else model.job(config, dtype)
    )
    report = {
        "parameters": job.parameters,
        "trained_parameters": job.trained,
        "blocks": job.blocks,
        "dtype": dtype,
        "optimizer": _optimizer(config),
        "ranks": ranks,
        "shard_size": job.settings.shard_size or ranks,
        "accumulation_steps": steps,
        **_plan(job.description, ranks, steps, job.settings),
        "activations": load.estimate(job.dimensions, dtype, batch),
    }
    if device_memory is None:
        return report
    room = load.room(report["activations"], device_memory)
    return report | _choices(report, job, device_memory, room, host_memory)


def _job(model: shapes.Shapes, config: Config, dtype: str) -> shapes.Job:
    optimizer = _optimizer(config)
    rule = _RULES.get(optimizer)
    sharding = config.sharding(dtype, max(model.blocks, default=0))
    # Beside a rule, the algorithm serves only the tensors that Muon leaves.
    settings = OptimizerConfig(
        algorithm="adamw" if rule else optimizer, follow_edits=True, **sharding
    )
    description = model.model(dtype, settings.keep_bytes, rule)
    dimensions = model.dimensions(autocast=bool(config.autocast_dtype) and dtype == "float32")
    sizes = (model.parameters, model.parameters, len(model.blocks))
    return shapes.Job(description, settings, *sizes, dimensions)


def _built(args: argparse.Namespace) -> Built | None:
    """None where only the model's weight files can tell its shapes."""
    source, path = args.model, Path(args.model)
    is_config = path.suffix == ".json" and not source.endswith(".index.json")
    if not os.path.exists(source):
        if not HUB_NAME.fullmatch(source):
            raise ArgumentError(f"{source} is no file, folder or hub name")
    elif not (is_config or (path / "config.json").is_file()):
        return None
    try:
        from .modules import Built  # PyTorch and Transformers are optional, and slow to import.

        return Built(source, args.lora_rank, args.lora_targets)
    except (ImportError, ArgumentError) as error:
        advice = '; pip install "shardwire[torch]" transformers' * isinstance(error, ImportError)
        message = f"{source}: the model can't be built from its config: {error}{advice}"
    if args.lora_rank or not any(path.glob("*.safetensors")):
        raise ArgumentError(message)
    warnings.warn(f"{message}. This plan goes by the weight files instead", stacklevel=2)
    return None


def _choices(
    report: dict[str, Any], job: shapes.Job, memory: int, room: int, host_memory: int | None
) -> dict[str, Any]:
    ranks, steps, limit = report["ranks"], report["accumulation_steps"], max(1, memory - room)
    limited = dataclasses.replace(job.settings, device_limit_bytes=limit, offload_ratio="auto")
    if host_memory is not None:
        # A plan makes no files.
        limited = dataclasses.replace(
            limited, host_limit_bytes=host_memory, disk_path=".", disk_ratio="auto"
        )

    def fits(plan: dict[str, Any]) -> bool:
        return bool(
            plan["device_bytes"] <= limit and plan["host_bytes"] <= (host_memory or math.inf)
        )

    settings = (
        dataclasses.replace(limited, stage=stage, offload_params=off)
        for stage, off in (*((stage, False) for stage in _STAGES), (3, True))
    )
    options = [_plan(job.description, ranks, steps, each) for each in settings]
    for option in options:
        option["fits"] = fits(option)
    # The disk costs more time than offload, and that more than a higher stage.
    fitting = [option for option in options if option["fits"]]
    best = min(
        fitting, key=itemgetter("disk_bytes", "offload_params", "offload_ratio"), default=None
    )
    return {
        "fits": fits(report),
        "device_memory": memory,
        "host_memory": host_memory,
        "room_bytes": room,
        "options": options,
        "recommended": best,
    }


def _batch(config: Config, ranks: int) -> tuple[int, int]:
    """The accumulation steps, and the size of a micro-batch."""
    try:
        batch = config.batch(ranks)
    except ConfigError as error:
        if config.get("train_micro_batch_size_per_gpu"):
            raise
        # It still shows what these ranks would do, with the nearest micro-batch that is no smaller.
        warnings.warn(f"{error}, so change it before training", ConfigWarning, stacklevel=2)
        steps = config.get("gradient_accumulation_steps", 1)
        return steps, -(-config.get("train_batch_size") // (steps * ranks))
    return batch.accumulation_steps, batch.micro_batch_size


def _optimizer(config: Config) -> str:
    if config.optimizer is None:
        return "adamw"
    name, params = config.optimizer
    if params.get("amsgrad"):
        return "amsgrad"
    return "sgd_momentum" if name == "SGD" and params.get("momentum") else name.lower()


def _plan(model: Model, ranks: int, steps: int, settings: OptimizerConfig) -> dict[str, Any]:
    plan = _plan_memory(model, ranks, settings, _PyTorchMemory())
    gradients = plan.gradient_bytes_sent * (1 if settings.stage == 1 else steps)
    if settings.stage == 1 and steps > 1 and settings.reduce_dtype == "auto":
        wide = dataclasses.replace(settings, reduce_dtype="float32")  # As a sum of passes travels.
        gradients = _plan_memory(model, ranks, wide, None).gradient_bytes_sent
    gradients += plan.replica_bytes_sent
    parameters = plan.publish_bytes_sent + 2 * steps * plan.gather_bytes_sent
    return {
        "stage": settings.stage,
        "offload_ratio": plan.offload_ratio,
        "offload_params": bool(settings.offload_params),
        "disk_ratio": plan.disk_ratio,
        "device_bytes": plan.device_bytes,
        "host_bytes": plan.host_bytes,
        "disk_bytes": plan.disk_bytes,
        "state_bytes": plan.state_bytes,
        "snapshot_bytes": plan.snapshot_bytes,
        "bytes_sent_per_step": gradients + parameters,
        "gradient_bytes_sent_per_step": gradients,
        "parameter_bytes_sent_per_step": parameters,
        "replica_bytes_sent_per_step": plan.replica_bytes_sent,
    }
