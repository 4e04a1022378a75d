"""Rank 0's machine knows its own name as 127.0.1.1, and its default route is another network."""

import subprocess
import sys
from pathlib import Path

import pytest

import machines
import shardwire as sw
from ranks import host_only

PREPARE = """
printf '127.0.0.1 localhost\\n127.0.1.1 node-0\\n' > "$0"; mount --bind "$0" /etc/hosts
ip route add default dev veth0
"""
RANK = """
import sys, numpy as np, shardwire as sw
comm = sw.Communicator(int(sys.argv[1]), 3, address="node-0:29400", token="token", timeout=60)
x = np.ones(1)
comm.all_reduce(x)
assert x[0] == 3
"""


@host_only
def test_its_ranks_take_the_network_by_which_the_others_came(tmp_path):
    try:
        with machines.make(2) as cluster:
            prepare = cluster.command(0, "sh", "-ec", PREPARE, tmp_path / "hosts")
            subprocess.run(prepare, check=True, timeout=60)
            environment = cluster.environment() | {
                "PYTHONPATH": str(Path(sw.__file__).parents[1]),
                "SHARDWIRE_LOG": "info",
            }
            options = {"env": environment, "stderr": subprocess.PIPE, "text": True}
            commands = [cluster.command(r // 2, sys.executable, "-c", RANK, r) for r in range(3)]
            ranks = [subprocess.Popen(command, **options) for command in commands]
            try:
                logs = [rank.communicate(timeout=120)[1] for rank in ranks]
            finally:
                for rank in ranks:
                    rank.kill()
    except machines.UnavailableError as error:
        pytest.skip(str(error))
    assert [rank.returncode for rank in ranks] == [0] * 3, logs
    assert not any("veth0" in log for log in logs), logs
