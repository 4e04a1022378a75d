"""The order of the checks, and how they share the time."""

import sys
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from . import benchmarks, machine, suites, training
from .session import BAD_VERDICTS, Options, Row, Session

# The checks of a group run at once. A benchmark has the machine to itself.
Group = dict[str, Callable[[Session], None]]

# The most telling come first. Ranks that share a GPU wait for each other's turns, so they are last.
PARTS: dict[str, list[Group]] = {
    "1": [{"training": training.training}],
    "2": [
        {
            "suite": partial(suites.suite, one_rank=True),
            "pytorch": partial(suites.pytorch, one_rank=True),
            "example": training.example,
            "sanitizer": suites.sanitizer,
        },
        {"kernels": benchmarks.kernels},
        {"offload": benchmarks.offload},
        {"collectives": benchmarks.collectives},
    ],
    "3": [{"shared_gpu": suites.shared_gpu}, {"suite": partial(suites.suite, one_rank=False)}],
    "4": [{"pytorch": partial(suites.pytorch, one_rank=False)}],
}
CHECKS = list({name: None for groups in PARTS.values() for group in groups for name in group})
# A group that hangs leaves the rest of the time to those after it.
SHARE_OF_TIME_LEFT = 2 / 3


def describe() -> str:
    return "parts, and their checks:\n" + "\n".join(
        f"  {part}  {','.join(name for group in groups for name in group)}"
        for part, groups in PARTS.items()
    )


def chosen(options: Options) -> dict[str, list[Group]]:
    parts: dict[str, list[Group]] = {}
    for part, groups in PARTS.items():
        for group in groups:
            checks = {name: check for name, check in group.items() if name in options.checks}
            if checks and part in options.parts:
                parts.setdefault(part, []).append(checks)
    return parts


def _run_check(session: Session, name: str, check: Callable[[Session], None]) -> None:
    try:
        check(session)
    except Exception as error:
        session.log(f"the check {name}", traceback.format_exc())
        session.row(name, f"gpu-check raised {error!r}", "FAILED")


def _run_part(session: Session, groups: list[Group], end: float) -> None:
    for group in groups:
        print(f"gpu-check: {', '.join(group)}", file=sys.stderr)
        left = end - time.monotonic()
        session.deadline = end if group is groups[-1] else end - left * (1 - SHARE_OF_TIME_LEFT)
        with ThreadPoolExecutor(len(group)) as pool:
            for name, check in group.items():
                pool.submit(_run_check, session, name, check)


def run(session: Session) -> int:
    start, status = time.monotonic(), 0
    heading = f"{machine.start(session)}; the log is {session.log_file}"
    print(heading, flush=True)
    for part, groups in chosen(session.options).items():
        session.rows = []
        _run_part(session, groups, start + session.options.seconds)
        verdicts = {row.verdict for row in session.rows}
        fine = "skipped" if verdicts == {"skipped"} else "ok"
        verdict = next((bad for bad in BAD_VERDICTS if bad in verdicts), fine)
        status |= verdict in BAD_VERDICTS
        summary = Row(f"part {part}", f"{time.monotonic() - start:.0f} s", "", verdict)
        rows = [Row("check", "result", "target", "verdict"), *session.rows, summary]
        table = "\n".join(map(str, rows))
        session.log(f"part {part}: {heading}", table)
        print(f"\n{table}", flush=True)
        start = time.monotonic()
    return status
