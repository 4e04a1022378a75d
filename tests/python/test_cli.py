import json

import numpy as np
import pytest
from safetensors.numpy import save_file

import shardwire as sw
from ranks import run_ranks
from shardwire.cli import main

BILLIONS = 7_000_000_000


@pytest.fixture
def plan(tmp_path, capsys):
    def plan(stage, *arguments, as_json=True, **keys):
        config = tmp_path / "ds.json"
        zero = {"stage": stage, **keys.pop("zero", {})}
        config.write_text(json.dumps({"bf16": {"enabled": True}, "zero_optimization": zero} | keys))
        status = main(["plan", str(config), *map(str, arguments), *["--json"] * as_json])
        out, err = capsys.readouterr()
        return (json.loads(out) if as_json else out) if status == 0 else err

    return plan


def test_info_gives_the_version_and_why_a_back_end_is_off(capsys):
    def body(_rank):
        assert main(["info"]) == 0
        text = capsys.readouterr().out
        assert main(["info", "--json"]) == 0
        info = json.loads(capsys.readouterr().out)
        assert sw.version() in text and info["vector_target"] in text and "numa nodes" in text
        for name, part in info["backends"].items():
            assert f"{name:14}" + ("on" if part["available"] else f"off: {part['reason']}") in text

    run_ranks(1, body)


@pytest.mark.parametrize(
    ("stage", "held", "sent"),
    [(1, 2 + 4 + 16 / 8, 4 + 2), (2, 2 + 16 / 8, 3 * 2 + 2), (3, 16 / 8, 3 * (2 + 2 + 2))],
)
def test_the_plan_follows_the_formulas_of_zero(plan, stage, held, sent):
    report = plan(stage, "--params", "7B", "--ranks", 8, gradient_accumulation_steps=3)
    assert report["parameters"] == BILLIONS and report["host_bytes"] < 1 << 20
    assert report["state_bytes"] == pytest.approx(held * BILLIONS, rel=1e-3)
    assert report["state_bytes"] <= report["device_bytes"] < report["state_bytes"] + (5 << 30)
    assert report["bytes_sent_per_step"] == pytest.approx(sent * BILLIONS * 7 / 8, rel=1e-3)


def test_a_hybrid_plan_has_the_state_of_one_group_and_one_average(plan):
    job = ("--params", "7B", "--ranks", 32)
    report = plan(3, *job, zero={"mics_shard_size": 8}, gradient_accumulation_steps=3)
    assert report == plan(3, *job, "--shard-size", 8, gradient_accumulation_steps=3)
    assert report["state_bytes"] == pytest.approx(16 / 8 * BILLIONS, rel=1e-3)
    across = 2 * 3 / 4 * 4 * BILLIONS / 8
    assert report["replica_bytes_sent_per_step"] == pytest.approx(across, rel=1e-3)
    assert report["bytes_sent_per_step"] == pytest.approx(18 * BILLIONS * 7 / 8 + across, rel=1e-3)
    assert "4.89 GiB  leaves its group of 8" in plan(3, *job, "--shard-size", 8, as_json=False)
    assert "does not divide" in plan(3, *job, "--shard-size", 5)
    assert plan(3, *job, zero={"zero_hpz_partition_size": 8}) == plan(3, *job)


def test_the_plan_knows_the_disk(plan):
    nvme = {"offload_optimizer": {"device": "nvme", "nvme_path": "/absent"}}
    report = plan(3, "--params", "7B", zero=nvme)
    assert report["disk_bytes"] == pytest.approx(12 * BILLIONS, rel=1e-3)
    assert report["host_bytes"] == pytest.approx(4 * BILLIONS, rel=1e-2)
    assert "disk ratio 1" in plan(3, "--params", "7B", zero=nvme, as_json=False)

    limits = ("--params", "7B", "--device-memory", "24G", "--activations", "4G", "--host-memory")
    best = plan(3, *limits, "48G")["recommended"]
    assert 0 < best["disk_ratio"] < 1 and 47 << 30 < best["host_bytes"] <= 48 << 30
    assert plan(3, *limits, "1T")["recommended"]["disk_bytes"] == 0
    assert "No setting fits 1.00 GiB of host memory" in plan(3, *limits, "1G", as_json=False)
    assert "disk        sent" in plan(3, *limits, "48G", as_json=False)


@pytest.mark.parametrize(
    ("kind", "params", "values"),
    [
        ("Lion", {}, 1),
        ("Adagrad", {}, 1),
        ("Lamb", {}, 2),
        ("Adam", {"bias_correction": False}, 2),
        ("AdamW", {"amsgrad": True}, 3),
        ("Muon", {"momentum": 0.9}, 1.038),  # The embeddings, with 3.8% of it, have two moments.
    ],
)
def test_the_plan_counts_each_optimizers_state(plan, kind, params, values):
    keys = {"optimizer": {"type": kind, "params": params}, "gradient_clipping": 0}
    report = plan(3, "--params", "7B", "--ranks", 8, **keys)
    assert report["state_bytes"] == pytest.approx((8 + 4 * values) / 8 * BILLIONS, rel=0.01)


