"""Gives first values to the tensors on the meta device that no weights fill, a unit at a time.

Rank 0 runs the rule on a model of stand-ins. Those of one unit have memory, and the rest are on the
meta device, where setting them does nothing. The modules around a unit run again for each unit, so
a parent may set any tensor below it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import nn

from ._converted import is_pretrained
from ._init_rules import Rule, Step, copies_in, function_steps, own_steps, stored_adapters
from ._layout import ROOT, Layout, plain_name
from ._private import TorchDispatchMode, tensors_in, unsaved_buffers
from ._stand_ins import Slot, outline, slots_of, standing_in
from ._transfer import Broadcaster
from ._weights import Loader, listing

Init = bool | Rule | None
Values = dict[torch.Tensor, torch.Tensor]

# The types in which NaN marks an element that is not set, and the byte that does in the others.
_WITH_NAN = (torch.float64, torch.float32, torch.bfloat16, torch.float16)
_MARK = 0xA5


def initialize(
    model: nn.Module,
    layout: Layout,
    init: Init,
    broadcaster: Broadcaster,
    loader: Loader | None,
    take: Callable[[torch.Tensor, torch.Tensor | None], None],
) -> None:
    """Gives `take` each tensor that `init` fills, with its values on rank 0. Collective.

    The model stays as it is.
    """
    slots = slots_of(model)
    tensors = list(dict.fromkeys(slot.tensor for slot in slots))

    def lacks(tensor: torch.Tensor) -> bool:
        return tensor.is_meta and not (loader and loader.has(tensor))

    def plan() -> list[list[int]]:
        if lost := [name for name, tensor in stored_adapters(model).items() if lacks(tensor)]:
            raise ValueError(
                f"{listing(lost)}: an adapter that is loaded on the meta device loses its values,"
                " and init would start a new one. Give its tensors memory and load it again, as"
                " docs/how-to/large-models.md shows. For a new adapter, make a new config for"
                " training"
            )
        units, groups = _units(model, layout, slots), dict[int, list[int]]()
        for index, tensor in enumerate(tensors):
            if lacks(tensor):
                groups.setdefault(units[tensor], []).append(index)
        return list(groups.values())

    if not (groups := broadcaster.decision(plan)):
        return
    # Every rank draws this one number, so generators that were in step stay so.
    seed = int(torch.randint(1 << 62, (), device="cpu"))
    values: Values = {}
    with torch.inference_mode(False), torch.no_grad(), standing_in(slots, outline):
        filler = _Filler(model, slots, init, loader, seed)
        for group in ([tensors[index] for index in group] for group in groups):
            broadcaster.decision(partial(filler.fill, group, values))
            for tensor in group:
                take(tensor, values.pop(tensor, None))
    broadcaster.decision(lambda: _refuse_additions(model, slots))


def _refuse_additions(model: nn.Module, slots: list[Slot]) -> None:
    known = {(slot.module, slot.name) for slot in slots}
    if added := [slot.name for slot in slots_of(model) if (slot.module, slot.name) not in known]:
        raise ValueError(f"init adds {listing(added)} to the model, which only rank 0 would have")


def _units(model: nn.Module, layout: Layout, slots: list[Slot]) -> dict[torch.Tensor, int]:
    """A buffer goes with its module's parameters, and a copy with its original."""
    units: dict[torch.Tensor, int] = {p.parameter: p.unit for p in layout.placements}
    for slot in slots:
        beside = (units[parameter] for parameter in slot.module.parameters(recurse=False))
        units.setdefault(slot.tensor, next(beside, ROOT))
    return units | {copy: units[original] for copy, original in copies_in(model).items()}


