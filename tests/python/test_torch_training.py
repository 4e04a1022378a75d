"""Sharded training gives the weights of one plain PyTorch process."""

import copy
import inspect
from functools import partial

import pytest
import torch
from torch import nn

import shardwire.torch as swt
from ranks import DEVICE
from unsharded import (
    RELEASING,
    STAGES,
    WIDTH,
    Block,
    Net,
    adamw,
    assert_same_weights,
    batch,
    build,
    compare,
    every_world,
    ranks,
    reference_step,
    run,
    sgd,
    shard,
    sharded_step,
    squares,
    tokens,
)


@every_world
def test_each_optimizer_follows_pytorch(world_size):
    optimizers = [
        partial(torch.optim.SGD, lr=0.05),
        partial(torch.optim.SGD, lr=0.05, momentum=0.8, nesterov=True),
        partial(torch.optim.SGD, lr=0.01, momentum=0.8, dampening=0.3, maximize=True),
        partial(torch.optim.Adam, lr=0.01, betas=(0.8, 0.9), eps=1e-4, weight_decay=0.1),
        partial(torch.optim.AdamW, lr=torch.tensor(0.01), eps=1e-4),
    ]
    if "decoupled_weight_decay" in inspect.signature(torch.optim.Adam).parameters:
        decoupled = {"weight_decay": 0.5, "decoupled_weight_decay": True}
        optimizers.append(partial(torch.optim.Adam, eps=1e-4, **decoupled))

    def body():
        for make in optimizers:
            compare(optimizer=lambda model, make=make: make(model.parameters()), clip_norm=0.5)

    run(world_size, body)


@every_world
def test_settings_do_not_change_the_result(world_size):
    def body():
        compare(keep_bytes=None, bucket_bytes=None)
        compare(prefetch_bytes=0, overlap=False)
        compare(offload_ratio=0.5)
        compare(offload_ratio=1.0, offload_params=True, stages=[3])
        compare(units=[])
        compare(units=[Block, nn.Linear])

    run(world_size, body)


@pytest.mark.parametrize("world_size", [1, 2, 3, 4])
def test_ranks_that_own_nothing_take_part(world_size):
    class Tiny(nn.Module):
        def __init__(self):
            super().__init__()
            self.parts = nn.ParameterList(torch.randn(shape) for shape in [(3,), (), (0, 2)])

        def forward(self, x):
            return x[:, :3] * self.parts[0] + self.parts[1] + self.parts[2].sum()

    run(world_size, compare, Tiny)


class Experts(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(width, width) for _ in range(4))

    def forward(self, x, chosen):
        return x + sum(torch.tanh(self.experts[index](x)) for index in chosen)


def routed(choose):
    def forward(net, x):
        for block in net.blocks:
            x = block(x, net.chosen)
        return x

    def loss(model, rank, step):
        model.chosen = choose(rank, step)
        return squares(model, rank, step)

    return partial(Net, Experts, run=forward), loss


@every_world
def test_ranks_may_produce_gradients_in_opposite_orders(world_size):
    make, loss = routed(lambda rank, _: range(4)[:: -1 if rank % 2 else 1])
    run(world_size, compare, make, loss, bucket_bytes=1)


@every_world
def test_ranks_may_use_different_experts_and_an_idle_one_is_untouched(world_size):
    make, loss = routed(lambda rank, _: [rank % 2, rank % 2 + 1])

    def body():
        model, _ = compare(make, loss)
        name = "blocks.1.experts.3.weight"
        assert torch.equal(swt.full_state_dict(model)[name], build(make).state_dict()[name].cpu())

    run(world_size, body)


@every_world
def test_a_parameter_idle_for_a_step_keeps_its_value_moments_and_count(world_size):
    make, loss = routed(lambda _, step: [0] if step == 1 else [0, 1])
    run(world_size, compare, make, loss, adamw, offload_ratio=1.0)


