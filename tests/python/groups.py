"""Runs a test's body on ranks whose default process group is Shardwire's, or Gloo's."""

import contextlib
import datetime
import os
import tempfile

import pytest
import torch
import torch.distributed as dist

import shardwire.torch  # noqa: F401 (registers the back end)
from ranks import run_ranks

# On a GPU, a group's calls run in one order, and failures show only at a barrier.
IN_ORDER = os.environ.get("SHARDWIRE_TEST_DEVICE") in ("cuda", "like-a-gpu")
cpu_only = pytest.mark.skipif(IN_ORDER, reason="is about CPU tensors")
one_and_three = pytest.mark.parametrize("world_size", [1, 3])
HAS_QUEUED_COLLECTIVES = torch.__version__ >= "2.8"


def seconds(count):
    return datetime.timedelta(seconds=count)


def run_in_group(world_size, body, **options):
    """As run_ranks, with init_process_group("shardwire") before body(rank)."""
    __tracebackhide__ = True
    with tempfile.TemporaryDirectory() as folder:

        def in_group(rank):
            where = {"rank": rank, "world_size": world_size, "timeout": seconds(60)}
            dist.init_process_group("shardwire", f"file://{folder}/store", **where)
            result = body(rank)
            if dist.is_initialized():
                dist.destroy_process_group()
            return result

        return run_ranks(world_size, in_group, **options)


@contextlib.contextmanager
def gloo(folder):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    where = {"rank": int(os.environ["RANK"]), "world_size": int(os.environ["WORLD_SIZE"])}
    dist.init_process_group("gloo", f"file://{folder}/store", timeout=seconds(60), **where)
    yield
    dist.destroy_process_group()
