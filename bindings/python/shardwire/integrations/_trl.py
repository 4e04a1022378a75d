"""What TRL's trainers do only for the engines that they know."""

from __future__ import annotations

import contextlib
import os
from typing import Any

from torch import nn

from .. import torch as swt
from ..torch._state import by_state
from ._hooks import require_hooks


def mixins_for(trainer: type) -> list[type]:
    """The classes to put before a trainer, which override methods of its own."""
    mixins = []
    for base in trainer.__mro__:
        if base.__module__.startswith("trl.") and base.__name__ in _MIXINS:
            mixins.append(mixin := _MIXINS[base.__name__])
            require_hooks("trl", base, *(name for name in vars(mixin) if name[:2] != "__"))
    return mixins


class _Referring:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not any(self.ref_model is each for each in (None, *args, *kwargs.values())):
            _check_origin(self.ref_model.config.name_or_path, self._shard_settings.get("weights"))
        if self.args.sync_ref_model:
            from trl.trainer.callbacks import SyncRefModelCallback

            require_hooks("trl", SyncRefModelCallback, "sync_target_model")
            for callback in self.callback_handler.callbacks:
                if isinstance(callback, SyncRefModelCallback):
                    vars(callback)["sync_target_model"] = _by_units(callback.sync_target_model)


def _check_origin(reference: str, weights: Any) -> None:
    """TRL takes the name in the model's config for the weights that the model starts from."""
    is_path = isinstance(weights, (str, os.PathLike))
    if weights is None or (is_path and os.path.realpath(weights) == os.path.realpath(reference)):
        return
    raise ValueError(
        f"TRL has loaded its reference model from {reference!r}, which the model's config names,"
        " but the model starts from other weights. Read the config from the folder or name that"
        " weights= has, or give the trainer a ref_model"
    )


def _by_units(mix: Any) -> Any:
    """`mix` reads all parameters of a model, and edits those of the reference."""

    def mix_by_units(model: nn.Module, reference: nn.Module, alpha: float) -> None:
        counterparts = dict(zip(reference.parameters(), model.parameters(), strict=True))
        for state in by_state(counterparts):
            for unit in (unit for unit in state.units if unit.members):
                targets = nn.ParameterList(member.parameter for member in unit.members)
                sources = nn.ParameterList(counterparts[target] for target in targets)
                with swt.gathered(sources), swt.gathered(targets, write=True):
                    mix(sources, targets, alpha)

    return mix_by_units


class _Dpo(_Referring):
    def _precompute_ref_logps(self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.ref_model is None:  # The model itself then runs, perhaps in the constructor.
            self.accelerator._shard([self.model], [])
        return super()._precompute_ref_logps(*args, **kwargs)  # type: ignore[misc]


class _Grpo(_Referring):
    def _generate(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Otherwise each token would gather each unit again."""
        whole = self.args.ds3_gather_for_generation
        with swt.gathered(self.model) if whole else contextlib.nullcontext():
            return super()._generate(*args, **kwargs)  # type: ignore[misc]


_MIXINS: dict[str, type] = {
    "DPOTrainer": _Dpo,
    "KTOTrainer": _Dpo,
    "GRPOTrainer": _Grpo,
    "RLOOTrainer": _Grpo,
}
