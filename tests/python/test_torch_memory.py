"""The memory that a rank's process really takes."""

import ctypes
import gc
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, GPUS, host_only, run_ranks
from system import descriptors_and_threads
from unsharded import STAGES, Net, adamw, batch, build, shard, sharded_step

MIB = 1 << 20
WIDTH = 512
DEPTH = 24
MODEL_BYTES = DEPTH * 4 * 4 * WIDTH**2
large_net = partial(Net, depth=DEPTH, width=WIDTH)


def kibibytes(file, key):
    lines = Path("/proc/self", file).read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def used_bytes():
    """Private memory, and this process's share of what ranks map from each other."""
    ctypes.CDLL(None).malloc_trim(0)
    return 1024 * (kibibytes("status", "RssAnon") + kibibytes("smaps_rollup", "Pss_Shmem"))


def peak_without_code():
    """A forked rank maps PyTorch's code as it runs it, in an amount that the page cache decides."""
    return 1024 * (kibibytes("status", "VmHWM") - kibibytes("status", "RssFile"))


def loss(model, rank, step):
    return model(batch(rank, step, shape=(2, model.first.in_features))).square().mean()


def load_large_net(path, optimizer=adamw):
    with torch.device("meta"):
        model = large_net()
    return swt.shard(model, optimizer and optimizer(model), weights=path, device=DEVICE)


@host_only
def test_peak_memory_falls_with_the_number_of_ranks(tmp_path):
    path = tmp_path / "model.safetensors"
    run_ranks(1, lambda _: save_file(build(large_net).state_dict(), path))

    def training(_rank):
        start, samples = used_bytes(), []

        def sample(*_):
            samples.append(used_bytes() - start)

        model, optimizer = load_large_net(path)
        model.blocks[DEPTH // 2].register_forward_hook(sample)
        model.blocks[1].register_full_backward_hook(sample)
        for step in range(2):
            sharded_step(model, optimizer, loss, step)
            sample()
        return max(samples)

    def loading(_rank):
        Path("/proc/self/clear_refs").write_text("5")
        start = peak_without_code()
        load_large_net(path, optimizer=None)
        return peak_without_code() - start

    one, two, four = (max(run_ranks(world_size, training)) for world_size in (1, 2, 4))
    assert one > 4 * MODEL_BYTES  # Weights, gradients and two moments.
    assert two < 0.65 * one and four < 0.42 * one
    assert max(run_ranks(4, loading)) < 0.6 * MODEL_BYTES


@host_only
def test_the_original_weights_are_freed_and_units_of_many_sizes_hoard_nothing():
    def make():
        widths = [1024 + 8 * index for index in range(25)]
        return nn.Sequential(*map(nn.Linear, widths, widths[1:]))

    def body(_rank):
        start = used_bytes()
        model = make()
        whole = sum(p.nbytes for p in model.parameters())
        swt.shard(model, prefetch_bytes=0)
        with torch.no_grad():
            model(torch.ones(1024))
        assert used_bytes() - start < 0.6 * whole

    run_ranks(4, body)


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
def test_what_pytorch_has_cached_on_the_gpu_is_given_back():
    def body(_rank):
        model = build(large_net)
        torch.empty(1024 * MIB, dtype=torch.uint8, device=DEVICE)
        swt.shard(model, adamw(model), keep_bytes=0)
        assert torch.cuda.memory_reserved() < MODEL_BYTES

    run_ranks(1, body)


def test_training_is_the_same_where_storages_are_resized_instead_of_recycled():
    def body(_rank):
        weights = []
        for recycles in (False, True):
            model, optimizer = shard()
            optimizer._state.backend.recycles &= recycles
            for step in range(3):
                sharded_step(model, optimizer, loss, step)
            weights.append(swt.full_state_dict(model))
        torch.testing.assert_close(*weights, rtol=0, atol=0)

    run_ranks(2, body)


def tied():
    model = nn.Sequential(nn.Embedding(37, 8), nn.Linear(8, 37, bias=False))
    model[1].weight = model[0].weight
    return model


def test_the_gradient_of_a_tied_head_is_freed_before_the_embedding_makes_its_own():
    def body(_rank):
        model, _ = shard(tied)
        kept, freed = [], []

        def note(_module, _inputs, output):
            output.register_hook(lambda _: freed.append(kept[0].expired()))

        model[0].register_forward_hook(note)
        logits = model(torch.arange(3, device=DEVICE))
        logits.grad_fn.register_hook(
            lambda gradients, _: kept.append(StorageWeakRef(gradients[1].untyped_storage()))
        )
        logits.square().sum().backward()
        assert freed == [True]

    run_ranks(1, body)


def test_the_gradients_of_a_tied_head_and_embedding_are_added_in_place_for_a_hook():
    def body(_rank):
        model, _ = shard(tied)
        addresses = []
        logits = model(torch.arange(3, device=DEVICE))
        logits.grad_fn.register_hook(lambda gradients, _: addresses.append(gradients[1].data_ptr()))
        model[0].weight.register_hook(lambda gradient: addresses.append(gradient.data_ptr()))
        logits.square().sum().backward()
        from_the_head, total = addresses
        assert total == from_the_head

    run_ranks(1, body)


def test_memory_is_flat_over_200_steps():
    def body(_rank):
        gc.freeze()  # Collecting would otherwise copy every page that the fork shares.
        model, optimizer = shard(partial(Net, width=128), adamw)
        samples = []
        for step in range(220):
            sharded_step(model, optimizer, loss, step)
            if step in (19, 219):
                gc.collect()
                library = optimizer._state.comm.memory_usage().in_use
                device = torch.cuda.memory_allocated() if DEVICE == "cuda" else 0
                samples.append((used_bytes(), len(gc.get_objects()), library, device))
                optimizer._state.comm.barrier()  # A peer's exit would raise this rank's share.
        (process, objects, *exact), (process_after, objects_after, *exact_after) = samples
        assert process_after - process < MIB and objects_after - objects < 100
        assert exact_after == exact

    # Ranks that share a GPU wait a time slice for each collective, and here are thousands.
    run_ranks(1 if DEVICE == "cuda" and GPUS == 1 else 2, body)


def test_dropping_the_model_and_optimizer_frees_everything_at_once():
    def body(rank):
        gc.disable()
        with sw.Communicator.from_env(device=DEVICE) as comm:
            sharded_step(*shard(comm=comm), loss, 0)  # PyTorch starts its own threads once.
            before = comm.memory_usage().in_use, descriptors_and_threads()
            for stage in STAGES:
                for options in ({"comm": comm}, {}):
                    model, optimizer = shard(stage=stage, **options)
                    leftover = loss(model, rank, 0)
                    leftover.backward()
                    optimizer.step()
                    parameter = weakref.ref(model.last.weight)
                    del model, optimizer
                    assert (comm.memory_usage().in_use, descriptors_and_threads()) == before
                    del leftover
                    assert parameter() is None
                    comm.barrier()

    run_ranks(2, body)


def test_the_automatic_ratio_offloads_only_what_passes_the_device_limit():
    def body(_rank):
        make = partial(shard, partial(Net, width=256), adamw, stage=2)
        limit = make()[1].stats()["device_bytes"] * 9 // 10
        _, optimizer = make(offload_ratio="auto", device_limit_bytes=limit)
        assert 0.98 * limit < optimizer.stats()["device_bytes"] <= limit
        assert optimizer.stats()["host_bytes"] > 0
        with pytest.raises(sw.Error, match="host"):
            make(offload_ratio=1.0, host_limit_bytes=4096)

    run_ranks(2, body)
