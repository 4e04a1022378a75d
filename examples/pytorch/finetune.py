"""Fine-tunes a language model from the Hugging Face hub on a text file, and generates a sample.

torchrun --standalone --nproc-per-node 2 examples/pytorch/finetune.py book.txt
"""

import argparse
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from tqdm import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import shardwire as sw
import shardwire.torch as swt


def parse_arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("text", type=Path, help="a UTF-8 text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a hub name or a folder")
    parser.add_argument("--stage", type=int, default=3, choices=(1, 2, 3))
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--batch", type=int, default=1, help="sequences a rank and step")
    parser.add_argument("--tokens", type=int, default=128, help="the length of a sequence")
    parser.add_argument("--lr", type=float, default=5e-5)
    parser.add_argument("--bf16", action="store_true")
    parser.add_argument("--compile", action="store_true", help="torch.compile each block")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--prompt", help="starts the sample; by default, as the text starts")
    arguments = parser.parse_args(argv)
    if not arguments.text.is_file():
        parser.error(f"there is no file {arguments.text}")
    return arguments


def model_folder(name: str) -> str:
    if Path(name).is_dir():
        return name
    return snapshot_download(name, allow_patterns=["*.safetensors", "*.json", "*.txt", "*.model"])


def main(argv: list[str] | None = None) -> list[float]:
    """Returns this rank's losses."""
    arguments = parse_arguments(argv)
    folder = model_folder(arguments.model)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    content = arguments.text.read_text(encoding="utf-8-sig", errors="replace")
    text = torch.tensor(tokenizer(content, verbose=False).input_ids)
    if len(text) < arguments.tokens:
        raise SystemExit(f"{arguments.text} has {len(text)} tokens, fewer than --tokens")

    with sw.Communicator.from_env(device=arguments.device) as comm:
        # On the meta device the model takes no memory; each rank then receives only its shard.
        with torch.device("meta"):
            config = AutoConfig.from_pretrained(folder)
            model = AutoModelForCausalLM.from_config(config)  # type: ignore[no-untyped-call]
        model, optimizer = swt.shard(
            model,
            torch.optim.AdamW(model.parameters(), lr=arguments.lr),
            stage=arguments.stage,
            weights=folder,
            dtype=torch.bfloat16 if arguments.bf16 else torch.float32,
            clip_norm=1.0,
            comm=comm,
        )
        if arguments.compile:
            # The blocks share one graph, so compiling takes no longer for a deep model.
            for module in model.modules():
                if type(module).__name__ in model._no_split_modules:
                    # With this option, dropout draws the numbers that it draws in eager code.
                    module.compile(options={"fallback_random": True})

        torch.manual_seed(comm.rank)
        windows = text.unfold(0, arguments.tokens, 1)
        model.train()
        losses = []
        progress = tqdm(range(arguments.steps), unit="step", disable=comm.rank != 0)
        for _ in progress:
            batch = windows[torch.randint(len(windows), (arguments.batch,))].to(comm.device)
            loss = model(batch, labels=batch, use_cache=False).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.3f}", norm=f"{optimizer.grad_norm:.2f}")

        if arguments.compile:
            torch.compiler.set_stance("force_eager")  # One sample is not worth new graphs.

        # Gathering is collective; inside it, one rank can generate alone.
        with swt.gathered(model):
            if comm.rank == 0:
                prompt = arguments.prompt or tokenizer.decode(text[:8])
                sample = model.eval().generate(
                    **tokenizer(prompt, return_tensors="pt").to(comm.device),
                    max_new_tokens=40,
                    do_sample=True,
                    pad_token_id=tokenizer.eos_token_id,
                )
                print(tokenizer.decode(sample[0], skip_special_tokens=True))
        comm.barrier()
    return losses


if __name__ == "__main__":
    main()
