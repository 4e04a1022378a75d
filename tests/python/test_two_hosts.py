"""A real two-node torchrun, on hosts that are unnamed network namespaces."""

import contextlib
import json
import os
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
with open(f"{sys.argv[1]}/rank{comm.rank}.json", "w") as result:
    json.dump([comm.transport, comm.world_size, comm.local_size, os.uname().nodename], result)
dist.destroy_process_group()
"""
# UCX lists devices through sysfs, which shows the network of whoever mounted it.
HOLD = "mount -t sysfs sysfs /sys && hostname node-$0 && ip link add type veth && echo && read _"
CONFIGURE = """
ip link set lo up
ip address add 172.17.0.1/16 dev veth0; ip link set veth0 up; ip link set veth1 up
ip address add 10.77.0.$(($0 + 1))/24 dev eth0; ip link set eth0 up
"""
AWAIT_CARRIER = "until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done"


def on(host, *command):
    # --mount alone would leave a chroot.
    shared = ["--net", "--uts", "--mount", "--root", "--wd"]
    return ["nsenter", f"--target={host.pid}", *shared, *map(str, command)]


@pytest.fixture
def hosts(tmp_path):
    """Two processes whose namespaces a cable joins. They end when their input closes."""
    names = tmp_path / "hosts"
    names.write_text("127.0.0.1 localhost\n10.77.0.1 node-0\n10.77.0.2 node-1\n")
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with contextlib.ExitStack() as stack:
        made = []
        for index in "01":
            command = ["env", "unshare", "--net", "--uts", "--mount", "sh", "-c", HOLD, index]
            made.append(stack.enter_context(subprocess.Popen(command, text=True, **pipes)))
            if not made[-1].stdout.readline():
                pytest.skip(f"can't make network namespaces: {made[-1].stderr.read()}")
        cable = f"ip link add eth0 type veth peer name eth0 netns {made[1].pid}"
        steps = [on(made[0], *cable.split())]
        for script in (f'mount --bind "$1" /etc/hosts {CONFIGURE}', AWAIT_CARRIER):
            steps += [on(host, "sh", "-ec", script, i, names) for i, host in enumerate(made)]
        for step in steps:
            subprocess.run(step, check=True, timeout=60)
        yield made


@host_only
def test_two_hosts_train_at_stage_3_with_neither_address_nor_token(hosts, tmp_path):
    pytest.importorskip("torch")
    if not sw.describe()["backends"]["ucx"]["available"]:
        pytest.skip("needs UCX")
    script = tmp_path / "train.py"
    script.write_text(TRAIN)
    unset = ("UCX_NET_DEVICES", "SHARDWIRE_TRANSPORT", "SHARDWIRE_ADDR", "SHARDWIRE_TOKEN")
    environment = {name: value for name, value in os.environ.items() if name not in unset} | {
        "PYTHONPATH": f"{Path(__file__).parent}:{Path(sw.__file__).parents[1]}",
        "GLOO_SOCKET_IFNAME": "eth0",
        "SHARDWIRE_TRACE": f"{tmp_path}/trace.json",
    }
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2"]
    torchrun += ["--master-addr=node-0", "--master-port=29500"]
    agents = [
        subprocess.Popen(
            on(host, *torchrun, f"--node-rank={node}", script, tmp_path), env=environment
        )
        for node, host in enumerate(hosts)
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
