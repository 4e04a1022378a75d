"""What `p.grad` is: a tensor of the whole shape that does what clipping, scaling and logging need.

It has no memory. An element-wise function gives another such tensor, which only remembers its
form, and a reduction of that to one number comes from the statistics of the shards.
"""

# ruff: noqa: SIM905

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch

from ._frameworks import framework_advice
from ._gradient_shards import GradientShards
from ._private import (
    FOREACH_PREFIX,
    UNSCALE_NAME,
    never_compiled,
    tensor_without_memory,
    tree_leaves,
    unguarded,
)


class Keeper(Protocol):
    def shards_behind(self, source: Source) -> GradientShards:
        """Finished ones. Raises if the gradient is gone."""


@dataclass(eq=False, frozen=True)
class Source:
    """One parameter's gradient, from its first use to its step or zero_grad."""

    tensor: int
    name: str
    keeper: weakref.ref[Keeper]


class _UnsupportedError(Exception):
    pass


class GradientTensor(torch.Tensor):
    source: Source
    # The element-wise function that it stands for.
    form = "values"
    # None for the gradient and its views. What would be a copy has the version that it shows.
    copied_at: object = None

    @classmethod
    def of(cls, source: Source, shape: Any, dtype: torch.dtype, device: Any) -> GradientTensor:
        gradient: GradientTensor = tensor_without_memory(cls, shape, dtype, device)
        gradient.source = source
        return gradient

    def shards(self) -> GradientShards:
        source = self.source
        if (keeper := source.keeper()) is None:
            raise RuntimeError(f"{source.name!r} belongs to a model that no longer exists")
        shards = keeper.shards_behind(source)
        if self.copied_at not in (None, shards.version(source.tensor)):
            raise RuntimeError(
                f"this was computed from the gradient of {source.name!r}, which has changed since."
                " To keep a copy, use shardwire.torch.full_grad()"
            )
        return shards

    def __repr__(self) -> str:  # type: ignore[override]
        what = "" if self.form == "values" else f"{self.form} of "
        return f"<{what}the sharded gradient of {self.source.name!r}; see full_grad()>"

    def __format__(self, _specification: str) -> str:
        return repr(self)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, _types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            attribute = getattr(func.__self__, "fget", func.__self__).__name__
            name = attribute if name == "__get__" else f"setting {attribute}"
        try:
            with unguarded():
                if name in _DESCRIBING:
                    return func(*args, **kwargs)
                if name == UNSCALE_NAME:
                    return _unscale(func, *args, **kwargs)
                if name.startswith(FOREACH_PREFIX):
                    return _each(name.removeprefix(FOREACH_PREFIX), *args, **kwargs)
                _require(name in _OPERATIONS and bool(args) and isinstance(args[0], cls))
                return _OPERATIONS[name](name, *args, **kwargs)
        except _UnsupportedError:
            raise _refusal(name, (args, kwargs)) from None

    @classmethod
    def __torch_dispatch__(cls, func: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        """A call gets here if another subclass, such as a weight's guard, has passed it on."""
        raise _refusal(str(func), (args, kwargs))


def _refusal(operation: str, arguments: Any) -> RuntimeError:
    names = [x.source.name for x in tree_leaves(arguments) if isinstance(x, GradientTensor)]
    return RuntimeError(
        f"the gradient of {names[0] if names else 'a parameter'!r} is sharded over the ranks, and"
        f" does not support this use of {operation}. It has norms and other totals, and can be"
        " scaled or clamped in place. For its values, call shardwire.torch.full_grad(parameter)"
        " on every rank. An optimizer works only if shard() was given it" + framework_advice()
    )


def _require(condition: bool) -> None:
    if not condition:
        raise _UnsupportedError


def _require_defaults(rest: Sequence[Any], options: dict[str, Any]) -> None:
    """Such as dim=, keepdim= and out=."""
    _require(all(value is None or value is False for value in (*rest, *options.values())))


def _number(value: Any, default: float | None = None) -> float:
    if value is None and default is not None:
        return default
    if isinstance(value, torch.Tensor):
        _require(value.numel() == 1 and not isinstance(value, GradientTensor))
        return float(value.detach())
    _require(hasattr(value, "__float__"))
    return float(value)


def _result(g: GradientTensor, value: float, dtype: torch.dtype | None) -> torch.Tensor:
    return torch.full((), value, dtype=torch.float64, device=g.device).to(dtype or g.dtype)


# Views and element-wise functions.


def _same(_name: str, g: GradientTensor) -> GradientTensor:
    return g


def _set_data(_name: str, g: GradientTensor, value: Any) -> None:
    """The second half of `p.grad.data *= x`."""
    _require(value is g)


def _reshape(name: str, g: GradientTensor, *args: Any, **options: Any) -> GradientTensor:
    outline = getattr(torch.empty(g.shape, dtype=g.dtype, device="meta"), name)(*args, **options)
    _require(outline.dtype == g.dtype)
    view = g.of(g.source, outline.shape, g.dtype, g.device)
    view.form, view.copied_at = g.form, g.copied_at
    return view


def _copy(g: GradientTensor, form: str, dtype: torch.dtype, device: torch.device) -> GradientTensor:
    copy = g.of(g.source, g.shape, dtype, device)
    copy.form, copy.copied_at = form, g.shards().version(g.source.tensor)
    return copy


def _convert(name: str, g: GradientTensor, *args: Any, **options: Any) -> GradientTensor:
    sample = torch.empty(0, dtype=g.dtype, device=g.device)
    if (converted := getattr(sample, name)(*args, **options)) is sample:
        return g
    _require(g.is_floating_point() and converted.dtype in (g.dtype, torch.float32, torch.float64))
    return _copy(g, g.form, converted.dtype, converted.device)


def _map(name: str, g: GradientTensor, *args: Any, **options: Any) -> GradientTensor:
    if name in ("pow", "__pow__", "mul", "__mul__") and len(args) == 1:
        _require(_number(args[0]) == 2 if "pow" in name else args[0] is g)
        name, args = "square", ()
    _require_defaults(args, options)
    _require((g.form, name) in _FORMS)
    form = _FORMS[g.form, name]
    return _copy(g, form, g.dtype if form in ("abs", "square") else torch.bool, g.device)


_FORMS = {
    **{("values", name): name for name in ("abs", "square", "isfinite", "isnan", "isinf")},
    ("values", "__abs__"): "abs",
    ("abs", "square"): "square",
    ("isfinite", "__invert__"): "not isfinite",
    ("isfinite", "logical_not"): "not isfinite",
}

# Reductions to one number.


def _square(number: float) -> float:
    return number * number  # Unlike **, it overflows without an error.


_TOTALS: dict[tuple[str, str], Callable[[GradientShards, int], float]] = {
    ("values", "sum"): GradientShards.sum,
    ("values", "max"): partial(GradientShards.extreme, largest=True),
    ("values", "min"): partial(GradientShards.extreme, largest=False),
    ("abs", "sum"): partial(GradientShards.norm, order=1),
    ("abs", "max"): partial(GradientShards.norm, order=math.inf),
    ("abs", "min"): partial(GradientShards.norm, order=-math.inf),
    ("square", "sum"): lambda shards, tensor: _square(shards.norm(tensor, 2)),
    ("isfinite", "all"): GradientShards.is_finite,
    ("not isfinite", "any"): lambda shards, tensor: not shards.is_finite(tensor),
    ("isnan", "any"): GradientShards.has_nan,
    ("isinf", "any"): GradientShards.has_infinity,
}


def _total(name: str, g: GradientTensor, *rest: Any, dtype: Any = None, **options: Any) -> Any:
    _require_defaults(rest, options)
    kind = {"mean": "sum", "amax": "max", "amin": "min"}.get(name, name)
    _require((g.form, kind) in _TOTALS)
    value = _TOTALS[g.form, kind](g.shards(), g.source.tensor)
    return _result(g, value / (g.numel() or math.nan) if name == "mean" else value, dtype)


def _norm(name: str, g: GradientTensor, order: Any = None, *rest: Any, **options: Any) -> Any:
    order = options.pop("p", options.pop("ord", order))
    dtype = options.pop("dtype", None)
    _require_defaults(rest, options)
    _require(g.form in ("values", "abs"))
    if order is None or order == "fro":
        order = 2
    elif name == "linalg_norm":
        _require(g.dim() == 1)  # A matrix has other norms of the same orders.
    _require(order != "nuc")
    return _result(g, g.shards().norm(g.source.tensor, float(order)), dtype)


# Edits in place.


def _editable(g: GradientTensor) -> GradientShards:
    _require(g.copied_at is None)
    return g.shards()


def _scale(name: str, g: GradientTensor, other: Any, **options: Any) -> GradientTensor:
    _require_defaults((), options)
    factor = _number(other)
    if "div" in name:
        factor = 1 / factor if factor else math.copysign(math.inf, factor)
    _editable(g).multiply(g.source.tensor, factor)
    return g


def _zero(_name: str, g: GradientTensor) -> GradientTensor:
    _editable(g).zero(g.source.tensor)
    return g


def _clamp(name: str, g: GradientTensor, *bounds: Any, **named: Any) -> GradientTensor:
    named |= zip(("max",) if name == "clamp_max_" else ("min", "max"), bounds, strict=False)
    low, high = _number(named.get("min"), -math.inf), _number(named.get("max"), math.inf)
    _editable(g).clamp(g.source.tensor, low, high)
    return g


def _nan_to_num(
    _name: str, g: GradientTensor, nan: Any = None, posinf: Any = None, neginf: Any = None
) -> GradientTensor:
    shards, most = _editable(g), torch.finfo(g.dtype).max
    numbers = _number(nan, 0), _number(posinf, most), _number(neginf, -most)
    shards.replace_non_finite(g.source.tensor, *numbers)
    return g


# Lists, in which other tensors may stand among sharded gradients.


def _each(name: str, tensors: Sequence[Any], *args: Any, **options: Any) -> Any:
    _require(name in "norm mul_ div_ zero_ clamp_min_ clamp_max_".split())
    if name != "norm":
        args, options = (*args, *options.values()), {}
    results = []
    for index, tensor in enumerate(tensors):
        own = [x[index] if isinstance(x, (list, tuple)) else x for x in args]
        if isinstance(tensor, GradientTensor):
            results.append(_OPERATIONS[name](name, tensor, *own, **options))
        else:
            plain = torch.linalg.vector_norm if name == "norm" else getattr(torch.Tensor, name)
            results.append(plain(tensor, *own, **options))
    return tuple(results) if name == "norm" else tensors


def _unscale(
    func: Any, tensors: Sequence[Any], found_inf: torch.Tensor, inv_scale: torch.Tensor
) -> None:
    """GradScaler's one operation."""
    factor = _number(inv_scale)
    if plain := [tensor for tensor in tensors if not isinstance(tensor, GradientTensor)]:
        func(plain, found_inf, inv_scale)
    for g in tensors:
        if isinstance(g, GradientTensor):
            shards = _editable(g)
            if not shards.is_finite(g.source.tensor):
                found_inf.fill_(1)
            shards.multiply(g.source.tensor, factor)
            shards.unscaled.add(g.source.tensor)


_DESCRIBING = frozenset(
    """shape dtype device layout ndim size dim ndimension numel nelement element_size itemsize
    nbytes stride is_contiguous __len__ __hash__ __dir__ get_device is_cpu is_cuda is_meta is_mps
    is_xpu is_xla is_sparse is_sparse_csr is_mkldnn is_nested is_quantized is_floating_point
    is_complex is_leaf requires_grad grad grad_fn""".split()
)
_KINDS: dict[Callable[..., Any], str] = {
    _same: "data detach detach_ contiguous",
    _reshape: "view reshape flatten ravel",
    _convert: "to float double cpu",
    _map: "abs __abs__ square pow __pow__ mul __mul__ isfinite isnan isinf __invert__ logical_not",
    _total: "sum mean max min amax amin all any",
    _norm: "norm linalg_norm linalg_vector_norm",
    _scale: "mul_ multiply_ __imul__ div_ divide_ true_divide_ __idiv__ __itruediv__",
    _zero: "zero_",
    _clamp: "clamp_ clip_ clamp_min_ clamp_max_",
    _nan_to_num: "nan_to_num_",
}
_OPERATIONS = {name: kind for kind, names in _KINDS.items() for name in names.split()}
_OPERATIONS["setting data"] = _set_data
