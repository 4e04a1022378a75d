"""What DeepSpeed's scripts use beside the loop: whole values, layout hints, and their last save."""

import enum
import gc
import os
import weakref
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn

import shardwire as sw
import shardwire.torch as deepspeed
from ranks import host_only, run_ranks
from shardwire.dsconfig import ConfigWarning
from shardwire.torch._state import state_of
from shardwire.torch.deepspeed import utils
from shardwire.torch.deepspeed.runtime.zero.partition_parameters import ZeroParamStatus
from system import sync_files_only
from test_engine import accelerator, launch_with_mpi, loss_of, make_model, start, train  # noqa: F401

HALF_OFFLOADED = {"offload_optimizer": {"device": "cpu", "ratio": 0.5}}


def assert_same(actual, expected, **tolerances):
    torch.testing.assert_close(actual, expected, check_device=False, **tolerances)


def check_whole_values(rank, world, stage, kind, make, key, zero):
    """Reads and replaces each value between steps, and does the same to a plain model."""
    plain = make_model()
    optimizer = make(plain.parameters())
    engine = start(stage, optimizer=kind, gradient_clipping=0.5, zero=zero)
    pairs = list(zip(engine.parameters(), plain.parameters(), strict=True))
    with pytest.raises(RuntimeError, match="has no gradient to set"):
        utils.safe_set_full_grad(pairs[0][0], torch.zeros(6, 6))
    with pytest.raises(ValueError, match="no state 'other' with a value for each element"):
        utils.safe_get_full_optimizer_state(pairs[0][0], "other")
    for step in range(3):
        engine.backward(loss_of(engine, step, rank))
        optimizer.zero_grad()
        for other in range(world):
            (loss_of(plain, step, other) / world).backward()
        for ours, theirs in pairs:
            assert_same(utils.safe_get_full_grad(ours), theirs.grad)
            theirs.grad = theirs.grad.flip(0) * 3
            utils.safe_set_full_grad(ours, theirs.grad)
        engine.step()
        norm = nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
        assert engine.get_global_grad_norm() == pytest.approx(float(norm), rel=1e-4)
        optimizer.step()
        for ours, theirs in pairs:
            assert utils.safe_get_full_grad(ours) is None
            state = optimizer.state[theirs][key]
            assert_same(utils.safe_get_full_optimizer_state(ours, key), state)
            assert_same(utils.safe_get_full_fp32_param(ours), theirs.data)
            utils.safe_set_full_optimizer_state(ours, state.copy_(state.flip(0)), key)
            utils.safe_set_full_fp32_param(ours, theirs.data.mul_(0.9))
    assert_same(deepspeed.full_state_dict(engine.module), plain.state_dict())


def check_whole_values_in_fp16(rank):
    model = make_model()
    model[3].bias.requires_grad = False
    engine = start(3, model, fp16={"enabled": True, "loss_scale": 64}, gradient_clipping=0)
    assert (engine.loss_scale(), engine.dynamic_loss_scale()) == (64, False)
    weight, exact = model[0][0].weight, torch.linspace(0.1, 0.2, 36).view(6, 6)
    utils.safe_set_full_fp32_param(weight, exact)
    assert_same(utils.safe_get_full_fp32_param(weight), exact, rtol=0, atol=0)
    assert_same(deepspeed.full_state_dict(model)["0.0.weight"], exact.half(), rtol=0, atol=0)
    engine.backward(loss_of(engine, 0, rank))
    scaled = utils.safe_get_full_grad(weight)
    assert_same((scaled / 64).half(), deepspeed.full_grad(weight))
    utils.safe_set_full_grad(weight, torch.full((6, 6), 64.0))
    engine.step()
    assert_same(utils.safe_get_full_fp32_param(weight), exact - 0.1)
    assert utils.safe_get_full_fp32_param(model[3].bias) is None
    with pytest.raises(ValueError, match="is not trained"):
        utils.safe_set_full_fp32_param(model[3].bias, torch.zeros(1))
    with pytest.raises(ValueError, match=r"has the shape \(6, 6\), but the value has \(6,\)"):
        utils.safe_set_full_fp32_param(weight, torch.zeros(6))


