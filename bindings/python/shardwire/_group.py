"""Collectives and messages that run as one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from . import _collectives
from ._collectives import Member, refuse, refuse_message
from ._handle import Handle, create
from ._library import check, lib
from .errors import ArgumentError
from .streams import Stream, holding


class Group(Handle):
    """Calls of the communicator `comm` that run as one, as often as the group is launched.

    Its methods take the arguments of Communicator's, and only note the call. The group keeps their
    arrays alive. At a launch the collectives run first. Then the messages proceed together, so none
    waits for another.
    """

    def __init__(self, comm: Member) -> None:
        super().__init__(create("group", lib.sw_group_create, comm._pointer, needs=[comm]))
        self._comm = comm
        self._messages: list[tuple[str, int]] = []
        self._has_collectives = False

    def all_gather(self, out: Any, x: Any, *, counts: Sequence[int] | None = None) -> None:
        """Adds a Communicator.all_gather()."""
        self._add(_collectives.all_gather(self._comm, out, x, counts))

    def reduce_scatter(
        self, out: Any, x: Any, op: str = "sum", *, counts: Sequence[int] | None = None
    ) -> None:
        """Adds a Communicator.reduce_scatter()."""
        self._add(_collectives.reduce_scatter(self._comm, out, x, op, counts))

    def all_reduce(self, x: Any, op: str = "sum", *, out: Any = None) -> None:
        """Adds a Communicator.all_reduce()."""
        self._add(_collectives.all_reduce(self._comm, out, x, op))

    def broadcast(self, x: Any, root: int = 0, *, out: Any = None) -> None:
        """Adds a Communicator.broadcast()."""
        self._add(_collectives.broadcast(self._comm, out, x, root))

    def reduce(self, x: Any, root: int = 0, op: str = "sum", *, out: Any = None) -> None:
        """Adds a Communicator.reduce()."""
        self._add(_collectives.reduce(self._comm, out, x, op, root))

    def gather(self, out: Any, x: Any, root: int = 0) -> None:
        """Adds a Communicator.gather()."""
        self._add(_collectives.gather(self._comm, out, x, root))

    def scatter(self, out: Any, x: Any, root: int = 0) -> None:
        """Adds a Communicator.scatter()."""
        self._add(_collectives.scatter(self._comm, out, x, root))

    def all_to_all(
        self,
        out: Any,
        x: Any,
        send_counts: Sequence[int] | None = None,
        recv_counts: Sequence[int] | None = None,
    ) -> None:
        """Adds a Communicator.all_to_all()."""
        self._add(_collectives.all_to_all(self._comm, out, x, send_counts, recv_counts))

    def send(self, x: Any, peer: int) -> None:
        """Adds a Communicator.send()."""
        self._add_message("send", x, peer)

    def recv(self, x: Any, peer: int) -> None:
        """Adds a Communicator.recv()."""
        self._add_message("recv", x, peer)

    def launch(self, *, stream: Stream | None = None) -> None:
        """Runs the calls. Collective, unless the group has messages and nothing else."""
        pointer = self._pointer
        try:
            queue = holding(stream, self._resource)
        except Exception as error:
            if self._has_collectives or not self._messages:
                refuse(self._comm, error)
            for name, peer in self._messages:
                refuse_message(self._comm, error, name, peer)
            raise
        check(lib.sw_group_launch(pointer, queue))

    def _add(self, call: _collectives.Collective) -> None:
        check(getattr(lib, f"sw_group_{call.name}")(*call.arguments, self._pointer))
        self._resource.needs.append(call.arrays)
        self._has_collectives |= call.name not in ("send", "recv")

    def _add_message(self, name: str, x: Any, peer: int) -> None:
        try:
            call = _collectives.message(self._comm, name, x, peer)
        except Exception as error:
            refuse_message(self._comm, error, name, peer)
            raise
        self._add(call)
        self._messages.append((name, call.arguments[-1]))


def run_unchecked(
    comm: Member, calls: Sequence[tuple[str, tuple[Any, ...]]], stream: Stream | None
) -> None:
    """Runs calls as one, from their names and C arguments: only collectives, or only messages.

    The caller keeps their memory alive.
    """
    queue = None if stream is None else stream._pointer
    if len(calls) == 1:
        name, arguments = calls[0]
        check(getattr(lib, f"sw_{name}")(*arguments, comm._pointer, queue))
        return
    group = create("group", lib.sw_group_create, comm._pointer)
    for place, (name, arguments) in enumerate(calls):
        try:
            check(getattr(lib, f"sw_group_{name}")(*arguments, group.pointer))
        except ArgumentError as error:
            if name not in ("send", "recv"):
                refuse(comm, error)
                raise
            for other, given in (*calls[:place], *calls[place + 1 :]):
                refuse_message(comm, error, other, given[-1])
            raise
    check(lib.sw_group_launch(group.pointer, queue))
