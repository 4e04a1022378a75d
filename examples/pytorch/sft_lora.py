"""Teaches a model from the Hugging Face hub to answer, with TRL's SFTTrainer and LoRA at stage 3.

    torchrun --standalone --nproc-per-node 2 examples/pytorch/sft_lora.py chats.jsonl

Each line of the file is {"messages": [{"role": "user", "content": ...}, ...]} or {"text": ...}.
With no file, the model learns to give numbers in Roman numerals.
"""

import argparse
from typing import Any

import datasets
import peft
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer  # type: ignore[attr-defined]

from shardwire.integrations.transformers import sharded


def numerals() -> Any:
    ones = ["", "I", "II", "III", "IV", "V", "VI", "VII", "VIII", "IX"]
    return datasets.Dataset.from_list(
        [
            {
                "prompt": [{"role": "user", "content": str(number)}],
                "completion": [
                    {"role": "assistant", "content": "X" * (number // 10) + ones[number % 10]}
                ],
            }
            for number in range(1, 40)
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="a JSON Lines file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output", default="adapter", help="the folder for the adapter")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--prompt", default="12", help="what to ask afterwards")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    a = parser.parse_args()
    on_gpu = a.device == "cuda"

    # No rank ever holds this model: it is built without memory, and filled as it is sharded.
    with torch.device("meta"):
        config = AutoConfig.from_pretrained(a.model)
        dtype = torch.bfloat16 if on_gpu else torch.float32
        model = AutoModelForCausalLM.from_config(config, dtype=dtype)  # type: ignore[no-untyped-call]
    tokenizer: Any = AutoTokenizer.from_pretrained(a.model)
    trainer: Any = sharded(SFTTrainer, stage=3, weights=a.model, init=True)(
        model,
        SFTConfig(
            a.output,
            max_steps=a.steps,
            per_device_train_batch_size=2,
            learning_rate=1e-3,
            logging_steps=min(5, a.steps),
            save_strategy="no",
            bf16=on_gpu,
            use_cpu=not on_gpu,
        ),
        train_dataset=datasets.Dataset.from_json(a.data) if a.data else numerals(),
        processing_class=tokenizer,
        peft_config=peft.LoraConfig(r=8, target_modules="all-linear", task_type="CAUSAL_LM"),
    )
    trainer.train()
    trainer.save_model()  # peft.AutoPeftModelForCausalLM.from_pretrained() reads this folder.

    chat = [{"role": "user", "content": a.prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    answer = trainer.model.eval().generate(
        **prompt.to(trainer.args.device), max_new_tokens=20, use_cache=True
    )
    new = answer[0, prompt["input_ids"].shape[1] :]
    trainer.accelerator.print(f"{a.prompt} -> {tokenizer.decode(new, skip_special_tokens=True)}")


if __name__ == "__main__":
    main()
