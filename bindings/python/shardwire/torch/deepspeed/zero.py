"""What scripts use of deepspeed.zero."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterable, Iterator

import torch
from torch import nn

from .._ds_marks import ZeroParamStatus
from .._layout import EXTERNAL
from .._state import by_state
from .._whole import gathered_members

__all__ = ["GatheredParameters", "Init", "ZeroParamStatus", "register_external_parameter"]


@contextlib.contextmanager
def Init(*_args: object, **_options: object) -> Iterator[None]:
    """Warns that the model is built whole, until initialize() shards it.

    Building on the meta device instead would silently lose what constructors do to their weights.
    """
    if _options.get("enabled", True):
        warnings.warn(
            "zero.Init does not shard here: every rank builds the whole model, and initialize()"
            ' shards it. If it doesn\'t fit, build it under torch.device("meta") instead, and give'
            " initialize() weights=, init=True or both",
            stacklevel=3,
        )
    yield


def GatheredParameters(
    params: torch.Tensor | Iterable[torch.Tensor],
    modifier_rank: int | None = None,
    fwd_module: nn.Module | None = None,
    enabled: bool = True,
) -> contextlib.AbstractContextManager[None]:
    """A context in which some parameters are whole on every rank. Collective.

    Args:
        params: A parameter, or several.
        modifier_rank: With 0, rank 0's edits reach every rank. With None, they must not be edited.
        fwd_module: Has no effect.
        enabled: With False, the context does nothing.
    """
    tensors = [params] if isinstance(params, torch.Tensor) else params
    members = by_state(tensors) if enabled else None
    if not members:
        return contextlib.nullcontext()
    if modifier_rank not in (None, 0):
        raise NotImplementedError(f"modifier_rank must be 0 or None, not {modifier_rank}")
    return gathered_members(members, write=modifier_rank == 0)


def register_external_parameter(module: nn.Module, parameter: nn.Parameter) -> None:
    """Says that the forward of `module` uses another module's `parameter`.

    Call it before initialize(). The parameter goes to the innermost unit that holds both modules,
    as a tied one does.
    """
    if not isinstance(parameter, nn.Parameter):
        raise TypeError(f"expected a torch.nn.Parameter, not a {type(parameter).__name__}")
    external = vars(module).setdefault(EXTERNAL, [])
    if not any(other is parameter for other in external):
        external.append(parameter)
