"""Any optimizer, against one plain process."""

import copy
import gc
import random
import types
import weakref

import pytest
import torch
from torch import nn

import rules
import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, run_ranks
from rules import (
    OPTIMIZERS,
    STEADY,
    Awkward,
    Plain,
    assert_same_masters,
    awkward_loss,
    of,
    optim,
    plain,
    sharded,
    three_routes,
    train,
)
from unsharded import RELEASING, STAGES, assert_same_weights, build, every_world, ranks, run


@every_world
def test_every_optimizer_matches_one_process(world_size):
    def body():
        choose = random.Random(world_size)
        for name, make in OPTIMIZERS.items():
            clip_norm = choose.choice([None, 0.5])
            reference = plain(make)
            for step in range(3):
                reference.step(awkward_loss, step, clip_norm)
            for stage in STAGES:
                options = {"offload_ratio": choose.choice([0, 0.4, 1]), "clip_norm": clip_norm}
                options["offload_params"] = stage == 3 and choose.random() < 0.3
                model, optimizers = sharded(make, stage=stage, **options)
                train(model, optimizers, range(3))
                rules.assert_same(name, model, reference)

    run(world_size, body)


@pytest.mark.parametrize(("world_size", "dtype"), [(2, torch.bfloat16), (1, torch.float16)])
def test_a_16_bit_model_trains_its_master_weights(world_size, dtype):
    def body():
        for name in STEADY:
            reference = plain(OPTIMIZERS[name], dtype)
            for step in range(3):
                reference.step(awkward_loss, step)
            for stage, ratio in zip(STAGES, (1, 0.4, 0), strict=True):
                options = {"stage": stage, "offload_ratio": ratio, "loss_scale": 1}
                model, optimizers = sharded(OPTIMIZERS[name], dtype, **options)
                train(model, optimizers, range(3))
                assert_same_masters(model, reference, name=name)
                assert_same_weights(model, reference.model, 1e-2)

    run(world_size, body)


def test_a_tensor_may_span_both_tiers_and_many_pieces():
    def body():
        def wide():
            return nn.Linear(6, 100_000)

        def loss(model, rank, step):
            return model(rules.batch(rank, step)).square().mean()

        for name in ("nadam", "adagrad", "smooth", "trust"):
            model = build(wide)
            reference = Plain(build(wide), build(wide), OPTIMIZERS[name], 2)
            model, optimizer = swt.shard(model, OPTIMIZERS[name](model), offload_ratio=0.5)
            library = optimizer._state.library
            assert all(library.state_shard(0, "master", tier).count for tier in ("device", "host"))
            for step in range(3):
                reference.step(loss, step)
                loss(model, ranks()[0], step).backward()
                optimizer.step()
                optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
            assert_same_weights(model, reference.model)

    run(2, body)


def test_an_overflow_skips_every_optimizer_and_lowers_the_scale_once():
    def body():
        model, optimizers = sharded(three_routes, torch.float16, loss_scale=2.0**40)
        before = swt.full_state_dict(model)
        train(model, optimizers, [0])
        assert [optimizer.step_skipped for optimizer in optimizers] == [True] * 3
        assert optimizers[1].loss_scale == 2.0**39
        assert not any(optimizer.state for optimizer in optimizers)
        assert_same_weights(model, before, 0)

        reference = plain(three_routes, torch.float16)
        reference.step(awkward_loss, 0)
        model, optimizers = sharded(three_routes, torch.float16, loss_scale=4)
        train(model, optimizers, [0])
        assert_same_masters(model, reference, 1e-3)
        optimizers[0].scale(awkward_loss(model, 0, 0)).backward()
        optimizers[0].step()
        model.zero_grad()
        awkward_loss(model, 0, 0).backward()
        with pytest.raises(RuntimeError, match="the loss was not scaled"):
            optimizers[1].step()

    run(2, body)


def test_the_optimizer_stays_the_callers_object():
    def body():
        reference, model = plain(rules.Counting), build(Awkward)
        optimizer, calls = rules.Counting(model), []
        optimizer.register_step_post_hook(lambda *_: calls.append(1))
        schedulers = [
            optim.lr_scheduler.LambdaLR(each, lambda step: step / 2)
            for each in (optimizer, *reference.optimizers)
        ]
        assert swt.shard(model, optimizer, **RELEASING)[1] is optimizer
        assert isinstance(optimizer, rules.Counting)
        for step in range(3):
            reference.step(awkward_loss, step, boost=2)
            train(model, optimizer, [step], boost=2)
            for scheduler in schedulers:
                scheduler.step()
        assert_same_weights(model, reference.model)
        assert calls == [1] * 3
        assert (optimizer.calls, optimizer.state["k"], optimizer.param_groups[1]["step"]) == (
            3,
            3,
            3,
        )

        optimizer.param_groups[0]["lr"] += ranks()[0]
        with pytest.raises(sw.Error, match="such as lr, differ between rank 0 and rank 1"):
            train(model, optimizer, [3])

    run(3, body)


def test_a_schedule_free_optimizer_switches_the_weights():
    def body():
        for stage, elementwise in ((2, True), (3, False)):
            reference = plain(of(rules.Averaging))
            model, optimizer = sharded(of(rules.Averaging), stage=stage, elementwise=elementwise)
            for step in range(3):
                for each in (optimizer, optimizer, *reference.optimizers):
                    each.train()
                reference.round()
                reference.step(awkward_loss, step)
                train(model, optimizer, [step])
                for each in (optimizer, *reference.optimizers):
                    each.eval()
                reference.round()
                assert_same_weights(model, reference.model)

    run(2, body)


