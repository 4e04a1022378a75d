"""Which modules are units, and which unit owns each parameter. Changes nothing in the model."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from .._sizes import is_large_block, is_large_end
from ._private import WRAPPED_CHILDREN, buffer_table, child_table, parameter_table, unsaved_buffers

UnitChoice = nn.Module | type[nn.Module]
ROOT = 0
# Attributes that a script may give a module. One makes it a default unit, unless it lies in one.
LEAF = "_shardwire_leaf"
# The other lists the parameters of other modules that its forward uses.
EXTERNAL = "_shardwire_external"


@dataclass
class Placement:
    """A parameter, with every name it goes by."""

    parameter: nn.Parameter
    names: list[str]
    unit: int


@dataclass
class Site:
    """A module whose calls need weights: those of its own unit, and those of units around it."""

    module: nn.Module
    unit: int | None
    enclosing: set[int] = field(default_factory=set)
    # The ends that lie in it, and whether a large block does.
    ends: set[int] = field(default_factory=set)
    around_blocks: bool = False


@dataclass
class Layout:
    """The *ends* are two units that no module stands for: the large embeddings, and heads."""

    unit_names: list[str]
    placements: list[Placement]
    sites: list[Site]
    embeddings: int | None = None
    heads: int | None = None
    # If there are ends: the large blocks, and the one after which the heads are expected.
    large_blocks: set[int] = field(default_factory=set)
    last_block: int | None = None


def plain_name(name: str) -> str:
    """The name with no wrappers, so that weights and checkpoints load with or without them."""
    return ".".join(part for part in name.split(".") if part not in WRAPPED_CHILDREN)


def persistent_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that belong in a state dict, by name."""
    return {
        plain_name(f"{prefix}.{name}" if prefix else name): buffer
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, buffer in buffer_table(module).items()
        if buffer is not None and name not in unsaved_buffers(module)
    }


def dtype_of(parameter: nn.Parameter, dtype: torch.dtype | None) -> torch.dtype:
    return dtype if dtype is not None and parameter.is_floating_point() else parameter.dtype


def lay_out(
    model: nn.Module,
    units: UnitChoice | Iterable[UnitChoice] | None,
    dtype: torch.dtype | None = None,
    keep_bytes: int | None = None,
) -> Layout:
    chosen = set(_repeated_blocks(model) if units is None else _named_units(model, units))
    unit_names = ["root"]
    sites = {model: Site(model, ROOT)}
    uses: dict[nn.Parameter, list[tuple[str, tuple[Site, ...]]]] = {}
    external_uses: dict[nn.Parameter, list[tuple[Site, ...]]] = {}
    # Depth first, with each path to a shared module. `chain` has the sites around a module.
    pending: list[tuple[nn.Module, str, tuple[Site, ...]]] = [(model, "", (sites[model],))]
    while pending:
        module, prefix, chain = pending.pop()
        if module in chosen and module is not model:
            if module not in sites:
                sites[module] = Site(module, len(unit_names))
                unit_names.append(prefix[:-1])
            chain = (*chain, sites[module])
        elif chain[-1].unit in (None, ROOT) and module is not model and _has_parameters(module):
            # Callers reach into a model (model.transformer(x)), so these must enter the root too.
            chain = (*chain, sites.setdefault(module, Site(module, None)))
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            uses.setdefault(parameter, []).append((plain_name(prefix + name), chain))
        for parameter in vars(module).get(EXTERNAL, ()):
            external_uses.setdefault(parameter, []).append(chain)
        for name, child in reversed(child_table(module).items()):
            if child is not None:
                pending.append((child, f"{prefix}{name}.", chain))

    # TorchScript is deprecated, so a PyTorch may lack its class.
    script_module = getattr(getattr(torch, "jit", None), "ScriptModule", ())
    for module in sites:
        if isinstance(module, script_module):
            raise NotImplementedError("TorchScript is not supported; shard the Python module")

    placements = []
    for parameter, places in uses.items():
        chains = [chain for _, chain in places] + external_uses.get(parameter, [])
        owner = _common_unit(chains)
        for chain in chains:
            below = [site.unit for site in chain].index(owner) + 1
            for site in chain[below:]:
                site.enclosing.add(owner)
        placements.append(Placement(parameter, [name for name, _ in places], owner))
    layout = Layout(unit_names, placements, list(sites.values()))
    if units is None:
        around = {parameter: places[0][1] for parameter, places in uses.items()}
        _split_off_ends(layout, around, dtype, keep_bytes)
    return layout


