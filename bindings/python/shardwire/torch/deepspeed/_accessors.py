"""The engine's methods that only tell what its config says."""

from __future__ import annotations

import torch

from ...dsconfig import Config


class ConfigAccessors:
    _settings: Config

    def gradient_clipping(self) -> float:
        """The norm to which gradients are clipped, where 0 is off."""
        return self._settings.clip_norm

    def zero_optimization(self) -> bool:
        """Whether the config's stage is above 0."""
        return self._settings.stage > 0

    def zero_optimization_stage(self) -> int:
        """The config's stage."""
        return self._settings.stage

    def zero_optimization_partition_gradients(self) -> bool:
        """Whether the stage is 2 or 3."""
        return self._settings.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        """Whether the stage is 3."""
        return self._settings.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        """Always True, since save_16bit_model() works at every stage."""
        return True

    def loss_scale(self) -> float:
        """The config's loss scale, where 0 is dynamic. The present one is optimizer.cur_scale."""
        return float(self._settings.get("fp16.loss_scale", 0))

    def dynamic_loss_scale(self) -> bool:
        """Whether the config leaves the loss scale to adapt."""
        return self.loss_scale() == 0

    def fp16_enabled(self) -> bool:
        """Whether the config makes the parameters float16."""
        return self._settings.dtype == "float16"

    def bfloat16_enabled(self) -> bool:
        """Whether the config makes the parameters bfloat16."""
        return self._settings.dtype == "bfloat16"

    def steps_per_print(self) -> int | None:
        """The updates between two lines of progress in the log, or None."""
        return self._settings.get("steps_per_print") or None

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """The type of the parameters, and the type in which gradients are summed."""
        return getattr(torch, self._settings.dtype or "float32"), torch.float32
