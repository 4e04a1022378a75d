import argparse
import json
import re
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardwire.dsconfig import ConfigError, ConfigWarning, keys, read_config

CLEAN = {
    "train_batch_size": 32,
    "gradient_accumulation_steps": 4,
    "gradient_clipping": 0.5,
    "fp16": {"enabled": True, "initial_scale_power": 10},
    "optimizer": {"type": "Adam", "params": {"lr": 0.002, "betas": [0.8, 0.9]}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_type": "linear"}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": 500000000,
        "stage3_prefetch_bucket_size": 3000,
        "stage3_param_persistence_threshold": 100,
        "offload_optimizer": {"device": "cpu", "ratio": 0.25},
        "overlap_comm": False,
    },
}
TEXT = json.dumps(CLEAN, indent=2)


@pytest.fixture
def read(tmp_path):
    def read(content):
        path = tmp_path / "ds.json"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_config(path)

    return read


def test_a_config_becomes_settings_with_sizes_in_bytes():
    config = read_config(CLEAN)
    assert config.batch(2) == (32, 4, 4)
    assert config.optimizer == ("AdamW", {"lr": 0.002, "betas": (0.8, 0.9), "weight_decay": 0})
    assert config.scheduler == ("WarmupLR", {"warmup_type": "linear"})
    assert config.sharding(config.dtype) == {
        "stage": 3,
        "clip_norm": 0.5,
        "reduce_dtype": "auto",
        "overlap": False,
        "bucket_bytes": 2_000_000_000,
        "prefetch_bytes": 6000,
        "keep_bytes": 200,
        "offload_ratio": 0.25,
        "offload_params": False,
        "loss_scale": 1024,
        "loss_scale_window": 1000,
        "hysteresis": 2,
        "consecutive_hysteresis": False,
        "min_loss_scale": 1,
    }


@pytest.mark.parametrize(
    ("tree", "expected"),
    [
        ({}, {"stage": 1, "clip_norm": 1.0, "offload_ratio": 0}),
        ({"gradient_clipping": 0}, {"clip_norm": None}),
        ({"zero_optimization": True}, {"stage": 1}),
        ({"zero_optimization": {"stage": 2, "cpu_offload": True}}, {"offload_ratio": 1}),
        ({"zero_optimization": {"stage": 3, "cpu_offload_params": 1}}, {"offload_params": True}),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, {"offload_params": False}),
        ({"zero_optimization": {"offload_optimizer": {"ratio": 0.5}}}, {"offload_ratio": 0}),
        ({"zero_optimization": {"offload_optimizer": {"device": "None"}}}, {"offload_ratio": 0}),
        ({"zero_optimization": {"prefetch_bucket_size": 0}}, {"prefetch_bytes": 0}),
        ({"zero_optimization": {"prefetch_bucket_size": 900}}, {"prefetch_bytes": None}),
        (
            {"zero_optimization": {"prefetch_bucket_size": 1e9, "max_live_parameters": 5000}},
            {"prefetch_bytes": 20000},
        ),
        (
            {"bfloat16": {"enabled": True}, "zero_optimization": {"prefetch_bucket_size": 5000}},
            {"prefetch_bytes": 10000},
        ),
        ({"communication_data_type": "bf16"}, {"reduce_dtype": "bfloat16"}),
        ({"fp16": {"enabled": True, "loss_scale": 8}}, {"loss_scale": 8, "loss_scale_window": 0}),
        ({"zero_optimization": {"stage": 3, "reflow": {}, "parameter_alignment": 1}}, {"stage": 3}),
        ({"amp": {"enabled": False}, "tensor_parallel": {"autotp_size": 1}}, {"stage": 1}),
    ],
)
def test_defaults_and_old_spellings(tree, expected):
    config = read_config(tree)
    sharding = config.sharding(config.dtype or "float32", largest_unit=1000)
    assert {key: sharding[key] for key in expected} == expected


def test_adam_decays_like_adamw_unless_told_not_to():
    for kind, params, expected, decay in (
        ("adam", {"adam_w_mode": True}, "AdamW", 0),
        ("ADAM", {"adam_w_mode": 0, "torch_adam": True}, "Adam", 0),
        ("adamw", {"adam_w_mode": 0, "torch_adam": True}, "AdamW", 0.01),
        ("adam", {"weight_decay": 0, "torch_adam": True}, "AdamW", 0),
    ):
        recipe = read_config({"optimizer": {"type": kind, "params": params}}).optimizer
        assert recipe == (expected, {"lr": 1e-3, "weight_decay": decay})


TRIANGLE = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")


