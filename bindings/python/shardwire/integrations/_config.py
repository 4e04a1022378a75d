"""A DeepSpeed config, as Transformers' Trainer uses it."""

from __future__ import annotations

from typing import Any

from torch import nn

from ..dsconfig import ConfigError, auto, read_config
from ..torch.deepspeed import start
from ..torch.deepspeed._prepare import prepare


class TrainerConfig:
    def __init__(self, source: Any, args: Any) -> None:
        self._args = args
        self._config = config = read_config(source, args)
        self.stage = config.stage
        values = config.settings.values
        odd = list(auto.disagreements(values, args))
        total = (
            args.world_size * args.per_device_train_batch_size * args.gradient_accumulation_steps
        )
        if values.get("train_batch_size", total) != total:
            odd.append(f"train_batch_size is {values['train_batch_size']}, but they give {total}")
        if odd:
            raise ConfigError(
                f"{config.origin} disagrees with the training arguments: {'; '.join(odd)}."
                ' Write "auto" in the config'
            )
        if config.autocast_dtype is None:
            values |= {"fp16.enabled": args.fp16, "bf16.enabled": args.bf16}
        elif config.autocast_dtype != ("float16" if args.fp16 else args.bf16 and "bfloat16"):
            raise ConfigError(
                f"{config.origin}: torch_autocast: Trainer does the autocast, so set bf16 or fp16"
                " in the training arguments to match it"
            )
        values["torch_autocast.enabled"] = False  # Trainer also scales the loss for it.

    def make_optimizer(self, model: nn.Module) -> Any:
        """None if the config names none. As under DeepSpeed, all weights decay."""
        trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
        return start.make_optimizer(self._config, model, None, trained)

    def make_scheduler(self, optimizer: Any, steps: int) -> Any:
        return start.make_scheduler(self._config, optimizer, self._args, steps)

    def adapt(self, model: nn.Module, units: Any) -> dict[str, Any]:
        """Gives the model the config's types, and returns the settings for shard()."""
        return prepare(model, self._config, units) | {"clip_norm": None}  # Trainer clips.
