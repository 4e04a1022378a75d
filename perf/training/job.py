"""A contender's processes, which sleep until they are told to take a step."""

import faulthandler
import functools
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from multiprocessing.connection import Connection, wait
from typing import Any

import torch
from trainer import Result, Trainer, Work, initial_model


class Failure(Exception):
    """A contender raised an error or died."""


def serve(name: str, work: Work, rank: int, folder: str, pipe: Connection) -> None:
    os.dup2(2, 1)  # The peers print as they start, and standard output is for the tables.
    faulthandler.enable()
    parent: Any = multiprocessing.parent_process()
    trainer = None
    try:
        while parent.sentinel not in wait([pipe, parent.sentinel]):
            method, limit = pipe.recv()
            faulthandler.dump_traceback_later(0.9 * limit)  # Shows where a rank hangs.
            trainer = trainer or Trainer(name, work, rank, folder)
            answer = method(trainer)
            faulthandler.cancel_dump_traceback_later()
            pipe.send(answer)
    except Exception as error:
        traceback.print_exc()
        pipe.send(Failure(f"{type(error).__name__}: {error}".splitlines()[0]))


@functools.cache
def start_method(device: str) -> str:
    """Forking saves the imports, but a child has no CUDA if one of them has started it."""
    if device == "cpu":
        return "fork"
    probe = multiprocessing.get_context("fork").Process(target=torch.cuda.init)
    probe.start()
    probe.join(20)
    method = "fork" if probe.exitcode == 0 else "spawn"
    probe.kill()
    return method


class Job:
    def __init__(self, name: str, work: Work) -> None:
        self.work = work
        self._folder = tempfile.TemporaryDirectory()
        self._pipes: list[Any] = []
        self._ranks: list[Any] = []
        if work.device == "cpu":
            torch.set_num_threads(1)  # An OpenMP pool that starts here would hang in the ranks.
            initial_model(work)
        context: Any = multiprocessing.get_context(start_method(work.device))
        for rank in range(work.ranks):
            ours, theirs = context.Pipe()
            arguments = (name, work, rank, self._folder.name, theirs)
            process = context.Process(target=serve, args=arguments)
            process.start()
            theirs.close()
            self._pipes.append(ours)
            self._ranks.append(process)

    def call(self, method: Callable[[Trainer], object], limit: float) -> list[Any]:
        """Returns each rank's answer. Raises Failure, or after `limit` seconds TimeoutError."""
        deadline = time.monotonic() + limit
        answers: dict[Any, object] = {}
        try:
            for pipe in self._pipes:
                pipe.send((method, limit))
            while pending := [pipe for pipe in self._pipes if pipe not in answers]:
                ready: list[Any] = wait(pending, deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"no result in {limit:.0f} s")
                pipe = ready[0]
                answers[pipe] = answer = pipe.recv()
                if isinstance(answer, Failure):
                    raise answer
        except (EOFError, ConnectionError):
            raise Failure(f"rank {self._pipes.index(pipe)} died") from None
        return [answers[pipe] for pipe in self._pipes]

    def close(self) -> None:
        for process in self._ranks:
            process.kill()
        for process in self._ranks:
            process.join(10)  # Its memory would count against the next contender.
        for pipe in self._pipes:
            pipe.close()
        self._folder.cleanup()


def combine(ranks: list[Result]) -> Result:
    """The slowest rank's time for each step, rank 0's losses, and the largest rank's counts."""
    seconds = [max(step) for step in zip(*(rank.seconds for rank in ranks), strict=True)]
    largest = max(ranks, key=lambda rank: rank.peak_bytes)
    steps = zip(*(rank.measures for rank in ranks), strict=True)
    measures = [[own for (own,) in step] for step in steps]
    return replace(largest, seconds=seconds, losses=ranks[0].losses, measures=measures)
