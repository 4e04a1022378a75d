"""What the checks share: the environment, a deadline, the table and the one log."""

import argparse
import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

BAD_VERDICTS = ("FAILED", "UNFINISHED", "MISSED")
LOG_BYTES = 15 << 20
OUTPUT_BYTES = 1 << 20


class Options(argparse.Namespace):
    bundle: Path | None
    built: Path | None
    rehearse: bool
    parts: list[str]
    checks: list[str]
    modes: list[str]
    profile: bool
    logs: Path | None
    seconds: int
    jobs: int | None
    elements: str
    sizes: str
    layers: int
    python: str


class Row(NamedTuple):
    check: str
    result: str
    target: str
    verdict: str

    def __str__(self) -> str:
        return f"{self.check:<54}  {self.result:<48}  {self.target:<7}  {self.verdict}".rstrip()


@dataclass(frozen=True)
class Outcome:
    status: int | None  # None if the time was up.
    output: str

    @property
    def verdict(self) -> str:
        return "UNFINISHED" if self.status is None else "FAILED" if self.status else "ok"

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2]


class Session:
    def __init__(self, root: Path, options: Options) -> None:
        self.root = root
        self.options = options
        self.python = options.python
        self.cores = len(os.sched_getaffinity(0))
        # Starting NCCL takes most of a test's time, and little of the GPU, so several run at once.
        self.jobs = options.jobs or min(6, self.cores // 3 + 1)
        self.gpus = 0
        self.rows: list[Row] = []
        self.deadline = time.monotonic() + options.seconds
        self._stopped = False
        self._lock = threading.Lock()

        folder = options.logs or Path(tempfile.mkdtemp(prefix="gpu-check."))
        folder.mkdir(parents=True, exist_ok=True)
        self.log_file = folder.resolve() / "gpu-check.log"
        self.log_file.write_text("")

        self.environment = {"NCCL_DEBUG": "WARN", **os.environ} | {
            "NCCL_SOCKET_IFNAME": "lo",
            "GLOO_SOCKET_IFNAME": "lo",
            "UCX_NET_DEVICES": "lo",
            "NCCL_IB_DISABLE": "1",
            "NCCL_MNNVL_ENABLE": "0",  # Ranks that share a GPU pose as different machines.
            "HF_HUB_OFFLINE": "1",
            "PYTHONUNBUFFERED": "1",
            "SHARDWIRE_LIBRARY": str(next(root.glob("lib/libshardwire.so*"))),
            "SHARDWIRE_TEST_DEVICE": "host" if options.rehearse else "cuda",
            "SHARDWIRE_TEST_REQUIRE_DEVICE": "1",
        }
        if options.rehearse:
            self.environment["CUDA_VISIBLE_DEVICES"] = ""
        self.search_first("LD_LIBRARY_PATH", root / "lib")
        self.search_first("PYTHONPATH", root / "bindings/python")

    def search_first(self, variable: str, folder: Path) -> None:
        folders = (str(folder), self.environment.get(variable))
        self.environment[variable] = ":".join(filter(None, folders))

    def stop(self) -> None:
        """Ends what runs, and leaves every later check unfinished."""
        self._stopped = True

    def seconds_left(self) -> float:
        return 0 if self._stopped else max(0, self.deadline - time.monotonic())

    def run(
        self,
        command: Sequence[object],
        limit: float | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> Outcome:
        """Logs a command, and stops it after `limit` seconds or when the time is up."""
        if not self.seconds_left():
            return Outcome(None, "no time was left")
        words, start = list(map(str, command)), time.monotonic()
        added = {name: str(value) for name, value in (variables or {}).items()}
        # A pipe would stay open for as long as any process that the command left behind.
        with tempfile.TemporaryFile("w+", errors="replace") as file:
            process = subprocess.Popen(
                words,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                cwd=self.root,
                env=self.environment | added,
                start_new_session=True,
            )
            status = None
            end = start + (limit or self.options.seconds)
            while status is None and self.seconds_left() and time.monotonic() < end:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    status = process.wait(0.2)
            with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
                os.killpg(process.pid, signal.SIGKILL)
                process.wait(5)
            file.seek(0)
            outcome = Outcome(status, file.read())
        ending = "stopped" if status is None else f"status {status}"
        self.log(f"{shlex.join(words)}: {ending}, {time.monotonic() - start:.0f} s", outcome.output)
        return outcome

    def log(self, heading: str, text: str) -> None:
        """Appends at once, so that a check that is killed leaves what it had."""
        data = text.encode()
        with self._lock, self.log_file.open("ab") as file:
            half = max(min(OUTPUT_BYTES, (LOG_BYTES - file.tell()) // 8) // 2, 1)
            if len(data) > 2 * half:
                data = data[:half] + b"\n[cut]\n" + data[-half:]
            file.write(f"=== {heading}\n".encode() + data + b"\n")

    def row(self, check: str, result: str, verdict: str = "", target: str = "") -> None:
        self.rows.append(Row(check, result, target, verdict))

    def skip(self, check: str, reason: str) -> None:
        self.row(check, reason, "skipped")

    def fail(self, check: str, outcome: Outcome) -> None:
        self.row(check, outcome.last_line[:160], outcome.verdict)

    def figure(self, check: str, value: float, comparison: str, target: float) -> None:
        met = value <= target if comparison == "<=" else value >= target
        verdict = "not judged" if self.options.rehearse else "ok" if met else "MISSED"
        self.row(check, f"{value:.3f}", verdict, f"{comparison} {target}")
