"""The report of `shardwire plan`, for people."""

from __future__ import annotations

from typing import Any


def _size(size: int) -> str:
    for unit, power in (("TiB", 40), ("GiB", 30), ("MiB", 20), ("KiB", 10)):
        if size >= 1 << power:
            return f"{size / (1 << power):.2f} {unit}"
    return f"{size} B"


def _ratio(value: float) -> str:
    """Rounded up, so that the printed ratio fits too."""
    return f"{-(-round(value * 1e9) // 10**6) / 1000:g}"


def _settings(plan: dict[str, Any]) -> str:
    ratio = plan["offload_ratio"]
    words = [
        f"stage {plan['stage']}",
        f"offload ratio {_ratio(ratio)}" if ratio else "no optimizer offload",
    ]
    words += ["parameter offload"] * plan["offload_params"]
    words += [f"disk ratio {_ratio(plan['disk_ratio'])}"] * bool(plan["disk_bytes"])
    return ", ".join(words)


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
        f"  (and up to {_size(report['snapshot_bytes'])} more to save in the background)",
        *[f"  disk           {_size(report['disk_bytes']):>11}"] * bool(report["disk_bytes"]),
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
    columns = {
        "device": "device_bytes",
        "host": "host_bytes",
        "disk": "disk_bytes",
        "sent": "bytes_sent_per_step",
    }
    if not any(option["disk_bytes"] for option in report["options"]):
        del columns["disk"]
    width = 49 + 18 * ("disk" in columns)
    lines.append(" " * (2 + width) + "".join(f"{title:>12}" for title in columns))
    for option in report["options"]:
        row = f"  {_settings(option):{width}}"
        row += "".join(f"{_size(option[key]):>12}" for key in columns.values())
        lines.append(row + ("" if option["fits"] else "  does not fit"))
    in_a_group = " in a group" * hybrid
    if best := report["recommended"]:
        spare = _size(report["device_memory"] - best["device_bytes"])
        lines += ["", f"Use {_settings(best)}. That leaves {spare} free."]
    elif hosts := [
        o["host_bytes"]
        for o in report["options"]
        if o["device_bytes"] <= report["device_memory"] - report["room_bytes"]
    ]:
        need, has = _size(min(hosts)), _size(report["host_memory"])
        lines += [
            "",
            f"No setting fits {has} of host memory; even with the disk, a rank needs {need}.",
        ]
    elif 2 * report["room_bytes"] > report["device_memory"] and estimate:
        fewer = "a smaller micro-batch" + ", --checkpointing" * (not estimate["checkpointing"])
        lines += ["", f"No setting fits in {limit}; try {fewer}, or more ranks{in_a_group}."]
    else:
        lines += [
            "",
            f"No setting fits in {limit}; add ranks{in_a_group}, or lower the bucket sizes.",
        ]
    return "\n".join(lines)