@pytest.mark.parametrize("world", [1, 3])
def test_whole_gradients_weights_and_state_are_read_and_set(world):
    adam = ({"type": "AdamW"}, lambda p: torch.optim.AdamW(p, weight_decay=0), "exp_avg")
    adagrad = ({"type": "Adagrad"}, torch.optim.Adagrad, "sum")
    lamb = ({"type": "Lamb"}, deepspeed.ops.lamb.FusedLamb, "exp_avg_sq")

    def body(rank):
        for stage, recipe, zero in (
            (1, adam, {}),
            (3, adam, HALF_OFFLOADED),
            (2, adagrad, HALF_OFFLOADED),
            (3, lamb, {}),
        ):
            check_whole_values(rank, world, stage, *recipe, zero)
        check_whole_values_in_fp16(rank)
        for recipe in (adam, lamb):
            check_whole_values(rank, world, 3, *recipe, {"mics_shard_size": 1})

    run_ranks(world, body)


def lacking(parameters, status=ZeroParamStatus):
    return [p for p in parameters if hasattr(p, "ds_id") and p.ds_status == status.NOT_AVAILABLE]


def check_a_save_that_gathers_what_has_a_ds_id(rank, path):
    """Rank 0 first saves state_dict() alone, as DeepSpeed-Chat does."""
    engine = start(3, bf16={"enabled": True}, zero={"stage3_param_persistence_threshold": 20})
    model = engine.module
    train(engine, 0, 2)
    expected = dict(deepspeed.full_state_dict(model))
    if rank == 0:
        with pytest.warns(UserWarning, match="this file will not load"):
            torch.save(model.state_dict(), path)
        for weights_only in (True, False):
            with pytest.raises(RuntimeError, match="saved without its weights"):
                torch.load(path, weights_only=weights_only)
        absent = engine.module_state_dict(prefix="m.")["m.0.0.weight"]
        assert (absent.shape, absent.dtype) == ((6, 6), torch.bfloat16)
        for use in (absent.cpu, absent.clone, absent.data_ptr, lambda: absent.data):
            with pytest.raises(RuntimeError, match="save_16bit_model"):
                use()
        with pytest.raises(RuntimeError, match="incompatible tensor type"):
            make_model()[0][0].weight.data = absent
    weights = {"frequencies": model.frequencies.cpu()}
    for name, parameter in model.named_parameters():
        assert (parameter.ds_shape, parameter.ds_numel) == (parameter.shape, parameter.numel())
        with deepspeed.zero.GatheredParameters(lacking([parameter])):
            assert not lacking([parameter])
            weights[name] = parameter.data.cpu()
    if rank == 0:
        torch.save(weights, path)
        assert_same(torch.load(path), expected, rtol=0, atol=0)
    deepspeeds_own = enum.Enum("ZeroParamStatus", "AVAILABLE NOT_AVAILABLE")
    assert len(lacking(model.parameters(), deepspeeds_own)) == 8
    with deepspeed.zero.GatheredParameters(model.parameters()):
        assert_same(dict(engine.module_state_dict()), expected)
    whole = engine._zero3_consolidated_16bit_state_dict()
    assert whole is None if rank else whole.keys() == expected.keys()
    assert not any(hasattr(p, "ds_id") or hasattr(p, "ds_status") for p in start(2).parameters())


class Sometimes(nn.Module):
    """Only a step's first micro-batch uses `rare`."""

    def __init__(self):
        super().__init__()
        self.body, self.rare = make_model(), nn.Linear(6, 6)
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return self.body(self.rare(x) if self.calls % 3 == 1 else x)


