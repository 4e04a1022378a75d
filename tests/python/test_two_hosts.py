"""A real two-node torchrun, on hosts that are unnamed network namespaces."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import shardwire as sw
from ranks import host_only

TRAIN = """
import json, os, sys
import torch.distributed as dist
from shardwire.torch._state import state_of
from unsharded import compare

dist.init_process_group("gloo")
model, optimizer = compare(stages=(3,), clip_norm=0.5, passes=(1, 2, 1))
comm = state_of(model).comm
assert optimizer.stats()["bytes_between_machines"] > 0
with open(f"{sys.argv[1]}/rank{comm.rank}.json", "w") as result:
    json.dump([comm.transport, comm.world_size, comm.local_size, os.uname().nodename], result)
dist.destroy_process_group()
"""


@host_only
def test_two_hosts_train_at_stage_3_with_neither_address_nor_token(hosts, tmp_path):
    pytest.importorskip("torch")
    if not sw.describe()["backends"]["ucx"]["available"]:
        pytest.skip("needs UCX")
    script = tmp_path / "train.py"
    script.write_text(TRAIN)
    unset = ("SHARDWIRE_TRANSPORT", "SHARDWIRE_ADDR", "SHARDWIRE_TOKEN")
    environment = {k: v for k, v in hosts.environment().items() if k not in unset} | {
        "PYTHONPATH": f"{Path(__file__).parent}:{Path(sw.__file__).parents[1]}",
        "SHARDWIRE_TRACE": f"{tmp_path}/trace.json",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=node-0", "--master-port=29500"]
    agents = [
        subprocess.Popen(
            hosts.command(node, *torchrun, f"--node-rank={node}", script, tmp_path), env=environment
        )
        for node in range(2)
    ]
    try:
        assert [agent.wait(600) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.send_signal(signal.SIGTERM)  # It takes its ranks with it.
            agent.wait(60)

    for rank in range(4):
        result = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert result == ["ucx", 4, 2, f"node-{rank // 2}"]
        events = json.loads((tmp_path / f"trace.rank{rank}.json").read_text())
        names = "\n".join(f"{event.get('cat')} {event.get('name')}" for event in events)
        for activity in ("all_gather", "reduce_scatter", "blocks.1", "update", "wait"):
            assert activity in names
