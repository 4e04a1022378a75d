"""engine.tput_timer."""

from __future__ import annotations

import time

# The first updates learn the order of the units, and fill the allocator's cache.
_UNTIMED_UPDATES = 2


class ThroughputTimer:
    """Times each micro-batch from its first forward to its step. It never waits for a GPU."""

    def __init__(self, batch_size: int) -> None:
        self.batch_size = batch_size
        self.epoch_count = self.micro_step_count = self.global_step_count = 0
        self.total_elapsed_time = 0.0
        self._samples = 0
        self._seconds_in_update = 0.0
        self._since: float | None = None

    def update_epoch_count(self) -> None:
        self.epoch_count += 1
        self.micro_step_count = 0

    def start(self) -> None:
        if self._since is None:
            self._since = time.perf_counter()

    def stop(self, global_step: bool = False, report_speed: bool = True) -> None:
        if self._since is None:
            return
        self._seconds_in_update += time.perf_counter() - self._since
        self._since = None
        self.micro_step_count += 1
        if global_step:
            self.global_step_count += 1
            if self.global_step_count > _UNTIMED_UPDATES:
                self.total_elapsed_time += self._seconds_in_update
                self._samples += self.batch_size
            self._seconds_in_update = 0.0

    def avg_samples_per_sec(self) -> float:
        """Over all ranks. As in DeepSpeed, it is minus infinity until an update was timed."""
        return self._samples / self.total_elapsed_time if self._samples else float("-inf")
