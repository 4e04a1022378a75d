"""PyTorch's own wrappers, unmodified, give on Shardwire's back end what they give on Gloo."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed import fsdp, pipelining
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel

import shardwire.torch as swt
from groups import one_and_three, run_in_group
from ranks import DEVICE
from unsharded import (
    Block,
    assert_same_weights,
    assert_trains_like,
    batch,
    build,
    reference_step,
    sgd,
    shard,
    squares,
)

needs_fsdp2 = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="needs PyTorch 2.6")


def on_both(run):
    """Asserts that run(back end, device) gives the same tensors. Gloo's are the CPU's."""
    ours, gloos = run("shardwire", DEVICE), run("gloo", "cpu")
    torch.testing.assert_close(ours, gloos, rtol=1e-5, atol=1e-5, check_device=False)


def train(model, device, steps=3):
    optimizer = sgd(model)
    for step in range(steps):
        model(batch(dist.get_rank(), step).to(device)).square().mean().backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()


def fully_sharded(mesh, seed=0):
    model = build(seed=seed).to(mesh.device_type)
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def whole_weights(model):
    return {name: weight.full_tensor().clone() for name, weight in model.state_dict().items()}


@one_and_three
def test_ddp(world_size):
    def run(backend, device):
        model = build(seed=dist.get_rank()).to(device)
        model.unused = torch.nn.Linear(2, 2, device=device)
        torch.nn.init.ones_(model.unused.weight), torch.nn.init.ones_(model.unused.bias)
        model.register_buffer("counts", torch.full((3,), dist.get_rank(), device=device))
        options = {"bucket_cap_mb": 1e-4, "find_unused_parameters": True}
        group = dist.new_group(backend=backend)
        train(DistributedDataParallel(model, process_group=group, **options), device)
        return model.state_dict()

    run_in_group(world_size, lambda _rank: on_both(run))


def test_ddp_reports_a_peer_that_has_left():
    def body(rank):
        model = DistributedDataParallel(build())
        loss = squares(model, rank, 0)
        if rank == 0:
            with pytest.raises(RuntimeError, match="rank 1"):
                loss.backward()
                dist.barrier()

    run_in_group(2, body)


@needs_fsdp2
@one_and_three
def test_fsdp2_and_its_checkpoints(world_size, tmp_path):
    def run(backend, device):
        group = dist.new_group(backend=backend)
        mesh = DeviceMesh.from_group(group, device)
        model = fully_sharded(mesh)
        train(model, device)
        results = [whole_weights(model)]
        options = {"checkpoint_id": tmp_path / backend / "now", "process_group": group}
        dcp.save(model.state_dict(), **options)
        later = options | {"checkpoint_id": tmp_path / backend / "later"}
        background = later | {"process_group": dist.new_group(backend=backend)}
        saving = dcp.async_save(model.state_dict(), **background)
        train(model, device, steps=1)
        saving.result(60)
        for source in (options, later):
            fresh = fully_sharded(mesh, seed=1)
            dcp.load(fresh.state_dict(), **source)
            torch.testing.assert_close(whole_weights(fresh), results[0], rtol=0, atol=0)
        return [*results, whole_weights(model)]

    run_in_group(world_size, lambda _rank: on_both(run))


@needs_fsdp2
def test_hybrid_sharding():
    def run(backend, device):
        grid = torch.arange(4).view(2, 2)
        groups = [
            dist.new_subgroups_by_enumeration(ranks.tolist(), backend=backend)[0]
            for ranks in (grid.T, grid)
        ]
        mesh = DeviceMesh.from_group(groups, device, grid, mesh_dim_names=("replica", "shard"))
        model = fully_sharded(mesh)
        train(model, device)
        return whole_weights(model)

    run_in_group(4, lambda _rank: on_both(run))


def test_a_pipeline_of_two_stages():
    old = torch.__version__ < "2.6"  # It must be told the shapes, and its 1F1B hangs on Gloo.

    def run(backend, device):
        rank, group, results = dist.get_rank(), dist.new_group(backend=backend), []
        x, target = (batch(seed, shape=(8, 6)).to(device) for seed in (1, 2))
        for kind in (pipelining.ScheduleGPipe, pipelining.Schedule1F1B)[: 1 if old else 2]:
            block, losses = build(Block, seed=rank).to(device), []
            shapes = {"input_args": x[:2]} if old else {}
            stage = pipelining.PipelineStage(block, rank, 2, x.device, group=group, **shapes)
            schedule = kind(stage, 4, loss_fn=torch.nn.functional.mse_loss)
            for _ in range(2):
                schedule.step(target=target, losses=losses) if rank else schedule.step(x)
            results.append([losses, [weight.grad for weight in block.parameters()]])
        assert len(losses) == 4 * rank and block.up.weight.grad.any()
        return results

    run_in_group(2, lambda _rank: on_both(run))


@one_and_three
def test_shard_and_the_deepspeed_layer_work_beside_the_group(world_size, tmp_path):
    def body(rank):
        model, optimizer = shard()
        assert_trains_like(build(), model, optimizer)
        with swt.gathered(model, write=True):
            model.last.bias.data.fill_(rank + 1)
            dist.broadcast(model.last.bias, world_size - 1)
        assert swt.full_state_dict(model)["last.bias"].tolist() == [world_size] * 6

        dist.destroy_process_group()
        place = {"rank": rank, "world_size": world_size}
        swt.init_distributed("shardwire", init_method=f"file://{tmp_path}/store", **place)
        model = build()
        config = {"train_micro_batch_size_per_gpu": 4, "zero_optimization": {"stage": 3}}
        config["gradient_clipping"] = 0
        engine, *_ = swt.initialize(model=model, optimizer=sgd(model), config=config)
        engine.backward(squares(engine, rank, 0))
        engine.step()
        reference = build()
        reference_step(reference, sgd(reference), squares, 0)
        assert_same_weights(model, reference)
        swt.comm.all_reduce(count := torch.ones(1, device=DEVICE))
        assert (count.item(), dist.get_backend()) == (world_size, "shardwire")

    run_in_group(world_size, body)
