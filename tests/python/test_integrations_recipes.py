"""The recipes of docs/how-to/frameworks.md, the example, and the page's oldest releases."""

import json
import os
import re
import subprocess
from pathlib import Path

import datasets
import peft  # noqa: F401 (once, for all ranks)
import pytest
import torch
import trl  # noqa: F401

import shardwire.torch as swt
from environments import python_in
from ranks import DEVICE, host_only, torchrun
from trainers import llama, rows, tokenizer
from unsharded import run

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/how-to/frameworks.md").read_text()


@host_only
@pytest.mark.parametrize(
    ("heading", "written"),
    [
        ("Trainer", "final/model.safetensors"),
        ("From DeepSpeed", "run/checkpoint-6/shardwire/manifest.json"),
        ("TRL", "adapter/adapter_model.safetensors"),
        ("Accelerate", "checkpoint/shardwire/manifest.json"),
    ],
)
def test_a_recipe_trains_and_saves(heading, written, tmp_path):
    code = re.search(f"^#+ {heading}\n.*?^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)[1]
    (tmp_path / "ds_config.json").write_text(json.dumps({"zero_optimization": {"stage": 3}}))

    def body():
        os.chdir(tmp_path)
        data = rows(32)
        dataset = datasets.Dataset.from_list(data) if heading == "TRL" else data
        names = {"model": llama(), "dataset": dataset, "tokenizer": tokenizer()}
        exec(code, names | {"loader": torch.utils.data.DataLoader(data, 4)})
        first = llama().state_dict()
        now = swt.full_state_dict(names["model"])
        changed = [key for key in now if "lora_B" in key and now[key].any()]
        assert changed or not torch.equal(now["lm_head.weight"], first["lm_head.weight"])

    run(2, body)
    assert (tmp_path / written).exists()


@pytest.mark.large
def test_the_example_fine_tunes_a_model_from_the_hub(tmp_path):
    options = ["--steps", "10", "--output", tmp_path, "--device", DEVICE]
    output = torchrun(ROOT / "examples/pytorch/sft_lora.py", *options).stdout
    first, last = map(float, re.findall(r"'loss': '?([\d.]+)", output))
    assert last < 0.7 * first
    assert re.search(r"^12 -> \S", output, re.MULTILINE)
    assert (tmp_path / "adapter_model.safetensors").exists()


@pytest.mark.opt_in
@pytest.mark.timeout(3600)
def test_the_oldest_releases_pass_too(tmp_path):
    oldest = re.findall(r"`(\w+==[\d.]+)`", PAGE)
    assert {"transformers", "trl", "accelerate", "lightning"} <= {o.split("=")[0] for o in oldest}
    python = python_in(tmp_path / "venv")
    oldest.append("kernels<0.13")  # The newest TRL brings one too new for that Transformers.
    subprocess.run([python, "-m", "pip", "install", *oldest], check=True, timeout=900)
    # The newer packages would still announce their plug-ins.
    environment = os.environ | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    files = Path(__file__).parent.glob("test_integrations_*.py")
    tests = [python, "-m", "pytest", "-q", "-p", "pytest_timeout", *files]
    subprocess.run(tests, check=True, timeout=2400, cwd=ROOT, env=environment)