def test_eight_billion_parameters_on_eight_ranks_take_under_19_gb_each(plan):
    assert plan(3, "--params", "8e9", "--layers", 32, "--ranks", 8)["device_bytes"] <= 19e9


def test_the_recommended_settings_fit_and_avoid_offload_where_they_can(plan):
    job = ("--params", "7e9", "--ranks", 8, "--activations", 0)

    def recommended(memory):
        return plan(1, *job, "--device-memory", memory)["recommended"]

    assert [recommended(memory)["stage"] for memory in ("80G", "40 GiB", "24GB")] == [1, 2, 3]
    assert recommended("1M") is None
    best = recommended("12G")
    assert best["stage"] == 3 and 0 < best["offload_ratio"] < 1
    for change, fits in ((0, True), (-0.02, False)):
        zero = {"offload_optimizer": {"device": "cpu", "ratio": best["offload_ratio"] + change}}
        arguments = (*job, "--device-memory", "12G")
        assert plan(3, *arguments, zero=zero)["fits"] == fits
    assert "Use stage 3, offload ratio 0." in plan(1, *arguments, as_json=False)


def test_the_recommended_settings_leave_room_for_activations(plan):
    def report(*flags, **keys):
        found = plan(2, "--params", "7e9", "--ranks", 8, "--device-memory", "24G", *flags, **keys)
        if best := found["recommended"]:
            assert best["device_bytes"] + found["room_bytes"] <= 24 << 30
        return found

    plain, recomputed = report(), report("--checkpointing")
    assert plain["room_bytes"] > plain["activations"]["bytes"] > 10 << 30
    assert plain["recommended"]["offload_ratio"] > recomputed["recommended"]["offload_ratio"] == 0
    larger = report(train_micro_batch_size_per_gpu=4)
    assert larger["recommended"] is None and larger["room_bytes"] > 3 * plain["room_bytes"]
    assert report("--batch-size", 2, "--sequence-length", 1024)["room_bytes"] == plain["room_bytes"]
    assert report("--activations", "11G")["room_bytes"] == 11 << 30
    assert report("--activations", "25G")["recommended"] is None


def test_a_model_folder_is_planned_from_its_headers(plan, tmp_path):
    block = {f"h.{i}.mlp.{j}.w": np.zeros((500, 400), "f2") for i in range(3) for j in range(2)}
    save_file(block, tmp_path / "a.safetensors")
    save_file({"embed": np.zeros(1000, "f2"), "ids": np.arange(9)}, tmp_path / "b.safetensors")
    report = plan(3, "--model", tmp_path, bf16={"enabled": "auto"})
    assert (report["parameters"], report["blocks"], report["dtype"]) == (1_201_000, 3, "float16")
    index = {"weight_map": {"embed": "b.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert plan(3, "--model", tmp_path)["parameters"] == 1000
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index)[:-1] + ",}")
    assert "line 1 column 4" in plan(3, "--model", tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    (tmp_path / "b.safetensors").write_bytes(b"version https")
    assert "b.safetensors is not safetensors" in plan(3, "--model", tmp_path)
    header = json.dumps({"a": {"dtype": "F32", "shape": [10**18] * 50_000}}).encode()
    (tmp_path / "b.safetensors").write_bytes(len(header).to_bytes(8, "little") + header)
    assert "a tensor of 50,000 dimensions" in plan(3, "--model", tmp_path)


def test_the_single_file_wins_over_an_index_which_must_stay_in_its_folder(plan, tmp_path):
    assert "holds neither model.safetensors nor" in plan(3, "--model", tmp_path)
    index = {"weight_map": {"embed": "../other.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    assert "not a file in its folder" in plan(3, "--model", tmp_path)
    save_file({"embed": np.zeros(77, "f2")}, tmp_path / "model.safetensors")
    assert plan(3, "--model", tmp_path)["parameters"] == 77


def test_with_no_config_the_plan_is_that_of_stage_3(plan, capsys):
    job = ["--params", "1B", "--ranks", "4"]
    assert main(["plan", *job, "--dtype", "bf16", "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == plan(3, *job)


def test_a_mistake_gets_one_line_and_a_failing_status(plan):
    assert "ds.json: zero_optimization.stage: expected" in plan(4, "--params", "1e6")
    batch = {"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}
    assert "8 is not a multiple of" in plan(2, "--params", "1e6", "--ranks", 3, **batch)
    assert "needs --model with a config.json" in plan(2, "--params", "1e6", "--lora-rank", 8)
    assert "is no file, folder or hub name" in plan(2, "--model", "absent/config.json")
    for size in ("0", "many", "1e30", "7,000"):
        with pytest.raises(SystemExit, match="2"):
            plan(2, "--params", size)
