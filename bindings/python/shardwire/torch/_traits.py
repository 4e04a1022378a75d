"""How an optimizer class can be sharded, as a trial shows it, or why it can't."""

from __future__ import annotations

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .. import _abi
from . import _extra
from ._private import tree_leaves, tree_map_only, version_of
from ._trial import Finding, Shapes, State, Trial, sandbox
from ._twin import Common, Position, StandIn, Twins, is_scalar, same

# PyTorch's own classes need no comparison, and change nothing but their parameters' state.
_ADAMS = ["Adam", "Adamax", "AdamW", "NAdam", "RAdam"]
_ELEMENTWISE = [*_ADAMS, "Adadelta", "Adagrad", "ASGD", "RMSprop", "Rprop", "SGD"]
_WHOLE = ["Adafactor", "Muon"]
_TINY = 4
_MOST_TENSORS = 256
# A few tensors are larger, since 8-bit optimizers keep the state of small ones in fp32.
_LARGE_TENSORS = 6
_LARGER = 128


@dataclass
class Traits:
    elementwise: bool
    # The state that the library keeps: a value of one type for each element.
    arrays: dict[str, torch.dtype] = field(default_factory=dict)
    # All keys of a parameter's state, and those whose tensors stay on the CPU.
    keys: set[Any] = field(default_factory=set)
    on_host: set[Any] = field(default_factory=set)
    # Whether it changes a parameter that has no gradient.
    moves_idle: bool = False
    # A tensor for each group, whose updates stand for the group's. PyTorch's classes need none.
    probes: list[StandIn] = field(default_factory=list)
    # What the caller is warned of: attributes that are not kept, and keys that can't be saved.
    records: list[str] = field(default_factory=list)
    unsavable: set[Any] = field(default_factory=set)


def placed(state: State, on_host: set[Any], move: Callable[[torch.Tensor], Any]) -> State:
    return {
        key: value if key in on_host else tree_map_only(torch.Tensor, move, value)
        for key, value in state.items()
    }


def _is_stock(kind: type, names: list[str]) -> bool:
    return any(kind is getattr(torch.optim, name, None) for name in names)


def _refusal(kind: type, reason: str) -> NotImplementedError:
    return NotImplementedError(f"{kind.__module__}.{kind.__qualname__} can't be sharded: {reason}")


def refuse_at_sight(optimizer: torch.optim.Optimizer) -> None:
    kind = type(optimizer)
    if isinstance(optimizer, torch.optim.LBFGS):
        raise _refusal(
            kind, "it couples tensors, by a search along one direction through all of them"
        )
    if isinstance(optimizer, torch.optim.SparseAdam):
        raise _refusal(kind, "it needs sparse gradients")
    for name, value in vars(optimizer).items():
        if any(isinstance(leaf, torch.optim.Optimizer) for leaf in tree_leaves(value)):
            raise _refusal(kind, f"it wraps another optimizer, in .{name}. Give shard() that one")


def _arrays(stand_ins: list[StandIn], elementwise: bool) -> dict[str, torch.dtype]:
    """Of whole tensors, the library keeps only the state that all have alike."""
    types: dict[str, list[torch.dtype]] = defaultdict(list)
    telling = [each for each in stand_ins if each.weights.numel() > 1] or stand_ins
    for each in telling:
        for key, value in each.state.items():
            if type(value) is torch.Tensor and value.shape == each.weights.shape and value.dim():
                types[key].append(value.dtype)
    return {
        key: found[0]
        for key, found in types.items()
        if isinstance(key, str) and str(found[0]).removeprefix("torch.") in _abi.DTYPES
        if len(set(found)) == 1 and (elementwise or len(found) == len(telling))
    }


