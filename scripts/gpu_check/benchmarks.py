"""The rows of the C++ benchmarks."""

import json
import re
import tempfile
from pathlib import Path
from typing import Any

from . import machine
from .session import Session

COLLECTIVES = (
    *("all_gather", "reduce_scatter", "all_reduce", "broadcast", "reduce", "gather", "scatter"),
    *("alltoall", "alltoallv", "sendrecv"),
)
KERNELS = {
    "norm": "norm",
    "accumulate": "accumulate_bf16",
    "round to bf16": "round_to_bf16",
    "stage 200 gradients": "stage_200_tensors",
    "sum of 2 ranks": "sum_2_ranks",
    "sum of 8 ranks": "sum_8_ranks",
}


def read_table(output: str, last_heading: str) -> dict[str, list[float]]:
    """The figures by row, of the table whose headings end so. A row's name may be a number."""
    table = output.partition(f"{last_heading}\n")[2].partition("\n\n")[0]
    rows = re.findall(r"^ *(\S.*?)((?: +\d+\.\d+)+)$", table, re.MULTILINE)
    return {name: list(map(float, figures.split())) for name, figures in rows}


def kernels(session: Session) -> None:
    elements, ours = session.options.elements, None
    if session.options.rehearse:
        session.skip("kernel_perf", "needs a GPU")
    elif (run := session.run(["bin/kernel_perf", elements], 40)).status != 0:
        session.fail("kernel_perf", run)
    else:
        table = read_table(run.output, "of copy")
        session.figure("fused update / copy, bandwidth", table["adamw_bf16"][-1], ">=", 0.9)
        for label, row in KERNELS.items():
            session.row(f"{label} / copy, bandwidth", f"{table[row][-1]:.3f}")
        ours = table["adamw_200_tensors"][0]

    name = "fused update / PyTorch fused AdamW, time"
    if machine.skip_without_pytorch(session, name):
        return
    device = "cpu" if session.options.rehearse else "cuda"
    run = session.run([session.python, "perf/cuda/fused_adamw.py", elements, device], 40)
    if run.status != 0:
        session.fail(name, run)
    elif ours is None:
        session.row("PyTorch fused AdamW, time", f"{float(run.last_line):.3f} ms")
    else:
        session.figure(name, ours / float(run.last_line), "<=", 1)


def times_of(results: list[dict[str, Any]], backend: str) -> list[float]:
    return [row["out_of_place"]["time"] for row in results if row["backend"] == backend]


def collectives(session: Session) -> None:
    sizes, rehearse = session.options.sizes.split("-"), session.options.rehearse
    where = ["--ranks", 1] if rehearse else ["--device", "cuda", "--nccl", "--ranks", session.gpus]
    for name in COLLECTIVES:
        with tempfile.NamedTemporaryFile() as file:
            sweep = ["-b", sizes[0], "-e", sizes[-1], "-f", 4, "-n", 50, "-J", file.name]
            run = session.run([f"bin/{name}_perf", *where, *sweep], 40)
            if run.status != 0:
                session.fail(f"{name}_perf", run)
                continue
            results = json.loads(Path(file.name).read_text())["results"]
        ours = times_of(results, "shardwire")
        if rehearse:
            session.row(f"{name}, time", f"{max(ours):.2f} us; plain NCCL needs a GPU")
            continue
        worst = max(a / b for a, b in zip(ours, times_of(results, "nccl"), strict=True))
        if session.gpus == 1:
            session.row(f"{name} / plain NCCL, time, 1 GPU (only a copy)", f"{worst:.3f}")
        else:
            session.figure(f"{name} / plain NCCL, time, {session.gpus} GPUs", worst, "<=", 1.03)


def offload(session: Session) -> None:
    device = "host" if session.options.rehearse else "cuda"
    tables = ["--tables", "staging,ratios", "--rounds", 3, "--elements", session.options.elements]
    run = session.run(["bin/offload_perf", "--device", device, *tables], 70)
    if run.status != 0:
        session.fail("offload_perf", run)
    for direction, figures in read_table(run.output, "pipeline/plain").items():
        session.figure(f"staging {direction} / plain copy", figures[-1], ">=", 0.9)
    for ratio, figures in read_table(run.output, "step/slowest").items():
        session.figure(f"step / slowest part, offload ratio {ratio}", figures[-1], "<=", 1.15)
