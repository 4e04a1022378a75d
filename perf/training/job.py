"""Runs one contender on forked ranks, and measures its steps and its memory."""

import ctypes
import gc
import multiprocessing
import os
import re
import tempfile
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path

import torch
import torch.distributed as dist
from contenders import CONTENDERS, Setting
from transformers import GPT2Config, GPT2LMHeadModel

DEADLINE_SECONDS = 1800
SAMPLE_SECONDS = 0.01


@dataclass(frozen=True)
class Work:
    device: str
    ranks: int
    threads: int
    layers: int
    tokens: int
    passes: int
    steps: int


@dataclass(frozen=True)
class Result:
    seconds: list[float]
    peak_bytes: int
    losses: list[float]


def bytes_in_use(device: torch.device) -> int:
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


def run_rank(name: str, work: Work, rank: int, folder: str, results: Connection) -> None:
    os.dup2(2, 1)  # The peers print as they start, and standard output is for the tables.
    for key, value in {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": work.ranks}.items():
        os.environ[key] = str(value)
    os.environ["LOCAL_SIZE"] = os.environ["LOCAL_WORLD_SIZE"] = str(work.ranks)
    on_gpu = work.device == "cuda"
    device = torch.device("cuda", rank) if on_gpu else torch.device("cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(work.threads)
    dist.init_process_group(
        "nccl" if on_gpu else "gloo", f"file://{folder}/store", rank=rank, world_size=work.ranks
    )
    config = GPT2Config(n_layer=work.layers, use_cache=False)
    config.resid_pdrop = config.embd_pdrop = config.attn_pdrop = 0.0
    torch.manual_seed(0)
    model: torch.nn.Module = GPT2LMHeadModel(config)
    step = CONTENDERS[name][1](model.to(device), Setting(device, work.passes))
    # No contender is charged for what its set-up has freed.
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)

    random = torch.Generator().manual_seed(rank)
    losses: list[float] = []

    def timed_step() -> float:
        # A small part of the vocabulary, so that the loss falls and a wrong update shows.
        tokens = torch.randint(500, (work.passes, 1, work.tokens), generator=random).to(device)
        dist.barrier()
        start = time.perf_counter()
        losses.append(step(list(tokens)).item())
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    timed_step()
    # Sampling memory takes time, so it has the second warm-up step to itself.
    peak = peak_during(timed_step, device)
    seconds = [timed_step() for _ in range(work.steps)]
    dist.barrier()
    results.send(Result(seconds, peak, losses))


def run(name: str, work: Work) -> Result:
    """The slowest rank's time for each step, the largest peak, and rank 0's losses."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(work.ranks)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            context.Process(target=run_rank, args=(name, work, rank, folder, sender))
            for rank, (_, sender) in enumerate(pipes)
        ]
        results: dict[int, Result] = {}
        try:
            for process in ranks:
                process.start()
            while len(results) < work.ranks:
                rank = min(set(range(work.ranks)) - results.keys())
                running = [process.sentinel for process in ranks if process.exitcode is None]
                ready = wait([pipes[rank][0], *running], DEADLINE_SECONDS)
                if pipes[rank][0].poll():
                    results[rank] = pipes[rank][0].recv()
                elif not ready or any(process.exitcode for process in ranks):
                    raise SystemExit(f"{CONTENDERS[name][0]} failed or hung; see the output above")
        finally:
            for process in ranks:
                process.join(5 if len(results) == work.ranks else 0)
                process.kill()
    seconds = [max(step) for step in zip(*(r.seconds for r in results.values()), strict=True)]
    return Result(seconds, max(r.peak_bytes for r in results.values()), results[0].losses)
