"""State on disk, against the same job in memory."""

import gc
import random
import warnings

import pytest
import torch

import rules
import shardwire as sw
import shardwire.torch as swt
from ranks import run_ranks
from rules import OPTIMIZERS
from shardwire.dsconfig import ConfigError, ConfigWarning, read_config
from shardwire.torch._own import _Views
from shardwire.torch._state import state_of
from unsharded import (
    Net,
    adamw,
    assert_same_weights,
    batch,
    build,
    compare,
    ranks,
    run,
    shard,
    sharded_step,
)

WIDE = 130  # A rank's shard of a block then has several blocks of the disk.


def wide():
    return Net(depth=2, width=WIDE)


def loss(model, rank, step):
    return model(batch(rank, step, shape=(2, WIDE))).float().square().mean()


def test_every_stage_matches_one_process(tmp_path):
    options = {"offload_ratio": 0.7, "disk_path": tmp_path, "disk_ratio": 0.6, "clip_norm": 0.5}
    run(3, compare, wide, loss, adamw, passes=(1, 2), **options)


@pytest.mark.parametrize("name", ["adamw", "nadam", "counting", "three routes"])
def test_weights_and_state_have_the_same_bits_for_any_split(name, tmp_path):
    make = OPTIMIZERS.get(name, adamw)
    on_disk = {"offload_ratio": 1.0, "disk_path": tmp_path / "made on demand"}
    splits = [
        {"offload_ratio": 1.0},
        on_disk | {"offload_params": True},
        on_disk | {"offload_params": "memory", "disk_ratio": 0.45},
    ]

    def body():
        results = []
        for split in splits:
            model, optimizers = shard(wide, make, dtype=torch.bfloat16, **split)
            optimizers = rules.as_list(optimizers)
            assert (optimizers[0].stats()["disk_bytes"] > 0) == ("disk_path" in split)
            rules.train(model, optimizers, [0], loss)
            saved = [each.state_dict() for each in optimizers], swt.master_shards(model)
            rules.train(model, optimizers, [7], loss)
            swt.load_master_shards(model, saved[1])
            for each, state in zip(optimizers, saved[0], strict=True):
                each.load_state_dict(state)
            with swt.gathered(model, write=True), torch.no_grad():
                model.blocks[1].up.weight[::2] *= 0.5
            rules.train(model, optimizers, [1, 2], loss)
            states = [each.state_dict()["state"] for each in optimizers]
            results.append((dict(swt.full_state_dict(model)), states))
        for result in results[1:]:
            torch.testing.assert_close(result, results[0], rtol=0, atol=0)

    run(2, body)


def test_the_cpu_is_never_given_device_memory_for_a_copy_of_the_state():
    def body():
        model, _optimizer = shard(wide, adamw, dtype=torch.bfloat16, stage=2)
        library = state_of(model).library
        on_gpu = sw.Array(4096, library.partition.tensor_info(0).shard_count, "float32", "cuda:0")
        for copy in (library.read_array, library.write_array):
            with pytest.raises(sw.ArgumentError, match="must be on cpu"):
                copy(0, "moment1", on_gpu)
        library.read_array = None  # What is on the device stays there.
        for name, values in swt.master_shards(model).items():
            assert values.device == model.get_parameter(name).device

    run(1, body)


def test_changing_idle_tensors_leave_no_views_of_the_windows_behind(tmp_path):
    def experts():
        return torch.nn.ModuleList([torch.nn.Linear(8, 8, bias=False) for _ in range(128)])

    def body():
        options = {"offload_ratio": 1.0, "disk_path": tmp_path, "elementwise": False}
        model, optimizer = shard(experts, OPTIMIZERS["adagrad"], stage=2, units=[], **options)
        for step in range(8):
            chosen = random.Random(step).sample(list(model), 64)
            sum(expert.weight.sum() for expert in chosen).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert sum(type(each) is _Views for each in gc.get_objects()) <= 2 * len(model)

    run(1, body)


