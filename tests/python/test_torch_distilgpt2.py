"""A real pretrained model, which is downloaded from the Hugging Face hub."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from huggingface_hub import snapshot_download
from torch.nn.parallel import DistributedDataParallel
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import shardwire.torch as swt
from ranks import DEVICE, run_ranks, torchrun
from unsharded import STAGES

ROOT = Path(__file__).parents[2]
TEXT = ROOT / "docs/how-to/pytorch.md"
STEPS = 20

pytestmark = pytest.mark.large


@pytest.fixture(scope="module")
def folder():
    patterns = ["*.safetensors", "*.json", "*.txt"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=patterns)


@pytest.fixture(scope="module")
def train(folder):
    """Trains without dropout, and returns the rank's losses."""
    text = torch.tensor(AutoTokenizer.from_pretrained(folder)(TEXT.read_text()).input_ids)

    def losses(rank, model, optimizer, before_step=lambda: None):
        model.eval()
        for step in range(STEPS):
            batch = text[(2 * step + rank) * 32 :][None, :32].to(DEVICE)
            loss = model(batch, labels=batch).loss
            loss.backward()
            before_step()
            optimizer.step()
            optimizer.zero_grad()
            yield loss.item()

    return lambda *arguments: list(losses(*arguments))


@pytest.fixture(scope="module")
def ddp_losses(folder, train, tmp_path_factory):
    store = f"file://{tmp_path_factory.mktemp('ddp')}/store"

    def body(rank):
        dist.init_process_group("gloo", store, rank=rank, world_size=2)
        model = DistributedDataParallel(GPT2LMHeadModel.from_pretrained(folder).to(DEVICE))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        return train(
            rank, model, optimizer, lambda: torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        )

    return run_ranks(2, body, timeout=500)


@pytest.mark.parametrize("stage", STAGES)
def test_losses_agree_with_distributed_data_parallel(folder, train, ddp_losses, stage):
    def body(rank):
        with torch.device("meta"):
            model = GPT2LMHeadModel(GPT2Config.from_pretrained(folder))
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
        swt.shard(model, optimizer, stage=stage, weights=folder, clip_norm=1.0, device=DEVICE)
        return train(rank, model, optimizer)

    losses = torch.tensor(run_ranks(2, body, timeout=500))
    difference = (losses - torch.tensor(ddp_losses)).abs().max()
    print(f"stage {stage}: the largest difference in loss is {difference:.1e}")
    assert difference < 1e-3


def test_the_example_trains_and_generates_under_torchrun(folder):
    options = [
        "--device",
        DEVICE,
        "--model",
        folder,
        "--steps",
        "3",
        "--tokens",
        "16",
        "--prompt",
        "A unit is",
    ]
    result = torchrun(ROOT / "examples/pytorch/finetune.py", TEXT, *options)
    assert re.search(r"3/3.*loss=\d", result.stderr)
    assert re.search(r"A unit is.{20}", result.stdout, re.DOTALL)


def test_the_compiled_example_runs_as_graphs_and_has_the_eager_losses(folder):
    options = ["--device", DEVICE, "--model", folder, "--steps", str(STEPS), "--tokens", "32"]
    output = torchrun(ROOT / "perf/training/example.py", TEXT, *options).stdout
    gaps = re.findall(r"compiled within (\de[-+]\d\d)", output)
    print(f"the largest differences in loss, by rank, are {gaps}")
    assert len(gaps) == 2
    assert max(map(float, gaps)) < 1e-3
