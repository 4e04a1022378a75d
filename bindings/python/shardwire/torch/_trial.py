"""Runs an optimizer class on tiny tensors, to see whether sharding would change its results.

One run is plain PyTorch's: one optimizer, with all tensors together. The other takes them apart as
sharding will. A rule that passes gives the same result both ways.
"""

from __future__ import annotations

import contextlib
import copy
import itertools
import math
import numbers
import random
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from ._parameters import ShardedParameter
from ._private import (
    TorchDispatchMode,
    frames,
    is_collective,
    tree_leaves,
    tree_map_only,
    unguarded,
)
from ._twin import Common, Position, StandIn, Twins, is_scalar, method, same, stand_in_for

_STEPS = 3
# An element-wise trial cuts each tensor after this many elements.
_HEAD = 3
# Rules that work in 16 bits round differently when they take tensors in a batch.
_TOLERANCE = 0.05

USES_MODEL = (
    "its step reaches parameters past its param_groups, as through the model. Do that after step()"
)
_COMMUNICATES = "its step communicates by itself. Use its form for one process"

Shapes = dict[Position, tuple[int, ...]]
State = dict[Any, Any]


class Finding(Exception):
    """A finding of the trial, as against a failure of the class on tiny tensors."""


def has_modes(kind: type) -> bool:
    """Schedule-free optimizers switch the weights to an average in eval(), and back in train()."""
    return all(callable(getattr(kind, name, None)) for name in ("train", "eval"))


def noise_for(probe: StandIn) -> torch.Tensor:
    """A gradient that varies, and takes no random numbers."""
    return probe.weights.detach().mul(997).sin()


def first_state(parameter: torch.Tensor, state: State, cut: Callable[[Any], Any]) -> State:
    """The state that an optimizer was made with, for what `cut` takes of the parameter."""

    def convert(value: torch.Tensor) -> Any:
        if value.shape != parameter.shape or (value.dim() == 0 and value.dtype != parameter.dtype):
            return value.clone()
        narrow = value.dtype == parameter.dtype and value.is_floating_point()
        return cut(value.detach()).to(torch.float32 if narrow else value.dtype, copy=True)

    if any(isinstance(leaf, torch.Tensor) and leaf.is_meta for leaf in tree_leaves(state)):
        return {}  # It has no values, so the class must make it at its first step.
    return {
        key: copy.deepcopy(value) if key == "step" else tree_map_only(torch.Tensor, convert, value)
        for key, value in state.items()
    }


class _Watch(TorchDispatchMode):  # type: ignore[misc]
    """Keeps a trial from the model and from other ranks, and makes its random numbers constant."""

    def __init__(self, optimizer: torch.optim.Optimizer) -> None:
        super().__init__()
        parameters = (p for group in optimizer.param_groups for p in group["params"])
        # A model that is sharded again has released parameters, and those have no address.
        whole = [p for p in parameters if not (isinstance(p, ShardedParameter) and p._tag.released)]
        with unguarded():
            self._addresses = {parameter.data_ptr() for parameter in whole} - {0}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if is_collective(func):
            raise Finding(_COMMUNICATES)
        for operand in tree_leaves(args):
            if (
                type(operand) in (torch.Tensor, nn.Parameter)
                and operand.data_ptr() in self._addresses
            ):
                raise Finding(USES_MODEL)
        result = func(*args, **(kwargs or {}))
        if torch.Tag.nondeterministic_seeded in func.tags and isinstance(result, torch.Tensor):
            result.fill_(0.25 if result.is_floating_point() else 0)
        return result


