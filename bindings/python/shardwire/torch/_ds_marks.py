"""What DeepSpeed's scripts expect of parameters at stage 3. Only those of initialize() have it."""

from __future__ import annotations

import enum
import warnings
from typing import Any

import torch

from ._private import unguarded

_ADVICE = (
    "At stage 3, state_dict() has no values for the weights that are released. On every rank, call"
    " engine.save_16bit_model() or shardwire.torch.full_state_dict()"
)
_DESCRIBING = {"size", "dim", "numel", "nelement", "element_size", "is_floating_point"}
_DESCRIBING |= {"shape", "ndim", "dtype", "device", "requires_grad"}


class ZeroParamStatus(enum.Enum):
    """What DeepSpeed's scripts compare `ds_status` with, to see whether to gather a parameter."""

    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3

    def __eq__(self, other: object) -> bool:
        """A script that has moved may still import the class from DeepSpeed."""
        alike = isinstance(other, enum.Enum) and type(other).__name__ == type(self).__name__
        return alike and getattr(other, "name", None) == self.name

    def __hash__(self) -> int:
        return hash(self.name)


class Absent(torch.Tensor):
    """A released weight in a state dict. It has a shape, and no values.

    DeepSpeed-Chat and its many copies save such a state dict on rank 0, and only then gather the
    weights and write over that file. So it can be pickled, but loading it fails.
    """

    @staticmethod
    def like(weight: torch.Tensor) -> torch.Tensor:
        # Some uses pass by __torch_function__, as `p.data = ...` does. They must find no values.
        return torch.empty(weight.shape, dtype=weight.dtype, device="meta").as_subclass(Absent)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name not in _DESCRIBING:
            raise RuntimeError(_ADVICE)
        with unguarded():
            return func(*args, **(kwargs or {}))

    def __reduce_ex__(self, protocol: Any) -> Any:
        warnings.warn(f"this file will not load. {_ADVICE}", stacklevel=2)
        # Its error quotes the text, also with weights_only=True and where Shardwire is absent.
        return torch.device, (f"this file was saved without its weights. {_ADVICE}",)

    def __repr__(self) -> str:  # type: ignore[override]
        return "<released weight>"
