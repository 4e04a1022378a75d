"""initialize() and its engine, against plain PyTorch in one process."""

import argparse
import json
import logging
import math
import os
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch import nn

import shardwire as sw
import shardwire.torch as deepspeed
from ranks import DEVICE, host_only, run_ranks
from shardwire.dsconfig import ConfigError, ConfigWarning

MICRO = "train_micro_batch_size_per_gpu"
SGD = {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.5}}
WARMUP = {"type": "WarmupLR", "params": {"warmup_num_steps": 4, "warmup_min_lr": 0.02}}

# Optimizers import this on first use, which would cost every rank seconds.
torch.optim.SGD([torch.zeros(1)])


@pytest.fixture(autouse=True)
def accelerator(monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", DEVICE)


def make_model(seed=0):
    torch.manual_seed(seed)
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.Tanh()) for _ in range(3)]
    model = nn.Sequential(*blocks, nn.Linear(6, 1))
    model.register_buffer("frequencies", torch.tensor([1 / 3]))
    return model


def loss_of(model, index, rank):
    x = torch.randn(4, 6, generator=torch.Generator().manual_seed(10 * index + rank))
    weight = next(model.parameters())
    x = x.to(weight.device)
    return (model(x.to(weight.dtype)).float() - 3 * x[:, :1]).square().mean()


def start(stage=2, model=None, **keys):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 0, **keys.pop("zero", {})}
    config = {"optimizer": SGD, "zero_optimization": zero} | keys
    return deepspeed.initialize(model=model or make_model(), config=config)[0]


def train(engine, first, count):
    for index in range(first, first + count):
        engine.backward(loss_of(engine, index, engine.global_rank))
        engine.step()


def reference(rates, accumulation, world):
    model = make_model()
    optimizer = torch.optim.SGD(model.parameters(), momentum=0.5)
    for step, rate in enumerate(rates):
        optimizer.zero_grad()
        for index in range(step * accumulation, (step + 1) * accumulation):
            for rank in range(world):
                (loss_of(model, index, rank) / accumulation / world).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.param_groups[0]["lr"] = rate
        optimizer.step()
    return model.state_dict(), float(norm)


def stock_loop(engine, loss, _last):
    engine.zero_grad()
    engine.optimizer.zero_grad()
    engine.module.zero_grad()
    engine.backward(loss)


def direct_backward(_engine, loss, _last):
    loss.backward()


def own_boundary(engine, loss, last):
    engine.set_gradient_accumulation_boundary(last)
    engine.backward(loss / 3, scale_wrt_gas=False)


def deferred(engine, loss, last):
    assert engine.is_gradient_accumulation_boundary() == last
    with engine.no_sync():
        engine.backward(loss)


def test_each_stage_and_style_of_loop_trains_as_one_process_does():
    rates = [0.02, 0.02, 0.06, 0.02 + 0.08 * math.log(3, 4)]
    weights, norm = reference(rates, accumulation=3, world=2)

    def body(rank):
        for stage in range(4):
            for style in (stock_loop, direct_backward, own_boundary, deferred):
                engine = start(stage, scheduler=WARMUP, train_batch_size=24, **{MICRO: 4})
                for index in range(12):
                    style(engine, loss_of(engine, index, rank), index % 3 == 2)
                    engine.step()
                    assert engine.was_step_applied() == (index % 3 == 2)
                torch.testing.assert_close(deepspeed.full_state_dict(engine.module), weights)
                assert engine.get_global_grad_norm() == pytest.approx(norm, rel=1e-4)
        assert (engine.global_steps, engine.micro_steps, engine.global_samples) == (4, 12, 96)
        assert all(p.grad is None for p in engine.to(engine.device).parameters())
        assert engine.get_lr() == [0.1] and engine.frequencies is engine.module.frequencies
        return engine.global_rank, engine.world_size, deepspeed.comm.get_world_size()

    assert run_ranks(2, body) == [(0, 2, 2), (1, 2, 2)]


