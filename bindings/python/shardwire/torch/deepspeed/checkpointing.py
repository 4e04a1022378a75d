"""Activation checkpointing, by PyTorch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint


def checkpoint(function: Callable[..., Any], *args: Any) -> Any:
    """Returns `function(*args)`, and runs that again in backward instead of keeping activations."""
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False)


non_reentrant_checkpoint = checkpoint


def configure(*_args: object, **_options: object) -> None:
    """Does nothing. DeepSpeed's options only move saved activations, which changes no result."""


def is_configured() -> bool:
    """Always True."""
    return True
