"""The engine's methods that only tell what its config says."""

from __future__ import annotations

import torch

from ...dsconfig import Config


class ConfigAccessors:
    _settings: Config

    def gradient_clipping(self) -> float:
        return self._settings.clip_norm

    def zero_optimization(self) -> bool:
        return self._settings.stage > 0

    def zero_optimization_stage(self) -> int:
        return self._settings.stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self._settings.stage >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self._settings.stage == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return True

    def loss_scale(self) -> float:
        """The config's, where 0 means dynamic. The present one is optimizer.cur_scale."""
        return float(self._settings.get("fp16.loss_scale", 0))

    def dynamic_loss_scale(self) -> bool:
        return self.loss_scale() == 0

    def fp16_enabled(self) -> bool:
        return self._settings.dtype == "float16"

    def bfloat16_enabled(self) -> bool:
        return self._settings.dtype == "bfloat16"

    def steps_per_print(self) -> int | None:
        return self._settings.get("steps_per_print") or None

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """That of the parameters, and that in which gradients are summed."""
        return getattr(torch, self._settings.dtype or "float32"), torch.float32