@pytest.mark.parametrize("steps", [(4, 4), (4, 2), (1, 4), (4, 1)])
def test_each_engine_that_a_loss_runs_through_divides_its_gradients_once(steps):
    def loss(models, index):
        x = torch.randn(4, 6, generator=torch.Generator().manual_seed(index)).to(DEVICE)
        return models[1](models[0](x) + x).square().mean()

    def body(_rank):
        plain = [make_model(seed).to(DEVICE) for seed in (0, 1)]
        optimizers = [torch.optim.SGD(model.parameters(), 0.1, momentum=0.5) for model in plain]
        engines = [
            start(3, make_model(seed), gradient_accumulation_steps=count, gradient_clipping=0)
            for seed, count in enumerate(steps)
        ]
        for index in range(8):
            engines[1].backward(loss(engines, index))
            loss(plain, index).backward()
            for engine, model, optimizer, count in zip(
                engines, plain, optimizers, steps, strict=True
            ):
                engine.step()
                nn.Sequential(engine).zero_grad()
                if (index + 1) % count == 0:
                    for parameter in model.parameters():
                        parameter.grad /= count
                    optimizer.step()
                    optimizer.zero_grad()
        for engine, model in zip(engines, plain, strict=True):
            weights = deepspeed.full_state_dict(engine.module)
            torch.testing.assert_close(weights, model.state_dict(), check_device=False)

    run_ranks(2, body)


def test_with_unmanaged_accumulation_every_step_updates():
    weights, _ = reference([0.1, 0.1], accumulation=2, world=1)

    def body(_rank):
        engine = start(1, gradient_accumulation_steps=2, managed_gradient_accumulation=False)
        for first in (0, 2):
            for index in (first, first + 1):
                engine.backward(loss_of(engine, index, 0))
            engine.step()
        torch.testing.assert_close(deepspeed.full_state_dict(engine.module), weights)

    run_ranks(1, body)


@pytest.mark.parametrize(
    ("kind", "params", "expected"),
    [
        ("WarmupLR", {"warmup_min_lr": 1}, [1, 1, 2.5, 1 + 3 * math.log(3, 4), 4, 4, 4, 4]),
        ("WarmupLR", {"warmup_max_lr": [8], "warmup_type": "linear"}, [0, 0, 2, 4, 6, 8, 8, 8]),
        (
            "WarmupDecayLR",
            {"total_num_steps": 6, "warmup_type": "linear"},
            [0, 0, 2.5e-4, 5e-4, 7.5e-4, 1e-3, 5e-4, 0, 0],
        ),
        (
            "WarmupCosineLR",
            {"total_num_steps": 7, "warmup_min_ratio": 0.5, "cos_min_ratio": 0.25},
            [0, 2, 3, 2 + 2 * math.log(3, 4), 4, 3.25, 1.75, 1, 1],
        ),
    ],
)
def test_schedules_give_deepspeeds_rates(kind, params, expected):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=4)
    scheduler = getattr(deepspeed.runtime.lr_schedules, kind)(
        optimizer, warmup_num_steps=4, **params
    )
    rates = []
    for _ in expected:
        rates.append(optimizer.param_groups[0]["lr"])
        scheduler.step()
    assert rates == pytest.approx(expected)


def test_an_overflow_skips_optimizer_and_scheduler_and_uses_up_hysteresis_first():
    def body(rank):
        engine = start(3, fp16={"enabled": True, "auto_cast": True}, scheduler=WARMUP)
        assert engine.module.frequencies.dtype == torch.float32
        before, scales = deepspeed.full_state_dict(engine.module), []
        for _ in range(3):
            loss = engine(torch.ones(1, 6, device=engine.device)).sum()
            engine.backward(loss * (math.inf if rank else 1e-3))
            engine.step()
            scales.append(engine.optimizer.cur_scale)
            assert engine.optimizer.overflow and not engine.was_step_applied()
        assert scales == [65536, 32768, 16384]
        assert (engine.skipped_steps, engine.lr_scheduler.last_batch_iteration) == (3, -1)
        torch.testing.assert_close(deepspeed.full_state_dict(engine.module), before, rtol=0, atol=0)

    run_ranks(2, body)


