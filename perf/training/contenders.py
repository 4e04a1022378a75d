"""One model and optimizer, set up by each library in the fastest way that it offers."""

import importlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import (
    CPUOffloadPolicy,
    MixedPrecisionPolicy,
    OffloadPolicy,
    fully_shard,
)
from torch.nn.parallel import DistributedDataParallel

DECAY, CLIP = 0.01, 1.0

# Takes a step's batches, and returns the last one's loss.
Step = Callable[[list[torch.Tensor]], torch.Tensor]


@dataclass(frozen=True)
class Setting:
    device: torch.device
    blocks: list[torch.nn.Module]
    rate: float
    batch: int
    passes: int
    dtype: torch.dtype  # Of the passes. Master weights and moments are always float32.
    offload: bool
    # What a contender measures within a step, by name.
    measures: dict[str, float] = field(default_factory=dict)


# Makes the optimizer of these parameters, and returns what follows a step's last backward pass.
Updater = Callable[[list[torch.Tensor], Setting], Callable[[], object]]


def adamw(parameters: Iterable[torch.Tensor], setting: Setting) -> torch.optim.AdamW:
    return torch.optim.AdamW(parameters, lr=setting.rate, weight_decay=DECAY, fused=True)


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


def clip_and_step(parameters: list[torch.Tensor], setting: Setting) -> Callable[[], object]:
    optimizer = adamw(parameters, setting)

    def update() -> None:
        torch.nn.utils.clip_grad_norm_(parameters, CLIP, foreach=True)
        optimizer.step()

    return update


def step_on_masters(parameters: list[torch.Tensor], setting: Setting) -> Callable[[], object]:
    """Unlike autocast, which keeps many activations in float32, it computes what the others do."""
    masters = [parameter.detach().float() for parameter in parameters]
    update_masters = clip_and_step(masters, setting)

    @torch.no_grad()
    def update() -> None:
        for master, parameter in zip(masters, parameters, strict=True):
            assert parameter.grad is not None
            master.grad, parameter.grad = parameter.grad.float(), None
        update_masters()
        torch._foreach_copy_(parameters, masters)
        for master in masters:
            master.grad = None

    return update


def alone(model: Any, setting: Setting) -> Step:
    """The floor: forward and backward, with each gradient dropped as soon as it is made."""
    for parameter in model.to(setting.dtype).parameters():
        parameter.register_post_accumulate_grad_hook(lambda leaf: setattr(leaf, "grad", None))
    return plain_loop(model, lambda: None)


def ddp(model: Any, setting: Setting, updater: Updater | None = None) -> Step:
    """On one rank, plain PyTorch with no wrapper."""
    updater = updater or (clip_and_step if setting.dtype == torch.float32 else step_on_masters)
    update = updater(list(model.to(setting.dtype).parameters()), setting)
    if dist.get_world_size() == 1:
        return plain_loop(model, update)
    wrapped = DistributedDataParallel(model, gradient_as_bucket_view=True, broadcast_buffers=False)
    return plain_loop(wrapped, update, wrapped.no_sync)


def fsdp2(
    model: Any,
    setting: Setting,
    mesh: DeviceMesh | None = None,
    updater: Updater = clip_and_step,
    switch: str = "set_requires_gradient_sync",
) -> Step:
    """`switch` is the method that puts off work until a step's last pass."""
    mesh = mesh or init_device_mesh(setting.device.type, (dist.get_world_size(),))
    precision = MixedPrecisionPolicy(param_dtype=setting.dtype, reduce_dtype=torch.float32)
    on_gpu = setting.device.type == "cuda"
    offload = CPUOffloadPolicy(pin_memory=on_gpu) if setting.offload else OffloadPolicy()
    for module in (*setting.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)

    @contextmanager
    def no_sync() -> Iterator[None]:
        getattr(model, switch)(False)
        yield
        getattr(model, switch)(True)

    return plain_loop(model, updater(list(model.parameters()), setting), no_sync)


def deepspeed(stage: int, model: Any, setting: Setting) -> Step:
    on_gpu = setting.device.type == "cuda"
    # Its default buckets of 5e8 elements are four times GPT-2, and cost memory for nothing.
    zero: dict[str, object] = {
        "stage": stage,
        "overlap_comm": on_gpu,
        "reduce_bucket_size": 5e7,
        "allgather_bucket_size": 5e7,
    }
    if setting.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": on_gpu}
        if stage == 3:
            zero["offload_param"] = zero["offload_optimizer"]
    config = {
        "train_micro_batch_size_per_gpu": setting.batch,
        "gradient_accumulation_steps": setting.passes,
        "gradient_clipping": CLIP,
        "bf16": {"enabled": setting.dtype == torch.bfloat16},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "steps_per_print": 1 << 30,
    }
    optimizer = adamw(model.parameters(), setting)
    engine, *_ = importlib.import_module("deepspeed").initialize(
        model=model, optimizer=optimizer, config=config, dist_init_required=False
    )

    def step(batches: list[torch.Tensor]) -> torch.Tensor:
        for batch in batches:
            loss = loss_of(engine, batch)
            engine.backward(loss)
            engine.step()
        return loss

    return step


def shardwire(stage: int, model: Any, setting: Setting, **options: Any) -> Step:
    import shardwire.torch as swt  # Only in the ranks, so that they may run different builds.

    model, optimizer = swt.shard(
        model,
        adamw(model.parameters(), setting),
        stage=stage,
        dtype=setting.dtype,
        clip_norm=CLIP,
        accumulation_steps=setting.passes,
        offload_ratio=float(setting.offload),
        offload_params=setting.offload and stage == 3,
        # The peers have no limit, and a VM whose memory grows on demand reports too little.
        host_limit_bytes=1 << 50 if setting.offload else None,
        **options,
    )
    return plain_loop(model, optimizer.step)


WITHOUT_OFFLOAD = ("alone", "ddp")
CONTENDERS: dict[str, tuple[str, Callable[[Any, Setting], Step]]] = {
    "alone": ("The floor", alone),
    "ddp": ("DDP", ddp),
    "fsdp2": ("FSDP2", fsdp2),
    **{
        f"{prefix}{stage}": (f"{library} {stage}", partial(set_up, stage))
        for stage in (3, 2, 1)
        for prefix, library, set_up in [
            ("ds", "DeepSpeed", deepspeed),
            ("sw", "Shardwire", shardwire),
        ]
    },
}
