"""An allgather through one of PyTorch's stores, which costs each rank a few requests.

Rank 0 collects the parts and publishes them as one answer.

torchrun's store outlives restarts, with whatever keys the ranks had written when they died, so the
keys of a meeting carry a nonce. Every rank draws a ticket from one counter. Rank 0's ticket is the
nonce, which it writes under each ticket that is open. Those of dead ranks are just never read.
"""

from __future__ import annotations

import itertools
import time
from collections.abc import Callable
from typing import Any

from .._log import notice
from ..errors import Error, Status

_NOTICE_SECONDS = 10.0
_RANKS_NAMED = 16
_PIECE_BYTES = 4 << 20  # A TCPStore drops a client that sets more than 8 MiB.
_TICKETS = "shardwire/tickets"
_ANSWERED = "shardwire/answered"


class StoreMeeting:
    """Ranks begin their meetings in one order. Each allgather waits `seconds` at most.

    With `announce`, a rank that has waited for long says whom it waits for.
    """

    def __init__(
        self, store: Any, rank: int, size: int, seconds: float, *, announce: bool = False
    ) -> None:
        self._store = store
        self._rank = rank
        self._size = size
        self._seconds = seconds
        self._announce = announce
        self._rounds = itertools.count()
        self._nonce = 0
        self._answered = 0  # On rank 0: the last ticket that has the nonce.
        self._start = 0.0

    def allgather(self, mine: bytes) -> list[bytes]:
        self._start = time.monotonic()
        number = next(self._rounds)
        if number == 0:
            self._learn_nonce()
        prefix = f"shardwire/{self._nonce}/{number}"
        self._store.set(f"{prefix}/part/{self._rank}", mine)
        self._store.append(f"{prefix}/came", f"{self._rank} ")
        length = len(mine)
        offsets = range(0, length * self._size, _PIECE_BYTES)
        pieces = {f"{prefix}/piece/{offset}": offset for offset in offsets}
        if self._rank == 0:
            return self._lead(prefix, pieces, first=number == 0)
        self._await(lambda: self._store.check([f"{prefix}/verdict"]), lambda: self._absent(prefix))
        status, _, message = self._store.get(f"{prefix}/verdict").decode().partition(" ")
        if int(status):
            raise Error(message, Status(int(status)))
        whole = b"".join(self._store.get(key) for key in pieces)
        return [whole[rank * length : (rank + 1) * length] for rank in range(self._size)]

    def _learn_nonce(self) -> None:
        ticket = self._store.add(_TICKETS, 1)
        if self._rank == 0:
            self._nonce, self._answered = ticket, self._store.add(_ANSWERED, 0)
            return
        key = f"shardwire/ticket/{ticket}"
        self._await(lambda: self._store.check([key]), lambda: [0])
        self._nonce = int(self._store.get(key))
        prefix = f"shardwire/{self._nonce}/0"
        if self._store.check([f"{prefix}/part/{self._rank}"]):
            # Rank 0 is still in a meeting that this rank has given up on.
            self._await(lambda: self._store.check([f"{prefix}/verdict"]), lambda: [0])
            self._learn_nonce()

    def _answer_tickets(self) -> None:
        drawn = int(self._store.get(_TICKETS))
        if drawn > self._answered:
            keys = [f"shardwire/ticket/{n + 1}" for n in range(self._answered, drawn)]
            self._store.multi_set(keys, [str(self._nonce)] * len(keys))
            self._store.add(_ANSWERED, drawn - self._answered)
            self._answered = drawn

    def _lead(self, prefix: str, pieces: dict[str, int], first: bool) -> list[bytes]:
        def all_came() -> bool:
            if first:
                self._answer_tickets()
            return not self._absent(prefix)

        try:
            self._await(all_came, lambda: self._absent(prefix))
            parts: list[bytes] = self._store.multi_get(
                [f"{prefix}/part/{rank}" for rank in range(self._size)]
            )
            for rank, part in enumerate(parts):
                if len(part) != len(parts[0]):
                    message = f"rank {rank} is at another step of starting the job"
                    raise Error(message, Status.MISMATCH)
        except Error as error:
            self._store.set(f"{prefix}/verdict", f"{int(error.status)} {error}")
            raise
        whole = b"".join(parts)
        for key, offset in pieces.items():
            self._store.set(key, whole[offset : offset + _PIECE_BYTES])
        self._store.set(f"{prefix}/verdict", "0")
        return parts

    def _absent(self, prefix: str) -> list[int]:
        came = set(map(int, self._store.get(f"{prefix}/came").split()))
        return [rank for rank in range(self._size) if rank not in came]

    def _await(self, done: Callable[[], bool], absent: Callable[[], list[int]]) -> None:
        """It polls, since a store's own wait takes no Ctrl-C and prints warnings when it ends."""
        while not done():
            waited = time.monotonic() - self._start
            if self._announce and waited >= _NOTICE_SECONDS:
                self._announce = False
                notice(
                    f"rank {self._rank} has waited {_NOTICE_SECONDS:g} s for {_name(absent())} to "
                    f"join through PyTorch's store, and gives up after {self._seconds:g} s"
                )
            if waited >= self._seconds:
                message = f"{_name(absent())} did not join within {self._seconds:g} s"
                if done():
                    return
                raise Error(message, Status.TIMEOUT)
            time.sleep(min(0.0005 + waited / 16, 0.5))


def _name(ranks: list[int]) -> str:
    """With nobody absent, it is rank 0 that owes its answer."""
    text = ", ".join(f"rank {rank}" for rank in ranks[:_RANKS_NAMED] or [0])
    return f"{text} and {len(ranks) - _RANKS_NAMED} more" if len(ranks) > _RANKS_NAMED else text
