"""Stands for deepspeed.comm: it has all names of torch.distributed, and those below.

Shardwire itself needs no process group.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import socket
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from ...comm import Communicator
from .._connect import refuse_inherited_world_of_one
from .._store import StoreMeeting
from .accelerator import get_accelerator

dist: Any = torch.distributed  # Its stores are absent from some builds, and from its stubs.

_TORCHRUN_VARIABLES = {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"}
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
_ADDRESS_BYTES = 512
# Where Open MPI, MPICH and srun put the number of ranks, and the local rank.
_LOCAL_RANKS = {
    "OMPI_COMM_WORLD_SIZE": "OMPI_COMM_WORLD_LOCAL_RANK",
    "PMI_SIZE": "MPI_LOCALRANKID",
    "SLURM_STEP_NUM_TASKS": "SLURM_LOCALID",
}

# The variables of torchrun that init_distributed() has set itself.
_exported: dict[str, str] = {}


def __getattr__(name: str) -> Any:
    if name.startswith("_"):
        raise AttributeError(name)
    return getattr(dist, name)


def get_local_rank() -> int:
    """This rank's number on its machine, as the launcher tells it, or else 0."""
    return _launched_as() or 0


def _launched_as(ranks: str | None = None) -> int | None:
    """The local rank, if a launcher tells it. `ranks` is their number, if that is known."""
    if "LOCAL_RANK" in os.environ:
        return int(os.environ["LOCAL_RANK"])
    grouped = dist.is_available() and dist.is_initialized()
    ranks = str(dist.get_world_size()) if grouped else os.environ.get("WORLD_SIZE", ranks)
    for size, local_rank in _LOCAL_RANKS.items():
        # One of another size has started a process that starts the ranks.
        if os.environ.keys() >= {size, local_rank} and ranks in (None, os.environ[size]):
            return int(os.environ[local_rank])
    return None


def _local_rank_in(comm: Communicator) -> int:
    """The launcher's word goes first: containers with one GPU each may share a machine."""
    local_rank = _launched_as(str(comm.world_size))
    return comm.local_rank if local_rank is None else local_rank


def local_device() -> torch.device:
    """This rank's device, which becomes the current one."""
    if get_accelerator().device_name() == "cpu":
        return torch.device("cpu")
    # With no LOCAL_RANK, a script that has chosen a GPU keeps it.
    if "LOCAL_RANK" in os.environ or (get_local_rank() and torch.cuda.current_device() == 0):
        torch.cuda.set_device(get_local_rank() % torch.cuda.device_count())
    return torch.device("cuda", torch.cuda.current_device())


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: datetime.timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: object = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    """Makes the default process group, for the script's own collectives, unless there is one.

    Under mpirun and srun, rank 0 picks a free port, and torchrun's variables are set for the
    script. `auto_mpi_discovery`, `distributed_port`, `verbose` and `config` have no effect.

    Args:
        dist_backend: None is "nccl" on GPUs and "gloo" on CPUs.
        timeout: None is DEEPSPEED_TIMEOUT minutes, or else PyTorch's default.
        init_method: As in init_process_group(). None goes by the launcher.
        dist_init_required: With False, the call does nothing.
        rank: As in init_process_group().
        world_size: As in init_process_group().
    """
    if dist_init_required is False or not dist.is_available() or dist.is_initialized():
        return
    if timeout is None and (minutes := os.environ.get("DEEPSPEED_TIMEOUT")):
        timeout = datetime.timedelta(minutes=float(minutes))
    where: dict[str, Any] = {"init_method": init_method, "rank": rank, "world_size": world_size}
    one_machine = False
    if init_method is None and rank < 0:
        while _exported:  # They name the store of a group that was destroyed.
            name, value = _exported.popitem()
            if os.environ.get(name) == value:
                del os.environ[name]
        if os.environ.keys() >= _TORCHRUN_VARIABLES:
            refuse_inherited_world_of_one()
            local_size = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
            one_machine = os.environ["WORLD_SIZE"] in ("1", local_size)
            if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
                where = _meet_in_torchruns_store(timeout or dist.default_pg_timeout)
        else:
            where, one_machine = _meet_without_torchrun(timeout)
    backend = dist_backend or get_accelerator().communication_backend_name()
    local_device()
    with _gloo_on_loopback() if one_machine else contextlib.nullcontext():
        dist.init_process_group(backend, timeout=timeout, **where)


@contextlib.contextmanager
def _gloo_on_loopback() -> Iterator[None]:
    """Unless the user chose an interface. A later group may reach other machines, so it ends."""
    chosen = _GLOO_INTERFACE in os.environ
    os.environ.setdefault(_GLOO_INTERFACE, "lo")
    try:
        yield
    finally:
        if not chosen:
            del os.environ[_GLOO_INTERFACE]


def _meet_in_torchruns_store(timeout: datetime.timedelta) -> dict[str, Any]:
    """The store outlives restarts, and Gloo or NCCL would find the addresses of dead ranks."""
    store, rank, size = next(dist.rendezvous("env://", timeout=timeout))
    meeting = StoreMeeting(store, rank, size, timeout.total_seconds(), announce=True)
    nonce = meeting.allgather(os.urandom(8))[0].hex()
    return {"store": dist.PrefixStore(nonce, store), "rank": rank, "world_size": size}


def _meet_without_torchrun(timeout: datetime.timedelta | None) -> tuple[dict[str, Any], bool]:
    """The arguments of init_process_group, and whether all ranks are on this machine."""
    with Communicator.from_env(timeout=timeout.total_seconds() if timeout else None) as comm:
        found = {"RANK": comm.rank, "WORLD_SIZE": comm.world_size}
        found["LOCAL_RANK"] = _local_rank_in(comm)
        store = dist.HashStore() if comm.world_size == 1 else _share_store(comm)
        if comm.world_size > 1:
            found |= {"MASTER_ADDR": store.host, "MASTER_PORT": store.port}
        _exported.update({name: str(found[name]) for name in found.keys() - os.environ.keys()})
        os.environ.update(_exported)
        where = {"store": store, "rank": comm.rank, "world_size": comm.world_size}
        return where, comm.local_size == comm.world_size


def _open_store(one_machine: bool) -> Any:
    options = {"is_master": True, "wait_for_workers": False}
    if not one_machine:
        return dist.TCPStore(socket.gethostname(), 0, **options)
    # A store that makes its own socket listens on every interface, whatever host it is given.
    listener = socket.create_server(("127.0.0.1", 0))
    host, port = listener.getsockname()
    # In PyTorch 2.4 the libuv server can't take a socket. From 2.16 on there is no other.
    if torch.__version__ < "2.16":
        options["use_libuv"] = False
    return dist.TCPStore(host, port, master_listen_fd=listener.detach(), **options)


def _share_store(comm: Communicator) -> Any:
    message = bytes(_ADDRESS_BYTES)
    if comm.rank == 0:
        store = _open_store(one_machine=comm.local_size == comm.world_size)
        message = f"{store.host} {store.port}".encode().ljust(_ADDRESS_BYTES)
    address = np.frombuffer(bytearray(message), np.uint8)
    comm.broadcast(address)
    host, port = address.tobytes().decode().split()
    return store if comm.rank == 0 else dist.TCPStore(host, int(port))
