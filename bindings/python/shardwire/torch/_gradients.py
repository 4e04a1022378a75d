"""Hands gradients to the library, and follows what plain PyTorch would have in `p.grad`."""

from __future__ import annotations

import torch

import shardwire as sw

from .._convert import DTYPE
from ._backend import Backend
from ._private import raw_grad, unguarded
from ._unit import Member


class Gradients:
    """The library says whether there are gradients, and where. This adds PyTorch's habits."""

    def __init__(self, library: sw.Optimizer, backend: Backend, members: list[Member]) -> None:
        self._library = library
        self._backend = backend
        self._members = members
        # The gradients that wait for the rest of their unit, by tensor, and the stream of all.
        self._waiting: dict[int, torch.Tensor] = {}
        self._waiting_bytes = 0
        self._stream: sw.Stream | None = None
        # The tensors whose gradients may wait.
        self.layer_weights: set[int] = set()
        self.defers = False
        self.accumulation_steps: int | None = None
        # Tensors that were frozen at shard(), although the optimizer had them.
        self.stateless: set[int] = set()
        # A step clears the library's gradients, but PyTorch's last until zero_grad.
        self._expected = False
        # Tensors that were given `p.grad = None` since the last backward pass.
        self._dropped: set[int] = set()
        # Tensors outside the optimizer that got a gradient, which its zero_grad would have left.
        self._discarded: set[int] = set()

    @property
    def pending(self) -> bool:
        """Whether there was a backward pass that no step has used."""
        return self._library.phase.backward_passes > 0

    def before_backward(self) -> str:
        """Returns the `sync` of the pass that is about to begin."""
        self.apply_drops()
        self._dropped.clear()
        self._expected = True
        if self.defers:
            return "defer"
        is_last = self._library.phase.backward_passes + 1 == self.accumulation_steps
        return "now" if is_last else "default"

    def add(self, member: Member, gradient: torch.Tensor) -> None:
        """The library gets it by the next flush(), which must precede leaving any unit."""
        if gradient.layout is not torch.strided:
            name = member.names[0]
            raise NotImplementedError(f"{name!r} has a sparse gradient, which is not supported")
        stream = self._backend.reading_stream()
        if gradient.shape != member.shape or gradient.device != member.device:
            raise RuntimeError(f"{member.names[0]!r} is sharded, so its shape and device are fixed")
        if stream is not self._stream or member.tensor in self._waiting:
            self.flush()
            self._stream = stream
        if gradient.is_neg() or not gradient.is_contiguous():
            gradient = gradient.resolve_neg().contiguous()
        self._waiting[member.tensor] = gradient
        self._waiting_bytes += gradient.nbytes
        # Any other parameter, such as a table of positions, may get a view of an activation's
        # gradient, which a fused backward goes on to overwrite.
        may_wait = member.tensor in self.layer_weights
        if not may_wait or self._waiting_bytes > self._backend.waiting_bytes:
            self.flush()

    def flush(self) -> None:
        # They are taken first, so that Ctrl-C can't have any added twice.
        waiting, self._waiting, self._waiting_bytes = self._waiting, {}, 0
        if waiting:
            addresses = [gradient.data_ptr() for gradient in waiting.values()]
            dtypes = [DTYPE[gradient.dtype] for gradient in waiting.values()]
            self._library.reducer._add_gradients_at([*waiting], addresses, dtypes, self._stream)

    def discard(self, member: Member) -> None:
        """A tensor that is not trained has got a gradient."""
        if member.tensor in self.stateless:
            raise RuntimeError(
                f"{member.names[0]!r} was frozen when the model was sharded, and has no optimizer"
                " state. To train it later, freeze it after shard() instead of before"
            )
        self._discarded.add(member.tensor)

    def clear(self, discarded_too: bool = False) -> None:
        phase = self._library.phase
        # Even with nothing to clear, the library counts the call, to find a rank that clears alone.
        if phase.kind is None or phase.backward_passes:
            self._library.reducer.clear(self._backend.stream())
        if self._expected:
            with unguarded():  # Ctrl-C may have come between autograd and the library.
                for member in self._members:
                    raw_grad.__set__(member.parameter, None)
        self._expected = False
        self._dropped.clear()
        if discarded_too:
            self._discarded.clear()

    def drop(self, tensor: int) -> None:
        self._dropped.add(tensor)
        self._discarded.discard(tensor)

    def apply_drops(self) -> None:
        """Treats `p.grad = None` for every trained parameter as zero_grad."""
        if not (self._dropped and self.pending):
            return
        trained = [member for member in self._members if member.trained]
        kept = [member for member in trained if member.tensor not in self._dropped]
        if not kept:
            self.clear()
        self._dropped.clear()
        if 0 < len(kept) < len(trained):
            raise RuntimeError(
                f".grad was set to None for some parameters but not for {kept[0].names[0]!r}."
                " Sharded gradients are cleared all together; to leave a parameter out of a step,"
                " set its requires_grad to False before forward"
            )

    def refusal(self, member: Member) -> str | None:
        """Why `p.grad` can't be read, unless plain PyTorch would have None there."""
        name = member.names[0]
        if member.tensor in self._discarded:
            return (
                f"{name!r} is not in the optimizer that shard() was given, so its gradient was"
                " discarded. Give shard() one optimizer with every parameter that is trained"
            )
        if member.trained and self._expected and member.tensor not in self._dropped:
            return (
                f"the gradient of {name!r} is sharded over the ranks, so .grad can't be read."
                " To clip, give shard() clip_norm=; the norm is optimizer.grad_norm after the step;"
                " to clear, call zero_grad() on the optimizer or the sharded model;"
                " for loss scaling, use optimizer.scale(loss) in place of a GradScaler"
            )
        return None