class _NoCollectives(TorchFunctionMode):
    """A process group that is written in Python makes no calls of operators."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # In PyTorch 2.4 the collectives don't come here, but the group's uses of their tensors do.
        callers = (frame.f_globals.get("__name__") for frame in itertools.islice(frames(), 8))
        module = getattr(func, "__module__", None) or ""
        if (
            module.startswith("torch.distributed.")
            or "torch.distributed.distributed_c10d" in callers
        ):
            raise Finding(_COMMUNICATES)
        return func(*args, **(kwargs or {}))


@contextlib.contextmanager
def sandbox(optimizer: torch.optim.Optimizer, device: torch.device) -> Iterator[None]:
    """Inside it, a trial leaves the model, the ranks, the compiler and all random state alone."""
    with contextlib.ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.enter_context(torch.random.fork_rng([] if device.type == "cpu" else [device]))
        if stance := getattr(torch.compiler, "set_stance", None):
            stack.enter_context(stance("force_eager"))
        stack.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        for mode in (
            torch.device("cpu"),
            torch.inference_mode(False),
            _Watch(optimizer),
            _NoCollectives(),
        ):
            stack.enter_context(mode)
        yield


class Trial:
    def __init__(
        self, optimizer: torch.optim.Optimizer, twins: Twins, shapes: Shapes, device: torch.device
    ) -> None:
        self.optimizer, self.twins, self.shapes, self.device = optimizer, twins, shapes, device
        self.kind = type(optimizer)
        source = np.random.default_rng(0)  # PyTorch's numbers are constant in the sandbox.

        def draw(shape: tuple[int, ...], scale: float) -> torch.Tensor:
            return torch.tensor(source.normal(0, scale, shape), dtype=torch.float32, device=device)

        self.weights = {at: draw(shape, 0.1) for at, shape in shapes.items()}
        # Sizes that differ from tensor to tensor and step to step bring a shared norm to light.
        self.gradients = [
            {at: draw(shape, 10.0 ** ((sum(at) + step) % 3 - 1)) for at, shape in shapes.items()}
            for step in range(_STEPS)
        ]

    def common(self) -> Common:
        common = Common.of(self.optimizer)
        common.groups = [dict(group) for group in common.groups]
        for group in common.groups:
            if isinstance(group.get("lr"), (numbers.Real, torch.Tensor)):
                group["lr"] = group["lr"] * 0 + 0.01  # A warm-up starts at zero.
        return common

    def stand_in(self, at: Position, part: Callable[[Any], Any] = lambda whole: whole) -> StandIn:
        parameter = self.optimizer.param_groups[at.group]["params"][at.place]
        corner = tuple(slice(length) for length in self.shapes[at])

        def cut(whole: torch.Tensor) -> Any:
            return part(whole[corner].to(self.device))

        state = first_state(parameter, self.optimizer.state.get(parameter, {}), cut)
        return StandIn(at, stand_in_for(parameter, part(self.weights[at]).clone()), state)

    def probes(self) -> list[StandIn]:
        by_size = sorted(self.shapes, key=lambda at: -math.prod(self.shapes[at]))
        return [self.stand_in(at) for at in sorted({at.group: at for at in by_size}.values())]

    def work(self) -> Iterator[tuple[Callable[[Any], Any], dict[Position, torch.Tensor]]]:
        random.seed(0)
        np.random.seed(0)
        if has_modes(self.kind):
            yield method("train"), {}
        yield from ((method("step"), gradients) for gradients in self.gradients)

    def together(
        self, disturb: Callable[[Position, torch.Tensor], object] | None = None
    ) -> tuple[Any, list[StandIn]]:
        """`disturb` may change each tensor's first weights and its gradients."""
        stand_ins = [self.stand_in(at) for at in self.shapes]
        twin = self.twins.make(self.common(), stand_ins)
        for each in stand_ins if disturb else ():
            disturb(each.position, each.weights.detach())  # type: ignore[misc]
        for work, gradients in self.work():
            for each in stand_ins if gradients else ():
                each.weights.grad = gradients[each.position].clone()
                if disturb:
                    disturb(each.position, each.weights.grad)
            work(twin)
        for each in stand_ins:
            each.state = twin.state.get(each.weights, {})
        return twin, stand_ins

    def independent(self, wholes: list[StandIn], elementwise: bool) -> bool:
        """Whether some results keep every bit while other tensors, or other elements, change."""
        kept = {
            at: 0 if index % 2 else _HEAD if elementwise else math.prod(shape)
            for index, (at, shape) in enumerate(self.shapes.items())
        }
        _, others = self.together(lambda at, values: values.view(-1)[kept[at] :].mul_(-7))
        results = [
            [_joined([each.weights])[: kept[each.position]].nan_to_num(0, 0, 0) for each in run]
            for run in (wholes, others)
        ]
        return same(*results)

    def apart(self, elementwise: bool) -> tuple[Common, list[StandIn]]:
        parts: list[Callable[[Any], Any]] = [lambda whole: whole]
        if elementwise:
            parts = [
                lambda whole: whole.reshape(-1)[:_HEAD],
                lambda whole: whole.reshape(-1)[_HEAD:],
            ]
        pieces = [(self.stand_in(at, part), part) for at in self.shapes for part in parts]
        pieces = [(each, part) for each, part in pieces if each.weights.numel()]
        common, probes = self.common(), self.probes()
        for work, gradients in self.work():
            for each, part in pieces:
                each.weights.grad = part(gradients[each.position]).clone() if gradients else None
                self.twins.call(common, [each], work)
            for probe in probes:
                probe.weights.grad = noise_for(probe) if gradients else None
            changes = self.twins.changes(common, self.twins.call(common, probes, work))
            for table, changed in zip(common.tables(), changes, strict=True):
                table.update(changed)
        return common, [each for each, _ in pieces]

    def agree(
        self, twin: Any, wholes: list[StandIn], common: Common, pieces: list[StandIn]
    ) -> bool:
        for plain, ours in zip(Common.of(twin).tables(), common.tables(), strict=True):
            for key, value in plain.items():
                if is_scalar(value) and not same(value, ours.get(key)):
                    return False
        by_tensor = defaultdict(list)
        for piece in pieces:
            by_tensor[piece.position].append(piece)
        for whole in wholes:
            own, start = by_tensor[whole.position], self.weights[whole.position].reshape(-1)
            after = _joined([piece.weights for piece in own])
            if not _close(_joined([whole.weights]) - start, after - start, start):
                return False
            for key, value in whole.state.items():
                found = [piece.state.get(key) for piece in own]
                if not _agrees(value, found, whole.weights.shape):
                    return False
        return True

    def moves_idle(self, twin: Any, stand_ins: list[StandIn]) -> bool:
        before = [each.weights.detach().clone() for each in stand_ins]
        for each in stand_ins:
            each.weights.grad = None
        try:
            method("step")(twin)
        except Exception:
            return True  # Given an idle tensor, it then fails as it would in plain PyTorch.
        return not same(before, [each.weights.detach() for each in stand_ins])


def _joined(tensors: list[Any]) -> torch.Tensor:
    return torch.cat([tensor.detach().reshape(-1).double() for tensor in tensors])


def _close(first: torch.Tensor, second: torch.Tensor, rounded: torch.Tensor) -> bool:
    if first.shape != second.shape:
        return False
    first, second = first.nan_to_num(0, 0, 0), second.nan_to_num(0, 0, 0)
    return bool(torch.dist(first, second) <= _TOLERANCE * first.norm() + 1e-6 * rounded.norm())


def _agrees(whole: Any, pieces: list[Any], shape: torch.Size) -> bool:
    """Whether the pieces have the whole tensor's state: each its own elements, or all of it."""
    if type(whole) is not torch.Tensor or not whole.is_floating_point():
        return not isinstance(whole, int) or all(piece == whole for piece in pieces)
    if not all(isinstance(piece, torch.Tensor) for piece in pieces):
        return False
    values = _joined([whole])
    sets = [pieces] if whole.shape == shape else [[piece] for piece in pieces]
    return all(_close(values, _joined(each), values) for each in sets)
