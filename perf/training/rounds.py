"""Has contenders take single steps in turn, so that a slow spell of the machine hits them all."""

import itertools
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from job import Failure, Job, combine
from trainer import Result, Trainer, Work

CALL_SECONDS = 1800


@dataclass(frozen=True)
class Group:
    work: Work
    names: list[str]
    rounds: int
    # Further rounds follow while they would end before this time of the monotonic clock.
    until: float = 0


class Runner:
    """Holds the contenders that are alive. One that fails or hangs leaves, and the others go on."""

    def __init__(self, seconds: float, profile: bool) -> None:
        self._deadline, self._profile = time.monotonic() + seconds, profile
        self._alive: dict[str, Job] = {}
        self._errors: dict[str, Exception] = {}

    def time_limit(self, _name: str) -> float:
        """A contender that hangs leaves half of the time to the others."""
        return min(CALL_SECONDS, max((self._deadline - time.monotonic()) / 2, 0.1))

    def _call(self, name: str, method: Callable[[Trainer], object]) -> list[Any]:
        if name in self._alive:
            try:
                return self._alive[name].call(method, self.time_limit(name))
            except (Failure, TimeoutError) as error:
                self._errors[name] = error
                self._alive.pop(name).close()
        return []

    def clear(self, but_for: Group | None = None) -> None:
        for name, job in list(self._alive.items()):
            if not (but_for and name in but_for.names and job.work == but_for.work):
                self._alive.pop(name).close()

    def run(self, group: Group) -> dict[str, Result | Exception]:
        """A contender that was in the last group goes on training, which saves its start."""
        self.clear(but_for=group)
        for name in group.names:
            if name not in self._alive:
                self._alive[name] = Job(name, group.work)
                self._call(name, Trainer.warm_up)
        start = time.monotonic()
        for done in itertools.count(1):
            first = (done - 1) % len(group.names)
            for name in group.names[first:] + group.names[:first]:
                self._call(name, Trainer.step)
            now = time.monotonic()
            no_time = now + (now - start) / done > group.until
            if not self._alive or (done >= group.rounds and no_time):
                break
        outcomes: dict[str, Result | Exception] = {}
        for name in group.names:
            ranks = self._call(name, Trainer.take_result)
            outcomes[name] = combine(ranks) if ranks else self._errors[name]
            if self._profile:
                self._call(name, Trainer.profile)
        return outcomes
