"""shard(): describes a model to the library, moves its weights there, and hooks it up."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, Literal, TypeVar, overload

import torch
from torch import nn

import shardwire as sw

from . import _refusals
from ._backend import return_freed_memory
from ._buffers import compute_meta_buffers, place_buffers
from ._choice import Choice
from ._compiled import watch_compiled_graphs
from ._connect import connect
from ._former import Former
from ._hooks import ModuleHooks, hook_gradient
from ._init_rules import adapter_tensors, copies_in
from ._initialize import Init, initialize
from ._join import Generation
from ._layout import ROOT, Layout, UnitChoice, dtype_of, lay_out
from ._optimizer import ShardedOptimizer, no_sync
from ._private import self_test
from ._sources import Weights
from ._state import State
from ._tied import hook_tied_heads
from ._transfer import Broadcaster
from ._weights import Loader, listing, write_tensor

Model = TypeVar("Model", bound=nn.Module)


@overload
def shard(
    model: Model, optimizer: torch.optim.Optimizer, **options: Any
) -> tuple[Model, ShardedOptimizer]: ...


@overload
def shard(
    model: Model, optimizer: Sequence[torch.optim.Optimizer], **options: Any
) -> tuple[Model, list[ShardedOptimizer]]: ...


@overload
def shard(model: Model, optimizer: None = None, **options: Any) -> tuple[Model, None]: ...


def shard(  # type: ignore[misc]
    model: Model,
    optimizer: torch.optim.Optimizer | Sequence[torch.optim.Optimizer] | None = None,
    *,
    stage: int = 3,
    units: UnitChoice | Iterable[UnitChoice] | None = None,
    weights: Weights | None = None,
    dtype: torch.dtype | None = None,
    reduce_dtype: torch.dtype | Literal["auto"] | None = None,
    clip_norm: float | None = None,
    accumulation_steps: int | None = None,
    offload_ratio: float | Literal["auto"] = 0.0,
    offload_params: bool | Literal["memory"] = False,
    device_limit_bytes: int | None = None,
    host_limit_bytes: int | None = None,
    bucket_bytes: int | None = None,
    prefetch_bytes: int | None = None,
    keep_bytes: int | None = None,
    comm: sw.Communicator | None = None,
    timeout: float | None = None,
    device: torch.device | str | None = None,
    overlap: bool = True,
    loss_scale: float | None = None,
    loss_scale_window: int | None = None,
    hysteresis: int | None = None,
    consecutive_hysteresis: bool = False,
    min_loss_scale: float | None = None,
    elementwise: bool | Sequence[bool | None] | None = None,
    init: Init = None,
    shard_size: int | Literal["machine"] | None = None,
    disk_path: str | os.PathLike[str] | None = None,
    disk_ratio: float | Literal["auto"] = 1.0,
) -> tuple[Model, ShardedOptimizer | list[ShardedOptimizer] | None]:
    """Shards a model and its optimizer in place, from rank 0's weights. Collective.

    It returns the same two objects. The optimizer is then also a ShardedOptimizer. A model that is
    sharded already keeps its weights, and its former optimizer ends.

    Args:
        model: Any module. It keeps its class, its names and its parameter objects.
        optimizer: Any torch.optim.Optimizer that has not stepped yet, or None for a model that is
            only run. A list of them, for different parameters, gives a list back. Parameters
            outside the optimizers, or without `requires_grad`, are frozen.
        stage: 1 shards optimizer state, 2 also gradients, and 3 also parameters.
        units: The modules, or classes of modules, that are gathered together. None picks the
            repeated blocks, and large embeddings and heads that are not tied. The rest of the model
            is the root unit.
        weights: A safetensors file, model folder, hub name or state dict to start from.
        dtype: Converts parameters and buffers, as Module.to() does. Master weights stay in float32.
        reduce_dtype: The type of gradients on the wire, to which each rank's sum is rounded. None
            sends them as they arrive.
        clip_norm: Clips the norm of the whole gradient at every step.
        accumulation_steps: The backward passes in a step, so that stage 1 can reduce during the
            last. Every pass counts, however many there are.
        offload_ratio: The share of gradient shards and optimizer state that lives in host memory
            and is updated by the CPU, from 0 to 1. "auto" is the least that fits
            `device_limit_bytes`, which it needs.
        offload_params: At stage 3, whether parameter shards are offloaded too. "memory" offloads
            them, but keeps them off the disk.
        device_limit_bytes: The most device memory that the library may plan. Leave room for
            activations. None is what is free.
        host_limit_bytes: The same for host memory.
        bucket_bytes: The most gradient bytes in one reduction; a larger unit travels alone. None:
            an eighth of the gradients, up to 32 MiB.
        prefetch_bytes: How far stage 3 gathers ahead; 0 is off. None: the largest unit other than
            the root, or an eighth of the model up to 32 MiB if that is more.
        keep_bytes: A unit of at most this size stays whole on every rank. None is 256 KiB.
        comm: The ranks to shard over. None: those of the process group, or else of the launcher.
        timeout: Seconds to wait for an absent rank, if there is no `comm`. None: SHARDWIRE_TIMEOUT,
            or else the longer of 600 and the process group's timeout.
        device: Where to train; "cuda" is the GPU of the local rank. None: where the parameters are,
            or from the meta device, CUDA if there is any.
        overlap: Whether gathers and reductions run on side streams, beside the computation.
        loss_scale: The first loss scale. None: 65536 if a trained parameter is float16, otherwise
            1.
        loss_scale_window: The scale doubles after this many steps with no overflow; 0 fixes it.
            None: 1000 if a trained parameter is float16, otherwise 0.
        hysteresis: The scale halves from this overflow on. None is 1.
        consecutive_hysteresis: Whether the count of overflows starts again after each clean step,
            and not only when the scale doubles.
        min_loss_scale: Having to halve at this scale is an error. None is 1.
        elementwise: Whether the optimizer treats each element apart, so that it can run on shards.
            Otherwise it gets whole tensors. None: only if it is known to. A list has one for each
            optimizer.
        init: Fills the tensors on the meta device that `weights` lacks, a unit at a time. True
            follows the model's own rule. A function is called with modules, as by Module.apply().
        shard_size: Hybrid sharding. Groups of this many consecutive ranks, or with "machine" the
            ranks of each machine, hold a whole copy of the state. None shards over all ranks.
        disk_path: A folder on a fast local disk, for a share of the offloaded state.
        disk_ratio: That share, from 0 to 1. "auto" is the least that fits `host_limit_bytes`, which
            it needs.
    """
    self_test()
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")
    if dtype is not None and dtype not in _refusals.TRAINED_DTYPES:
        raise ValueError(f"dtype must be torch.float32, bfloat16 or float16, not {dtype!r}")
    if not (init is None or isinstance(init, bool) or callable(init)):
        raise TypeError(f"init must be True or a function that takes a module, not {init!r}")
    if accumulation_steps is not None and accumulation_steps < 1:
        raise ValueError(f"accumulation_steps must be at least 1, not {accumulation_steps}")
    if offload_ratio == "auto" and device_limit_bytes is None:
        raise ValueError(
            'offload_ratio="auto" needs device_limit_bytes: the device memory that activations'
            " leave free. Without it, the model's state could take all of the device"
        )
    if disk_ratio == "auto" and host_limit_bytes is None:
        raise ValueError(
            'disk_ratio="auto" needs host_limit_bytes: the memory of each rank that data loaders'
            " leave free. Without it, the model's state could take all of the memory"
        )
    if disk_path is None and disk_ratio != 1:
        raise ValueError("disk_ratio needs disk_path, the folder for that share of the state")
    if comm is not None and timeout is not None:
        raise ValueError("timeout is a setting of the communicator; give either comm or timeout")
    several = isinstance(optimizer, (list, tuple))
    optimizers: Any = optimizer if several else [] if optimizer is None else [optimizer]
    _refusals.check_initialized(model)
    choice = Choice(model, optimizers, elementwise)
    config = sw.OptimizerConfig(
        stage=stage,
        algorithm=choice.algorithm,
        groups=choice.group_count,
        clip_norm=clip_norm,
        bucket_bytes=bucket_bytes,
        prefetch_bytes=prefetch_bytes,
        keep_bytes=keep_bytes,
        reduce_dtype="auto" if reduce_dtype is None else reduce_dtype,
        overlap=overlap,
        offload_ratio=offload_ratio,
        offload_params=offload_params,
        device_limit_bytes=device_limit_bytes,
        host_limit_bytes=host_limit_bytes,
        loss_scale=loss_scale,
        loss_scale_window=loss_scale_window,
        hysteresis=hysteresis,
        consecutive_hysteresis=consecutive_hysteresis,
        min_loss_scale=min_loss_scale,
        follow_edits=True,
        shard_size=shard_size,
        disk_path=disk_path,
        disk_ratio=disk_ratio,
    )
    units = list(units) if isinstance(units, Iterator) else units  # It is read twice.
    layout = lay_out(model, units, dtype, keep_bytes)
    groups = choice.groups
    trained = {parameter: group for parameter, group in groups.items() if parameter.requires_grad}
    _refusals.check_modules(model, trained)
    _check_parameters(layout, trained, dtype)
    _refusals.check_shared_memory(model, layout, trained)
    device = _choose_device(layout, device, comm)
    former = Former(model)
    if weights is not None and not init:
        compute_meta_buffers(model)

    return_freed_memory(device)
    comm = comm or connect(device, timeout)
    if comm.world_size > 1:
        _refusals.check_for_several_ranks(model)
    description = sw.Model()
    choice.add_rules(description, torch.device(comm.device))
    _describe(description, layout, trained, dtype)
    state = State(model, layout, comm, description, config)
    state.gradients.accumulation_steps = accumulation_steps
    choice.check(state)
    broadcaster = Broadcaster(state.backend)
    loader = None
    if broadcaster.decision(lambda: _has_source(model, weights, init)):
        loader = Loader(
            broadcaster,
            model,
            weights,
            required=lambda target: target.tensor.is_meta and not init,
            advice=". To fill what it lacks, give init=True",
            copies=copies_in(model),
            may_grow=bool(init),
        )
    numbers: dict[torch.Tensor, int] = {p.parameter: i for i, p in enumerate(layout.placements)}
    # The library takes the parameters' values at once. The buffers' wait here.
    initialized: dict[torch.Tensor, torch.Tensor | None] = {}

    def like_of(parameter: nn.Parameter) -> torch.Tensor:
        return torch.empty(parameter.shape, dtype=dtype_of(parameter, dtype), device="meta")

    def take(tensor: torch.Tensor, values: torch.Tensor | None) -> None:
        initialized[tensor] = None if isinstance(tensor, nn.Parameter) else values
        if isinstance(tensor, nn.Parameter):
            write_tensor(state, broadcaster, numbers[tensor], like_of(tensor), values)

    def source_of(tensor: torch.Tensor, values: torch.Tensor | None = None) -> torch.Tensor | None:
        if loader and loader.has(tensor):
            return loader.read(tensor)
        return initialized.get(tensor, tensor if values is None else values)

    if init:
        # Units that don't depend on keep_bytes or dtype give the same values under all settings.
        initialize(model, lay_out(model, units), init, broadcaster, loader, take)
    if loader:
        loader.warn_of_lacking(initialized, adapter_tensors(model) if init else ())

    layer_weights = _layer_weights(model)

    # Nothing above has changed the model, and nothing below refuses it.
    with torch.inference_mode(False), torch.no_grad():
        for tensor, placement in enumerate(layout.placements):
            parameter, like = placement.parameter, like_of(placement.parameter)
            values = former.take(parameter)
            if parameter not in initialized:
                write_tensor(state, broadcaster, tensor, like, source_of(parameter, values))
            member = state.adopt(placement, like, trained=parameter in trained)
            state.hooks += hook_gradient(member.parameter)
            if parameter in layer_weights:
                state.gradients.layer_weights.add(tensor)
            if parameter in groups and not member.trained:
                state.gradients.stateless.add(tensor)
        former.end()
        place_buffers(model, broadcaster, source_of, state.backend.device, dtype)
    return_freed_memory(device)
    state.hooks += hook_tied_heads(model)
    if not all(unit.resident for unit in state.units):
        watch_compiled_graphs()
    for site in layout.sites:
        ModuleHooks(state, layout, site)
    Generation(state, model)
    methods: dict[str, Any] = {"zero_grad": state.zero_model_grad}
    if not hasattr(model, "no_sync"):
        methods["no_sync"] = partial(no_sync, state)
    vars(model).update(methods)
    state.methods = list(methods)
    with torch.inference_mode(False):
        sharded = choice.take_over(state)
    return model, sharded if several else next(iter(sharded), None)


def _layer_weights(model: nn.Module) -> set[nn.Parameter]:
    """Those of linear, convolution and norm layers, whose backward computes a new gradient."""
    return {
        parameter
        for module in model.modules()
        if next(module.children(), None) is None and not isinstance(module, nn.Embedding)
        for name, parameter in module.named_parameters()
        if name in ("weight", "bias")
    }


def _check_parameters(
    layout: Layout, trained: dict[nn.Parameter, int], dtype: torch.dtype | None
) -> None:
    if not layout.placements:
        raise ValueError("the model has no parameters")
    for placement in layout.placements:
        parameter, name = placement.parameter, placement.names[0]
        element = dtype_of(parameter, dtype)
        _refusals.check_parameter(parameter, name, element, trained=parameter in trained)


def _describe(
    description: sw.Model,
    layout: Layout,
    groups: dict[nn.Parameter, int],
    dtype: torch.dtype | None,
) -> None:
    for index, name in enumerate(layout.unit_names):
        description.add_unit(name, outer=index == ROOT)
    for placement in layout.placements:
        parameter, (name, *aliases) = placement.parameter, placement.names
        group, element = groups.get(parameter), dtype_of(parameter, dtype)
        tensor = description.add_tensor(placement.unit, name, parameter.shape, element, group=group)
        for alias in aliases:
            description.add_alias(tensor, alias)


def _choose_device(
    layout: Layout, asked: torch.device | str | None, comm: sw.Communicator | None
) -> torch.device:
    found = {placement.parameter.device for placement in layout.placements}
    found = {device for device in found if device.type != "meta"}
    if comm is not None:
        device = torch.device(comm.device)
        if asked is not None and str(asked) not in (device.type, str(device)):
            raise ValueError(f"device is {asked}, but comm is on {device}")
        return device
    if asked is not None:
        return torch.device(asked)
    if len(found) > 1:
        raise ValueError(
            f"the parameters are on {sorted(map(str, found))}; give device= to pick one"
        )
    return found.pop() if found else torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _has_source(model: nn.Module, weights: Weights | None, init: Init) -> bool:
    named = (*model.named_parameters(), *model.named_buffers())
    empty = [name for name, tensor in named if tensor.is_meta]
    if empty and weights is None and not init:
        raise ValueError(
            f"{listing(empty)}: tensors on the meta device need shard(weights=...) or init=True"
        )
    return weights is not None
