"""DeepSpeed's three warm-up schedules, with its argument names and defaults."""

from __future__ import annotations

import abc
import math
from collections.abc import Sequence
from typing import Any

import torch

from ....errors import ArgumentError

Rates = float | Sequence[float]


class _Warmup(abc.ABC):
    """The position starts at -1, and moves after each applied update."""

    def __init__(self, optimizer: torch.optim.Optimizer, steps: int, kind: str, start: int) -> None:
        if kind not in ("log", "linear"):
            raise ArgumentError(f'warmup_type must be "log" or "linear", not {kind!r}')
        self.optimizer = optimizer
        self.warmup_num_steps = max(2, steps)
        self.warmup_type = kind
        self.last_batch_iteration = start
        if start < 0:
            self.step(start)

    @abc.abstractmethod
    def get_lr(self) -> list[float]:
        """Each group's rate at the present position."""

    def get_last_lr(self) -> list[float]:
        """The rate that each group has now."""
        return [group["lr"] for group in self.optimizer.param_groups]

    def step(self, last_batch_iteration: int | None = None) -> None:
        """Moves on by one update, or to the position `last_batch_iteration`, and sets the rates."""
        if last_batch_iteration is None:
            last_batch_iteration = self.last_batch_iteration + 1
        self.last_batch_iteration = last_batch_iteration
        for group, rate in zip(self.optimizer.param_groups, self.get_lr(), strict=True):
            group["lr"] = rate

    def state_dict(self) -> dict[str, Any]:
        """The position, for a checkpoint."""
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Goes to the position in `state`, and sets the rates."""
        self.step(state["last_batch_iteration"])

    def _warmth(self) -> float:
        """From 0 at the start to 1 at the end of the warm-up."""
        position = max(0, self.last_batch_iteration)
        if self.warmup_type == "log":
            return min(1.0, math.log(position + 1, self.warmup_num_steps))
        return min(1.0, position / self.warmup_num_steps)


def _per_group(optimizer: torch.optim.Optimizer, rates: Rates | None, name: str) -> list[float]:
    groups = optimizer.param_groups
    if rates is None:
        return [float(group["lr"]) for group in groups]
    if not isinstance(rates, Sequence):
        return [rates] * len(groups)
    if len(rates) != len(groups):
        raise ArgumentError(f"{name} has {len(rates)} rates for {len(groups)} parameter groups")
    return list(rates)


class WarmupLR(_Warmup):
    """Raises the learning rate during a warm-up, and then keeps it.

    Args:
        optimizer: Whose rates to set.
        warmup_min_lr: The first rate, or a list with one for each group.
        warmup_max_lr: The last rate, or a list. None is the optimizer's.
        warmup_num_steps: The updates in the warm-up.
        warmup_type: The curve: "log" or "linear".
        last_batch_iteration: The position to start at, where -1 is before the first update.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = None,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.min_lrs = _per_group(optimizer, warmup_min_lr, "warmup_min_lr")
        self.max_lrs = _per_group(optimizer, warmup_max_lr, "warmup_max_lr")
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        """Each group's rate at the present position."""
        share = self._share()
        ends = zip(self.min_lrs, self.max_lrs, strict=True)
        return [low + (high - low) * share for low, high in ends]

    def _share(self) -> float:
        return self._warmth()


class WarmupDecayLR(WarmupLR):
    """After the warm-up, falls in a line to `warmup_min_lr` at `total_num_steps`.

    The other arguments are WarmupLR's.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        total_num_steps: int,
        warmup_min_lr: Rates = 0.0,
        warmup_max_lr: Rates | None = 1e-3,
        warmup_num_steps: int = 1000,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        warmup = (warmup_num_steps, warmup_type, last_batch_iteration)
        super().__init__(optimizer, warmup_min_lr, warmup_max_lr, *warmup)

    def _share(self) -> float:
        if self.last_batch_iteration < self.warmup_num_steps:
            return self._warmth()
        left = max(0, self.total_num_steps - self.last_batch_iteration)
        return left / max(1, self.total_num_steps - self.warmup_num_steps)


class WarmupCosineLR(_Warmup):
    """Scales the optimizer's rates: up to 1, and then down along half a cosine.

    The other arguments are WarmupLR's.

    Args:
        total_num_steps: The update at which the cosine ends.
        warmup_min_ratio: The factor at the start of the warm-up.
        cos_min_ratio: The factor at the end.
    """

    def __init__(
        self,
        optimizer: torch.optim.Optimizer,
        total_num_steps: int,
        warmup_min_ratio: float = 0.0,
        warmup_num_steps: int = 1000,
        cos_min_ratio: float = 1e-4,
        warmup_type: str = "log",
        last_batch_iteration: int = -1,
    ) -> None:
        self.total_num_steps = total_num_steps
        self.warmup_min_ratio = warmup_min_ratio
        self.cos_min_ratio = cos_min_ratio
        self._full_rates = _per_group(optimizer, None, "lr")
        super().__init__(optimizer, warmup_num_steps, warmup_type, last_batch_iteration)

    def get_lr(self) -> list[float]:
        """Each group's rate at the present position."""
        return [rate * self.get_lr_ratio() for rate in self._full_rates]

    def get_lr_ratio(self) -> float:
        """The factor on the optimizer's rates at the present position."""
        past_warmup = self.last_batch_iteration - self.warmup_num_steps
        if self.last_batch_iteration < 0:
            return 0.0  # As in DeepSpeed, whatever warmup_min_ratio is.
        if past_warmup < 0:
            floor, share = self.warmup_min_ratio, self._warmth()
        else:
            progress = (past_warmup + 1) / max(1, self.total_num_steps - self.warmup_num_steps)
            floor, share = self.cos_min_ratio, math.cos(math.pi / 2 * min(1.0, progress)) ** 2
        return floor + (1 - floor) * share
