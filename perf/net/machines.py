"""Machines for tests and benchmarks: network namespaces, with a cable from each to one switch.

The namespaces have no names, and end with the processes in them. Making them takes root.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

# UCX lists devices through sysfs, which shows the network of whoever mounted it.
HOLD = "mount -t sysfs sysfs /sys && hostname $0 && ip link add $1 && echo && read _"
# As on many real machines, a container link has the same address on all, and leads nowhere.
CONFIGURE = """
mount --bind "$1" /etc/hosts
ip address add 172.17.0.1/16 dev veth0; ip address add $0/24 dev eth0
for name in lo veth0 veth1 eth0; do ip link set $name up; done
"""
AWAIT_CARRIER = "until ip link show eth0 | grep -q 'state UP'; do sleep 0.05; done"
AWAIT_SWITCH = "while bridge link show | grep -qv 'state forwarding'; do sleep 0.05; done"
LOOPBACK_SETTINGS = ("UCX_NET_DEVICES", "SHARDWIRE_INTERFACE")


class UnavailableError(Exception):
    """Network namespaces can't be made here."""


class Machines:
    """Machine `i` has the name `node-i`, and `eth0` at `address(i)`."""

    def __init__(self, switch: int, holders: list[int]) -> None:
        self._switch = switch
        self._holders = holders

    def __len__(self) -> int:
        return len(self._holders)

    @staticmethod
    def address(machine: int) -> str:
        return f"10.77.0.{machine + 1}"

    @staticmethod
    def environment() -> dict[str, str]:
        """This process's variables, without those that keep a job on loopback."""
        kept = {name: value for name, value in os.environ.items() if name not in LOOPBACK_SETTINGS}
        return kept | {"GLOO_SOCKET_IFNAME": "eth0", "NCCL_SOCKET_IFNAME": "eth0"}

    def command(self, machine: int, *words: object) -> list[str]:
        """The command that runs `words` on a machine, in the folder where it was made."""
        return _inside(self._holders[machine], *words)

    def torchrun(
        self,
        ranks_each: int,
        *script: object,
        seconds: float,
        environment: dict[str, str] | None = None,
    ) -> list[int]:
        """Runs a script as one job on all machines, and returns each agent's exit status."""
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nnodes={len(self)}"]
        launcher += [f"--nproc-per-node={ranks_each}"]
        launcher += ["--master-addr=node-0", "--master-port=29500"]
        agents = [
            subprocess.Popen(
                self.command(machine, *launcher, f"--node-rank={machine}", *script),
                env=environment or self.environment(),
            )
            for machine in range(len(self))
        ]
        try:
            for agent in agents:
                if agent.wait(seconds):
                    break
        finally:
            for agent in agents:
                agent.send_signal(signal.SIGTERM)  # It takes its ranks with it.
                agent.wait(60)
        return [agent.returncode for agent in agents]

    def enter(self, machine: int) -> None:
        """Moves this process, which has one thread, to a machine."""
        for name in LOOPBACK_SETTINGS:
            os.environ.pop(name, None)
        folder, libc = os.getcwd(), ctypes.CDLL(None, use_errno=True)
        root = os.open(f"/proc/{self._holders[machine]}/root", os.O_PATH)
        for kind in ("net", "uts", "mnt"):
            with open(f"/proc/{self._holders[machine]}/ns/{kind}") as namespace:
                if libc.setns(namespace.fileno(), 0) != 0:
                    raise OSError(ctypes.get_errno(), f"can't enter a {kind} namespace")
        os.fchdir(root)
        os.chroot(".")
        os.chdir(folder)
        os.close(root)

    def limit(self, rate: str) -> None:
        """Holds every cable to a rate such as "1gbit", in each direction."""
        shape = ["root", "tbf", "rate", rate, "burst", "256kb", "latency", "50ms"]
        for machine, holder in enumerate(self._holders):
            _run(holder, "tc", "qdisc", "replace", "dev", "eth0", *shape)
            _run(self._switch, "tc", "qdisc", "replace", "dev", f"port{machine}", *shape)

    def sent(self) -> list[int]:
        """The bytes that each machine has put on its cable so far, with all headers."""
        return self._counters(8)

    def received(self) -> list[int]:
        return self._counters(0)

    def _counters(self, column: int) -> list[int]:
        tables = (Path(f"/proc/{holder}/net/dev").read_text() for holder in self._holders)
        return [int(table.split(" eth0:")[1].split()[column]) for table in tables]


def _inside(holder: int, *words: object) -> list[str]:
    # --mount alone would leave a chroot.
    shared = ["--net", "--uts", "--mount", "--root", "--wd"]
    return ["nsenter", f"--target={holder}", *shared, *map(str, words)]


def _run(holder: int, *words: object) -> None:
    subprocess.run(_inside(holder, *words), check=True, timeout=60)


def _hold(stack: contextlib.ExitStack, name: str, link: str) -> int:
    """Starts a process with namespaces of its own, which ends when its input closes."""
    command = ["env", "unshare", "--net", "--uts", "--mount", "sh", "-c", HOLD, name, link]
    pipe = subprocess.PIPE
    holder = subprocess.Popen(command, text=True, stdin=pipe, stdout=pipe, stderr=pipe)
    stack.enter_context(holder)
    assert holder.stdout is not None
    if not holder.stdout.readline():
        raise UnavailableError(f"can't make network namespaces: {holder.communicate()[1]}")
    return holder.pid


@contextlib.contextmanager
def make(count: int = 2, rate: str | None = None) -> Iterator[Machines]:
    """Makes `count` machines, whose cables are held to `rate` if one is given."""
    with contextlib.ExitStack() as stack:
        names = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "hosts"
        lines = [f"{Machines.address(machine)} node-{machine}\n" for machine in range(count)]
        names.write_text("".join(["127.0.0.1 localhost\n", *lines]))
        switch = _hold(stack, "switch", "switch up type bridge")
        holders = [_hold(stack, f"node-{machine}", "type veth") for machine in range(count)]
        for machine, holder in enumerate(holders):
            cable = f"port{machine} up master switch type veth peer name eth0 netns {holder}"
            _run(switch, "ip", "link", "add", *cable.split())
            _run(holder, "sh", "-ec", CONFIGURE, Machines.address(machine), names)
        for holder in holders:
            _run(holder, "sh", "-ec", AWAIT_CARRIER)
        _run(switch, "sh", "-ec", AWAIT_SWITCH)
        machines = Machines(switch, holders)
        if rate is not None:
            machines.limit(rate)
        yield machines
