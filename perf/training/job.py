"""Runs one contender on fresh processes, and measures its steps and its memory."""

import ctypes
import faulthandler
import functools
import gc
import multiprocessing
import os
import re
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

import models
import torch
import torch.distributed as dist
from contenders import CONTENDERS, Setting
from graphs import WatchedBackend

MODES = ("eager", "compiled", "offload", "compiled-offload")
SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Work:
    device: str
    ranks: int
    threads: int
    model: str
    layers: int
    width: int
    bf16: bool
    mode: str
    backend: str
    batch: int
    tokens: int
    passes: int
    steps: int
    profile: bool


@dataclass(frozen=True)
class Result:
    seconds: list[float]
    peak_bytes: int
    losses: list[float]
    # What PyTorch's own allocator has given out and held at most, on a GPU.
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0


class Failure(Exception):
    """A contender raised an error or died."""


def bytes_in_use(device: torch.device) -> int:
    """On a GPU, all that the driver has given out: PyTorch's counters would miss Shardwire's."""
    if device.type == "cuda":
        free, total = torch.cuda.mem_get_info(device)
        return total - free
    return int(re.findall(r"Pss: +(\d+)", Path("/proc/self/smaps_rollup").read_text())[0]) << 10


def peak_during(work: Callable[[], object], device: torch.device) -> int:
    samples = [bytes_in_use(device)]
    done = threading.Event()

    def sample() -> None:
        while not done.wait(SAMPLE_SECONDS):
            samples.append(bytes_in_use(device))

    sampler = threading.Thread(target=sample, daemon=True)
    sampler.start()
    work()
    done.set()
    sampler.join()
    return max(samples)


def join_ranks(work: Work, rank: int, folder: str) -> torch.device:
    for key, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": work.ranks}.items():
        os.environ[key] = str(value)
    os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(work.ranks)
    on_gpu = work.device == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(work.threads)
    # FSDP2 sums the norm of offloaded gradients on the CPU.
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    dist.init_process_group(backend, f"file://{folder}/store", rank=rank, world_size=work.ranks)
    return device


def barrier() -> None:
    """Over Gloo, so that only those who use PyTorch's NCCL communicator pay for its memory."""
    dist.all_reduce(torch.zeros(1))


def build(work: Work, device: torch.device) -> models.Model:
    torch.manual_seed(0)
    with device:  # A CPU takes many seconds to draw a billion weights.
        is_gpt2 = work.model == "gpt2"
        model = models.gpt2(work.layers) if is_gpt2 else models.llama(work.layers, work.width)
    if work.bf16:
        # Some contenders round master weights or rotary frequencies as they start, and some don't.
        model.module.bfloat16().float()
    return model


def show_profile(name: str, step: Callable[[], object], device: torch.device) -> None:
    """Shows the kernels or operations that take most of a step."""
    on_gpu = device.type == "cuda"
    kind = torch.profiler.ProfilerActivity.CUDA if on_gpu else torch.profiler.ProfilerActivity.CPU
    with torch.profiler.profile(activities=[kind]) as profile:
        step()
    order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
    table = profile.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=90)
    if dist.get_rank() == 0:
        print(f"One step of {name}:\n{table}", file=sys.stderr, flush=True)


def measure(name: str, work: Work, device: torch.device) -> Result:
    model = build(work, device)
    weights = sum(len(list(block.parameters())) for block in model.blocks)
    backend = WatchedBackend(work.backend) if "compiled" in work.mode else None
    if backend:
        for block in model.blocks:
            block.compile(backend=backend)
    dtype = torch.bfloat16 if work.bf16 else torch.float32
    offload = "offload" in work.mode
    setting = Setting(device, model.blocks, model.rate, work.batch, work.passes, dtype, offload)
    step = CONTENDERS[name][1](model.module, setting)
    # No contender is charged for what its set-up has freed.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)

    random = torch.Generator().manual_seed(dist.get_rank())
    losses: list[float] = []

    def timed_step() -> float:
        shape = (work.passes, work.batch, work.tokens)
        tokens = torch.randint(model.tokens_in_use, shape, generator=random).to(device)
        barrier()
        start = time.perf_counter()
        losses.append(step(list(tokens)).item())
        if device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        if backend:
            backend.end_step(weights * work.passes)
        return seconds

    timed_step()
    torch.cuda.empty_cache()  # Of what set-up and the compiler's trials used.
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    # Sampling memory takes time, so it has the second warm-up step to itself.
    peak = peak_during(timed_step, device)
    seconds = [timed_step() for _ in range(work.steps)]
    own = (0, 0)
    if device.type == "cuda":
        peak = max(peak, bytes_in_use(device))  # PyTorch's cache may have grown since.
        own = torch.cuda.max_memory_allocated(), torch.cuda.max_memory_reserved()
    result = Result(seconds, peak, losses.copy(), *own)
    if work.profile:
        show_profile(f"{name}, {work.mode}", timed_step, device)
    barrier()
    return result


def run_rank(name: str, work: Work, rank: int, folder: str, limit: float, pipe: Connection) -> None:
    os.dup2(2, 1)  # The peers print as they start, and standard output is for the tables.
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.9 * limit)  # Shows where a rank hangs.
    try:
        pipe.send(measure(name, work, join_ranks(work, rank, folder)))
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


def run(name: str, work: Work, limit: float) -> Result:
    """The slowest rank's time for each step, the largest peak, and rank 0's losses.

    Raises Failure, or after `limit` seconds TimeoutError.
    """
    deadline = time.monotonic() + limit
    context: Any = multiprocessing.get_context(start_method(work.device))
    ranks = []
    pending: dict[Any, int] = {}
    results: dict[int, Result] = {}
    with tempfile.TemporaryDirectory() as folder:
        try:
            for rank in range(work.ranks):
                receiver, sender = context.Pipe(duplex=False)
                arguments = (name, work, rank, folder, limit, sender)
                process = context.Process(target=run_rank, args=arguments)
                process.start()
                sender.close()
                ranks.append(process)
                pending[receiver] = rank
            while pending:
                ready: list[Any] = wait(pending, deadline - time.monotonic())
                if not ready:
                    raise TimeoutError(f"no result in {limit:.0f} s")
                rank = pending.pop(ready[0])
                try:
                    outcome = ready[0].recv()
                except EOFError:
                    raise Failure(f"rank {rank} died") from None
                if isinstance(outcome, Failure):
                    raise outcome
                results[rank] = outcome
        finally:
            for process in ranks:
                process.join(5 if len(results) == work.ranks else 0)
                process.kill()
            for process in ranks:
                process.join(10)  # Its memory would count against the next contender.
    seconds = [max(step) for step in zip(*(r.seconds for r in results.values()), strict=True)]
    largest = max(results.values(), key=lambda result: result.peak_bytes)
    return replace(largest, seconds=seconds, losses=results[0].losses)
