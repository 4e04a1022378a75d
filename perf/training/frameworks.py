#!/usr/bin/env python3
"""Times a step of Transformers' Trainer beside a hand-written loop's, both sharded, on CPUs."""

import argparse
import ctypes
import gc
import math
import os
import queue
import sys
import tempfile
import threading
from functools import partial
from typing import Any

import tunables

if __name__ == "__main__":
    tunables.restart_with_tunables()

import contenders
import losses
import rounds
import torch
import transformers
from contenders import CLIP, CONTENDERS, Setting, Step
from estimate import estimate
from trainer import Result, Work

from shardwire.integrations.transformers import sharded

M_ARENA_MAX = -8


def under_trainer(stage: int, tokens: int, model: Any, setting: Setting) -> Step:
    """Trainer owns its loop, so it runs on a thread that sleeps between its steps."""
    turns, results = queue.SimpleQueue[None](), queue.SimpleQueue[Any]()
    batch = torch.zeros(setting.batch, tokens, dtype=torch.int64)

    model.loss_type = "ForCausalLM"  # Or Trainer would count a label too many for GPT-2.

    class Pausing(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turns.get()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            results.put(trainer.last_loss)
            turns.get()

    class Recording(transformers.Trainer):
        def training_step(self, *arguments: Any, **options: Any) -> torch.Tensor:
            self.last_loss = super().training_step(*arguments, **options)
            return self.last_loss

    arguments = transformers.TrainingArguments(
        os.path.join(tempfile.gettempdir(), "shardwire-benchmark"),
        per_device_train_batch_size=setting.batch,
        max_grad_norm=CLIP,
        lr_scheduler_type="constant",
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = sharded(Recording, stage=stage)(
        model,
        arguments,
        data_collator=lambda _: {"input_ids": batch, "labels": batch},
        train_dataset=range(10_000),
        callbacks=[Pausing()],
        optimizers=(contenders.adamw(model.parameters(), setting), None),
    )

    def train() -> None:
        try:
            trainer.train()
        except Exception as error:
            results.put(error)

    threading.Thread(target=train, daemon=True).start()

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        batch.copy_(batches[0])
        turns.put(None)
        if isinstance(result := results.get(), Exception):
            raise result
        return torch.as_tensor(result)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    counts = {"stage": 3, "ranks": 2, "layers": 12, "tokens": 128, "rounds": 20}
    for flag, default in counts.items():
        parser.add_argument(f"--{flag}", type=int, default=default, help=f"default: {default}")
    a = parser.parse_args()
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    ctypes.CDLL(None).mallopt(M_ARENA_MAX, 1)  # Or Trainer's thread would have a heap of its own.
    gc.freeze()
    sizes = {"layers": a.layers, "width": 0, "tokens": a.tokens, "first_tokens": a.tokens}
    work = Work(
        "cpu", a.ranks, 1, "gpt2", bf16=False, mode="eager", backend="", batch=1, passes=1, **sizes
    )
    CONTENDERS["loop"] = ("A loop", partial(contenders.shardwire, a.stage))
    CONTENDERS["trainer"] = ("Trainer", partial(under_trainer, a.stage, a.tokens))
    runner = rounds.Runner(math.inf, profile=False)
    try:
        outcomes = runner.run(rounds.Group(work, ["loop", "trainer"], a.rounds))
    finally:
        runner.clear()
    loop, trainer = outcomes["loop"], outcomes["trainer"]
    if not (isinstance(loop, Result) and isinstance(trainer, Result)):
        sys.exit(f"a contender failed: {outcomes}")
    if (gap := losses.gap(trainer.losses, loop.losses)) > losses.tolerance(loop.losses, bf16=False):
        sys.exit(f"the losses differ by {gap:.1e}")
    ratios = [above / below for above, below in zip(trainer.seconds, loop.seconds, strict=True)]
    memory = trainer.peak_bytes / loop.peak_bytes
    print(f"A loop: {estimate(loop.seconds)} s a step, {loop.peak_bytes / 2**30:.2f} GiB a rank")
    print(f"Trainer: {estimate(ratios)} times the time, {memory:.2f} times the memory")


if __name__ == "__main__":
    main()
