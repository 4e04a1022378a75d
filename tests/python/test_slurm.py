"""A real srun, on two nodes that are network namespaces. It takes root, and Debian's packages
slurmctld, slurmd, slurm-client and munge.
"""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest

import machines
import shardwire as sw
from ranks import host_only

pytestmark = [pytest.mark.opt_in, host_only]

ROOT = Path(__file__).parents[2]
LIBRARY = Path(os.environ.get("SHARDWIRE_LIBRARY", ROOT / "build/lib/libshardwire.so"))
PERF = [LIBRARY.parents[1] / "bin/all_reduce_perf", "-b", "4K", "-e", "4K", "-n", "2", "-w", "1"]
INHERITED = {"RANK": "0", "WORLD_SIZE": "1", "LOCAL_RANK": "0"}
ADDRESS = {"SHARDWIRE_ADDR": "node-0:29400", "SHARDWIRE_TOKEN": "token"}
CONFIG = """
ClusterName=test
SlurmctldHost=node-0
SlurmUser=root
AuthInfo=socket={folder}/munge
StateSaveLocation={folder}
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/%n.pid
SlurmdSpoolDir={folder}/%n
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/affinity
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=node-[0-1] CPUs={cpus}
PartitionName=all Nodes=ALL Default=YES
"""
TRAIN = """
import json, os
import shardwire.torch as deepspeed
from shardwire.torch._state import state_of
from unsharded import compare

deepspeed.init_distributed()
model, optimizer = compare(stages=(3,), clip_norm=0.5)
comm = state_of(model).comm
facts = [comm.rank, comm.world_size, int(os.environ["RANK"]), int(os.environ["LOCAL_RANK"])]
os.write(1, f"{json.dumps(facts)}\\n".encode())
deepspeed.comm.destroy_process_group()
"""


@contextlib.contextmanager
def daemon(command, log, environment):
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        yield
    finally:
        process.terminate()
        try:
            process.wait(30)
        finally:
            process.kill()


def wait_until(condition, folder):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, [log.read_text() for log in folder.glob("*.log")]
        time.sleep(0.2)


@pytest.fixture(scope="module")
def srun():
    """Runs srun on the first node with more variables, and returns the completed process."""
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "srun"))):
        pytest.skip("needs Slurm and MUNGE")
    with contextlib.ExitStack() as stack:
        try:
            nodes = stack.enter_context(machines.make(2))
        except machines.UnavailableError as error:
            pytest.skip(str(error))
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder.chmod(0o755)  # MUNGE wants its socket where every user can reach it.
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, cpus=os.cpu_count()))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # Which touches none.
        (folder / "key").write_bytes(os.urandom(128))
        (folder / "key").chmod(0o600)
        environment = nodes.environment() | {
            "SLURM_CONF": str(folder / "slurm.conf"),
            "PYTHONPATH": f"{Path(__file__).parent}:{Path(sw.__file__).parents[1]}",
        }

        def start(node, name, *flags):
            log = folder / f"{name}{node}.log"
            stack.enter_context(daemon(nodes.command(node, name, *flags), log, environment))

        def run(*words, **variables):
            options = {"capture_output": True, "text": True, "timeout": 300}
            return subprocess.run(nodes.command(0, *words), env=environment | variables, **options)

        files = {"socket": "munge", "key-file": "key", "pid-file": "pid", "seed-file": "seed"}
        start(0, "munged", "-F", *(f"--{flag}={folder}/{name}" for flag, name in files.items()))
        wait_until((folder / "munge").exists, folder)
        start(0, "slurmctld", "-D")
        for node in range(2):
            start(node, "slurmd", "-D", "-N", f"node-{node}")
        wait_until(lambda: run("sinfo", "-h", "-o", "%D %t").stdout == "2 idle\n", folder)
        yield lambda flags, *words, **variables: run(
            "srun", "--overcommit", *flags.split(), *words, **variables
        )


def joined(result):
    """The lines in which the ranks of a job that has ended well say what they joined."""
    assert result.returncode == 0, result.stderr
    return [line.split(" joined ")[1] for line in result.stderr.splitlines() if " joined " in line]


@pytest.mark.parametrize("mpi", ["none", "pmi2"])
def test_a_c_program_runs_on_one_node(srun, mpi):
    lines = joined(srun(f"-N1 -n3 --mpi={mpi}", *PERF, SHARDWIRE_LOG="info"))
    assert len(lines) == 3 and all(line.startswith("3 ranks over shm") for line in lines)


def test_on_two_nodes_it_needs_an_address(srun):
    assert "srun started this job on several machines" in srun("-N2 -n4", *PERF).stderr
    lines = joined(srun("-N2 -n4", *PERF, SHARDWIRE_LOG="info", **ADDRESS))
    assert len(lines) == 4 and all(line.startswith("4 ranks over") for line in lines)


@pytest.mark.parametrize("nodes", [1, 2])
def test_pytorch_trains_as_one_process_would(srun, nodes):
    result = srun(f"-N{nodes} -n2", sys.executable, "-c", TRAIN, **ADDRESS if nodes > 1 else {})
    assert result.returncode == 0, result.stderr
    facts = sorted(json.loads(line) for line in result.stdout.splitlines())
    assert facts == [[0, 2, 0, 0], [1, 2, 1, 2 - nodes]]


@pytest.mark.parametrize("program", [PERF, [sys.executable, "-c", TRAIN]], ids=["c", "pytorch"])
def test_an_inherited_world_of_one_is_refused(srun, program):
    result = srun("-N1 -n2", *program, MASTER_ADDR="node-0", MASTER_PORT="29500", **INHERITED)
    assert result.returncode != 0
    for rank in range(2):
        assert f"srun started this process as rank {rank} of 2; unset RANK" in result.stderr


def test_a_task_that_starts_alone_says_whom_it_waits_for(srun):
    only_first = ["sh", "-c", '[ $SLURM_PROCID != 0 ] || exec "$@"', "sh"]
    result = srun("-N1 -n3", *only_first, *PERF, SHARDWIRE_TIMEOUT="11")
    assert "notice: rank 0 has waited 10 s for rank 1, rank 2 to join" in result.stderr
