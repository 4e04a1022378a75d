"""One rank's steps with state on disk, by DeepSpeed and by Shardwire, from one config.

It needs DeepSpeed, and libaio's headers, from which DeepSpeed builds its I/O. DeepSpeed runs with
its default settings, and with pipelined and parallel I/O.
"""

import argparse
import importlib
import os
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch

sys.path.append(str(Path(__file__).parents[1] / "training"))

from estimate import median_ratio

import shardwire.torch as swt

TUNED_IO = {"aio": {"queue_depth": 32, "intra_op_parallelism": 2}}
PIPELINED = {"pipeline_read": True, "pipeline_write": True, "buffer_count": 16}
WARM_UP_STEPS = 2


def config(folder: str, parameters_too: bool, tuned: bool, layer: int) -> dict[str, Any]:
    nvme = {"device": "nvme", "nvme_path": tempfile.mkdtemp(dir=folder)}
    zero: dict[str, Any] = {"stage": 3, "offload_optimizer": nvme | (PIPELINED if tuned else {})}
    if parameters_too:
        zero["offload_param"] = nvme | {"max_in_cpu": 0, "buffer_size": layer, "buffer_count": 32}
    # With its default of 1e9, DeepSpeed would hold all of this model's state in memory at once.
    zero |= {"sub_group_size": 2 * layer, "reduce_bucket_size": 2 * layer}
    zero["stage3_prefetch_bucket_size"] = layer
    return {
        "train_micro_batch_size_per_gpu": 1,
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-5}},
        "zero_optimization": zero,
        "steps_per_print": 1 << 30,
    } | (TUNED_IO if tuned else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--disk-path", default=".")
    parser.add_argument("--layers", type=int, default=24)
    parser.add_argument("--width", type=int, default=2048)
    parser.add_argument("--parameters", action="store_true", help="are on disk too")
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="29517")
    deepspeed = importlib.import_module("deepspeed")
    libraries = {"DeepSpeed": deepspeed, "DeepSpeed, tuned": deepspeed, "Shardwire": swt}

    with tempfile.TemporaryDirectory(dir=args.disk_path) as folder:
        engines = {}
        for name, library in libraries.items():
            torch.manual_seed(0)
            layers = (
                torch.nn.Linear(args.width, args.width, bias=False) for _ in range(args.layers)
            )
            model = torch.nn.Sequential(
                *(m for x in layers for m in (x, torch.nn.RMSNorm(args.width)))
            )
            settings = config(folder, args.parameters, "tuned" in name, args.width**2)
            engines[name] = library.initialize(
                model=model, model_parameters=model.parameters(), config=settings
            )[0]
        samples: dict[str, list[tuple[float, float, float]]] = {name: [] for name in engines}
        x, y = torch.randn(2, 1, args.width, dtype=torch.bfloat16)
        for _ in range(WARM_UP_STEPS + args.rounds):
            for name, engine in engines.items():
                start = time.perf_counter()
                loss = (engine(x) - y).float().square().mean()
                engine.backward(loss)
                middle = time.perf_counter()
                engine.step()
                end = time.perf_counter()
                samples[name].append((end - start, end - middle, loss.item()))

    print("| | Step, s | Of that the update, s | Against Shardwire (range) | Last loss |")
    print("|---|--:|--:|--:|--:|")
    ours = [sample[0] for sample in samples["Shardwire"][WARM_UP_STEPS:]]
    for name, rounds in samples.items():
        steps, updates, losses = zip(*rounds[WARM_UP_STEPS:], strict=True)
        print(
            f"| {name} | {statistics.median(steps):.2f} | {statistics.median(updates):.2f}"
            f" | {median_ratio(steps, ours)}"
            f" | {losses[-1]:.4f} |"
        )


if __name__ == "__main__":
    main()
