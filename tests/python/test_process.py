"""Signals, forks and interpreter exit."""

import ctypes
import functools
import multiprocessing
import operator
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import shardwire as sw
from ranks import host_only, launcher_environments, run_ranks, run_with_comm
from shardwire._callback import Callback
from shardwire._library import check

pytestmark = host_only


def press_ctrl_c_when_blocked(times=1):
    main = threading.main_thread().ident

    def press():
        deadline = time.monotonic() + 60
        while time.monotonic() < deadline:
            frame = sys._current_frames()[main]
            position = frame.f_lasti
            time.sleep(0.2)
            unmoved = sys._current_frames()[main] is frame and frame.f_lasti == position
            if unmoved and "shardwire" in frame.f_globals["__name__"]:
                break
        for _ in range(times):
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.1)

    threading.Thread(target=press, daemon=True).start()


@pytest.fixture(autouse=True)
def stock_handler():
    """A shell starts its background jobs with Ctrl-C ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_ctrl_c_ends_a_blocked_collective_and_tells_the_peer():
    interrupted = multiprocessing.Event()

    def body(comm):
        if comm.rank == 0:
            assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
            press_ctrl_c_when_blocked()
            with pytest.raises(KeyboardInterrupt):
                comm.barrier()
            interrupted.set()
        assert interrupted.wait(60)
        with pytest.raises(sw.Error, match="cancel"):
            comm.barrier()
        with sw.Communicator.from_env() as fresh:
            fresh.barrier()

    run_with_comm(2, body)


def test_ctrl_c_ends_the_wait_for_a_rank_that_never_starts():
    def body(_rank):
        press_ctrl_c_when_blocked()
        with pytest.raises(KeyboardInterrupt):
            sw.Communicator(0, 2, timeout=600)

    run_ranks(1, body)


def test_a_program_that_catches_ctrl_c_outside_a_call_can_still_communicate():
    def body(comm):
        if comm.rank == 1:
            time.sleep(1)
            comm.barrier()
            return
        try:
            signal.raise_signal(signal.SIGINT)
        except KeyboardInterrupt:
            comm.barrier()

    run_with_comm(2, body)


def test_the_programs_own_handler_and_wakeup_descriptor_hear_ctrl_c_and_the_call_goes_on():
    pressed = multiprocessing.Event()

    def body(rank):
        heard = []
        signal.signal(signal.SIGINT, lambda number, _frame: heard.append(number))
        source, sink = socket.socketpair()
        sink.setblocking(False)
        source.settimeout(60)
        signal.set_wakeup_fd(sink.fileno())
        with sw.Communicator.from_env() as comm:
            if rank == 0:
                press_ctrl_c_when_blocked()
                threading.Thread(target=lambda: source.recv(1) and pressed.set()).start()
            else:
                assert pressed.wait(60)
                time.sleep(0.6)
            comm.barrier()
        assert signal.set_wakeup_fd(-1) == sink.fileno()
        return heard

    assert run_ranks(2, body) == [[signal.SIGINT], []]


def test_a_second_ctrl_c_ends_the_call_for_a_program_with_its_own_handler():
    def body(_rank):
        signal.signal(signal.SIGINT, lambda *_: sys.exit("stopped"))
        press_ctrl_c_when_blocked(times=20)
        with pytest.raises(SystemExit, match="stopped"):
            sw.Communicator(0, 2, timeout=600)
        signal.signal(signal.SIGINT, signal.SIG_IGN)

    run_ranks(1, body)


def test_ctrl_c_that_arrives_in_c_just_before_a_callback_is_not_lost():
    callback = Callback(lambda: 5, failure=-7)
    call = ctypes.CFUNCTYPE(ctypes.c_int32)(callback.address)
    press = functools.partial(ctypes.CDLL(None)["raise"], signal.SIGINT)
    # map() runs no bytecode between the signal and the callback.
    results = list(map(operator.methodcaller("__call__"), [press, call]))
    with pytest.raises(KeyboardInterrupt):
        check(0)
    assert results == [0, -7]
    assert call() == 5


def test_a_forked_worker_is_refused_and_its_signals_and_exit_leave_the_job_alone():
    def worker(comm, stream):
        with pytest.raises(sw.Error) as caught:
            comm.barrier(stream=stream)
        assert caught.value.status == sw.Status.FORKED
        assert signal.set_wakeup_fd(-1) == -1
        stream.close()
        comm.close()
        with sw.Communicator(0, 1) as own:
            own.barrier()

    def body(comm):
        arguments = (comm, comm.stream())
        child = multiprocessing.get_context("fork").Process(target=worker, args=arguments)
        child.start()
        child.join(60)
        x = np.ones(3)
        comm.all_reduce(x)
        return child.exitcode, x.tolist()

    assert run_with_comm(2, body) == [(0, [2, 2, 2])] * 2


LEAVES_EVERYTHING_OPEN = """
import atexit, os, sys, threading
atexit.register(lambda: print(x[-1], "torch" in sys.modules))
import numpy as np, shardwire as sw

class Memory:
    held = {}
    def acquire(self, buffer, size):
        return self.held.setdefault(buffer, np.empty(size, np.uint8)).ctypes.data
    def release(self, buffer, address):
        del self.held[buffer]

comm = sw.Communicator.from_env()
model = sw.Model()
model.add_tensor(model.add_unit("u"), "w", 1000)
partition = sw.Partition(comm, model, keep_bytes=0, memory=Memory())
partition.gather([0])
if os.fork() == 0:
    atexit._clear()
    sys.exit()
os.wait()
x = np.ones(1 << 20)
stream = comm.stream()
comm.all_reduce(x, stream=stream)
if sys.argv[1] == "thread":
    stream.synchronize()
    other = comm.split(0)
    threading.excepthook = lambda aborted: None
    if comm.rank == 0:
        threading.Thread(target=other.barrier, daemon=True).start()
"""


@pytest.mark.parametrize("variant", ["queued", "thread"])
def test_a_program_that_closes_nothing_finishes_its_work_and_exits_quietly(variant):
    path = {"PYTHONPATH": str(Path(sw.__file__).parents[1])}
    command = [sys.executable, "-W", "ignore", "-c", LEAVES_EVERYTHING_OPEN, variant]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    ranks = [
        subprocess.Popen(command, env=os.environ | path | environment, **pipes)
        for environment in launcher_environments(2)
    ]
    try:
        results = [(rank.communicate(timeout=120)[0], rank.returncode) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert results == [("2.0 False\n", 0)] * 2


def test_communicators_that_are_open_at_exit_close_from_the_last_to_the_first():
    code = """if True:
    import shardwire as sw
    comms = [sw.Communicator.from_env() for _ in range(8)]
    sw.Communicator.close = lambda comm: print(comms.index(comm), end="")
    """
    folder = Path(sw.__file__).parents[1]
    order = subprocess.check_output([sys.executable, "-c", code], cwd=folder, timeout=120)
    assert order == b"76543210"


def test_the_pytorch_adapter_imports_without_hjson():
    code = "import sys; sys.modules['hjson'] = None; import shardwire.torch"
    folder = Path(sw.__file__).parents[1]
    subprocess.run([sys.executable, "-c", code], cwd=folder, check=True, timeout=120)
