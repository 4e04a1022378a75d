"""Installs DeepSpeed, unless SHARDWIRE_DEEPSPEED_PYTHON names an interpreter that has it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import shardwire as sw
from environments import python_in
from ranks import die_with_parent, run_ranks

JOB = Path(__file__).with_name("deepspeed_job") / "train.py"
ADAM = {"lr": 0.01, "weight_decay": 0.05, "betas": [0.8, 0.99]}
RECIPES = [
    ({"type": "Adam", "params": ADAM}, "WarmupLR", {"warmup_min_lr": 0.001}),
    (
        {"type": "Adam", "params": ADAM | {"adam_w_mode": False, "torch_adam": True}},
        "WarmupDecayLR",
        {"total_num_steps": 26, "warmup_max_lr": 0.02, "warmup_type": "linear"},
    ),
    (
        {"type": "SGD", "params": {"lr": 0.1, "momentum": 0.9}},
        "WarmupCosineLR",
        {"total_num_steps": 26, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.2},
    ),
]
CONFIGS = [
    {
        "train_batch_size": 30,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.9,
        "optimizer": optimizer,
        "scheduler": {"type": scheduler, "params": {"warmup_num_steps": 8, **params}},
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {
            "stage": stage,
            "reduce_bucket_size": 2000,
            "stage3_param_persistence_threshold": 0,
        },
    }
    for stage in (1, 2, 3)
    for optimizer, scheduler, params in RECIPES
]
# On CPUs DeepSpeed has Lion, and Adam without bias correction, only with offload. It has no Lamb.
OFFLOAD = {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
CONFIGS += [
    CONFIGS[3] | {"optimizer": {"type": kind, "params": params}} | keys
    for kind, params, keys in [
        ("Adagrad", {"weight_decay": 0.05}, {}),
        ("Adam", ADAM | {"amsgrad": True, "torch_adam": True}, {}),
        ("AdamW", {"lr": 0.01, "torch_adam": True}, {}),
        ("Adam", ADAM | {"bias_correction": False}, OFFLOAD),
        ("Lion", ADAM, OFFLOAD),
        ("Muon", ADAM | {"muon_lr": 0.02, "torch_adam": True}, {"gradient_clipping": 0}),
    ]
]


@pytest.fixture
def deepspeed_python(tmp_path):
    if given := os.environ.get("SHARDWIRE_DEEPSPEED_PYTHON"):
        return Path(given)
    python = python_in(tmp_path / "venv")
    # Its setup sees PyTorch only without isolation, and then pip supplies none of its own needs.
    # Left to choose, it would also want a CUDA compiler wherever there is a GPU.
    install = [python, "-m", "pip", "install", "--no-build-isolation"]
    for needs in (["setuptools", "wheel", "ninja", "psutil", "py-cpuinfo"], ["deepspeed==0.20.3"]):
        environment = os.environ | {"DS_ACCELERATOR": "cpu"}
        subprocess.run(install + needs, check=True, timeout=900, env=environment)
    return python


def run_job(python, script, folder):
    (folder / "job.py").write_text(script)
    (folder / "configs.json").write_text(json.dumps(CONFIGS))
    settings = {
        "DS_ACCELERATOR": "cpu",
        "PATH": f"{python.parent}:{os.environ['PATH']}",  # DeepSpeed builds its ops with ninja.
        "PYTHONPATH": str(Path(sw.__file__).parents[1]),
    }

    def rank(_rank):
        command = [python, "-W", "ignore::FutureWarning", "job.py", "configs.json", "out.json"]
        options = {"cwd": folder, "env": os.environ | settings, "preexec_fn": die_with_parent}
        subprocess.run(command, check=True, **options)

    run_ranks(2, rank, timeout=1200)
    return json.loads((folder / "out.json").read_text())


@pytest.mark.opt_in
@pytest.mark.timeout(3600)
def test_changing_the_import_keeps_losses_rates_and_norms(deepspeed_python, tmp_path):
    script = JOB.read_text()
    moved = script.replace("import deepspeed\n", "import shardwire.torch as deepspeed\n")
    ours = run_job(Path(sys.executable), moved, tmp_path)
    theirs = run_job(deepspeed_python, script, tmp_path)
    for config, mine, reference in zip(CONFIGS, ours, theirs, strict=True):
        name = f"stage {config['zero_optimization']['stage']}, {config['optimizer']}"
        gap = np.abs(np.subtract(mine["losses"], reference["losses"])).max()
        print(f"{name}: losses differ by at most {gap:.1e}")
        assert gap < 1e-4, name
        assert max(mine["norms"]) > 0.9, "nothing was clipped"
        np.testing.assert_allclose(mine["rates"], reference["rates"], atol=1e-12, err_msg=name)
        assert mine["whole"].keys() == reference["whole"].keys()
        for key, values in reference["whole"].items():
            gap = np.abs(np.subtract(mine["whole"][key], values)).max()
            print(f"  {key}: {gap:.1e}")
            assert gap < 1e-3 * np.abs(values).max(), f"{name}: {key}"
        if config["optimizer"]["type"] == "Muon":
            continue  # DeepSpeed's norm is that of the updates.
        np.testing.assert_allclose(mine["norms"], reference["norms"], rtol=1e-3, err_msg=name)
