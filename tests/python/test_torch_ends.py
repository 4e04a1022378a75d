"""Large embeddings and heads are units of their own, and can be used as if they were the root's."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch import nn
from torch.utils.checkpoint import checkpoint

import shardwire.torch as swt
from ranks import run_ranks
from shardwire.cli import main
from unsharded import (
    Block,
    adamw,
    assert_same_weights,
    batch,
    build,
    compare,
    ranks,
    shard,
    sharded_step,
    tokens,
)

WIDTH = 32
VOCABULARY = 2051


def call(function, *arguments):
    return function(*arguments)


CHECKPOINTS = [partial(checkpoint, use_reentrant=reentrant) for reentrant in (False, True)]


class Trunk(nn.Module):
    def __init__(self, block, wrap):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.blocks = nn.ModuleList(block(WIDTH) for _ in range(3))
        self.norm = nn.LayerNorm(WIDTH)
        self.wrap = wrap

    def forward(self, x, *arguments):
        x = x if x.is_floating_point() else self.embed(x)
        for block in self.blocks:
            x = self.wrap(block, x, *arguments)
        return self.norm(x)


class Language(nn.Module):
    """Its forward is `run(self, *arguments)`."""

    def __init__(self, run=lambda net, x: net.head(net.trunk(x)), block=Block, wrap=call):
        super().__init__()
        self.trunk = Trunk(block, wrap)
        self.head = nn.Linear(WIDTH, VOCABULARY)
        self.run = run

    def forward(self, *arguments):
        return self.run(self, *arguments)


def words(*seeds):
    return tokens(*seeds, vocabulary=VOCABULARY, shape=(6,))


def loss(model, rank, step):
    return model(words(rank, step)).square().mean()


def chunked(hidden, weight):
    return sum((chunk @ weight.t()).logsumexp(-1).mean() for chunk in hidden.chunk(3))


class Fused(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, weight):
        context.save_for_backward(hidden, weight.t())
        return (hidden @ weight.T).logsumexp(-1).sum()

    @staticmethod
    def backward(context, gradient):
        hidden, turned = context.saved_tensors
        logits = (hidden @ turned).softmax(-1) * gradient
        return logits @ turned.T, logits.T @ hidden


def inside(read, net, x):
    return read(net.trunk(x), net.head.weight)


def afterwards(read, model, rank, step):
    return read(model.trunk(words(rank, step)), model.head.weight)


def assert_lean(model, optimizer):
    """The ends are released while a block runs, and no gradient has missed its bucket."""
    shown = []
    ends = (model.trunk.embed.weight, model.head.weight)

    def look(*_):
        shown.extend("released" in repr(weight) for weight in ends)

    model.trunk.blocks[1].register_forward_pre_hook(look)
    model.trunk.blocks[1].up.weight.register_hook(look)
    sharded_step(model, optimizer, loss, 0)
    assert len(shown) >= 4 and all(shown)
    stats = optimizer.stats()
    assert (stats["spilled_units"], stats["spill_bytes"], stats["gathered_bytes"]) == (0, 0, 0)


def test_losses_that_read_the_weight_of_the_head_train_as_in_plain_pytorch():
    def body(_rank):
        assert_lean(*compare(Language, loss))
        reads = [chunked, Fused.apply, *(partial(wrap, chunked) for wrap in CHECKPOINTS)]
        for read, wrap in zip(reads, [*CHECKPOINTS, call, CHECKPOINTS[1]], strict=True):
            make = partial(Language, partial(inside, read), wrap=wrap)
            assert_lean(*compare(make, loss, passes=(1, 2), stages=(2, 3)))
            compare(make, partial(afterwards, read), passes=(1, 2), stages=[3])

    run_ranks(2, body)


def test_a_compiled_loss_reads_the_weight_of_the_head_in_one_graph():
    def body(_rank):
        # PyTorch 2.4 can't trace a sharded weight that is an argument, in any unit.
        whole = torch.compile(chunked, backend="aot_eager", fullgraph=torch.__version__ >= "2.5")
        assert_lean(*compare(partial(Language, partial(inside, whole)), loss, stages=[3]))

        def compiled(model, rank, step):
            return torch.compile(model, backend="aot_eager")(words(rank, step))

        compare(partial(Language, partial(inside, Fused.apply)), compiled, stages=[3])
        later = torch.compile(lambda *operands: chunked(*operands), backend="aot_eager")
        compare(Language, partial(afterwards, later), stages=[3])

    run_ranks(1, body)


def test_ranks_may_call_the_ends_as_often_as_each_likes():
    def uneven(net, x, heads):
        hidden = net.trunk(x)
        return sum((net.head(hidden[i]).square().mean() for i in range(heads)), hidden.std())

    def uneven_loss(model, rank, step):
        embeds = batch(rank, step, shape=(6, WIDTH)).requires_grad_(model.trunk.wrap is not call)
        return model(words(rank, step) if (rank + step) % 2 else embeds, (rank + step) % 3)

    def body(_rank):
        for wrap in (call, *CHECKPOINTS):
            _, optimizer = compare(partial(Language, uneven, wrap=wrap), uneven_loss, stages=(2, 3))
            assert optimizer.stats()["spilled_units"] == 0

    run_ranks(3, body)


def test_ranks_may_differ_in_a_projector_a_frozen_embedding_and_with_blocks_outside_the_graph():
    def projecting(net, x, rank):
        hidden = net.trunk.embed(x)
        if rank:
            hidden = hidden + net.project(batch(rank, shape=(6, VOCABULARY)))
        return net.head(net.trunk(hidden))

    def with_projector():
        net = Language(projecting)
        net.project = nn.Linear(VOCABULARY, WIDTH)
        return net

    def soft(net, x, rank):
        hidden = net.trunk.embed(x)
        if rank:
            hidden = (
                hidden
                + net.trunk.norm.weight[:1].expand(6, VOCABULARY) @ net.trunk.embed.weight / 99
            )
        return net.head(net.trunk(hidden))

    def frozen():
        net = Language(soft)
        net.trunk.embed.requires_grad_(False)
        return net

    def around_the_blocks(net, x, rank):
        hidden = net.trunk.embed(x) if rank else batch(rank, shape=(6, WIDTH))
        with torch.no_grad():
            taught = net.trunk(hidden)
        return net.head(taught + hidden)

    def by_rank(model, rank, step):
        return model(words(rank, step), rank).square().mean()

    def embedding_again(net, x, rank):
        hidden = net.trunk(x)
        return net.head(hidden + net.trunk.embed(x) if rank else hidden)

    def body(_rank):
        languages = [partial(Language, run) for run in (around_the_blocks, embedding_again)]
        for make in (with_projector, frozen, *languages):
            compare(make, by_rank, stages=[3])

    run_ranks(2, body)


class Peeking(Block):
    def forward(self, x, net):
        return super().forward(x) * net.head.weight[:6] + net.trunk.embed(words(0))


def through_an_early_view(net, x):
    turned = net.trunk.embed.weight.T
    return net.trunk(x) @ turned + net.head.bias + net.trunk.embed.weight.data[:, 0]


def twice(net, x):
    return net.head(net.trunk(net.trunk(x) + net.head.weight.data[0]))


def leaving_early(net, x):
    return net.head(net.trunk.blocks[0](net.trunk.embed(x)))


def with_backward_inside(net, x):
    hidden = net.trunk(x)
    (slope,) = torch.autograd.grad(net.head(hidden).square().mean(), hidden, retain_graph=True)
    return net.head(hidden + slope)


def test_the_ends_may_be_used_anywhere_in_forward_and_on_their_own():
    def in_pieces(model, rank, step):
        return model.head(model.trunk(model.trunk.embed(words(rank, step)))).square().mean()

    def all_recomputed(wrap, model, rank, step):
        return wrap(model, batch(rank, step, shape=(6, WIDTH)).requires_grad_()).square().mean()

    def body(_rank):
        options = {"passes": (1, 2), "stages": (2, 3)}
        compare(partial(Language, lambda net, x: net.trunk(x, net), Peeking), loss, **options)
        for run in (through_an_early_view, twice, leaving_early, with_backward_inside):
            compare(partial(Language, run), loss, **options)
        compare(Language, in_pieces, **options)
        for wrap in CHECKPOINTS:
            compare(Language, partial(all_recomputed, wrap), stages=[3])

    run_ranks(2, body)


def tied():
    model = Language()
    model.head.weight = model.trunk.embed.weight
    return model


def test_tied_ends_and_given_units_stay_in_the_root_and_checkpoints_fit_either_layout(tmp_path):
    def body(_rank):
        for make, units in ((tied, None), (Language, Block)):
            model, optimizer = shard(make, adamw, units=units)
            with pytest.raises(RuntimeError, match="its unit 'root'"):
                model.head.weight.sum()
        sharded_step(model, optimizer, loss, 0)
        swt.save(tmp_path, model, optimizer)
        split, resumed = shard(Language, adamw)
        with pytest.raises(RuntimeError, match="its unit 'head'"):
            split.head.bias.sum()
        swt.load(tmp_path, split, resumed)
        sharded_step(model, optimizer, loss, 1)
        sharded_step(split, resumed, loss, 1)
        assert_same_weights(split, swt.full_state_dict(model), tolerance=1e-7)

    run_ranks(2, body)


@pytest.mark.parametrize("make", [Language, tied])
def test_the_plan_command_lays_a_model_out_as_shard_does(tmp_path, capsys, make):
    zero = {"stage": 3, "stage3_param_persistence_threshold": 0}
    zero["offload_optimizer"] = {"device": "cpu", "ratio": 0.3}
    config = tmp_path / "ds.json"
    config.write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": zero}))

    def body(rank):
        if rank == 0:
            weights = {name: p.detach().cpu() for name, p in build(make).named_parameters()}
            save_file(weights, tmp_path / "model.safetensors")
        _, optimizer = shard(
            make, adamw, dtype=torch.bfloat16, bucket_bytes=None, offload_ratio=0.3
        )
        return optimizer._state.library.plan, ranks()[1]

    planned, world_size = run_ranks(2, body)[0]
    arguments = ["--model", str(tmp_path), "--ranks", str(world_size), "--json"]
    assert main(["plan", str(config), *arguments]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["device_bytes"] == pytest.approx(planned.device_bytes, rel=0.02)
    assert report["host_bytes"] == pytest.approx(planned.host_bytes, rel=0.05)
