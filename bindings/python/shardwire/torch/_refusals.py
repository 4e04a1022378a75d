"""The models that shard() refuses, since it would not give plain PyTorch's result for them."""

from __future__ import annotations

from collections.abc import Container

import torch
from torch import nn

from ._layout import Layout, Placement
from ._parameters import ShardedParameter
from ._private import is_flattened_by_fsdp

TRAINED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_FROZEN_DTYPES = (
    *TRAINED_DTYPES,
    *(torch.float64, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int8, torch.uint8, torch.bool),
)
SLICES_ADVICE = (
    "shardwire.torch lacks model parallelism. For ZeRO beside tensor parallelism, use the C API or"
    " shardwire.Optimizer with all_slices: see docs/how-to/tensor-parallelism.md"
)
DDP_ADVICE = (
    "is inside DistributedDataParallel, which would reduce its gradients a second time."
    " shard() takes that wrapper's place, so leave it out. If a framework has added it, as"
    " Accelerate and Lightning do, use that framework's module in shardwire.integrations"
)


def check_modules(model: nn.Module, trained: Container[torch.Tensor]) -> None:
    for name, module in model.named_modules():
        if isinstance(module, nn.parallel.DistributedDataParallel):
            raise NotImplementedError(f"{repr(name) if name else 'the model'} {DDP_ADVICE}")
        is_embedding = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        if is_embedding and module.sparse and module.weight in trained:
            raise NotImplementedError(f"{name!r} has sparse gradients; build it with sparse=False")


def check_initialized(model: nn.Module) -> None:
    for name, parameter in model.named_parameters():
        if isinstance(parameter, nn.UninitializedParameter):
            raise NotImplementedError(
                f"{name!r} is an UninitializedParameter; run the model once before shard()"
            )


def check_for_several_ranks(model: nn.Module) -> None:
    for name, module in model.named_modules():
        is_embedding = isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        if is_embedding and module.max_norm is not None:
            raise NotImplementedError(
                f"{repr(name) if name else 'the model'} has max_norm, so each rank would edit the"
                " rows that it looks up, and no others. Build it with max_norm=None, and limit the"
                " norms of all rows after each step"
            )


def check_parameter(parameter: nn.Parameter, name: str, dtype: torch.dtype, trained: bool) -> None:
    """`dtype` is the type that it will have."""
    is_ours = isinstance(parameter, ShardedParameter)
    if not is_ours and (hasattr(parameter, "ds_id") or is_flattened_by_fsdp(parameter)):
        other = "DeepSpeed" if hasattr(parameter, "ds_id") else "FSDP"
        raise NotImplementedError(
            f"{name!r} is already partitioned by {other}; build the model without it"
        )
    if any(kind.__name__ == "DTensor" for kind in type(parameter).__mro__):
        raise NotImplementedError(
            f"{name!r} is a DTensor, and only plain parameters can be sharded. If fully_shard made"
            f" it, build the model without that. {SLICES_ADVICE}"
        )
    if not (is_ours or type(parameter) is nn.Parameter) or parameter.layout is not torch.strided:
        kind = f"{type(parameter).__name__} of layout {parameter.layout}"
        raise NotImplementedError(f"{name!r} is a {kind}; only plain parameters can be sharded")
    if dtype not in (TRAINED_DTYPES if trained else _FROZEN_DTYPES):
        role = "trained" if trained else "frozen"
        raise NotImplementedError(f"{name!r} is {dtype}, which a {role} parameter can't be")


def check_shared_memory(model: nn.Module, layout: Layout, trained: Container[torch.Tensor]) -> None:
    """Each parameter is about to get memory of its own, which would undo such a tie."""
    owners: dict[int, Placement] = {}
    for placement in layout.placements:
        if isinstance(parameter := placement.parameter, ShardedParameter):
            continue
        first = owners.setdefault(parameter.data_ptr(), placement)
        changes = parameter in trained or first.parameter in trained
        if first is not placement and parameter.data_ptr() and changes:
            raise NotImplementedError(
                f"{first.names[0]!r} and {placement.names[0]!r} are two parameters in the same"
                " memory, which is not supported. To tie them, give both modules one parameter;"
                " otherwise clone() one"
            )
    for name, buffer in model.named_buffers():
        owner = owners.get(buffer.data_ptr()) if buffer.layout is torch.strided else None
        if owner is not None and buffer.data_ptr() and owner.parameter in trained:
            raise NotImplementedError(
                f"the buffer {name!r} lies in the memory of {owner.names[0]!r}, which is not"
                " supported. Use the parameter in its place, or clone() it"
            )
