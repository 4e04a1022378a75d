"""The rows that train a model: perf/training's comparison, and the example."""

import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

from . import machine
from .session import Outcome, Session

MODES = ["eager", "compiled", "offload", "compiled-offload"]
# The first to finish gives the losses that the others must match, so Shardwire follows two peers.
CONTENDERS = {"ddp": "plain PyTorch", "fsdp2": "FSDP2", "sw3": "Shardwire", "ds3": "DeepSpeed"}
REAL_SIZE = ["--device", "cuda", "--width", 2048, "--batch", 4, "--work", "2048x1", "--rounds", 8]
TINY_SIZE = ["--device", "cpu", "--width", 128, "--batch", 2, "--work", "32x1", "--rounds", 4]

Record = dict[str, Any]


def training(session: Session) -> None:
    names = list(CONTENDERS)
    if machine.absent_modules(session, "deepspeed"):
        session.skip("training with DeepSpeed", "not installed")
        names.remove("ds3")
    modes = [mode for mode in MODES if mode in session.options.modes]
    ranks = max(session.gpus, 1)
    threads = 1 if session.options.rehearse else max(session.cores // ranks, 1)
    with tempfile.NamedTemporaryFile() as file:
        command = [session.python, "perf/training/compare.py", "--model", "llama", "--bf16"]
        run = session.run(
            [
                *command,
                *(TINY_SIZE if session.options.rehearse else REAL_SIZE),
                *("--layers", session.options.layers, "--ranks", ranks, "--threads", threads),
                *("--apart", "--only", *names, "--modes", *modes, "--json", file.name),
                *("--seconds", max(int(session.seconds_left()) - 15, 1)),
                *(["--profile"] if session.options.profile else []),
            ]
        )
        lines = Path(file.name).read_text()
    session.log("the training runs", lines)
    records = [json.loads(line) for line in lines.splitlines()]
    # Asking beforehand would cost every run an import of PyTorch.
    trained = any("seconds" in record for record in records)
    if not trained and machine.skip_without_pytorch(session, "training", "transformers"):
        return
    for mode in modes:
        runs = {record["name"]: record for record in records if record["mode"] == mode}
        for name in names:
            if name != "ddp" or "offload" not in mode:
                _report(session, f"{mode}: {CONTENDERS[name]}", runs.get(name), run)
        if all("seconds" in runs.get(name, ()) for name in ("sw3", "fsdp2")):
            ours, theirs = runs["sw3"], runs["fsdp2"]
            speed = statistics.median(theirs["seconds"]) / statistics.median(ours["seconds"])
            session.figure(f"{mode}: Shardwire / FSDP2, speed", speed, ">=", 1.05)
            memory = ours["peak_bytes"] / theirs["peak_bytes"]
            session.figure(f"{mode}: Shardwire / FSDP2, memory", memory, "<=", 1)


def _report(session: Session, check: str, record: Record | None, run: Outcome) -> None:
    if record is None:
        session.row(check, "no result", "UNFINISHED" if run.status is None else "FAILED")
    elif "error" in record:
        session.row(check, record["error"][:160], "UNFINISHED" if record["timed_out"] else "FAILED")
    else:
        gap, tolerance = record["loss_gap"], record["loss_tolerance"]
        result = (
            f"{statistics.median(record['seconds']) * 1e3:.1f} ms,"
            f" {record['peak_bytes'] / 2**30:.2f} GiB,"
            f" loss {record['losses'][-1]:.2f} within {gap:.4f}"
        )
        session.row(check, result, "ok" if gap <= tolerance else "FAILED", f"{tolerance:.4f}")


def example(session: Session) -> None:
    name = "finetune.py at stage 3, eager and compiled"
    if machine.skip_without_pytorch(session, name, "transformers", "tqdm"):
        return
    size = ["--steps", 30, "--batch", 8, "--device", "cuda"]
    if session.options.rehearse:
        size = ["--steps", 6, "--batch", 2, "--tokens", 32, "--device", "cpu"]
    run = session.run(
        [session.python, "perf/training/example.py", "docs/how-to/pytorch.md", "--lr", 1e-3, *size]
    )
    # The text that it generates may hold anything, and a library may print as it exits.
    summaries = [line for line in run.output.splitlines() if "; compiled within " in line]
    if summaries:
        session.row(name, summaries[-1], run.verdict)
    else:
        session.fail(name, run)
