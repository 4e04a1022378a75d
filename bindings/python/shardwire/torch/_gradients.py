"""Hands gradients to the library, and follows what plain PyTorch would have in `p.grad`."""

from __future__ import annotations

import functools

import torch

import shardwire as sw

from .._convert import DTYPE
from ._backend import Backend
from ._gradient_shards import GradientShards, advised
from ._gradient_tensor import GradientTensor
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
        # Whether there was a backward pass since all gradients were cleared.
        self._expected = False
        # Whether it knows of the library's gradients, which other ranks alone may have made, and
        # whether this rank made any of them.
        self._aware = False
        self._own = False
        # Trained tensors that were cleared, by `p.grad = None` or by one of several optimizers.
        self._dropped: set[int] = set()
        # Trained tensors whose gradients a step has used up. PyTorch's last until zero_grad.
        self._spent: set[int] = set()
        # The one that the gradients carry. The first optimizer's step may change the library's.
        self._loss_scale = 1.0
        # Set from the first use of a gradient until all are gone.
        self._shards: GradientShards | None = None
        # What `p.grad` has given out, by tensor, for as long as it is valid.
        self.shown: dict[int, GradientTensor] = {}
        # Tensors outside the optimizer that got a gradient, which its zero_grad would have left.
        self._discarded: set[int] = set()

    @property
    def pending(self) -> bool:
        """Whether there was a backward pass that no step has used."""
        return self._aware and self._library.phase.backward_passes > 0

    @property
    def untouched(self) -> bool:
        """Whether this rank has made gradients that no optimizer has stepped with yet."""
        return self._own and not self._spent and self.pending

    def before_backward(self) -> str:
        """Returns the `sync` of the pass that is about to begin."""
        self.apply_drops()
        if not self.pending:
            self._forget()
            self._spent.clear()
        if not self._spent:  # Otherwise some are left over, and the library refuses the pass.
            self._dropped.clear()
            if self._shards is not None:
                self._shards.before_backward()
        self._expected = self._aware = self._own = True
        if self.defers:
            return "defer"
        is_last = self._library.phase.backward_passes + 1 == self.accumulation_steps
        return "now" if is_last else "default"

    def join(self) -> None:
        """Takes part in the other ranks' passes, and learns of their gradients. Collective."""
        self._clear_if_all_dropped()
        if self._shards is not None and self.pending:
            self._shards.before_backward()
        self._library.partition.join(self._backend.stream())
        self._learn_of_others()

    def ask_other_ranks(self) -> None:
        """All ranks are about to use the gradients, and this one may have made none. Collective."""
        self._clear_if_all_dropped()
        if not self.pending:
            with advised():
                self.join()
            if self.pending:
                self.shards(joined=True)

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
            if self._shards is not None:
                self._shards.emptied.difference_update(waiting)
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
        self._clear_library()
        self._spent.clear()
        if discarded_too:
            self._discarded.clear()

    def zero_grad(self, members: list[Member]) -> None:
        """One optimizer's. The library keeps all gradients while another may still need its own."""
        tensors = _trained(members)
        self._dropped |= tensors
        self._hide(tensors)
        if self._all_trained <= self._dropped | self._spent:
            self._clear_library()

    def drop(self, tensor: int) -> None:
        if self._members[tensor].trained:
            self._dropped.add(tensor)
        self.shown.pop(tensor, None)
        self._discarded.discard(tensor)

    def apply_drops(self) -> None:
        """Has the library follow `p.grad = None`. Collective, if that was for only some tensors."""
        if self._dropped <= self._spent or not self.pending:
            return
        over = self._dropped | self._spent
        if not self._all_trained <= over:
            shards = self.shards()
            if shards.used - over - shards.emptied:
                shards.empty((self._dropped - self._spent) & shards.used)
                return
        self._clear_library()

    def were_cleared(self, members: list[Member]) -> bool:
        """Whether an optimizer has cleared its gradients, while the library keeps another's."""
        return bool(self._dropped) and self.pending and _trained(members) <= self._dropped

    def before_step(self, members: list[Member]) -> float | None:
        """One optimizer is about to step. The library applies a factor instead of clipping."""
        if not self._spent:
            self._loss_scale = self._library.loss_scale
        if (shards := self._shards) is None or not self.pending:
            return None
        tensors = _trained(members)
        if shards.has_emptied:
            self.shards()
        elif not shards.finished:
            self.join()
        factor = shards.before_step(tensors)
        if emptied := tensors & shards.emptied:
            raise RuntimeError(
                f".grad was set to None for some parameters but not for all, and this step would"
                f" still update {self._members[min(emptied)].names[0]!r}. To leave a parameter out"
                " of a step, set its requires_grad to False before forward"
            )
        return factor

    def after_step(self, members: list[Member]) -> None:
        """The library has used up the members' gradients, in an update or by skipping it."""
        self._learn_of_others()  # Another optimizer's may be left over.
        if not self._library.phase.backward_passes:
            self._aware = self._own = False
        if self._expected:
            self._spent |= (tensors := _trained(members))
            self._hide(tensors)

    def refusal(self, member: Member) -> str | None:
        """Why `p.grad` can't be read, although plain PyTorch may have values there."""
        name = member.names[0]
        if member.tensor in self._discarded:
            return (
                f"{name!r} is not in the optimizer that shard() was given, so its gradient was"
                " discarded. Give shard() optimizers for all parameters that are trained"
            )
        if member.tensor in self._spent and member.tensor not in self._dropped:
            return (
                f"the step has used up the gradient of {name!r}. Read .grad or call full_grad()"
                " before the step, and clear gradients with zero_grad()"
            )
        return None

    def may_have(self, member: Member) -> bool:
        """Whether a backward pass may have given it a gradient. Local."""
        return member.trained and self._expected and member.tensor not in self._dropped

    def shards(self, joined: bool = False) -> GradientShards:
        """The pending gradients, between passes. Collective, at their first use after one."""
        if self._shards is None:
            scale = self._loss_scale if self._spent else self._library.loss_scale
            arguments = (self._library, self._backend, self._members, self._spent, scale)
            self._shards = GradientShards(*arguments)
        if not self._shards.finished:
            if not joined:
                with advised():
                    self.join()  # A lone rank's finish() would pair with the others' step.
            self._shards.finish()
        return self._shards

    def _learn_of_others(self) -> None:
        """Does what a backward pass of this rank would have, if only other ranks made one."""
        if not self._aware and self._library.phase.backward_passes:
            self._forget()
            self._spent.clear()
            self._dropped.clear()
            self._expected = self._aware = True

    def _clear_if_all_dropped(self) -> None:
        if self._all_trained <= self._dropped and self.pending:
            self._clear_library()

    @functools.cached_property
    def _all_trained(self) -> set[int]:
        return _trained(self._members)

    def _clear_library(self) -> None:
        phase = self._library.phase
        # Even with nothing to clear, the library counts the call, to find a rank that clears alone.
        if phase.kind is None or phase.backward_passes:
            self._library.reducer.clear(self._backend.stream())
        if self._expected:
            with unguarded():  # Ctrl-C may have come between autograd and the library.
                for member in self._members:
                    raw_grad.__set__(member.parameter, None)
        self._expected = self._aware = self._own = False
        self._forget()
        self._spent -= self._dropped
        self._dropped.clear()

    def _forget(self) -> None:
        self.shown.clear()
        self._shards = None

    def _hide(self, tensors: set[int]) -> None:
        for tensor in tensors & self.shown.keys():
            del self.shown[tensor]


def _trained(members: list[Member]) -> set[int]:
    return {member.tensor for member in members if member.trained}
