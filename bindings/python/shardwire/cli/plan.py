"""`shardwire plan`: what a DeepSpeed config needs of each rank, and which settings fit."""

from __future__ import annotations

import argparse
import dataclasses
import json
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..dsconfig import Config, ConfigError, ConfigWarning, read_config, values
from ..model import Model
from ..optimizer import OptimizerConfig, plan_memory
from . import shapes

_PARAMETER_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12}
_BYTE_UNITS = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1024), ("ib", 1024), ("b", 1000))
}
_STAGES = (1, 2, 3)
# The optimizers that the library's kernels don't run.
_RULES = {
    "adagrad": shapes.Rule(1),
    "lion": shapes.Rule(1),
    "adam_uncorrected": shapes.Rule(2),
    "amsgrad": shapes.Rule(3),
    "lamb": shapes.Rule(2, whole=True),
    "muon": shapes.Rule(1, whole=True, only_muon_tensors=True),
}


def _quantity(units: dict[str, int], limit: int, example: str) -> Callable[[str], int]:
    def read(text: str) -> int:
        match = re.fullmatch(r"([\d_.]+(?:e\+?\d+)?) *([a-z]*)", text.strip().lower())
        try:
            value = float(match[1]) * units[match[2]] if match else 0
        except (KeyError, ValueError):
            value = 0
        if not 1 <= value <= limit or (len(units) == 1 and value % 1):
            expected = f"a number such as {example}, from 1 to {limit:,}"
            raise argparse.ArgumentTypeError(f"expected {expected}, not {text!r}")
        return round(value)

    return read


def _dtype(text: str) -> str:
    try:
        return str(values.dtype(text))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def add_plan_command(subparsers: Any) -> None:
    summary = "print the memory and traffic of each rank under a DeepSpeed config"
    parser = subparsers.add_parser("plan", help=summary, description=summary)
    parser.add_argument("config", metavar="CONFIG", help="the ds_config.json")
    size = parser.add_mutually_exclusive_group(required=True)
    size.add_argument(
        "--params",
        type=_quantity(_PARAMETER_UNITS, 1 << 47, "7e9 or 7B"),
        metavar="N",
        help="a transformer of this many parameters, such as 7e9 or 7B",
    )
    size.add_argument("--model", type=Path, metavar="FOLDER", help="safetensors weights")
    count = _quantity({"": 1}, 1 << 16, "8")
    parser.add_argument("--ranks", type=count, default=1, metavar="W", help="default: 1")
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
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    config = read_config(args.config)
    if args.model is None:
        model = shapes.transformer(args.params, args.layers)
    else:
        model = shapes.read_weights(args.model)
    report = make_report(config, model, args.ranks, args.dtype, args.device_memory)
    print(json.dumps(report, indent=2) if args.json else _as_text(report))
    return 0


def make_report(
    config: Config, model: shapes.Shapes, ranks: int, dtype: str | None, device_memory: int | None
) -> dict[str, Any]:
    left_open = bool({"fp16.enabled", "bf16.enabled"} & config.settings.auto)
    dtype = config.dtype or dtype or model.dtype or ("bfloat16" if left_open else "float32")
    steps = _accumulation_steps(config, ranks)
    sharding = config.sharding(dtype, max(model.blocks, default=0))
    optimizer = _optimizer(config)
    rule = _RULES.get(optimizer)
    # Beside a rule, the algorithm serves only the tensors that Muon leaves.
    algorithm = "adamw" if rule else optimizer
    settings = OptimizerConfig(algorithm=algorithm, follow_edits=True, **sharding)
    description = model.model(dtype, settings.keep_bytes, rule)
    report = {
        "parameters": model.parameters,
        "blocks": len(model.blocks),
        "dtype": dtype,
        "optimizer": optimizer,
        "ranks": ranks,
        "accumulation_steps": steps,
        **_plan(description, ranks, steps, settings),
    }
    if device_memory is None:
        return report
    limited = dataclasses.replace(settings, device_limit_bytes=device_memory, offload_ratio="auto")
    options = [
        _plan(
            description, ranks, steps, dataclasses.replace(limited, stage=stage, offload_params=off)
        )
        for stage, off in (*((stage, False) for stage in _STAGES), (3, True))
    ]
    for plan in (report, *options):
        plan["fits"] = plan["device_bytes"] <= device_memory
    # Offload costs more time than a higher stage does.
    fitting = [option for option in options if option["fits"]]
    best = min(fitting, key=lambda o: (o["offload_params"], o["offload_ratio"]), default=None)
    return report | {"device_memory": device_memory, "options": options, "recommended": best}


