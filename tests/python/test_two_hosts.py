"""A real two-node torchrun, on hosts that are unnamed network namespaces."""

import json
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
    assert hosts.torchrun(2, script, tmp_path, seconds=600, environment=environment) == [0, 0]

    for rank in range(4):
        result = json.loads((tmp_path / f"rank{rank}.json").read_text())
        assert result == ["ucx", 4, 2, f"node-{rank // 2}"]
        events = json.loads((tmp_path / f"trace.rank{rank}.json").read_text())
        names = "\n".join(f"{event.get('cat')} {event.get('name')}" for event in events)
        for activity in ("all_gather", "reduce_scatter", "blocks.1", "update", "wait"):
            assert activity in names
