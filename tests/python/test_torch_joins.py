"""How ranks whose paths differ meet again: in other collectives, other models, or a save."""

import contextlib
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn

import shardwire as sw
import shardwire.torch as swt
from groups import gloo
from ranks import host_only, run_ranks
from unsharded import (
    RELEASING,
    Net,
    assert_same_weights,
    batch,
    build,
    ranks,
    sgd,
    shard,
    squares,
)


def from_the_start_on(net, x):
    for block in net.blocks[net.start :]:
        x = block(x)
    return x


def test_ranks_skip_units_of_a_model_whose_backward_leads_into_another():
    def loss(models, rank, step):
        models[1].start = 3 * (rank == 1 and step > 0)
        return models[1](models[0](batch(rank, step))).square().mean()

    def body(rank):
        makers = (Net, partial(Net, depth=4, run=from_the_start_on))
        references = [build(make) for make in makers]
        plain = [sgd(reference) for reference in references]
        pairs = [shard(make, prefetch_bytes=0, timeout=20) for make in makers]
        models, optimizers = zip(*pairs, strict=True)
        for step in range(3):
            sum(loss(references, peer, step) / 2 for peer in range(2)).backward()
            loss(models, rank, step).backward()
            for each in (*plain, *optimizers):
                each.step()
                each.zero_grad()
        for model, reference in zip(models, references, strict=True):
            assert_same_weights(model, reference)

    run_ranks(2, body)


def test_a_model_that_joins_before_its_own_collective_may_take_any_path(tmp_path):
    def run(net, x):
        x = from_the_start_on(net, x)
        swt.join(net)
        dist.barrier()
        return net.blocks[0](x)

    def body(rank):
        with gloo(tmp_path), torch.no_grad():
            model, _ = shard(partial(Net, run=run), None, timeout=20)
            for step in range(4):
                model.start = (rank + 1) * step % 4
                model(batch(rank))

    run_ranks(2, body)


def test_an_exception_in_forward_does_not_wait_for_the_others(tmp_path):
    def run(net, x):
        x = net.blocks[0](x)
        if ranks()[0] == 1:
            raise ValueError("a bad batch")
        dist.barrier()
        return net.blocks[1](x)

    def body(rank):
        with gloo(tmp_path), torch.no_grad():
            model, _ = shard(partial(Net, run=run), None, timeout=20)
            with contextlib.suppress(ValueError):
                model(batch(rank))
            if rank == 1:
                dist.barrier()
            assert_same_weights(model, build())

    run_ranks(2, body)


def test_a_rank_that_leaves_without_a_join_is_told_of_it():
    def body(rank):
        model, optimizer = shard()
        with torch.no_grad():
            model(batch(rank))
            if rank == 0:
                return optimizer._state.comm.close()
            with pytest.raises(sw.Error, match=r"left the job.*shardwire\.torch\.join"):
                model(batch(rank))
                swt.join(model)
        return None

    run_ranks(2, body)


def test_one_rank_evaluates_while_the_others_go_on_to_train_gather_or_save(tmp_path):
    def body(rank):
        reference = build()
        plain = sgd(reference)
        model, optimizer = shard()
        for step in range(4):
            with torch.no_grad():
                for index in range(3 * (rank == 1)):
                    torch.testing.assert_close(model(batch(index)), reference(batch(index)))
            if step == 1:
                swt.save(tmp_path, model, optimizer)
            elif step == 2:
                with swt.gathered(model.blocks[0]):
                    pass
            for each in (plain, optimizer):
                each.zero_grad()
            sum(squares(reference, peer, step) / 3 for peer in range(3)).backward()
            squares(model, rank, step).backward()
            for each in (plain, optimizer):
                each.step()
        with torch.no_grad():
            for index in range(rank):
                model(batch(index))
        assert_same_weights(model, reference)

    run_ranks(3, body)


class Generator(Net):
    def generate(self, x, steps):
        with torch.no_grad():
            for _ in range(steps):
                x = torch.tanh(self(x))
        return x


def test_ranks_meet_in_torch_distributed_after_generate_or_a_join(tmp_path):
    def body(rank):
        with gloo(tmp_path):
            reference = build(Generator)
            model, _ = shard(Generator, None)
            for steps in (3 * rank, 2, 4 - 2 * rank):
                x = batch(rank)
                torch.testing.assert_close(model.generate(x, steps), reference.generate(x, steps))
                dist.barrier()
            for _ in range(rank):
                model.generate(x, 2)
            swt.join(model)
            dist.barrier()
            # A rank needs no other for units that are held, even if the model has more.
            model, _ = shard(lambda: nn.ModuleList([Generator(), Net()]), None, keep_bytes=512)
            model[0].generate(x, 3)
            for part in (model, model[0]):
                with swt.gathered(part):
                    if rank == 0:
                        model[0].generate(x, 2)
                    dist.barrier()

    run_ranks(3, body)


@host_only
@pytest.mark.parametrize("inside", [True, False])
def test_a_hang_in_another_collective_is_explained(tmp_path, inside):
    def run(self, x):
        for index, block in enumerate(self.blocks):
            if index == 1 and self.syncs:
                dist.barrier()
            x = block(x)
        return x

    def body(rank):
        with gloo(tmp_path), torch.no_grad():
            model = build(partial(Net, run=run))
            dist.barrier()
            model, _ = swt.shard(model, timeout=2, **RELEASING)
            model.syncs = inside and rank == 0
            with pytest.raises(sw.Error, match="has not arrived") as caught:
                for _ in range(2):
                    model(batch(rank))
                    if rank == 0:
                        dist.barrier()
            if rank == 1:
                dist.barrier()
        return str(caught.value)

    for message in run_ranks(2, body):
        assert ("collective calls of its own" in message) == inside
        assert ("SHARDWIRE_TIMEOUT" in message) != inside and "shardwire.torch.join" in message
