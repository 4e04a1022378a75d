"""get_accelerator(): the CUDA device if there is one, or else the CPU."""

from __future__ import annotations

import os
from typing import Any

import torch

from ...errors import ArgumentError

# What torch.cpu lacks of torch.cuda.
_ON_THE_CPU: dict[str, Any] = {
    "manual_seed": torch.manual_seed,
    "manual_seed_all": torch.manual_seed,
    "is_bf16_supported": lambda: True,
    "empty_cache": lambda: None,
    "reset_peak_memory_stats": lambda device=None: None,
}


class Accelerator:
    """What get_accelerator() returns, for the `kind` "cuda" or "cpu".

    It also has the functions of torch.cuda or torch.cpu, such as set_device() and synchronize().
    """

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def device_name(self, device_index: int | None = None) -> str:
        """The name "cpu" or "cuda", or with a `device_index` one such as "cuda:1"."""
        unnumbered = device_index is None or self._kind == "cpu"
        return self._kind if unnumbered else f"cuda:{device_index}"

    def current_device_name(self) -> str:
        """The name of the current device, with its number if it is a GPU."""
        return "cpu" if self._kind == "cpu" else self.device_name(torch.cuda.current_device())

    def communication_backend_name(self) -> str:
        """The back end that init_distributed() takes by default: "gloo" or "nccl"."""
        return "gloo" if self._kind == "cpu" else "nccl"

    def is_fp16_supported(self) -> bool:
        """Always True."""
        return True

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if self._kind == "cpu" and name in _ON_THE_CPU:
            return _ON_THE_CPU[name]
        return getattr(getattr(torch, self._kind), name)


def get_accelerator() -> Accelerator:
    """An object for the device: CUDA if there is one, or else the CPU.

    The variable DS_ACCELERATOR overrides the choice. The object has the functions of torch.cuda or
    torch.cpu, device_name(), current_device_name() and communication_backend_name().
    """
    kind = os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.is_available() else "cpu")
    if kind not in ("cpu", "cuda"):
        raise ArgumentError(f"DS_ACCELERATOR is {kind!r}, but Shardwire runs on cpu and cuda only")
    return Accelerator(kind)