class _Filler:
    """Rank 0's work, while the slots hold outlines."""

    def __init__(
        self, model: nn.Module, slots: list[Slot], init: Init, loader: Loader | None, seed: int
    ) -> None:
        self._loader = loader
        self._random_state = torch.Generator().manual_seed(seed).get_state()
        self._slots: dict[torch.Tensor, list[Slot]] = {}
        # Of the modules that share a weight, the embedding sets it, or else the first.
        for slot in sorted(slots, key=lambda slot: not isinstance(slot.module, nn.Embedding)):
            self._slots.setdefault(slot.tensor, []).append(slot)
        self._paths = {module: path for path, module in model.named_modules()}
        self._parents: dict[nn.Module, set[nn.Module]] = {module: set() for module in self._paths}
        for module in self._paths:
            for child in module.children():
                self._parents[child].add(module)
        self._behind = {slot.table[slot.name]: slot.tensor for slot in slots}
        self._copies = {self._behind[c]: self._behind[o] for c, o in copies_in(model).items()}
        self._blanks: Values = {}
        self._function = init if callable(init) else None
        configs = (module.config for module in filter(is_pretrained, self._paths))
        self._vocabularies = {getattr(config, "vocab_size", None) for config in configs}
        self._thorough = own_steps(model, self._final, quick=False)
        self._steps = (
            function_steps(model, init)
            if callable(init)
            else own_steps(model, self._final, quick=True)
        )

    def fill(self, group: list[torch.Tensor], values: Values) -> None:
        with torch.random.fork_rng(devices=[]), torch.device("cpu"):
            torch.set_rng_state(self._random_state)
            values |= self._run(self._steps, group, every_owner=self._function is not None)
            unset = [tensor for tensor in group if tensor not in values]
            if unset and self._function is None:
                values.clear()
                values |= self._run(self._thorough, group, every_owner=True)
            elif unsaved := list(filter(self._is_unsaved, unset)):
                values |= self._run(self._thorough, unsaved, every_owner=True)
            self._random_state = torch.get_rng_state()
        if names := [self._name(tensor) for tensor in group if tensor not in values]:
            rule = "the function given as init" if self._function else "the model's own rule"
            raise ValueError(
                f"{listing(names)}: {rule} leaves this tensor on the meta device unset, in part or"
                " whole. Set it in its module's reset_parameters() or in a function given as init,"
                " or create it on a real device"
            )
        for tensor in group:
            values[tensor] = self._with_stored_rows(tensor, values[tensor])

    def _run(self, steps: list[Step], group: list[torch.Tensor], every_owner: bool) -> Values:
        """The values of those that the steps set."""
        wanted = set(group)
        sources = {t: self._copies[t] if self._copies.get(t) in wanted else t for t in group}
        places: dict[torch.Tensor, list[Slot]] = {}
        for tensor, source in sources.items():
            slots = self._slots[tensor] if every_owner else self._slots[tensor][:1]
            places.setdefault(source, []).extend(replace(slot, tensor=source) for slot in slots)
        slots = [slot for own in places.values() for slot in own]
        involved = self._around({slot.module for slot in slots})
        with standing_in(slots, _blank) as self._blanks:
            for step in filter(lambda step: step.module in involved, steps):
                with _RefusingLostReads(self._paths[step.module]):
                    step.run()
            made = {tensor: self._result(tensor, own) for tensor, own in places.items()}
        return {t: result for t, source in sources.items() if (result := made[source]) is not None}

    def _result(self, tensor: torch.Tensor, slots: list[Slot]) -> torch.Tensor | None:
        """A rule may also put another tensor in the blank's place."""
        found = [slot.table[slot.name] for slot in slots]
        result = next((t for t in found if t is not self._blanks[tensor]), found[0])
        if result is None or result.is_meta:
            return None
        if result.shape != tensor.shape:
            raise ValueError(
                f"init gives {self._name(tensor)!r} the shape {tuple(result.shape)}, but it has"
                f" {tuple(tensor.shape)}"
            )
        return None if _is_unset(result) else result.detach()

    def _final(self, stand_in: torch.Tensor) -> torch.Tensor:
        made = (tensor for tensor, blank in self._blanks.items() if blank is stand_in)
        tensor = next(made, self._behind.get(stand_in, stand_in))
        if self._loader and self._loader.has(tensor):
            tensor = self._loader.read(tensor)  # type: ignore[assignment]
        elif tensor in self._blanks:
            tensor = self._with_stored_rows(tensor, self._blanks[tensor])
        return tensor if tensor.is_meta else tensor.cpu()

    def _with_stored_rows(self, tensor: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
        if self._loader is None or (rows := self._loader.read_rows(tensor)) is None:
            return values
        values = values.to(torch.promote_types(values.dtype, rows.dtype)).contiguous()
        count = next(size for size in values.shape if size != 1)  # A bias may be one row.
        if self._function is None and count in self._vocabularies:
            # Drawn rows would give new tokens far higher logits than GPT-2 gives the stored ones.
            table = values.view(count, -1)
            table[:] = rows.reshape(-1, table.shape[1]).mean(0, dtype=torch.float32)
        values.view(-1)[: rows.numel()] = rows.detach().reshape(-1)
        return values

    def _around(self, modules: set[nn.Module]) -> set[nn.Module]:
        found: set[nn.Module] = set()
        while modules:
            found |= modules
            modules = {parent for module in modules for parent in self._parents[module]} - found
        return found

    def _is_unsaved(self, tensor: torch.Tensor) -> bool:
        return all(slot.name in unsaved_buffers(slot.module) for slot in self._slots[tensor])

    def _name(self, tensor: torch.Tensor) -> str:
        slot = self._slots[tensor][0]
        return plain_name(f"{self._paths[slot.module]}.{slot.name}".lstrip("."))


def _blank(tensor: torch.Tensor) -> torch.Tensor:
    blank = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
    if blank.dtype in _WITH_NAN:
        return blank.fill_(math.nan)
    blank.view(-1).view(torch.uint8).fill_(_MARK)
    return blank


def _is_unset(tensor: torch.Tensor) -> bool:
    if tensor.numel() == 0:
        return False
    if tensor.dtype in _WITH_NAN:
        return bool(tensor.max().isnan())
    width = tensor.element_size()
    marked = (tensor.contiguous().view(-1).view(torch.uint8).view(-1, width) == _MARK).all(1)
    # In a narrow type the mark is also a likely value.
    return bool(marked.any() if width >= 4 or tensor.dtype == torch.bool else marked.all())


class _RefusingLostReads(TorchDispatchMode):  # type: ignore[misc]
    """PyTorch silently skips an operation in place that reads from the meta device."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._module = repr(path) if path else "the model"

    def __torch_dispatch__(
        self, operator: Any, _types: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        in_place = operator.__name__.partition(".")[0].endswith("_")
        written = tensors_in(arguments[:1] if in_place else options.get("out"))
        reads_meta = any(tensor.is_meta for tensor in tensors_in((arguments, options)))
        if reads_meta and not all(tensor.is_meta for tensor in written):
            raise ValueError(
                f"init, for {self._module}, computes a tensor from one that has no values there."
                " Only those that it sets in the same unit have any. Make this edit after shard(),"
                " inside gathered(write=True)"
            )
        return operator(*arguments, **options)