@given(st.integers(1, 9), st.integers(1, 9), st.integers(1, 9), st.sampled_from(TRIANGLE))
def test_any_two_of_the_batch_triangle_give_the_third(micro, steps, world, left_out):
    triangle = (micro * steps * world, micro, steps)
    tree = dict(zip(TRIANGLE, triangle, strict=True))
    assert read_config(tree | {left_out: "auto"}).batch(world) == triangle
    with pytest.raises(ConfigError, match=f"train_batch_size: {triangle[0]} is not .* ranks"):
        read_config(tree).batch(world + 1)


def test_auto_asks_the_arguments_and_then_the_default():
    tree = {
        **dict.fromkeys((*TRIANGLE, "gradient_clipping"), "auto"),
        "bf16": {"enabled": "Auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    }
    args = argparse.Namespace(per_device_train_batch_size=3, learning_rate=0.5, bf16=True)
    config = read_config(tree, args)
    assert (config.batch(2), config.dtype, config.clip_norm) == ((6, 3, 1), "bfloat16", 1)
    assert config.optimizer.params["lr"] == 0.5
    assert read_config(tree, vars(args)).settings.values == config.settings.values
    plain = read_config(tree)
    assert (plain.batch(2), plain.dtype, plain.optimizer.params["lr"]) == ((2, 1, 1), None, 1e-3)
    assert tree["bf16"] == {"enabled": "Auto"}


AS_PEOPLE_SAVE_IT = {
    "byte-order mark": TEXT.encode("utf-8-sig"),
    "UTF-16": TEXT.replace("\n", "\r\n").encode("utf-16"),
    "UTF-16 with no mark": TEXT.encode("utf-16-be"),
    "old Mac line ends and comments": TEXT.replace("\n", " // note\r"),
    "a legacy code page": f"# caf\xe9\n{TEXT} /* fin */".encode("cp1252"),
    "a code fence": f"```json\n{TEXT}\n```\n",
    "no-break spaces": TEXT.replace(" ", "\u00a0"),
    "trailing commas": re.sub(r"([^,{\[])\n", r"\1,\n", TEXT),
    "exponents": TEXT.replace("500000000", "5e8").replace("0.002", "2E-3").replace("32", "32.0"),
    "everything in quotes": re.sub(r"(?<= )([\d.]+|true|false)", r'"\1"', TEXT),
    "upper case": re.sub(r'(?<=: )"\w+"', lambda value: value[0].upper(), TEXT),
    "Python's spelling": TEXT.replace("true", "True").replace("false", "False").replace('"', "'"),
    "no quotes": TEXT.replace('"', "").replace("0.5", ".5"),
}


@pytest.mark.parametrize("form", AS_PEOPLE_SAVE_IT)
def test_a_file_as_people_save_it_reads_as_the_clean_one(read, form):
    assert read(AS_PEOPLE_SAVE_IT[form]).settings.values == read_config(CLEAN).settings.values


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "it is empty"),
        ("[1]", "must hold a {...} block"),
        (TEXT[:-1], "line 36, column 1: the file ends too early"),
        (TEXT + "/* open", "ends inside a comment"),
        (TEXT.replace('"stage":', '"stage"'), "line 26, column"),
        (TEXT.replace("0.5", "0,5"), "line 4, column"),
        (TEXT.replace('"stage"', "\u201cstage\u201d"), "straight quotes"),
        ('{"fp16": {"enabled": true, "enabled": false}}', "fp16.enabled: this key appears twice"),
        (
            '{\n"dump_state": False, "gradient_clipping": 0\n}',
            "dump_state: .* runs on into another",
        ),
        ('{"gradient_clipping": 1e999}', "too large"),
        ('{"gradient_clipping": "NaN"}', 'gradient_clipping: expected a number .*, not "NaN"'),
        ('{"gradient_clipping": null}', "gradient_clipping: null may mean off or the default"),
        ('{"train_batch_size": "1,024"}', "train_batch_size: expected a whole number"),
        ('{"train_batch_size": true}', "train_batch_size: expected a whole number"),
        ('{"zero_optimization": {"stage": 2.5}}', "stage: expected a whole number from 0 to 3"),
        ('{"zero_optimization": 2}', "zero_optimization: expected"),
        ('{"fp16": true}', "fp16: expected a {...} block"),
        ('{"fp16": {"enabled": 1}, "bfloat16": {"enabled": 1}}', "only one of them"),
        ('{"bf16": {"enabled": 1}, "bfloat16": {"enabled": 0}}', "bfloat16.enabled: another"),
        ('{"scheduler": {"type": "WarmupDecayLR"}}', "total_num_steps: WarmupDecayLR needs it"),
        ('{"optimizer": {"params": {}}}', '"type" is missing'),
        (b"\xff\xfe{\x00\x00\xd8", "not valid utf-16"),
        (b"PK\x03\x04\x14\x00\x00", "not a text file"),
        pytest.param('{"a":' * 33 + "1" + "}" * 33, "limit of 32 levels", id="deep"),
        pytest.param("[" * 100_000, "limit of 32 levels", id="very deep"),
        pytest.param("{}" + " " * (1 << 20), "limit of 1 MiB", id="large"),
    ],
)
def test_a_broken_file_gets_its_name_the_place_and_the_cause(read, content, message):
    with pytest.raises(ConfigError, match=rf"ds\.json: .*{message}"):
        read(content)


