"""One rank of a contender: it sets the model up, and times its steps."""

import functools
import os
import resource
import sys
import time
from dataclasses import dataclass, field

import memory
import models
import torch
import torch.distributed as dist
from contenders import CONTENDERS, Setting
from graphs import WatchedBackend

MODES = ("eager", "compiled", "offload", "compiled-offload")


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
    first_tokens: int  # Of the first step, which only has the libraries allocate their state.
    passes: int


@dataclass
class Result:
    losses: list[float] = field(default_factory=list)
    # Of each timed step.
    seconds: list[float] = field(default_factory=list)
    page_faults: list[int] = field(default_factory=list)
    cpu_seconds_before: list[float] = field(default_factory=list)  # While it was another's turn.
    measures: list[list[dict[str, float]]] = field(default_factory=list)  # By step, then by rank.
    peak_bytes: int = 0
    # What PyTorch's own allocator has given out and held at most, on a GPU.
    peak_allocated_bytes: int = 0
    peak_reserved_bytes: int = 0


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


@functools.lru_cache(maxsize=1)
def _draw(kind: str, layers: int, width: int, bf16: bool, device: str) -> models.Model:
    torch.manual_seed(0)
    with torch.device(device):
        model = models.gpt2(layers) if kind == "gpt2" else models.llama(layers, width)
    if bf16:
        # Some contenders round master weights or rotary frequencies as they start, and some don't.
        model.module.bfloat16().float()
    return model


def initial_model(work: Work) -> models.Model:
    """Drawing weights takes a CPU seconds, so there the ranks inherit them from their parent."""
    return _draw(work.model, work.layers, work.width, work.bf16, work.device)


class Trainer:
    def __init__(self, name: str, work: Work, rank: int, folder: str) -> None:
        self._name, self._work = name, work
        self._device = device = join_ranks(work, rank, folder)
        model = initial_model(work)
        _draw.cache_clear()
        if work.device == "cpu":  # Ranks would otherwise read the same pages.
            for parameter in model.module.parameters():
                parameter.data = parameter.data.clone()
        self._tokens_in_use = model.tokens_in_use
        self._block_weights = sum(len(list(block.parameters())) for block in model.blocks)
        self._backend = WatchedBackend(work.backend) if "compiled" in work.mode else None
        if self._backend:
            for block in model.blocks:
                block.compile(backend=self._backend)
        dtype = torch.bfloat16 if work.bf16 else torch.float32
        offload = "offload" in work.mode
        setting = Setting(device, model.blocks, model.rate, work.batch, work.passes, dtype, offload)
        self._measures = setting.measures
        self._step = CONTENDERS[name][1](model.module, setting)
        self._random = torch.Generator().manual_seed(rank)
        self._result = Result()

    def _train(self, tokens: int) -> float:
        shape = (self._work.passes, self._work.batch, tokens)
        batches = torch.randint(self._tokens_in_use, shape, generator=self._random).to(self._device)
        self._measures.clear()
        barrier()
        start = time.perf_counter()
        self._result.losses.append(self._step(list(batches)).item())
        if self._device.type == "cuda":
            torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        self._cpu_seconds = time.process_time()
        if self._backend:
            self._backend.end_step(self._block_weights * self._work.passes)
        return seconds

    def warm_up(self) -> None:
        self._train(self._work.first_tokens)
        memory.return_freed()  # No contender is charged for its set-up, or the compiler's trials.
        on_gpu = self._device.type == "cuda"
        self._peak = memory.GpuPeak(self._device) if on_gpu else memory.HostPeak()
        self._train(self._work.tokens)
        self._peak.end_warm_up()
        self._cpu_seconds = time.process_time()

    def step(self) -> None:
        self._result.cpu_seconds_before.append(time.process_time() - self._cpu_seconds)
        faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        self._result.seconds.append(self._train(self._work.tokens))
        self._result.page_faults.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults)
        self._result.measures.append([dict(self._measures)])

    def take_result(self) -> Result:
        """All losses, and the steps since the last call."""
        result, self._result = self._result, Result(self._result.losses)
        result.peak_bytes = self._peak.read()
        if self._device.type == "cuda":
            result.peak_allocated_bytes = torch.cuda.max_memory_allocated(self._device)
            result.peak_reserved_bytes = torch.cuda.max_memory_reserved(self._device)
        return result

    def profile(self) -> None:
        """Shows the kernels or operations that take most of a further step."""
        on_gpu, kinds = self._device.type == "cuda", torch.profiler.ProfilerActivity
        with torch.profiler.profile(activities=[kinds.CUDA if on_gpu else kinds.CPU]) as profile:
            self._train(self._work.tokens)
        order = "self_device_time_total" if on_gpu else "self_cpu_time_total"
        table = profile.key_averages().table(sort_by=order, row_limit=30, max_name_column_width=90)
        if dist.get_rank() == 0:
            print(f"A step of {self._name}, {self._work.mode}:\n{table}", file=sys.stderr)
