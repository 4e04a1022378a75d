"""Sends what rank 0 has to every rank, and any rank's failure to the others."""

from __future__ import annotations

import contextlib
import json
from collections.abc import Callable, Iterator
from typing import Any

import torch

import shardwire as sw

from ._backend import Backend

# On the CPU a piece stays in the cache. On a GPU each one costs a wait for the stream.
_CHUNK_BYTES = {"cpu": 4 << 20, "cuda": 32 << 20}
_MESSAGE_BYTES = 1024
_SHARED_ERRORS = (FileNotFoundError, OSError, TypeError, ValueError, RuntimeError)


def _describe(error: Exception) -> dict[str, Any]:
    for index, kind in enumerate(_SHARED_ERRORS):
        if isinstance(error, kind):
            return {"kind": index, "error": str(error)}
    return {"kind": _SHARED_ERRORS.index(RuntimeError), "error": f"{type(error).__name__}: {error}"}


class Broadcaster:
    """Each method is collective, and uses its source on rank 0 alone."""

    def __init__(self, backend: Backend) -> None:
        self.is_source = backend.comm.rank == 0
        self._backend = backend
        size = _CHUNK_BYTES[backend.device.type]
        self._staging = torch.empty(size, dtype=torch.uint8, device=backend.device)

    def chunks(
        self, source: torch.Tensor | None, count: int, dtype: torch.dtype
    ) -> Iterator[tuple[int, torch.Tensor]]:
        """Pieces of the flattened source, each with its offset and valid until the next."""
        flat = source.detach().reshape(-1) if self.is_source and source is not None else None
        step = len(self._staging) // dtype.itemsize
        for begin in range(0, count, step):
            raw = self._staging[: min(step, count - begin) * dtype.itemsize]
            if flat is not None:
                # In one copy, PyTorch would convert on the CPU before the upload.
                raw.view(dtype).copy_(flat[begin : begin + step].to(raw.device))
            self._backend.comm.broadcast(raw, stream=self._backend.stream())
            yield begin, raw.view(dtype)

    def copy(self, target: torch.Tensor, source: torch.Tensor | None) -> None:
        values = torch.empty(target.numel(), dtype=target.dtype, device=target.device)
        for begin, chunk in self.chunks(source, target.numel(), target.dtype):
            values[begin : begin + len(chunk)] = chunk
        self._backend.wait()
        # An expanded buffer, such as position ids, can't be written to, and needn't be.
        if not torch.equal(target.reshape(-1), values):
            target.detach().copy_(values.view(target.shape))

    def decision(self, decide: Callable[[], Any]) -> Any:
        """What `decide` gives on rank 0, as JSON holds it. If it raises, every rank does."""
        text, failure = b"", None
        if self.is_source:
            try:
                text = json.dumps({"value": decide()}).encode()
            except Exception as error:
                text, failure = json.dumps(_describe(error)).encode(), error
        size = int(self._receive(torch.tensor([len(text)], device="cpu"), 1, torch.int64))
        source = torch.frombuffer(bytearray(text), dtype=torch.uint8) if text else None
        outcome = json.loads(self._receive(source, size, torch.uint8).numpy().tobytes())
        if failure is not None:
            raise failure
        if "error" in outcome:
            raise _SHARED_ERRORS[outcome["kind"]](f"on rank 0: {outcome['error']}")
        return outcome["value"]

    def _receive(self, source: torch.Tensor | None, count: int, dtype: torch.dtype) -> torch.Tensor:
        pieces = []
        for _, chunk in self.chunks(source, count, dtype):
            self._backend.wait()
            pieces.append(chunk.to("cpu", copy=True))
        return torch.cat(pieces)


@contextlib.contextmanager
def failing_together(backend: Backend) -> Iterator[None]:
    """Collective. An exception on one rank becomes an error on the others too."""

    def exchange(message: str) -> list[str]:
        padded = message.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES, b"\0")
        mine = torch.frombuffer(bytearray(padded), dtype=torch.uint8).to(backend.device)
        everyone = mine.new_empty(backend.comm.world_size, _MESSAGE_BYTES)
        backend.comm.all_gather(everyone, mine, stream=backend.stream())
        backend.wait()
        rows = everyone.cpu().numpy()
        return [row.tobytes().rstrip(b"\0").decode(errors="replace") for row in rows]

    try:
        yield
    except Exception as error:
        with contextlib.suppress(sw.Error):
            exchange(f"{type(error).__name__}: {error}")
        raise
    for rank, message in enumerate(exchange("")):
        if message:
            raise sw.Error(f"rank {rank} failed: {message}", sw.Status.PEER)


@contextlib.contextmanager
def advising(advice: str) -> Iterator[None]:
    """Adds a sentence to the errors that come from a rank which is absent or does otherwise."""
    try:
        yield
    except sw.Error as error:
        cause, line_break, calls = str(error).partition("\n")
        left = error.status == sw.Status.PEER and "left the job" in cause  # It has not failed.
        if not left and error.status not in (sw.Status.MISMATCH, sw.Status.TIMEOUT):
            raise
        raise sw.Error(f"{cause}. {advice}{line_break}{calls}", error.status) from error.__cause__