def _accumulation_steps(config: Config, ranks: int) -> int:
    try:
        return config.batch(ranks).accumulation_steps
    except ConfigError as error:
        if config.get("train_micro_batch_size_per_gpu"):
            raise
        # The plan does not depend on the micro-batch, so it still shows what these ranks would do.
        warnings.warn(f"{error}, so change it before training", ConfigWarning, stacklevel=2)
        return int(config.get("gradient_accumulation_steps", 1))


def _optimizer(config: Config) -> str:
    if config.optimizer is None:
        return "adamw"
    name, params = config.optimizer
    if params.get("amsgrad"):
        return "amsgrad"
    return "sgd_momentum" if name == "SGD" and params.get("momentum") else name.lower()


def _plan(model: Model, ranks: int, steps: int, settings: OptimizerConfig) -> dict[str, Any]:
    plan = plan_memory(model, ranks, settings)
    gradients = plan.gradient_bytes_sent * (1 if settings.stage == 1 else steps)
    if settings.stage == 1 and steps > 1 and settings.reduce_dtype == "auto":
        wide = dataclasses.replace(settings, reduce_dtype="float32")  # As a sum of passes travels.
        gradients = plan_memory(model, ranks, wide).gradient_bytes_sent
    parameters = plan.publish_bytes_sent + 2 * steps * plan.gather_bytes_sent
    return {
        "stage": settings.stage,
        "offload_ratio": plan.offload_ratio,
        "offload_params": settings.offload_params,
        "device_bytes": plan.device_bytes,
        "host_bytes": plan.host_bytes,
        "state_bytes": plan.state_bytes,
        "bytes_sent_per_step": gradients + parameters,
        "gradient_bytes_sent_per_step": gradients,
        "parameter_bytes_sent_per_step": parameters,
    }


def _size(size: int) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << power:
            return f"{size / (1 << power):.2f} {unit}"
    return f"{size} B"


def _settings(plan: dict[str, Any]) -> str:
    # Rounded up, so that the printed ratio fits too.
    ratio = -(-round(plan["offload_ratio"] * 1e9) // 10**6) / 1000
    offload = f"offload ratio {ratio:g}" if ratio else "no optimizer offload"
    return f"stage {plan['stage']}, {offload}" + ", parameter offload" * bool(
        plan["offload_params"]
    )


def _as_text(report: dict[str, Any]) -> str:
    gradients = _size(report["gradient_bytes_sent_per_step"])
    parameters = _size(report["parameter_bytes_sent_per_step"])
    lines = [
        "Model     {parameters:,} parameters in {dtype}; blocks: {blocks}".format_map(report),
        "Job       {optimizer}; ranks: {ranks}; accumulation steps: {accumulation_steps}".format(
            **report
        ),
        f"Settings  {_settings(report)}",
        "",
        "Each rank, without activations and the CUDA context:",
        f"  device memory  {_size(report['device_bytes']):>11}",
        f"  host memory    {_size(report['host_bytes']):>11}",
        f"  sent per step  {_size(report['bytes_sent_per_step']):>11}"
        f"  (gradients {gradients}, parameters {parameters})",
    ]
    if "device_memory" not in report:
        return "\n".join(lines)
    limit = _size(report["device_memory"])
    verdict = "fits" if report["fits"] else "does not fit"
    lines += ["", f"This config {verdict} in {limit}. The least offload at each stage:"]
    lines.append(f"  {'':50}{'device':>11}{'host':>12}{'sent':>12}")
    for option in report["options"]:
        sizes = (option[key] for key in ("device_bytes", "host_bytes", "bytes_sent_per_step"))
        row = f"  {_settings(option):49}" + "".join(f"{_size(size):>12}" for size in sizes)
        lines.append(row + ("" if option["fits"] else "  does not fit"))
    if best := report["recommended"]:
        spare = _size(report["device_memory"] - best["device_bytes"])
        lines += ["", f"Use {_settings(best)}. That leaves {spare} for activations."]
        lines.append("If they need more, lower --device-memory by their size.")
    else:
        lines += ["", f"No setting fits in {limit}; add ranks, or lower the bucket sizes."]
    return "\n".join(lines)