def test_a_failure_in_one_ranks_rule_leaves_all_ranks_one_model():
    class Failing(rules.Trust):
        def update(self, group, p, state):
            if group["lr"] > 0.5 and ranks()[0] == 1:
                p.data = torch.full_like(p, torch.nan)
                raise ZeroDivisionError("in the rule")
            super().update(group, p, state)

    def body(rank):
        model, optimizer = sharded(of(Failing), stage=2)
        optimizer.param_groups[0]["lr"] = 0.75
        try:
            train(model, optimizer, [0])
        except ZeroDivisionError:
            assert rank == 1
        optimizer.param_groups[0]["lr"] = 0.01
        train(model, optimizer, [1])
        return [value.tolist() for value in swt.full_state_dict(model).values()]

    first, second = run_ranks(2, body)
    assert first == second


def test_optimizers_with_nothing_to_do_and_a_compiled_step():
    def make(model):
        rest = [p for p in model.parameters() if p is not model.idle and p is not model.pair]
        return [optim.SGD(rest, lr=0.1), rules.Trust([model.idle]), rules.Smooth([model.pair])]

    def body():
        reference, (model, optimizers) = plain(make), sharded(make)
        reference.step(awkward_loss, 0)
        awkward_loss(model, ranks()[0], 0).backward()
        for optimizer in (optimizers[2], optimizers[0], optimizers[1]):
            torch.compile(optimizer.step, backend="eager")()
        model.zero_grad()

        reference.optimizers[2].step = lambda: None
        reference.step(awkward_loss, 2)
        awkward_loss(model, ranks()[0], 2).backward()
        optimizers[2].zero_grad()
        if ranks()[0] == 0:
            swt.master_shards(model)
        for optimizer in optimizers[::-1]:
            optimizer.step()
        assert_same_weights(model, reference.model)

    run(2, body)


def test_settings_that_bitsandbytes_keeps_for_single_parameters_are_followed():
    class Managed(rules.Rule):
        def __init__(self, model):
            super().__init__(model.parameters())
            self.mng = types.SimpleNamespace(
                index2config={(0, 1): {"pace": 2}},
                pid2config={},
                module_weight_config_triple=[(model.last, "bias", {"pace": 3})],
            )

        def update(self, group, p, state):
            settings = self.mng.index2config.get(
                (0, [q is p for q in group["params"]].index(True)), {}
            )
            for module, name, own in self.mng.module_weight_config_triple:
                settings = own if getattr(module, name) is p else settings
            p -= group["lr"] * p.grad * settings.get("pace", 1)

    def body():
        reference, (model, optimizer) = plain(Managed), sharded(Managed)
        reference.step(awkward_loss, 0)
        train(model, optimizer, [0])
        assert_same_weights(model, reference.model)

    run(2, body)


def test_what_a_class_loses_is_said_at_the_start():
    class Recording(rules.Rule):
        def __init__(self, params):
            super().__init__(params)
            self.norms = []

        def update(self, group, p, state):
            self.norms.append(float(p.grad.norm()))
            state["projector"] = types.SimpleNamespace()
            p -= group["lr"] * p.grad

    def anchored(model):
        optimizer = rules.Trust(model.parameters())
        optimizer.state[model.rare]["anchor"] = model.rare.detach() + ranks()[0]
        return optimizer

    def body():
        with pytest.warns(
            UserWarning, match=r"in \['norms'\] is not kept|\['projector'\] holds"
        ) as said:
            model, optimizer = sharded(of(Recording))
        train(model, optimizer, [0])
        assert (len(said), optimizer.norms) == (2, [])
        with pytest.raises(ValueError, match="made with state that differs between ranks"):
            sharded(anchored)
        model, optimizers = sharded(three_routes, clip_norm=1.0)
        scaler = torch.amp.GradScaler(DEVICE)
        scaler.scale(awkward_loss(model, 0, 0)).backward()
        with pytest.raises(RuntimeError, match="some are still scaled"):
            scaler.step(optimizers[0])

    run(2, body)


@pytest.mark.parametrize("name", ["nadam", "smooth on whole tensors", "trust"])
def test_a_ranks_state_is_its_share(name):
    def blocks():
        return nn.Sequential(*(nn.Linear(256, 256) for _ in range(24)))

    def tensor_bytes():
        storages = [
            each.untyped_storage() for each in gc.get_objects() if type(each) is torch.Tensor
        ]
        return sum({s._cdata: s.nbytes() for s in storages if s.resizable()}.values())

    def body(_rank):
        model = build(blocks)
        model, optimizer = swt.shard(model, OPTIMIZERS[name](model), keep_bytes=0)
        before, planned = tensor_bytes(), optimizer._state.library.plan.state_bytes
        for _ in range(2):
            model(rules.batch(0, shape=(2, 256))).sum().backward()
            optimizer.step()
        counted = optimizer.stats()["state_bytes"]
        # What the plan lacks is what PyTorch holds.
        assert abs(counted - planned - (tensor_bytes() - before)) < counted / 20
        # Weights, gradients, and the rule's arrays.
        whole = (
            4 * {"trust": 3, "nadam": 4}.get(name, 5) * sum(p.numel() for p in model.parameters())
        )
        assert whole / 3 * 0.95 < counted < whole / 3 * 1.05

        alive = weakref.ref(optimizer._state)
        gc.disable()
        del model, optimizer
        assert alive() is None

    run_ranks(3, body)