def test_a_background_save_has_the_state_on_disk_of_its_moment(tmp_path):
    def body():
        options = {"offload_ratio": 1.0, "disk_path": tmp_path, "offload_params": True}
        model, optimizer = shard(wide, adamw, dtype=torch.bfloat16, disk_ratio=0.7, **options)
        sharded_step(model, optimizer, loss, 0)
        saving = swt.save(tmp_path / "saved", model, optimizer, wait=False)
        sharded_step(model, optimizer, loss, 1)
        saving.wait()
        stats = optimizer.stats()
        assert 0 < stats["snapshot_bytes"] < stats["disk_bytes"]

        resumed, its_optimizer = shard(wide, adamw, dtype=torch.bfloat16, offload_ratio=1.0)
        swt.load(tmp_path / "saved", resumed, its_optimizer)
        sharded_step(resumed, its_optimizer, loss, 1)
        assert_same_weights(resumed, swt.full_state_dict(model), 0)

    run(2, body)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"disk_path": "."}, "set offload_ratio too"),
        ({"disk_ratio": 0.5, "offload_ratio": 1.0}, "disk_ratio needs disk_path"),
        ({"disk_ratio": "auto", "disk_path": "."}, "needs host_limit_bytes"),
        ({"disk_path": ".", "disk_ratio": -1, "offload_ratio": 1.0}, 'from 0 to 1, or "auto"'),
        ({"offload_params": "nvme"}, 'True, False or "memory"'),
        ({"disk_path": 3, "offload_ratio": 1.0}, "disk_path must be a string"),
    ],
)
def test_bad_settings_are_refused(options, message):
    def body():
        with pytest.raises((ValueError, sw.ArgumentError), match=message):
            shard(**options)

    run(1, body)


def test_a_model_that_is_only_run_keeps_its_weights_in_a_folder_of_the_home(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))

    def body(rank):
        model, _ = shard(wide, None, offload_params=True, disk_path="~/nvme")
        with torch.no_grad():
            torch.testing.assert_close(loss(model, rank, 0), loss(build(wide), rank, 0))

    run_ranks(2, body)
    assert (tmp_path / "nvme").is_dir()


def nvme_config(optimizer, parameters, folder):
    blocks = {"offload_optimizer": optimizer, "offload_param": parameters}
    zero = {key: {"device": device, "nvme_path": str(folder)} for key, device in blocks.items()}
    zero |= {"stage": 3, "stage3_param_persistence_threshold": 0}
    return {"zero_optimization": zero, "optimizer": {"type": "AdamW"}, "aio": {"block_size": 1}}


def test_deepspeeds_nvme_configs_train_to_the_weights_of_cpu_offload(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", build().first.weight.device.type)

    def body(rank):
        weights, sizes = [], []
        for devices in (("cpu", "cpu"), ("nvme", "cpu"), ("nvme", "nvme"), ("none", "nvme")):
            config = nvme_config(*devices, tmp_path)
            engine, optimizer, *_ = swt.initialize(model=build(wide), config=config)
            for step in range(2):
                engine.backward(loss(engine, rank, step))
                engine.step()
            weights.append(dict(swt.full_state_dict(engine.module)))
            sizes.append(optimizer.stats()["disk_bytes"])
        torch.testing.assert_close(weights, [weights[0]] * 4, rtol=0, atol=1e-6)
        # In fp32 the weights are their own master weights.
        share = 4 * sum(value.numel() for value in weights[0].values()) / ranks()[1]
        assert sizes == pytest.approx([0, 2 * share, 3 * share, share], rel=0.15)

    run_ranks(2, body)


def test_what_an_nvme_config_gets_differently_is_said():
    with pytest.warns(ConfigWarning, match="keeps the offloaded optimizer state there too"):
        read_config(nvme_config("cpu", "nvme", "/nvme"))
    config = nvme_config("nvme", "nvme", "/nvme")
    with warnings.catch_warnings(action="error"):
        read_config(config)
    config["zero_optimization"]["offload_param"]["nvme_path"] = "/other"
    with pytest.warns(ConfigWarning, match="keeps all files in one folder"):
        assert read_config(config).sharding("float32")["disk_path"] == "/nvme"
    del config["zero_optimization"]["offload_optimizer"]["nvme_path"]
    with pytest.raises(ConfigError, match=r"offload_optimizer\.nvme_path: .* needs a folder"):
        read_config(config)