def test_a_job_resumes_from_latest_at_another_stage_with_the_same_bits(tmp_path):
    keys = {
        "optimizer": {"type": "AdamW"},
        "scheduler": WARMUP,
        "bf16": {"enabled": True},
        "gradient_accumulation_steps": 2,
    }

    def body(rank):
        engine = start(3, **keys)
        assert engine.load_checkpoint(tmp_path) == (None, None)
        train(engine, 0, 4)
        engine.save_checkpoint(tmp_path, client_state={"epoch": 7, "rank": rank})
        assert (tmp_path / "latest").read_text() == "global_step2"
        train(engine, 4, 4)
        engine.save_checkpoint(tmp_path, "later", save_latest=False)
        exported = [tmp_path / f"{name}{rank}.safetensors" for name in ("latest", "named")]
        sw.export(tmp_path, exported[0])
        sw.export(tmp_path / "global_step2", exported[1])
        assert exported[0].read_bytes() == exported[1].read_bytes()
        engine.save_16bit_model(tmp_path / "out")
        engine.save_16bit_model(tmp_path / "out", "model.safetensors")

        resumed = start(2, make_model(1), zero={"cpu_offload": True}, **keys)
        with pytest.raises(sw.Error, match='the folder inside it that its file "latest" names'):
            deepspeed.load(tmp_path, resumed.module)
        with pytest.raises(ValueError, match=r"pass what torch\.load gives"):
            deepspeed.load_weights(resumed.module, tmp_path / "out/pytorch_model.bin")
        train(resumed, 0, 1)
        with pytest.warns(UserWarning, match="between the micro-batches"):
            resumed.save_checkpoint(tmp_path, "inside", save_latest=False)
        path, client_state = resumed.load_checkpoint(tmp_path)
        assert (path, client_state) == (str(tmp_path / "global_step2"), {"epoch": 7, "rank": rank})
        train(resumed, 4, 4)
        assert (resumed.global_steps, resumed.get_lr()) == (4, engine.get_lr())
        weights = deepspeed.full_state_dict(resumed.module)
        assert weights["3.weight"].dtype == torch.bfloat16
        for saved in (
            torch.load(tmp_path / "out/pytorch_model.bin"),
            safetensors.torch.load_file(tmp_path / "out/model.safetensors"),
        ):
            torch.testing.assert_close(dict(saved), dict(weights), rtol=0, atol=0)

        only_weights = start(1, make_model(2), **keys)
        only_weights.load_checkpoint(tmp_path, "later", load_module_only=True)
        assert only_weights.global_steps == 0
        torch.testing.assert_close(deepspeed.full_state_dict(only_weights.module), weights)
        with pytest.raises(sw.Error, match="absent"):
            only_weights.load_checkpoint(tmp_path, "absent")

    run_ranks(2, body)


def launch_with_mpi(rank):
    for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "MASTER_ADDR"):
        del os.environ[name]
    os.environ.update(PMI_RANK=str(rank), PMI_SIZE="2", MPI_LOCALRANKID=str(rank))


def test_a_script_gets_its_arguments_data_and_helpers_under_another_launcher(tmp_path):
    config = tmp_path / "ds.json"
    config.write_text(json.dumps({MICRO: 2, "zero_optimization": {"stage": 3}}))

    def body(rank):
        launch_with_mpi(rank)
        parser = deepspeed.add_config_arguments(argparse.ArgumentParser())
        parser.add_argument("--local_rank", type=int, default=-1)
        args = parser.parse_args(["--deepspeed", "--deepspeed_config", str(config)])
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = make_model()
        engine, optimizer, loader, scheduler = deepspeed.initialize(
            args,
            model,
            optimizer=lambda parameters: deepspeed.ops.adam.FusedAdam(parameters, lr=0.5),
            training_data=list(range(8)),
            lr_scheduler=lambda made: torch.optim.lr_scheduler.ExponentialLR(made, 0.5),
            collate_fn=list,
            keep_bytes=0,
        )
        assert engine.device == torch.device(deepspeed.get_accelerator().current_device_name())
        bias = model[1][0].bias
        with deepspeed.zero.GatheredParameters([bias], modifier_rank=0):
            bias.data.fill_(5 + rank)
        assert deepspeed.full_state_dict(model)["1.0.bias"].tolist() == [5] * 6
        x = torch.ones(1, 6, device=engine.device)
        engine.backward(deepspeed.checkpointing.checkpoint(engine, x).sum())
        engine.step()
        assert scheduler.get_last_lr() == [optimizer.param_groups[0]["lr"]] == [0.25]
        assert torch.distributed.get_rank() == int(os.environ["LOCAL_RANK"]) == rank
        assert args.local_rank == rank
        batches = deepspeed.utils.RepeatingLoader(loader)
        first = [next(batches) for _ in range(len(loader))]
        assert next(batches) == first[0] and len(first) == 2
        return [sample for batch in first for sample in batch]

    assert sorted(sample for part in run_ranks(2, body) for sample in part) == list(range(8))


