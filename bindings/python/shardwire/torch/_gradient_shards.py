"""One step's finished gradients: statistics over all ranks, and edits of this rank's shards."""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

import shardwire as sw

from ._backend import Backend
from ._memory import as_tensor
from ._replicas import in_first_replica
from ._transfer import advising
from ._unit import Member

_ALL_RANKS = (
    "Sharded gradients are used by all ranks together, so a use on one rank alone can't work. Use"
    " .grad, clipping, full_grad() and zero_grad() alike on every rank, and then log on one. If a"
    " rank may have made no backward pass, call shardwire.torch.join() first"
)
advised = partial(advising, _ALL_RANKS)
# Temporaries in float64 have at most this many elements.
_CHUNK = 1 << 22

# The order of a norm, or a key of _STATISTICS.
Statistic = float | str
# How to measure some elements, how to combine such measures, and the measure of no elements.
_Recipe = tuple[Callable[..., torch.Tensor], Callable[..., torch.Tensor], float]
_STATISTICS: dict[Statistic, _Recipe] = {
    "sum": (partial(torch.sum, dtype=torch.float64), torch.sum, 0),
    "max": (torch.amax, torch.amax, -math.inf),
    "min": (torch.amin, torch.amin, math.inf),
    "infinities": (lambda values: values.isinf().sum(), torch.sum, 0),
    0: (torch.count_nonzero, torch.sum, 0),
}


def _norm_recipe(order: float) -> _Recipe:
    norm = partial(torch.linalg.vector_norm, ord=order)
    measure = norm if math.isinf(order) else partial(norm, dtype=torch.float64)
    return measure, norm, 0 if order > 0 else math.inf


