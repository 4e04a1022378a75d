"""The library's pieces of an update, cut to the size that suits a class of PyTorch operations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from .. import _abi

# A class makes many passes over its tensors. On the CPU, this many elements for each thread stay in
# the cache from one pass to the next.
_CACHED_ELEMENTS = 1 << 17


class Piece(NamedTuple):
    """As sw_piece. The addresses of a missing gradient and of no arrays are 0 and ()."""

    tensor: int
    begin: int
    length: int
    weights: int
    gradient: int
    arrays: tuple[int, ...]
    tier: int
    state_tier: int


def cut(piece: _abi.sw_piece, widths: Sequence[int], for_cpu: bool) -> Iterator[Piece]:
    """`widths` has the bytes of an element in each of the rule's arrays."""
    step = _CACHED_ELEMENTS * torch.get_num_threads() if for_cpu else piece.count
    for first in range(0, piece.count, step):
        yield Piece(
            piece.tensor,
            piece.begin + first,
            min(step, piece.count - first),
            piece.weights + 4 * first,
            piece.gradient + 4 * first if piece.gradient else 0,
            tuple(piece.state[index] + width * first for index, width in enumerate(widths)),
            piece.tier,
            piece.state_tier,
        )
