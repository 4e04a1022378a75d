"""How a rank allocates host memory, and the peak of what it holds."""

import ctypes
import gc
import re
import threading
from pathlib import Path

import torch

SAMPLE_SECONDS = 0.01
ROOM_FOR_GAPS = 1.4
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
_libc = ctypes.CDLL(None)


def return_freed() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    _libc.malloc_trim(0)


def keep_pages(spare: int) -> None:
    """Has malloc keep its pages, as a GPU's allocator does, and faults `spare` more bytes in.

    Otherwise each step faults its large tensors in again, at a cost that depends on what happens
    to lie at the top of the heap.
    """
    _libc.mallopt(M_MMAP_MAX, 0)
    _libc.mallopt(M_TRIM_THRESHOLD, -1)
    torch.ones(spare, dtype=torch.uint8)


def _bytes(file: str, field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self", file).read_text())[0]) << 10


class HostPeak:
    """The kernel's peak of the resident set in the warm-up, with shared memory split among ranks.

    Other pages count in full. A proportional set size would split the imports among all forked
    contenders, and so depend on how many are alive.
    """

    def __init__(self) -> None:
        Path("/proc/self/clear_refs").write_text("5")  # Resets VmHWM.
        self._peak = 0

    def end_warm_up(self) -> None:
        highest = _bytes("status", "VmHWM")
        self._peak = highest - _bytes("status", "RssShmem") + _bytes("smaps_rollup", "Pss_Shmem")
        return_freed()
        keep_pages(max(int(ROOM_FOR_GAPS * (highest - _bytes("status", "VmRSS"))), 0))

    def read(self) -> int:
        return self._peak


class GpuPeak:
    """All that the driver has given out, since PyTorch's counters would miss Shardwire's."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.reset_peak_memory_stats(device)
        self._device = device
        self._peak = 0
        self._warm = threading.Event()
        self._sampler = threading.Thread(target=self._sample_while_warming_up, daemon=True)
        self._sampler.start()

    def _sample(self) -> None:
        free, total = torch.cuda.mem_get_info(self._device)
        self._peak = max(self._peak, total - free)

    def _sample_while_warming_up(self) -> None:
        while not self._warm.wait(SAMPLE_SECONDS):
            self._sample()

    def end_warm_up(self) -> None:
        """Sampling takes time, so it ends before the timed steps."""
        self._warm.set()
        self._sampler.join()

    def read(self) -> int:
        self._sample()  # PyTorch's cache may have grown since the warm-up.
        return self._peak