def check_a_checkpoint_inside_an_update(folder, stage, **keys):
    saving, steady = (
        start(stage, Sometimes(), gradient_accumulation_steps=3, **keys) for _ in "ab"
    )
    train(steady, 0, 6)
    train(saving, 0, 4)
    for tag, more in (("a", 0), ("b", 1), ("c", 1)):
        with pytest.warns(UserWarning, match="between the micro-batches"):
            saving.save_checkpoint(folder, tag)
        train(saving, saving.micro_steps, more)
    assert saving.get_global_grad_norm() == pytest.approx(steady.get_global_grad_norm())
    assert_same(*(deepspeed.full_state_dict(each.module) for each in (saving, steady)))
    for passes in (0, 1):  # What reads the gradients after a save sees all of them.
        for engine in (saving, steady):
            train(engine, 0, 2 - passes)
            if engine is saving:
                with pytest.warns(UserWarning, match="between the micro-batches"):
                    saving.save_checkpoint(folder, "d", save_latest=False)
            if passes:
                engine.scale(loss_of(engine, 0, engine.global_rank)).backward()
        norms = (nn.utils.clip_grad_norm_(each.parameters(), 0.1) for each in (saving, steady))
        assert_same(*norms)
        for engine in (saving, steady):
            train(engine, 0, 1 + passes)
    assert_same(*(deepspeed.full_state_dict(each.module) for each in (saving, steady)))
    saving.load_checkpoint(folder)
    assert (saving.global_steps, saving.micro_steps) == (1, 3)


def check_a_checkpoint_just_before_a_step(folder):
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)))
    engine = start(3, model, zero={"reduce_bucket_size": 1})
    train(engine, 0, 1)
    engine.backward(loss_of(engine, 1, engine.global_rank))
    with pytest.warns(UserWarning, match="between the micro-batches"):
        engine.save_checkpoint(folder)
    engine.step()
    assert engine.get_global_grad_norm() > 0 and engine.optimizer.stats()["spill_bytes"] == 0


class SampleCounter:
    def __init__(self):
        self.samples, self.rule = 0, lambda samples: samples

    def step(self, increment):
        self.samples += increment

    def state_dict(self):
        return dict(vars(self))

    def load_state_dict(self, state):
        self.samples, self.rule = state["samples"], state["rule"]


def check_odd_schedulers_buffers_and_folders(folder):
    model = make_model()
    model.register_buffer("transposed", torch.rand(2, 3).T)
    config = {"optimizer": {"type": "Adam"}, "train_batch_size": 6}
    with pytest.warns(UserWarning, match="checkpoints leave out rule of the scheduler"):
        engine = deepspeed.initialize(model=model, lr_scheduler=SampleCounter(), config=config)[0]
    train(engine, 0, 2)

    with mock.patch("os.fsync", sync_files_only), pytest.warns(UserWarning, match="leave out"):
        engine.save_checkpoint(folder)
        engine.save_16bit_model(folder, "model.safetensors")
    saved = safetensors.torch.load_file(folder / "model.safetensors")
    assert_same(saved["transposed"], model.transposed)
    train(engine, 2, 1)
    with pytest.warns(UserWarning, match="lacks rule of the scheduler"):
        engine.load_checkpoint(folder)
    assert engine.lr_scheduler.samples == 12


def test_the_last_save_of_a_script_works(tmp_path):
    def body(rank):
        check_a_save_that_gathers_what_has_a_ds_id(rank, tmp_path / "pytorch_model.bin")
        check_a_checkpoint_inside_an_update(tmp_path / "1", 1, optimizer={"type": "Lion"})
        check_a_checkpoint_inside_an_update(tmp_path / "2", 2, zero=HALF_OFFLOADED)
        check_a_checkpoint_inside_an_update(tmp_path / "3", 3, fp16={"enabled": 1, "loss_scale": 8})
        check_a_checkpoint_just_before_a_step(tmp_path / "4")
        check_odd_schedulers_buffers_and_folders(tmp_path / "odd")

    run_ranks(3, body)


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Linear(6, 6) for _ in range(3))

    def forward(self, x):
        return sum(expert(x) for expert in self.experts)


class Reader(nn.Linear):
    def forward(self, x, weight):
        return super().forward(x) @ weight