@every_world
def test_every_pass_counts_however_many_were_announced(world_size):
    def body():
        for ratio in (0.0, 1.0):
            compare(passes=(3, 1, 5), accumulation_steps=1, offload_ratio=ratio, clip_norm=1.0)
            for stage in STAGES:
                model, optimizer = shard(
                    lambda: nn.Linear(1, 1, bias=False),
                    lambda model: torch.optim.SGD(model.parameters(), lr=1.0),
                    stage=stage,
                    accumulation_steps=4,
                    offload_ratio=ratio,
                )
                swt.load_weights(model, {"weight": torch.zeros(1, 1)})
                for step in (1, 2):
                    for gradient in (1.0, 2.0, 4.0, 8.0):
                        model(torch.tensor([gradient], device=DEVICE)).backward()
                    optimizer.step()
                    assert swt.full_state_dict(model)["weight"].item() == -15 * step

    run(world_size, body)


@every_world
def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all(world_size):
    def body():
        for stage in STAGES:
            reference = build()
            plain = adamw(reference)
            model, optimizer = shard(optimizer=adamw, stage=stage)
            for step, poison in enumerate([float("inf"), float("nan")]):
                mask = torch.zeros(WIDTH, device=DEVICE)
                mask[0] = poison if ranks()[0] == world_size - 1 else 0
                hook = model.last.bias.register_hook(mask.add)
                sharded_step(model, optimizer, squares, step)
                hook.remove()
                assert optimizer.step_skipped
                sharded_step(model, optimizer, squares, step)
                assert not optimizer.step_skipped
                reference_step(reference, plain, squares, step)
            assert_same_weights(model, reference)

    run(world_size, body)


@every_world
def test_tied_weights_have_one_state_and_all_their_names(world_size):
    class Tied(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding = nn.Embedding(37, WIDTH)
            self.blocks = nn.Sequential(Block(), Block(), Block())
            self.head = nn.Linear(WIDTH, 37, bias=False)
            self.head.weight = self.embedding.weight
            self.blocks[2].up.weight = self.blocks[0].up.weight

        def forward(self, x):
            return self.head(self.blocks(self.embedding(x)))

    def loss(model, rank, step):
        logits = model(tokens(rank, step)).flatten(0, 1)
        return nn.functional.cross_entropy(logits, tokens(step, rank, 1).flatten())

    def asks_for_the_gradient(model, rank, step):
        (gradient,) = torch.autograd.grad(loss(model, rank, step + 1), model.head.weight)
        return loss(model, rank, step) * gradient.norm()

    def hooks_the_gradient(model, rank, step):
        if "triples" not in vars(model):
            model.triples = model.head.weight.register_hook(lambda gradient: 3 * gradient)
        return loss(model, rank, step)

    def freezes_the_weight(model, rank, step):
        model.head.weight.requires_grad_(True)
        result = loss(model, rank, step)
        model.head.weight.requires_grad_(False)
        return result

    def body():
        for units in (None, [nn.Embedding, nn.Linear]):
            model, _ = compare(Tied, loss, units=units)
            weights = swt.full_state_dict(model)
            assert weights["head.weight"] is weights["embedding.weight"]
        for odd_loss in (asks_for_the_gradient, hooks_the_gradient, freezes_the_weight):
            compare(Tied, odd_loss, passes=(2, 1), stages=[3])

    run(world_size, body)


@every_world
def test_frozen_layers_pass_gradients_on_and_are_released(world_size):
    def make():
        net = Net(depth=16, width=64)
        net.blocks.requires_grad_(False)
        return net

    def loss(model, rank, step):
        return model(batch(rank, step, shape=(2, 64))).square().mean()

    def body():
        block_bytes = 4 * sum(p.numel() for p in Block(64).parameters())
        _, optimizer = compare(make, loss, prefetch_bytes=2 * block_bytes)
        assert optimizer.stats()["gathered_bytes_peak"] < 5 * block_bytes
        # Each frozen block has a shard, and no gradient or momentum.
        assert optimizer._state.library.plan.state_bytes < 20 * block_bytes / world_size

    run(world_size, body)


@every_world
def test_evaluation_between_steps_changes_no_bit_and_costs_no_prefetch(world_size):
    def train(stage, evaluations):
        model, optimizer = shard(stage=stage)
        for step in range(3):
            sharded_step(model, optimizer, squares, step)
        model.run = lambda net, x: net.blocks[2](net.blocks[0](x))
        for index in range(evaluations):
            with torch.inference_mode() if index % 2 else torch.no_grad():
                model(batch(index))
        model.run = None
        before = optimizer.stats()
        sharded_step(model, optimizer, squares, 3)
        counts = [optimizer.stats()[k] - before[k] for k in ("prefetch_hits", "prefetch_misses")]
        return swt.full_state_dict(model), counts

    def body():
        for stage in STAGES:
            (weights, counts), (expected, expected_counts) = train(stage, 5), train(stage, 0)
            torch.testing.assert_close(weights, expected, rtol=0, atol=0)
            assert counts == expected_counts
        assert counts[0] > counts[1]

    run(world_size, body)


@every_world
def test_mixed_types_are_kept(world_size):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH).bfloat16())
            self.scale = nn.Parameter(torch.ones(WIDTH))
            self.order = nn.Parameter(torch.randperm(WIDTH), requires_grad=False)
            self.register_buffer("shift", torch.randn(WIDTH))

        def forward(self, x):
            return ((x.bfloat16() @ self.weight) * self.scale + self.shift)[:, self.order]

    def body():
        for stage in STAGES:
            reference = build(Mixed)
            model, optimizer = shard(Mixed, stage=stage)
            assert [p.dtype for p in model.parameters()] == [
                p.dtype for p in reference.parameters()
            ]
            reference_step(reference, sgd(reference), squares, 0)
            sharded_step(model, optimizer, squares, 0)
            assert_same_weights(model, reference, tolerance=1e-2)

    run(world_size, body)