def _split_off_ends(
    layout: Layout,
    around: dict[nn.Parameter, tuple[Site, ...]],
    dtype: torch.dtype | None,
    keep_bytes: int | None,
) -> None:
    elements: Counter[int] = Counter()
    sizes: Counter[int] = Counter()
    for placement in layout.placements:
        parameter = placement.parameter
        if placement.unit != ROOT:
            elements[placement.unit] += parameter.numel()
            sizes[placement.unit] += parameter.numel() * dtype_of(parameter, dtype).itemsize
    blocks = {unit for unit, size in sizes.items() if is_large_block(size, keep_bytes)}
    largest = max((elements[unit] for unit in blocks), default=0)
    untied = {p.parameter: p for p in layout.placements if p.unit == ROOT and len(p.names) == 1}
    modules = (site.module for site in layout.sites)
    vocabularies = {m.num_embeddings for m in modules if isinstance(m, nn.Embedding)}

    linears = (site.module for site in layout.sites if isinstance(site.module, nn.Linear))
    # Beside a head for the vocabulary, another late layer is likelier to project inputs.
    has_vocabulary_head = any(linear.out_features in vocabularies for linear in linears)

    embeddings, heads, latest = [], [], None
    for site in layout.sites:  # In the order of the modules.
        module, weight = site.module, parameter_table(site.module).get("weight")
        latest = site.unit if site.unit in blocks else latest
        if weight not in untied or not is_large_end(weight.numel(), largest):
            continue
        own = [untied[p] for p in module.parameters(recurse=False) if p in untied]
        if isinstance(module, nn.Embedding):
            embeddings += own
        elif isinstance(module, nn.Linear) and (
            module.out_features in vocabularies if has_vocabulary_head else latest == max(blocks)
        ):
            heads += own
            layout.last_block = latest or max(blocks)
    if not (embeddings or heads):
        return

    def add_unit(placements: list[Placement]) -> int | None:
        if not placements:
            return None
        unit = len(layout.unit_names)
        layout.unit_names.append(placements[0].names[0].rpartition(".")[0])
        for placement in placements:
            placement.unit = unit
            for site in around[placement.parameter]:
                site.ends.add(unit)
        return unit

    layout.large_blocks = blocks
    layout.embeddings, layout.heads = add_unit(embeddings), add_unit(heads)
    for placement in layout.placements:
        for site in around[placement.parameter] if placement.unit in blocks else ():
            site.around_blocks = True


def _common_unit(chains: list[tuple[Site, ...]]) -> int:
    """The innermost unit that encloses every use of a parameter."""
    shared = set.intersection(*({site.unit for site in chain} for chain in chains))
    return [site.unit for site in chains[0] if site.unit is not None and site.unit in shared][-1]


def _has_parameters(module: nn.Module) -> bool:
    return next(module.parameters(), None) is not None


def _class_of(module: nn.Module) -> type[nn.Module]:
    """The class of the module, or of the one that it wraps."""
    children = child_table(module)
    inner = next((children[name] for name in WRAPPED_CHILDREN if name in children), None)
    return type(module) if inner is None else _class_of(inner)


def _is_callable(module: nn.Module) -> bool:
    return inspect.getattr_static(_class_of(module), "forward") is not nn.Module.forward


def _repeated_blocks(module: nn.Module) -> Iterator[nn.Module]:
    """The outermost modules that are leaves, or share a container with another of their class."""
    if vars(module).get(LEAF) and _is_callable(module):
        yield module
        return
    children = [child for child in module.children() if _has_parameters(child)]
    is_container = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
    kinds = Counter(map(_class_of, children))
    for child in children:
        if is_container and kinds[_class_of(child)] > 1 and _is_callable(child):
            yield child
        else:
            yield from _repeated_blocks(child)


def _named_units(model: nn.Module, units: Any) -> Iterator[nn.Module]:
    if isinstance(units, (type, str)) or (isinstance(units, nn.Module) and _is_callable(units)):
        units = [units]
    elif isinstance(units, nn.ModuleDict):
        units = units.values()
    names = {module: name for name, module in model.named_modules()}
    for choice in units:
        if isinstance(choice, type):
            matches = [module for module in names if issubclass(type(module), choice)]
            if not matches:
                raise ValueError(f"units names the class {choice.__name__}, but the model has none")
        elif not isinstance(choice, nn.Module):
            raise TypeError(f"units takes modules or classes of modules, not {choice!r}")
        elif choice not in names:
            raise ValueError(f"units holds a {type(choice).__name__} that is not part of the model")
        else:
            matches = [choice]
        for module in matches:
            if not _is_callable(module):
                raise ValueError(
                    f"{names[module]!r} can't be a unit: a {type(module).__name__} is never called."
                    " Give the modules that it holds"
                )
            if _has_parameters(module):
                yield module