def nested(path, value):
    key, _, rest = path.partition(".")
    block = {key: nested(rest, value) if rest else value}
    return block | {"type": "Adam"} if key == "params" else block


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        ("zero_optimization.offload_param.device", "tape", "nvme"),
        ("zero_optimization.zero_quantized_gradients", True, "lacks quantized collectives"),
        ("zero_optimization.zenflow", {}, "lacks ZenFlow"),
        (
            "tensor_parallel",
            {"autotp_size": 2},
            "lacks automatic .* docs/how-to/tensor-parallelism.md",
        ),
        ("optimizer.type", "OneBitLamb", 'lacks the optimizer "OneBitLamb"'),
        ("optimizer.params.fp32_optimizer_states", False, "lacks 16-bit master weights"),
        ("scheduler.type", "OneCycle", 'lacks the scheduler "OneCycle"'),
        ("data_types.grad_accum_dtype", "bf16", "lacks 16-bit gradient accumulation"),
        ("compression_training", {"a": {"b": {"enabled": True}}}, "lacks compression"),
        ("scheduler.type", "WarmupDecay", 'Did you mean "WarmupDecayLR"'),
        ("gradient_cliping", 1, 'did you mean "gradient_clipping"'),
        ("zero_optimisation", {"stage": 2}, 'did you mean "zero_optimization"'),
        ("FP16", {}, 'did you mean "fp16"'),
        ("zero_optimization.stge", 2, 'did you mean "stage"'),
        ("zero_optimization.gradient_clipping", 2, "it belongs at the top level"),
        ("optimizer.params.weight_decy", 2, 'did you mean "weight_decay"'),
    ],
)
def test_a_missing_feature_is_named_and_a_misspelt_key_gets_a_suggestion(path, value, message):
    with pytest.raises(ConfigError, match=f"{path}: .*{message}"):
        read_config(nested(path, value))


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("num_epochs", 3),
        ("checkpoint_dir", "out"),
        ("eval_micro_batch_size_per_gpu", 8),
        ("_comment", "Stage 3, note: it's for 8 GPUs"),
    ],
)
def test_a_programs_own_top_level_key_passes_with_a_warning(read, key, value):
    for reader in (read_config, lambda tree: read(json.dumps(tree))):
        with pytest.warns(ConfigWarning, match=f"{key}: unknown key, which has no effect"):
            assert reader(CLEAN | {key: value}).stage == 3


def test_a_secondary_partition_gets_a_warning_that_points_to_hybrid_sharding():
    def config(**zero):
        return {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 8} | zero}

    with pytest.warns(ConfigWarning, match="hpz_partition_size: .* 8 ranks, set mics_shard_size"):
        assert "shard_size" not in read_config(config()).sharding("bfloat16")
    for moot in ({"zero_hpz_partition_size": 1}, {"mics_shard_size": 8}, {"stage": 2}):
        assert read_config(config(**moot)).settings.warnings == []


def leaves(block, prefix=""):
    for key, rule in block.items():
        if isinstance(rule, keys.Typed):
            for params in rule.types.values():
                yield from leaves(params, f"{key}.params.")
        elif isinstance(rule, dict):
            yield from leaves(rule, f"{prefix}{key}.")
        yield prefix + key, rule


ANY_VALUE = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("auto"),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.just("enabled"), inner),
    max_leaves=3,
)


@pytest.mark.filterwarnings("ignore::shardwire.dsconfig.ConfigWarning")
@settings(max_examples=200)
@given(st.sampled_from(sorted({path for path, _ in leaves(keys.TOP_LEVEL)})), ANY_VALUE)
def test_any_value_of_any_key_is_read_or_refused_with_its_name(path, value):
    try:
        read_config(nested(path, value)).sharding("float16")
    except ConfigError as error:
        assert path.split(".")[0] in str(error)


def test_the_manual_lists_every_key_in_its_section():
    manual = (Path(__file__).parents[2] / "docs/reference/deepspeed.md").read_text()
    sections = dict(re.findall(r"^### (.*)\n((?:(?!#).*\n)*)", manual, re.M))
    titles = {keys.NoEffect: "Keys with no effect on results", keys.Lacks: "Refused keys"}
    missing = [
        path
        for path, rule in leaves(keys.TOP_LEVEL)
        if not isinstance(rule, dict | keys.Typed) and "stage3_" not in path
        if not re.search(
            rf"[`.]{path.split('.')[-1]}`", sections[titles.get(type(rule), "Honoured keys")]
        )
    ]
    assert missing == []
