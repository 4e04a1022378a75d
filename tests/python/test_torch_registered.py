"""SHARDWIRE_NCCL_REGISTER, under which gathers land in the library's pool."""

import os

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from shardwire.torch import _backend, _private, _state
from unsharded import (
    Block,
    Net,
    assert_trains_like,
    build,
    compare,
    ranks,
    shard,
    sharded_step,
    squares,
)

DEPTH = 6


def deep(block=Block, run=None):
    return lambda: Net(block, DEPTH, run)


def register(value):
    """Call it inside a rank. On the CPU it has the adapter use the pool as on a GPU."""
    os.environ["SHARDWIRE_NCCL_REGISTER"] = value
    _backend.Backend.registers, _backend.Backend.recycles = True, False


def record_gathers(model):
    """A list that gets each later gather's offset in the pool, or None for one outside."""
    memory, offsets = _state.state_of(model).memory, []
    acquire, pool = memory.acquire, memory.pool.addresses

    def acquire_and_record(index, size):
        address = acquire(index, size)
        offsets.append(address - pool.start if address in pool else None)
        return address

    memory.acquire = acquire_and_record
    return offsets


def recomputing(net, x):
    for block in net.blocks:
        x = checkpoint(block, x, use_reentrant=False)
    return net.last(x)


class Exporting(Block):
    """Rank 0 alone keeps a bare address of a weight, and every rank edits that weight."""

    def forward(self, x):
        self.up.weight.data.clamp_(-0.2, 0.2)
        if ranks()[0] == 0:
            weight = self.down.weight.detach()
            self.kept = torch.from_dlpack(weight.__dlpack__()), weight.clone()
        return super().forward(x)


def check_steady_steps(comm):
    model, optimizer = compare(deep(), stages=(2, 3), comm=comm)
    offsets = record_gathers(model)
    sharded_step(model, optimizer, squares, 0)
    assert len(offsets) > DEPTH > len(set(offsets)) and None not in offsets
    return offsets


def check_holds(comm):
    model, optimizer = shard(deep(), comm=comm)
    offsets, reference = record_gathers(model), build(deep())
    with swt.gathered(model, write=True), torch.no_grad():
        for net in (model, reference):
            net.first.weight.mul_(2)
            net.blocks[-1].up.weight.mul_(2)
        kept = [torch.from_dlpack(p.detach().__dlpack__()) for p in model.parameters()]
    assert 0 in offsets and None in offsets
    expected = [p.detach().clone() for p in reference.parameters()]
    assert_trains_like(reference, model, optimizer)
    torch.testing.assert_close(kept, expected, rtol=0, atol=0)


def check_an_escape_on_one_rank(comm):
    model, optimizer = compare(deep(Exporting), stages=(3,), comm=comm)
    offsets = record_gathers(model)
    sharded_step(model, optimizer, squares, 0)
    if ranks()[0] == 0:
        assert all(torch.equal(*block.kept) for block in model.blocks)
    return offsets


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("value", ["1", "window", "copy-engine"] if DEVICE == "cuda" else ["1"])
def test_gathers_land_in_the_pool_and_escaped_weights_keep_their_values(world_size, value):
    def body(_rank):
        if DEVICE == "cuda" and value != "1" and torch.cuda.nccl.version() < (2, 28, 3):
            pytest.skip("it needs NCCL 2.28.3")
        register(value)
        comm = sw.Communicator.from_env(device=DEVICE)
        offsets = check_steady_steps(comm) + check_an_escape_on_one_rank(comm)
        check_holds(comm)
        compare(deep(run=recomputing), stages=(3,), comm=comm)
        if DEVICE == "cuda":
            assert comm.counter("registered_buffers") > 0
            assert (comm.counter("windows") > 0) == (value != "1")
        return offsets

    first, *others = run_ranks(world_size, body)
    assert all(offsets == first for offsets in others)


@host_only
def test_a_pytorch_that_cannot_swap_memory_is_served_or_refused_by_name():
    def body(_rank):
        register("1")
        _private.CAN_SWAP_MEMORY = False
        check_holds(None)
        _private._memory_fields = lambda _storage: [0] * 5
        with pytest.raises(RuntimeError, match=r"REGISTER needs UntypedStorage\._swap_data_ptr_"):
            shard(deep())

    run_ranks(1, body)
