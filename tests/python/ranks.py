"""Runs a test's body in real processes, one a rank, under a deadline.

Ranks are forked, so what the test module has imported costs them nothing, and the body may be a
closure. With SHARDWIRE_TEST_DEVICE=cuda, only the ranks may touch the GPU: CUDA can't be forked.
"""

import contextlib
import ctypes
import gc
import multiprocessing
import multiprocessing.connection
import os
import pickle
import signal
import socket
import subprocess
import sys
import time
import traceback
import uuid
from pathlib import Path

import pytest

import shardwire as sw

DEVICE = "cuda" if os.environ.get("SHARDWIRE_TEST_DEVICE") == "cuda" else "cpu"
GPUS = int(os.environ.get("SHARDWIRE_TEST_GPUS", "1"))
host_only = pytest.mark.skipif(DEVICE != "cpu", reason="uses host memory")

# How long the other ranks get to report, once one has failed.
_AFTER_FAILURE_SECONDS = 5
_PR_SET_PDEATHSIG = 1


def die_with_parent():
    """A test run that is killed must leave no process behind."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def launcher_environments(world_size, timeout=120):
    """What torchrun would give each rank of a new job."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    job = {
        "WORLD_SIZE": world_size,
        "LOCAL_WORLD_SIZE": world_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "TORCHELASTIC_RUN_ID": uuid.uuid4(),
        "SHARDWIRE_TIMEOUT": timeout,
    }
    ranks = [job | {"RANK": rank, "LOCAL_RANK": rank} for rank in range(world_size)]
    return [{key: str(value) for key, value in rank.items()} for rank in ranks]


def _run_rank(body, arguments, environment, pipe):
    rank = int(environment["RANK"])
    gc.freeze()  # Collecting would otherwise copy every page that the fork shares.
    os.setpgid(0, 0)
    die_with_parent()
    os.environ.update(environment)
    try:
        if DEVICE == "cuda":
            # NCCL refuses two ranks on one GPU, unless it takes them for different machines.
            os.environ.setdefault("NCCL_HOSTID", f"machine-{rank // GPUS}")
            os.environ.setdefault("NCCL_MNNVL_ENABLE", "0")  # Nor are those joined by NVLink.
            if torch := sys.modules.get("torch"):
                torch.cuda.set_device(rank % torch.cuda.device_count())
        outcome = pickle.dumps(("returned", body(rank, *arguments)))
    except pytest.skip.Exception as skip:
        outcome = pickle.dumps(("skipped", str(skip)))
    except BaseException:
        outcome = pickle.dumps(("failed", traceback.format_exc()))
    pipe.send_bytes(outcome)


def _collect(pipes, timeout, may_die):
    outcomes = [("failed", "it did not finish in time")] * len(pipes)
    pending = {pipe: rank for rank, pipe in enumerate(pipes)}
    deadline = time.monotonic() + timeout
    while pending and (left := deadline - time.monotonic()) > 0:
        for pipe in multiprocessing.connection.wait(list(pending), left):
            rank = pending.pop(pipe)
            try:
                outcomes[rank] = pickle.loads(pipe.recv_bytes())
            except EOFError:
                outcomes[rank] = ("returned", None) if rank in may_die else ("failed", "it died")
            if outcomes[rank][0] != "returned":
                deadline = min(deadline, time.monotonic() + _AFTER_FAILURE_SECONDS)
    return outcomes


def run_ranks(world_size, body, *arguments, timeout=120, may_die=()):
    """Calls body(rank, *arguments) on each rank, in torchrun's environment; returns the results.

    The test fails if a rank raises, passes the deadline, or dies without being in `may_die`.
    """
    __tracebackhide__ = True
    sw.version()  # Loads the library, which each rank would otherwise do.
    context = multiprocessing.get_context("fork")
    processes, pipes = [], []
    try:
        for environment in launcher_environments(world_size, timeout):
            reader, writer = context.Pipe(duplex=False)
            process = context.Process(target=_run_rank, args=(body, arguments, environment, writer))
            process.start()
            writer.close()
            processes.append(process)
            pipes.append(reader)
        outcomes = _collect(pipes, timeout, may_die)
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # With any workers that the rank forked.
            process.kill()
            process.join()
            # LLVM's OpenMP leaves this for each forked process.
            Path(f"/dev/shm/__KMP_REGISTERED_LIB_{process.pid}_{os.getuid()}").unlink(True)
        for pipe in pipes:
            pipe.close()
    for kind, reason in outcomes:
        if kind == "skipped":
            pytest.skip(reason)
    failures = [
        f"rank {rank} of {world_size} (exit code {processes[rank].exitcode}): {detail}"
        for rank, (kind, detail) in enumerate(outcomes)
        if kind == "failed"
    ]
    if failures:
        pytest.fail("\n".join(failures), pytrace=False)
    return [result for _, result in outcomes]


def run_with_comm(world_size, body, *arguments, **options):
    """As run_ranks, but calls body(comm, *arguments) with a communicator on DEVICE."""
    __tracebackhide__ = True

    def with_comm(_rank):
        with sw.Communicator.from_env(device=DEVICE) as comm:
            return body(comm, *arguments)

    return run_ranks(world_size, with_comm, **options)


def torchrun(*command):
    """Runs a script on two ranks."""
    port = launcher_environments(1)[0]["MASTER_PORT"]
    launcher = ["--master-addr", "127.0.0.1", "--master-port", port, "--nproc-per-node", "2"]
    result = subprocess.run(
        [sys.executable, "-m", "torch.distributed.run", *launcher, *command],
        env=os.environ | {"PYTHONPATH": str(Path(sw.__file__).parents[1])},
        capture_output=True,
        text=True,
        timeout=500,
    )
    assert result.returncode == 0, result.stderr
    return result