class Hinted(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.mixture = nn.Sequential(Experts())
        self.readers = nn.ModuleList(Reader(6, 6) for _ in range(2))
        deepspeed.zero.register_external_parameter(self.readers[1], self.readers[0].weight)

    def forward(self, x):
        x = self.mixture(x)
        for reader in self.readers:
            x = reader(x, self.readers[0].weight)
        return x


def check_hints(rank):
    plain = Hinted()
    sum(loss_of(plain, 0, other) / 2 for other in range(2)).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    for hint in (
        Experts,
        "Experts",
        {"classes": [f"{__name__}.Experts"]},
        {"names": "mixture.0"},
        {"name_suffixes": ["ture.0"]},
    ):
        model, zero = Hinted(), {"leaf_module": hint} if isinstance(hint, dict) else {}
        if not zero:
            assert utils.set_z3_leaf_modules(model, [hint]) == [model.mixture[0]]
        engine = start(3, model, zero=zero, gradient_clipping=0)
        units = [unit.presence.name for unit in state_of(model).units]
        assert units == ["root", "mixture.0", "readers.0", "readers.1"]
        train(engine, 0, 1)
        assert_same(deepspeed.full_state_dict(model), plain.state_dict())
    with pytest.raises(ValueError, match="no module of the classes"):
        utils.set_z3_leaf_modules(plain, ["Absent"])
    with pytest.warns(ConfigWarning, match=r"leaf_module\.names: no module matches 'absent'"):
        start(3, zero={"leaf_module": {"names": ["absent"]}})


def check_what_stays_in_fp32():
    def wide(precision, **keys):
        model = make_model()
        model._keep_in_fp32_modules_strict, model[1]._keep_in_fp32_modules = ["3.b"], ["0.w*t"]
        start(2, model, **{precision: {"enabled": True}}, data_types=keys)
        return [name for name, p in model.named_parameters() if p.dtype == torch.float32]

    assert wide("bf16") == ["3.bias"]
    assert wide("fp16", keep_in_fp32_modules="auto") == ["1.0.weight", "3.bias"]
    assert wide("fp16", keep_in_fp32_modules=["2.0.bias"]) == ["2.0.bias"]
    assert wide("bf16", keep_in_fp32_modules=[]) == []


def check_an_engines_life():
    engine = start(3, gradient_accumulation_steps=2)
    timer, weights = engine.tput_timer, make_model(1).state_dict()
    train(engine, 0, 4)
    assert timer.avg_samples_per_sec() == -float("inf")
    engine.empty_partition_cache()
    train(engine, 4, 4)
    timer.update_epoch_count()
    assert (timer.epoch_count, timer.global_step_count) == (1, 4)
    assert timer.avg_samples_per_sec() == pytest.approx(8 / timer.total_elapsed_time)
    assert engine.get_batch_info() == (4, 1, 2) and engine.dynamic_loss_scale()
    for load in (None, lambda src, dst: dst.load_state_dict(src)):
        train(engine, 0, 2)
        engine.load_module_state_dict({"module": weights}, custom_load_fn=load)
        assert_same(deepspeed.full_state_dict(engine.module), weights)
    engine.destroy()
    with pytest.raises(sw.Error, match="was destroyed"):
        engine.step()
    assert_same(deepspeed.full_state_dict(engine.module), weights)
    return weakref.ref(state_of(engine.module))


def test_hints_for_the_layout_and_the_engines_housekeeping():
    def body(rank):
        check_hints(rank)
        check_what_stays_in_fp32()
        gc.disable()
        assert check_an_engines_life()() is None

    run_ranks(2, body)


@host_only
def test_under_mpirun_a_script_finds_torchruns_variables_and_its_gpu():
    def body(rank):
        launch_with_mpi(rank)
        del os.environ["MASTER_PORT"]
        with (
            mock.patch.dict(os.environ, DS_ACCELERATOR="cuda", MPI_LOCALRANKID="3"),
            mock.patch("torch.cuda.set_device") as set_device,
            mock.patch.multiple("torch.cuda", device_count=lambda: 8, current_device=lambda: 0),
        ):
            deepspeed.comm.local_device()
            set_device.assert_called_once_with(3)
            os.environ["WORLD_SIZE"] = "16"  # So mpirun has started what starts the ranks.
            assert deepspeed.comm.get_local_rank() == 0
        os.environ["LOCAL_RANK"] = "0"  # As in containers with one GPU each.
        for _ in range(2):
            engine = start()
            assert engine.local_rank == 0
            assert (os.environ["RANK"], os.environ["WORLD_SIZE"]) == (str(rank), "2")
            address = (os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
            assert torch.distributed.TCPStore(*address).num_keys() > 0
            torch.distributed.barrier()
            torch.distributed.destroy_process_group()

    run_ranks(2, body)
