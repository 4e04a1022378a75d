"""The engine's methods that give or take the module's whole weights."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from torch import nn

from .._weights import load_weights
from .._whole import full_state_dict, gathered
from . import saving
from .saving import Folder


class WholeWeights:
    module: nn.Module
    global_rank: int

    def save_16bit_model(
        self,
        save_dir: Folder,
        save_filename: str = "pytorch_model.bin",
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        """Writes the whole state dict from rank 0, in the model's types. Collective.

        Args:
            save_dir: The folder.
            save_filename: A name that ends in ".safetensors" gives that format, and any other that
                of torch.save().
            exclude_frozen_parameters: Leaves out frozen parameters and buffers.
        """
        path = os.path.join(save_dir, save_filename)
        saving.save_weights(self.module, path, frozen=not exclude_frozen_parameters)
        return True

    save_fp16_model = save_16bit_model

    def module_state_dict(
        self,
        destination: dict[str, Any] | None = None,
        prefix: str = "",
        keep_vars: bool = False,
        exclude_frozen_parameters: bool = False,
    ) -> dict[str, Any]:
        """The module's state_dict(), which takes `destination`, `prefix` and `keep_vars`.

        It is not collective, so at stage 3 it has values only inside GatheredParameters.
        `exclude_frozen_parameters` leaves out those without `requires_grad`.
        """
        options: dict[str, Any] = {"destination": destination, "prefix": prefix}
        result: dict[str, Any] = self.module.state_dict(**options, keep_vars=keep_vars)
        for name, parameter in self.module.named_parameters(remove_duplicate=False):
            if exclude_frozen_parameters and not parameter.requires_grad:
                result.pop(prefix + name, None)
        return result

    def load_module_state_dict(
        self,
        checkpoint: dict[str, Any],
        strict: bool = True,
        custom_load_fn: Callable[..., object] | None = None,
        fetch_z3_params: bool = False,
    ) -> None:
        """Sets the weights from rank 0's state dict, at any stage. Collective.

        Args:
            checkpoint: A dict that has the state dict under "module".
            strict: Whether that must have exactly the model's names.
            custom_load_fn: Does the loading instead, as custom_load_fn(src=state dict, dst=module),
                while the whole model is gathered.
            fetch_z3_params: Has no effect.
        """
        if custom_load_fn is None:
            load_weights(self.module, checkpoint["module"], strict=strict)
        else:
            with gathered(self.module, write=True):
                custom_load_fn(src=checkpoint["module"], dst=self.module)

    def _zero3_consolidated_16bit_state_dict(
        self, exclude_frozen_parameters: bool = False
    ) -> dict[str, Any] | None:
        """DeepSpeed's name is private, but many scripts call it for their last save. Collective."""
        options = {"rank0_only": True, "trained_only": exclude_frozen_parameters}
        weights = full_state_dict(self.module, **options)
        return weights if self.global_rank == 0 else None