def _shapes_to_try(optimizer: torch.optim.Optimizer, stock: bool) -> Iterator[Shapes]:
    real = {
        Position(index, place): tuple(parameter.shape)
        for index, group in enumerate(optimizer.param_groups)
        for place, parameter in enumerate(group["params"])
        if parameter.requires_grad and parameter.numel()
    }
    by_size = sorted(real, key=lambda at: math.prod(real[at]))
    kinds = defaultdict(list)
    for at in by_size:
        kinds[at.group, len(real[at]), math.prod(real[at]) == 1].append(at)
    few = sorted(at for alike in kinds.values() for at in alike[:2])
    many = sorted({*few, *[*real][:: len(real) // _MOST_TENSORS + 1], *by_size[-_LARGE_TENSORS:]})
    yield {
        at: tuple(
            min(n, _LARGER if at in by_size[-_LARGE_TENSORS:] else _TINY + axis)
            for axis, n in enumerate(real[at])
        )
        for at in (few if stock else many)
    }
    # Some rules need the true shapes, as for splitting a matrix into heads.
    yield {at: real[at] for at in few}


def _kept_outside(optimizer: torch.optim.Optimizer) -> list[Any]:
    """It changes if a step has changed a tensor or an object that all twins share."""
    tables = [{**table, "params": None} for table in Common.of(optimizer).tables()]
    found: list[Any] = []
    for leaf in tree_leaves(tables):
        if isinstance(leaf, torch.Tensor):
            found.append(version_of(leaf))
        elif not isinstance(leaf, (type, nn.Module)):
            members = getattr(leaf, "__dict__", {}).values()
            found.append([member for member in members if isinstance(member, (int, float))])
    return found


def _leave_out_records(trial: Trial, twin: Any, common: Common) -> list[str]:
    """Attributes that list what the class has seen, such as norms, would show trial tensors."""
    plain, first = Common.of(twin).attributes, Common.of(trial.optimizer).attributes
    names = [
        name
        for name, value in plain.items()
        if isinstance(value, (dict, list)) and name not in trial.twins.left_out
        if not same(value, first.get(name)) and not same(value, common.attributes.get(name))
    ]
    trial.twins.left_out.update(names)
    return names


def _compare(trial: Trial, traits: Traits) -> list[StandIn]:
    """Returns the pieces of the run that took the tensors apart."""
    twin, wholes = trial.together()
    if all(not w.state and torch.equal(w.weights, trial.weights[w.position]) for w in wholes):
        raise Finding("its step does not work on the tensors in its param_groups")

    def passes(elementwise: bool) -> list[StandIn] | None:
        common, pieces = trial.apart(elementwise)
        if records := _leave_out_records(trial, twin, common):
            traits.records += records
            common, pieces = trial.apart(elementwise)
        agree = trial.agree(twin, wholes, common, pieces)
        return pieces if agree and trial.independent(wholes, elementwise) else None

    if (pieces := passes(traits.elementwise)) is None:
        if traits.elementwise and passes(elementwise=False):
            raise Finding(
                "it does not work element by element, so on a shard it would be another algorithm."
                " Leave elementwise=True out"
            )
        raise Finding(
            "it couples tensors. What it does to one depends on the others, as through a norm or a"
            " step size that they share, and no rank has them all"
        )
    traits.moves_idle = trial.moves_idle(twin, wholes)
    traits.probes = trial.probes()
    return pieces


def _judge(trial: Trial, elementwise: bool, stock: bool) -> Traits:
    traits = Traits(elementwise)
    pieces = trial.apart(elementwise)[1] if stock else _compare(trial, traits)
    traits.arrays = _arrays(pieces, elementwise)
    for key, value in (item for each in pieces for item in each.state.items()):
        traits.keys.add(key)
        if isinstance(value, torch.Tensor) and value.is_cpu and trial.device.type != "cpu":
            traits.on_host.add(key)
        if (
            type(value) is not torch.Tensor
            and not is_scalar(value)
            and not _extra.can_encode(value)
        ):
            traits.unsavable.add(key)
    return traits


def _warn(kind: type, traits: Traits) -> None:
    if traits.records:
        message = f"what {kind.__name__} records in {traits.records} is not kept, since each rank"
        warnings.warn(f"{message} sees only some tensors", stacklevel=5)
    if traits.unsavable:
        warnings.warn(
            f"{kind.__name__}'s state {sorted(map(str, traits.unsavable))} holds objects, which"
            " shardwire.torch.save() refuses. Keep each rank's optimizer.state_dict() instead",
            stacklevel=5,
        )


def try_out(
    optimizer: torch.optim.Optimizer, twins: Twins, elementwise: bool | None, device: torch.device
) -> Traits:
    """Refuses a class that sharding would change."""
    kind = type(optimizer)
    if elementwise is None:
        elementwise = _is_stock(kind, _ELEMENTWISE) or getattr(kind, "elementwise", None) is True
    stock = _is_stock(kind, _ELEMENTWISE) or (_is_stock(kind, _WHOLE) and not elementwise)
    before, failures = _kept_outside(optimizer), []
    for shapes in _shapes_to_try(optimizer, stock):
        if not shapes:
            return Traits(elementwise)
        try:
            with sandbox(optimizer, device):
                traits, reason = (
                    _judge(Trial(optimizer, twins, shapes, device), elementwise, stock),
                    "",
                )
        except Finding as finding:
            reason = str(finding)
        except Exception as error:
            failures.append(error)
            continue
        if before != _kept_outside(optimizer):
            reason = "its step changes a tensor or an object that is outside of optimizer.state"
        if reason:
            raise _refusal(kind, reason)
        _warn(kind, traits)
        return traits
    advice = "A rule must work from each parameter and its .grad alone"
    if elementwise:
        advice = "If it needs whole tensors, leave elementwise=True out"
    reason = f"on trial tensors, its step() raised {failures[-1]!r}. {advice}"
    raise _refusal(kind, reason) from failures[-1]
