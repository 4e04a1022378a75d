"""The report of `shardwire plan`, for people."""

from __future__ import annotations

from typing import Any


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


def as_text(report: dict[str, Any]) -> str:
    gradients = _size(report["gradient_bytes_sent_per_step"])
    parameters = _size(report["parameter_bytes_sent_per_step"])
    model = "{parameters:,} parameters in {dtype}; blocks: {blocks}".format_map(report)
    if report["trained_parameters"] != report["parameters"]:
        model += "; trained: {trained_parameters:,}".format_map(report)
    lines = [
        f"Model     {model}",
        "Job       {optimizer}; ranks: {ranks}; accumulation steps: {accumulation_steps}".format(
            **report
        ),
        f"Settings  {_settings(report)}",
        "",
        "Each rank, without activations and the CUDA context:",
        f"  device memory  {_size(report['device_bytes']):>11}",
        f"  host memory    {_size(report['host_bytes']):>11}"
        f"  (and {_size(report['snapshot_bytes'])} more to save in the background)",
        f"  sent per step  {_size(report['bytes_sent_per_step']):>11}"
        f"  (gradients {gradients}, parameters {parameters})",
    ]
    hybrid = report["shard_size"] < report["ranks"]
    if hybrid:
        across = _size(report["replica_bytes_sent_per_step"])
        lines.append(f"  of that        {across:>11}  leaves its group of {report['shard_size']}")
    if estimate := report["activations"]:
        batch = "{batch_size} x {sequence_length:,} tokens, ".format_map(estimate)
        batch += "with" if estimate["checkpointing"] else "without"
        size = _size(estimate["bytes"])
        lines += ["", f"Activations take about {size} for {batch} checkpointing."]
    if "device_memory" not in report:
        return "\n".join(lines)
    limit = _size(report["device_memory"])
    verdict = "fits" if report["fits"] else "does not fit"
    room = _size(report["room_bytes"])
    lines += ["", f"Of {limit}, {room} must stay free for activations and the CUDA context."]
    lines.append(f"This config {verdict} in the rest. The least offload at each stage:")
    lines.append(f"  {'':50}{'device':>11}{'host':>12}{'sent':>12}")
    for option in report["options"]:
        sizes = (option[key] for key in ("device_bytes", "host_bytes", "bytes_sent_per_step"))
        row = f"  {_settings(option):49}" + "".join(f"{_size(size):>12}" for size in sizes)
        lines.append(row + ("" if option["fits"] else "  does not fit"))
    in_a_group = " in a group" * hybrid
    if best := report["recommended"]:
        spare = _size(report["device_memory"] - best["device_bytes"])
        lines += ["", f"Use {_settings(best)}. That leaves {spare} free."]
    elif 2 * report["room_bytes"] > report["device_memory"] and estimate:
        fewer = "a smaller micro-batch" + ", --checkpointing" * (not estimate["checkpointing"])
        lines += ["", f"No setting fits in {limit}; try {fewer}, or more ranks{in_a_group}."]
    else:
        lines += [
            "",
            f"No setting fits in {limit}; add ranks{in_a_group}, or lower the bucket sizes.",
        ]
    return "\n".join(lines)