def test_a_schedules_open_lengths_come_from_the_arguments_and_the_data():
    def lengths(kind="WarmupDecayLR", drop_last=False, **args):
        params = {"warmup_num_steps": "auto"}
        if kind != "WarmupLR":
            params["total_num_steps"] = "auto"
        config = {
            MICRO: 4,
            "gradient_accumulation_steps": 2,
            "dataloader_drop_last": drop_last,
            "optimizer": SGD,
            "scheduler": {"type": kind, "params": params},
        }
        arguments = (argparse.Namespace(**args), make_model())
        *_, scheduler = deepspeed.initialize(*arguments, training_data=range(81), config=config)
        return scheduler.warmup_num_steps, getattr(scheduler, "total_num_steps", None)

    def body(_rank):
        assert lengths(max_steps=50, num_train_epochs=4, warmup_steps=7) == (7, 50)
        assert lengths(max_steps=-1, num_train_epochs=4, warmup_steps=0.5) == (11, 22)
        assert lengths(drop_last=True, epochs=4, warmup_steps=0, warmup_ratio=0.25) == (5, 20)
        assert lengths("WarmupLR", max_steps=40, warmup_ratio=0.1) == (4, None)
        assert lengths("WarmupCosineLR", max_train_steps=9, warmup_steps=0) == (2, 9)
        assert lengths("WarmupLR") == (1000, None)
        with pytest.raises(ConfigError, match=r"0\.1 of a run whose length is not known"):
            lengths("WarmupLR", warmup_ratio=0.1)
        torch.distributed.barrier()  # Rank 0 serves the store, which the other may still read.

    run_ranks(2, body)


def listening_addresses():
    """Of this process's TCP sockets, in the kernel's hexadecimal."""
    own = {path.resolve().name for path in Path("/proc/self/fd").iterdir()}
    tables = Path("/proc/self/net").glob("tcp*")
    rows = [line.split() for table in tables for line in table.read_text().splitlines()[1:]]
    return {row[1].split(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


@host_only
def test_on_one_machine_the_process_group_listens_only_on_loopback(caplog):
    def body(rank):
        launch_with_mpi(rank)
        del os.environ["GLOO_SOCKET_IFNAME"]
        deepspeed.init_distributed()
        assert listening_addresses() == {"0100007F"}
        assert "GLOO_SOCKET_IFNAME" not in os.environ
        deepspeed.comm.barrier()
        deepspeed.log_dist("ready", ranks=[1], level=logging.WARNING)
        return [record.message for record in caplog.records if record.name == "shardwire"]

    assert run_ranks(2, body) == [[], ["[rank 1] ready"]]


def test_what_is_missing_or_left_open_is_said():
    def body(_rank):
        with pytest.raises(ConfigError, match="needs config="):
            deepspeed.initialize(model=make_model())
        with pytest.raises(NotImplementedError, match=r"model parallelism.* the C API"):
            deepspeed.initialize(model=make_model(), config={}, mpu=object())
        with pytest.raises(ConfigError, match=r"optimizer.params: Nesterov"):
            start(optimizer={"type": "sgd", "params": {"nesterov": True}})
        open_ended = {"type": "WarmupDecayLR", "params": {"total_num_steps": "auto"}}
        with pytest.warns(ConfigWarning, match="stays at its peak"):
            start(scheduler=open_ended)
        with pytest.warns(ConfigWarning, match="DeepSpeed takes float16"):
            only_run = start(3, optimizer=None, torch_autocast={"enabled": True})
        with torch.no_grad():
            assert only_run(torch.ones(1, 6, device=only_run.device)).dtype == torch.bfloat16
        with pytest.raises(sw.Error, match="training needs"):
            only_run.step()
        with pytest.raises(AttributeError, match=r"neither .* has 'train_batch'"):
            only_run.train_batch()

    run_ranks(1, body)