class GradientShards:
    """A gradient is its shards, times its pending factor, divided by the library's loss scale.

    A statistic is taken for all tensors at once and kept, so a loop over them communicates once.
    Edits are local, and leave a history that the ranks compare before they communicate or step.
    """

    def __init__(
        self,
        library: sw.Optimizer,
        backend: Backend,
        members: list[Member],
        spent: set[int],
        loss_scale: float,
    ) -> None:
        """`spent` follows the tensors that a step has used up."""
        self._library = library
        self._backend = backend
        self._members = members
        self._spent = spent
        self.loss_scale = loss_scale
        # False until finish(), and again once another backward pass begins.
        self.finished = False
        # The tensors that any rank gave a gradient.
        self.used: set[int] = set()
        # Those of them that were cleared while others were kept, and have had no gradient since.
        self.emptied: set[int] = set()
        self.has_emptied = False
        # Those that a GradScaler has unscaled.
        self.unscaled: set[int] = set()
        self._finishes = 0
        self._factors = [1.0] * len(members)
        self._history = [0] * len(members)
        self._edited = False
        # These two describe the shards as they lie in memory.
        self._statistics: dict[Statistic, dict[int, float]] = {}
        self._finite: set[int] | None = None

    def finish(self) -> None:
        """Collective."""
        reducer = self._library.reducer
        with advised():
            reducer.finish(self._backend.stream())
        self.used = {m.tensor for m in self._members if m.trained and reducer.used(m.tensor)}
        if self.has_emptied:
            flags = self._exchange([m.tensor in self.emptied for m in self._members])
            self.emptied = {tensor for tensor in self.emptied if flags[:, tensor].all()}
        self._statistics, self._finite, self._edited = {}, None, False
        self._finishes += 1
        self.finished = True

    def version(self, tensor: int) -> tuple[int, int]:
        """It changes whenever the gradient may have."""
        return self._finishes, self._history[tensor]

    # Reading. Each is collective, unless the answer is known.

    def norm(self, tensor: int, order: float) -> float:
        if order == 0:
            return self._applied_statistic(tensor, 0)
        return self._statistic(tensor, order) * abs(self._multiplier(tensor))

    def sum(self, tensor: int) -> float:
        return self._statistic(tensor, "sum") * self._multiplier(tensor)

    def extreme(self, tensor: int, largest: bool) -> float:
        if not 0 < abs(multiplier := self._multiplier(tensor)) < math.inf:
            return self._applied_statistic(tensor, "max" if largest else "min")
        return self._statistic(tensor, "max" if largest == (multiplier > 0) else "min") * multiplier

    def is_finite(self, tensor: int) -> bool:
        if self._finite is None and not (self._spent or 2 in self._statistics):
            # The step needs this sum too, and keeps it. So a GradScaler costs no pass of its own.
            self._agree("finite")
            total = self._exchange([self._library.local_norm(self._backend.stream())]).sum()
            self._finite = set(self.used) if total.isfinite() else set()
        if tensor in (self._finite or ()):
            return math.isfinite(self._factors[tensor])
        return math.isfinite(self.norm(tensor, 2))

    def has_nan(self, tensor: int) -> bool:
        return not self.is_finite(tensor) and math.isnan(self.norm(tensor, 2))

    def has_infinity(self, tensor: int) -> bool:
        return not self.is_finite(tensor) and self._applied_statistic(tensor, "infinities") > 0

    def whole(self, tensor: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        self._agree(f"whole {tensor}")
        like = self._members[tensor].resting
        values = like.new_zeros(like.numel(), dtype=torch.float32)
        for begin, piece in self._counted_pieces(tensor):
            values[begin : begin + len(piece)] = piece
        with advised():
            self._backend.comm.all_reduce(values, stream=self._backend.stream())
            self._backend.wait()
        return values.mul_(self._multiplier(tensor)).view(like.shape).to(dtype or like.dtype)

    # Editing. Each is local.

    def multiply(self, tensor: int, factor: float) -> None:
        self._record(tensor, "multiply", factor)
        self._factors[tensor] *= factor

    def zero(self, tensor: int) -> None:
        self._record(tensor, "zero")
        self._factors[tensor] = 1.0
        self._edit(tensor, torch.Tensor.zero_)

    def empty(self, tensors: set[int]) -> None:
        """The library clears only all gradients together, so these become zero."""
        for tensor in tensors - self.emptied:
            self._history[tensor] = zlib.crc32(b"empty", self._history[tensor])
            self._factors[tensor] = 1.0
            self._edit(tensor, torch.Tensor.zero_)
            self.emptied.add(tensor)
            self.has_emptied = True

    def clamp(self, tensor: int, low: float, high: float) -> None:
        self._record(tensor, "clamp", low, high)
        low, high = self._as_stored(tensor, low, high)

        def clamp_finite(values: torch.Tensor) -> None:
            """The step has to see an overflow, to lower the loss scale."""
            torch.where(values.isinf(), values, values.clamp(low, high), out=values)

        clamp_all = partial(torch.clamp_, min=low, max=high)
        self._edit(tensor, clamp_all if self.loss_scale == 1 else clamp_finite)

    def replace_non_finite(self, tensor: int, nan: float, high: float, low: float) -> None:
        self._record(tensor, "replace", nan, high, low)
        self._apply_factors([tensor])
        numbers = self._as_stored(tensor, nan, high, low)
        self._edit(tensor, lambda values: values.nan_to_num_(*numbers))

    def open(self, tensor: int) -> list[tuple[int, torch.Tensor]]:
        """This rank's pieces and their offsets, to change in place. They carry the loss scale."""
        self._record(tensor, "open")
        self._apply_factors([tensor])
        self._edit(tensor, lambda _piece: None)  # It forgets what was known of them.
        return list(self._pieces(tensor))

    # Handing them back to the library.

    def before_backward(self) -> None:
        if self.finished:
            self._apply_factors(self.used)
            self.finished = False

    def before_step(self, tensors: set[int]) -> float | None:
        """Collective. Returns the one factor that is left for the library to apply, if any."""
        self._agree(f"step {self.finished}")
        if not self.finished:
            return None
        tensors = (tensors & self.used) - self._spent
        if self._library.config.clip_norm:
            if self.unscaled and self.used - self._spent - self.emptied - self.unscaled:
                raise RuntimeError(
                    "clip_norm= takes the norm of all gradients, but some are still scaled. Call"
                    " scaler.unscale_() for every optimizer before the first scaler.step()"
                )
            self._apply_factors(self.used - self._spent)
        elif len({repr(self._factors[tensor]) for tensor in tensors}) > 1:  # NaN equals nothing.
            self._apply_factors(tensors)
        factor = self._factors[min(tensors)] if tensors else 1
        if factor == 1:
            return None
        if self._edited:
            self._library.reducer.finish(self._backend.stream())  # It forgets the sum it has kept.
        return factor

    def _multiplier(self, tensor: int) -> float:
        return self._factors[tensor] / self.loss_scale

    def _as_stored(self, tensor: int, *numbers: float) -> list[float]:
        """What the shards hold where the gradient has these values."""
        if not 0 < self._factors[tensor] < math.inf:
            self._apply_factors([tensor])
        most = torch.finfo(torch.float32).max
        stored = (number / self._multiplier(tensor) for number in numbers)
        return [min(max(x, -most), most) if math.isfinite(x) else x for x in stored]

    def _apply_factors(self, tensors: Iterable[int]) -> None:
        for tensor in tensors:
            if (factor := self._factors[tensor]) != 1:
                self._edit(tensor, partial(torch.Tensor.mul_, other=factor))
                self._factors[tensor] = 1.0

    def _record(self, tensor: int, *edit: object) -> None:
        if self._spent and self._library.config.clip_norm:
            raise RuntimeError(
                f"the gradient of {self._members[tensor].names[0]!r} can't be changed now, since"
                " clip_norm= took the norm of all gradients at the first optimizer's step. Unscale"
                " or change them all before that step, or call clip_grad_norm_ instead"
            )
        self._history[tensor] = zlib.crc32(repr(edit).encode(), self._history[tensor])

    def _edit(self, tensor: int, change: Callable[[torch.Tensor], object]) -> None:
        self._edited = True
        for known in self._statistics.values():
            known.pop(tensor, None)
        if self._finite:
            self._finite.discard(tensor)
        for _, piece in self._pieces(tensor):
            change(piece)

    def _pieces(self, tensor: int) -> Iterator[tuple[int, torch.Tensor]]:
        """This rank's elements, in place. Asking has the step read offloaded ones again."""
        self._backend.stream()
        for tier in ("device", "host"):
            shard = self._library.reducer.shard(tensor, tier)
            if shard.count and tier == "host":
                self._backend.wait()
            for offset in range(0, shard.count, _CHUNK):
                values = as_tensor(shard.data)
                yield shard.begin + offset, values[offset : offset + _CHUNK]

    def _counted_pieces(self, tensor: int) -> Iterable[tuple[int, torch.Tensor]]:
        """Over all ranks, these have each element once."""
        return self._pieces(tensor) if in_first_replica(self._library) else ()

    def _statistic(self, tensor: int, statistic: Statistic) -> float:
        known = self._statistics.get(statistic, {})
        if tensor in known:
            return known[tensor]
        self._agree(statistic if isinstance(statistic, str) else repr(float(statistic)))
        if statistic == 2 and not known:
            with advised():
                norms = self._library.reducer.norms(self._backend.stream())
            known = dict(enumerate(norms.tolist()))
        else:
            tensors = sorted(self.used - self._spent - known.keys())
            known |= zip(tensors, self._measure(tensors, statistic), strict=True)
        self._statistics[statistic] = known
        return known[tensor]

    def _applied_statistic(self, tensor: int, statistic: Statistic) -> float:
        """For one that can't follow a pending factor."""
        if self._factors[tensor] != 1:
            self._apply_factors(self.used - self._spent)
        return self._statistic(tensor, statistic)

    def _measure(self, tensors: list[int], statistic: Statistic) -> list[float]:
        measure, combine, neutral = _STATISTICS.get(statistic) or _norm_recipe(float(statistic))
        # All work is queued before the first result is awaited.
        measures = [[measure(piece) for _, piece in self._counted_pieces(t)] for t in tensors]
        width = 1 + max(map(len, measures))
        rows = [[*map(float, row)] + [neutral] * (width - len(row)) for row in measures]
        mine = combine(torch.tensor(rows, dtype=torch.float64, device="cpu"), dim=1)
        return combine(self._exchange(mine.tolist()), dim=0).tolist()

    def _agree(self, purpose: str) -> None:
        """Raises on every rank unless all are here for one purpose, after the same edits."""
        rows = self._exchange([zlib.crc32(purpose.encode()), *self._history])
        if not len(differences := (rows != rows[0]).nonzero()):
            return
        rank, column = differences[0].tolist()
        if column == 0:
            message = f"rank 0 and rank {rank} use their gradients differently. {_ALL_RANKS}"
        else:
            message = (
                f"rank 0 and rank {rank} have changed the gradient of"
                f" {self._members[column - 1].names[0]!r} differently, so no step can use it. Every"
                " rank must scale, clip and clear gradients alike, and by the same numbers. A norm"
                " that includes parameters which are not sharded may differ between ranks"
            )
        raise sw.Error(message, sw.Status.MISMATCH)

    def _exchange(self, numbers: Sequence[Any]) -> torch.Tensor:
        with advised():
            return self._backend.exchange(numbers)
