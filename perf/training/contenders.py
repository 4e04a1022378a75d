"""One model and optimizer, set up by each library in the fastest way that it offers."""

import importlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

import shardwire.torch as swt

RATE, DECAY, CLIP = 1e-4, 0.01, 1.0
ALONE = "forward and backward alone"

# Takes a step's batches, and returns the last one's loss.
Step = Callable[[list[torch.Tensor]], torch.Tensor]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    passes: int


def adamw(model: Any) -> torch.optim.AdamW:
    return torch.optim.AdamW(model.parameters(), lr=RATE, weight_decay=DECAY, fused=True)


def loss_of(model: Any, batch: torch.Tensor) -> torch.Tensor:
    loss: torch.Tensor = model(input_ids=batch, labels=batch).loss
    return loss


def plain_loop(
    model: Any,
    update: Callable[[], object],
    early: Callable[[], AbstractContextManager[object]] = nullcontext,
) -> Step:
    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        for batch in batches:
            with nullcontext() if batch is batches[-1] else early():
                loss = loss_of(model, batch)
                torch.autograd.backward(loss / len(batches))
        update()
        model.zero_grad()
        return loss

    return step


def clip_and_step(model: Any) -> Callable[[], object]:
    optimizer = adamw(model)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP, foreach=True)
        optimizer.step()

    return update


def alone(model: Any, _: Setting) -> Step:
    return plain_loop(model, lambda: None)


def ddp(model: Any, _: Setting) -> Step:
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return plain_loop(wrapped, clip_and_step(wrapped), wrapped.no_sync)


def fsdp2(model: Any, setting: Setting) -> Step:
    mesh = init_device_mesh(setting.device.type, (dist.get_world_size(),))
    for block in model.transformer.h:
        fully_shard(block, mesh=mesh)
    fully_shard(model, mesh=mesh)

    @contextmanager
    def no_sync() -> Iterator[None]:
        model.set_requires_gradient_sync(False)
        yield
        model.set_requires_gradient_sync(True)

    return plain_loop(model, clip_and_step(model), no_sync)


def deepspeed(stage: int, model: Any, setting: Setting) -> Step:
    on_gpu = setting.device.type == "cuda"
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": setting.passes,
        "gradient_clipping": CLIP,
        # Its default buckets of 5e8 elements are four times the model, and cost memory for nothing.
        "zero_optimization": {
            "stage": stage,
            "overlap_comm": on_gpu,
            "reduce_bucket_size": 5e7,
            "allgather_bucket_size": 5e7,
        },
        "steps_per_print": 1 << 30,
    }
    engine, *_ = importlib.import_module("deepspeed").initialize(
        model=model, optimizer=adamw(model), config=config, dist_init_required=False
    )

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        for batch in batches:
            loss = loss_of(engine, batch)
            engine.backward(loss)
            engine.step()
        return loss

    return step


def shardwire(stage: int, model: Any, setting: Setting) -> Step:
    model, optimizer = swt.shard(
        model, adamw(model), stage=stage, clip_norm=CLIP, accumulation_steps=setting.passes
    )
    return plain_loop(model, optimizer.step)


CONTENDERS: dict[str, tuple[str, Callable[[Any, Setting], Step]]] = {
    "alone": (ALONE, alone),
    "ddp": ("DDP", ddp),
    "fsdp2": ("FSDP2", fsdp2),
    **{f"ds{stage}": (f"DeepSpeed {stage}", partial(deepspeed, stage)) for stage in (1, 2, 3)},
    **{f"sw{stage}": (f"Shardwire {stage}", partial(shardwire, stage)) for stage in (1, 2, 3)},
}
