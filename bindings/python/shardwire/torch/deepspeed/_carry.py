"""Carries the gradients of an unfinished update past a checkpoint, which can't hold them."""

from __future__ import annotations

from functools import partial

import torch

from .._state import State


class Carry:
    """This rank's shards of them wait on the host, until they are added to later gradients."""

    def __init__(self) -> None:
        self._shards: dict[int, list[torch.Tensor]] = {}

    def __bool__(self) -> bool:
        return bool(self._shards)

    def clear(self) -> None:
        self._shards.clear()

    def take(self, state: State) -> None:
        """Leaves the library with no gradients. Collective."""
        state.meet()
        if not state.gradients.pending:
            return
        self.give_back(state)
        shards = state.gradients.shards()
        for tensor in sorted(shards.used - shards.emptied):
            self._shards[tensor] = [piece.to("cpu", copy=True) for _, piece in shards.open(tensor)]
        state.zero_model_grad()
        state.restore_gradients = partial(self.give_back, everything=True)

    def give_back(self, state: State, everything: bool = False) -> None:
        """To the tensors that have a gradient again. Collective."""
        if not self._shards:
            return
        state.meet()
        if state.gradients.pending:
            shards = state.gradients.shards()
            for tensor in sorted(self._shards.keys() & shards.used - shards.emptied):
                pieces = zip(shards.open(tensor), self._shards.pop(tensor), strict=True)
                for (_, piece), earlier in pieces:
                    piece += earlier.to(piece.device)
        if everything and self._shards:
            # No pass has used these since, and a step takes only the tensors that one has.
            members = [state.members[tensor] for tensor in self._shards]
            members = [member for member in members if member.parameter.requires_grad]
            # No unit closes in such a pass, so one for all would hold every whole gradient.
            for unit in sorted({member.unit for member in members}):
                own = [member for member in members if member.unit == unit]
                zeros = [m.resting.new_zeros(()).expand(m.shape) for m in own]
                torch.autograd.backward([member.parameter for member in own], zeros)
            self.give_back(state)
            self.clear()
