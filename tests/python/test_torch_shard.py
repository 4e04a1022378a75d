"""What shard() accepts, keeps and refuses."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from unsharded import (
    RELEASING,
    WIDTH,
    Block,
    Net,
    adamw,
    assert_same_weights,
    assert_trains_like,
    at_each_stage,
    build,
    compare,
    sgd,
    shard,
    squares,
)


def test_shard_keeps_the_objects_and_starts_from_rank_0():
    def make():
        net = Net()
        net.register_buffer("noise", torch.randn(3))
        net.register_buffer("mask", torch.randn(9) > 0, persistent=False)
        net.register_buffer("positions", torch.arange(3).expand(2, 3))
        return net

    def body(rank, stage):
        model, expected = build(make, seed=rank), build(make)
        optimizer, parameters = adamw(model), list(model.named_parameters())
        assert swt.shard(model, optimizer, stage=stage, **RELEASING) == (model, optimizer)
        assert type(model) is Net and isinstance(optimizer, torch.optim.AdamW)
        for (name, p), (new_name, q) in zip(parameters, model.named_parameters(), strict=True):
            assert name == new_name and p is q and isinstance(q, nn.Parameter)
            assert q.shape == expected.get_parameter(name).shape and q.device.type == DEVICE
        assert_same_weights(model, expected, tolerance=0)
        assert torch.equal(model.mask, expected.mask)

    at_each_stage(body)


def test_a_process_group_or_a_communicator_of_the_caller_is_used(tmp_path, monkeypatch):
    def body(rank):
        with sw.Communicator.from_env(device=DEVICE) as comm:
            compare(comm=comm)
            alone = comm.split(rank)
            model, _ = swt.shard(build(seed=rank), comm=alone)
            assert_same_weights(model, build(seed=rank), tolerance=0)
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        # The launcher's variables would now put each rank in a job of its own.
        monkeypatch.setenv("TORCHELASTIC_RUN_ID", f"{tmp_path.name}-{rank}")
        compare(timeout=60)

    run_ranks(2, body)


def test_what_is_not_supported_is_refused_by_name_and_leaves_the_model_alone():
    def used(model):
        optimizer = adamw(model)
        optimizer.state[model.last.bias]["step"] = 1
        return optimizer

    def body(_rank):
        model = build()
        for optimizer, options, message in [
            (torch.optim.LBFGS(model.parameters()), {}, "LBFGS"),
            (torch.optim.Adam(model.parameters(), differentiable=True), {}, "differentiable"),
            (used(model), {}, "has state"),
            (sgd(build()), {}, "not a parameter of the model"),
            (None, {"units": [nn.Conv1d]}, "Conv1d"),
            (None, {"units": [Block()]}, "not part of the model"),
            (None, {"units": [model.blocks]}, "'blocks' can't be a unit"),
            (None, {"units": "Block"}, "modules or classes"),
            (None, {"dtype": torch.int8}, "dtype"),
            (None, {"stage": 4}, "stage"),
            (sgd(model), {"offload_ratio": 1.5}, "offload_ratio"),
            (sgd(model), {"offload_ratio": "auto"}, "needs device_limit_bytes"),
            (torch.optim.SGD([{"params": model.parameters(), "lr": -1.0}]), {}, "lr"),
        ]:
            with pytest.raises((ValueError, TypeError, NotImplementedError), match=message):
                swt.shard(model, optimizer, **options)
        aliased = nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2))
        aliased[1].weight.data = aliased[0].weight.data.t()
        for other, message in [
            (aliased, "'0.weight' and '1.weight' are two parameters in the same memory"),
            (nn.Embedding(3, 3, sparse=True), "sparse"),
            (nn.Linear(2, 2).double(), "'weight' is torch.float64"),
            (nn.LazyLinear(2), "UninitializedParameter"),
            (nn.Linear(2, 2, device="meta"), "weights="),
        ]:
            with pytest.raises((ValueError, NotImplementedError), match=message):
                swt.shard(other, sgd(other), device=DEVICE)
        with pytest.raises(ValueError, match="not sharded"):
            swt.full_state_dict(model)
        model, optimizer = swt.shard(model, sgd(model), units=model.blocks)
        with pytest.raises(ValueError, match="already sharded"):
            swt.shard(model, optimizer)
        assert_trains_like(build(), model, optimizer)

    run_ranks(2, body)


@pytest.mark.skipif(
    not hasattr(getattr(torch, "jit", None), "script"), reason="this PyTorch has no TorchScript"
)
def test_torchscript_is_refused_by_name():
    def body(_rank):
        model = nn.Sequential(torch.jit.script(nn.Linear(2, 2)))
        with pytest.raises(NotImplementedError, match="TorchScript"):
            swt.shard(model, sgd(model), device=DEVICE)

    run_ranks(2, body)


def test_shard_does_not_need_the_class_of_torchscript():
    def body(_rank):
        model = build()
        optimizer = sgd(model)
        # PyTorch's own optimizer.step looks the class up, so it is hidden from shard alone.
        with pytest.MonkeyPatch.context() as patch:
            patch.delattr(torch.jit, "ScriptModule", raising=False)
            swt.shard(model, optimizer, device=DEVICE)
        assert_trains_like(build(), model, optimizer)

    run_ranks(2, body)


def test_ranks_with_different_models_all_fail():
    def body(rank):
        with pytest.raises(sw.Error) as failure:
            shard(partial(Net, width=WIDTH + rank))
        assert failure.value.status == sw.Status.MISMATCH

    run_ranks(2, body)


def test_a_model_that_another_wrapper_reduces_or_has_partitioned_is_refused(tmp_path):
    def body(rank):
        dist.init_process_group("gloo", f"file://{tmp_path}/store", rank=rank, world_size=2)
        wrapper = nn.parallel.DistributedDataParallel(build())
        for outer in (wrapper, nn.Sequential(wrapper)):
            with pytest.raises(NotImplementedError, match="inside DistributedDataParallel"):
                swt.shard(outer, sgd(outer))
        swt.shard(wrapper.module, sgd(wrapper), stage=2)
        with pytest.raises(NotImplementedError, match="inside DistributedDataParallel"):
            squares(wrapper, rank, 0)
        for mark, other in [("ds_id", "DeepSpeed"), ("_fsdp_flattened", "FSDP")]:
            model = build()
            setattr(model.last.bias, mark, 1)
            with pytest.raises(NotImplementedError, match=f"'last.bias' .* partitioned by {other}"):
                swt.shard(model, sgd(model))
        model = build()
        parallelize_module(model.last, init_device_mesh("cpu", (2,)), ColwiseParallel())
        with pytest.raises(NotImplementedError, match=r"'last.weight' is a DTensor.* the C API"):
            swt.shard(model, sgd(model))

    run_ranks(2, body)
