"""The examples of the README and the docs run as they are printed, on two ranks."""

import math
import os
import re
import subprocess
from pathlib import Path

import pytest
import torch
from transformers import GPT2Config, GPT2LMHeadModel  # noqa: F401 (once, for all ranks)

import shardwire.integrations.transformers  # noqa: F401
import shardwire.torch as swt
from ranks import host_only, run_ranks
from unsharded import batch, build, squares

ROOT = Path(__file__).parents[2]
pytestmark = host_only


def example(language, word=""):
    """The README's one block in that language that has the word."""
    readme = (ROOT / "README.md").read_text()
    blocks = re.findall(f"^```{language}\n(.*?)^```", readme, re.DOTALL | re.MULTILINE)
    (code,) = [block for block in blocks if word in block]
    return code


def test_the_trainer_example_trains_and_saves(tmp_path):
    def body(_rank):
        os.chdir(tmp_path)
        names = {}
        exec(example("python", "Trainer"), names)
        row = {key: torch.tensor([values]) for key, values in names["data"][0].items()}
        with torch.no_grad():
            return names["model"](**row).loss.item()

    untrained = math.log(GPT2Config().vocab_size)
    assert max(run_ranks(2, body)) < untrained / 2
    assert (tmp_path / "run/checkpoint-12/shardwire/manifest.json").exists()


def test_the_pytorch_example_trains_and_saves(tmp_path):
    def body(rank):
        os.chdir(tmp_path)
        torch.manual_seed(rank)
        losses = []

        def note_loss(module, _inputs, output):
            if isinstance(module, torch.nn.Sequential):
                losses.append(output.square().mean().item())

        torch.nn.modules.module.register_module_forward_hook(note_loss)
        exec(example("python", "swt.shard"), {})
        return losses

    for losses in run_ranks(2, body):
        assert losses[-1] < losses[0] / 2
    assert (tmp_path / "checkpoint/manifest.json").exists()


@pytest.mark.skipif(not hasattr(torch.optim, "Muon"), reason="this PyTorch has no Muon")
def test_the_examples_for_optimizers_run(tmp_path):
    page = (ROOT / "docs/how-to/optimizers.md").read_text()

    def body(rank):
        os.chdir(tmp_path)
        names = {"torch": torch, "swt": swt, "model": build(), "loader": [batch(rank)] * 9}
        before = squares(names["model"], 0, 0).item()
        for code in re.findall("^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
            exec(code, names)
        assert squares(names["model"], 0, 0).item() < before

    run_ranks(2, body)
    assert {path.parent.name for path in tmp_path.glob("*/manifest.json")} == {
        "checkpoint",
        "average",
    }


def test_the_c_example_counts_the_ranks(tmp_path):
    library = Path(os.environ.get("SHARDWIRE_LIBRARY", ROOT / "build/lib/libshardwire.so"))
    program = tmp_path / "ranks"
    command = ["cc", "-std=c99", "-Wall", "-Werror", f"-I{ROOT}/include", "-xc", "-", "-xnone"]
    command += [library, f"-Wl,-rpath,{library.parent}", "-o", program]
    subprocess.run(command, input=example("c"), text=True, check=True, timeout=120)
    outputs = run_ranks(2, lambda _: subprocess.check_output([program], text=True, timeout=100))
    assert outputs == ["2 ranks\n"] * 2