@every_world
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_16_bit_training_updates_fp32_master_weights(world_size, dtype):
    scale = 1024.0 if dtype == torch.float16 else 1.0

    def body():
        master = build()
        plain = sgd(master)
        for step in range(3):
            for rank in range(world_size):
                rounded = copy.deepcopy(master).to(dtype)
                (squares(rounded, rank, step) * scale).backward()
                for p, q in zip(master.parameters(), rounded.parameters(), strict=True):
                    gradient = q.grad.float() / scale / world_size
                    p.grad = gradient if p.grad is None else p.grad + gradient
            plain.step()
            plain.zero_grad()
        for stage in STAGES:
            model, optimizer = shard(stage=stage, dtype=dtype, loss_scale=scale)
            for step in range(3):
                sharded_step(model, optimizer, squares, step)
            expected = copy.deepcopy(master).to(dtype)
            assert_same_weights(model, expected, tolerance=torch.finfo(dtype).eps / 2)

    run(world_size, body)


@every_world
def test_groups_and_their_order_are_kept(world_size):
    def grouped(model):
        tensors = [[], [model.blocks[1].up.weight], [], [model.last.bias]]
        groups = [{"params": p, "lr": 0.02 * (i + 1)} for i, p in enumerate(tensors)]
        return torch.optim.SGD(groups)

    def body():
        reference = build()
        plain = grouped(reference)
        for step in range(2):
            reference_step(reference, plain, squares, step)
        for stage in STAGES:
            model, optimizer = shard(optimizer=grouped, stage=stage)
            assert [len(group["params"]) for group in optimizer.param_groups] == [0, 1, 0, 1]
            for step in range(2):
                sharded_step(model, optimizer, squares, step)
            assert_same_weights(model, reference)

    run(world_size, body)


@every_world
def test_a_frozen_reference_model_runs_beside_a_trained_one(world_size):
    def body():
        def distill(teacher):
            def loss(model, rank, step):
                x = batch(rank, step)
                with torch.no_grad():
                    target = teacher(x)
                return (model(x) - target).square().mean() + teacher(model(x)).square().mean()

            return loss

        for stage in STAGES:
            reference = build()
            plain = sgd(reference)
            teacher, nothing = swt.shard(build(seed=1), None, stage=stage, **RELEASING)
            model, optimizer = shard(stage=stage)
            for step in range(3):
                reference_step(reference, plain, distill(build(seed=1)), step)
                sharded_step(model, optimizer, distill(teacher), step)
            assert nothing is None
            assert_same_weights(model, reference)
            assert_same_weights(teacher, build(seed=1), tolerance=0)

    run(world_size, body)
