"""Saves that go on beside training, and the ways in which a program may end during one."""

import contextlib
import errno
import gc
import multiprocessing
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from unittest import mock

import pytest
import safetensors.torch
import torch

import shardwire as sw
import shardwire.torch as swt
import test_engine
from ranks import DEVICE, host_only, launcher_environments, run_ranks
from shardwire import _saving, checkpoint
from shardwire.torch._safetensors import write_tensors
from shardwire.torch._transfer import advising
from test_torch_checkpoint import Net, make, state, train


@contextlib.contextmanager
def full_disk(here=True):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 if here else limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def with_adafactor(seed):
    torch.manual_seed(seed)
    model = Net().to(DEVICE)
    trained = [p for p in model.parameters() if p.requires_grad]
    return swt.shard(model, torch.optim.Adafactor(trained, lr=0.1), keep_bytes=0)


@pytest.mark.parametrize("build", [lambda seed: make(seed, dtype=torch.bfloat16), with_adafactor])
def test_it_holds_the_moment_of_the_call(tmp_path, build):
    def body(rank):
        model, optimizer = build(1)
        train(model, optimizer, 2)
        extra = {"seen": torch.tensor([rank])}
        os.chdir(tmp_path)
        saving = swt.save("run", model, optimizer, extra, wait=False)
        os.chdir("/")
        extra["seen"] += 5
        for _ in torch.utils.data.DataLoader(range(2), num_workers=1):
            torch.manual_seed(rank)
            train(model, optimizer, 1)
        while not saving.done():
            time.sleep(0.01)
        saving.wait()
        assert optimizer.stats()["snapshot_bytes"] > 0

        resumed, its_optimizer = build(2)
        assert swt.load(tmp_path / "run", resumed, its_optimizer)["seen"] == rank
        for _ in range(2):
            torch.manual_seed(rank)
            train(resumed, its_optimizer, 1)
        assert (state(resumed), resumed.calls) == (state(model), model.calls)

    run_ranks(2, body)


def test_a_failure_reaches_every_rank_and_spares_the_last_checkpoint(tmp_path):
    def body(rank):
        model, optimizer = make(1)
        swt.save(tmp_path, model, optimizer, "old")
        for notice in (swt.Saving.wait, lambda _: swt.save(tmp_path, model, optimizer, "next")):
            with full_disk(rank == 1):
                saving = swt.save(tmp_path, model, optimizer, "new", wait=False)
                train(model, optimizer, 1)
                with pytest.raises(sw.Error, match=r"background save .* File too large"):
                    notice(saving)
            with pytest.raises(sw.Error, match="File too large"):
                saving.done()
            assert swt.load(tmp_path, model, optimizer) == "old"

    run_ranks(2, body)


def test_a_dropped_model_finishes_its_save_but_not_during_a_collection(tmp_path):
    def body(rank):
        model, optimizer = make(1)
        swt.save(tmp_path / "dropped", model, optimizer, 1, wait=False)
        del model, optimizer
        assert swt.read_extra(tmp_path / "dropped") == 1

        model, optimizer = make(1)
        other, its_optimizer = make(2)
        swt.save(tmp_path / "collected", model, optimizer, 2, wait=False)
        cycle = [model, optimizer]
        cycle.append(cycle)
        del model, optimizer, cycle
        if rank == 0:
            gc.collect()
        train(other, its_optimizer, 1)
        assert swt.load(tmp_path / "collected", other, its_optimizer) == 2

    run_ranks(2, body)


PROGRAM = """
import os, resource, sys
import shardwire as sw
from shardwire import checkpoint

comm = sw.Communicator.from_env()
model = sw.Model()
model.add_tensor(model.add_unit("unit"), "weight", 1000, "float32")
optimizer = sw.Optimizer(comm, model)
checkpoint.save(sys.argv[1], optimizer, checkpoint.Extras(b"old"))
{before}
checkpoint.save(sys.argv[1], optimizer, checkpoint.Extras(b"new"), wait=False)
{after}
"""


@contextlib.contextmanager
def launched(folder, before, after):
    command = [sys.executable, "-c", PROGRAM.format(before=before, after=after), folder]
    source = {"PYTHONPATH": str(Path(sw.__file__).parents[1])}
    with contextlib.ExitStack() as stack:
        ranks = []
        for environment in launcher_environments(2):
            options = {"env": os.environ | source | environment, "stderr": subprocess.PIPE}
            ranks.append(stack.enter_context(subprocess.Popen(command, text=True, **options)))
            stack.callback(ranks[-1].kill)
        yield ranks


@host_only
@pytest.mark.parametrize(
    ("before", "after", "codes", "kept"),
    [
        ("", "", [0, 0], b"new"),
        ("", "sys.exit(3)", [3, 3], b"new"),
        ("", "1 / 0", [1, 1], b"new"),
        ("", "comm.close(); os._exit(0)", [0, 0], b"new"),
        ("", "os.waitpid(os.fork() or sys.exit(), 0)", [0, 0], b"new"),
        ("", "comm.rank and os._exit(7)", [1, 7], b"old"),
        ("comm.rank and resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))", "", [1, 1], b"old"),
    ],
)
def test_a_program_that_ends_finishes_its_save_or_fails(tmp_path, before, after, codes, kept):
    with launched(tmp_path, before, after) as ranks:
        errors = [rank.communicate(timeout=120)[1] for rank in ranks]
    assert [rank.returncode for rank in ranks] == codes, errors
    assert ("the background save to" in errors[0]) == (kept == b"old"), errors
    assert checkpoint.read_data(tmp_path) == kept


@host_only
@pytest.mark.parametrize(
    "after",
    [
        "1 / 0 if comm.rank else signal.pause()",
        "with comm: 1 / 0 if comm.rank else signal.pause()",
        "1 / 0 if comm.rank else comm.barrier()",
    ],
)
def test_a_rank_that_raises_alone_gives_up_its_save(tmp_path, after):
    before = f"import signal; sw._saving._GRACE_SECONDS = {100 if 'barrier' in after else 0.2}"
    with launched(tmp_path, before, after) as ranks:
        error = ranks[1].communicate(timeout=60)[1]
        assert "was dropped, because rank 1 is ending after ZeroDivisionError" in error
        if "barrier" in after:
            assert "the end of the program" in ranks[0].communicate(timeout=60)[1]
    assert (ranks[1].returncode, checkpoint.read_data(tmp_path)) == (1, b"old")


def test_errors_name_a_save_that_is_under_way(tmp_path):
    def body(rank):
        model, optimizer = make(1)
        saving = swt.save(tmp_path, model, optimizer, wait=False)
        for read in (swt.read_extra, lambda path: checkpoint.export(path, path / f"out{rank}")):
            with pytest.raises(sw.Error, match="save to it is under way"):
                read(tmp_path)
        with pytest.raises(sw.Error, match="differs" if rank else r"the same done\(\) and wait"):
            train(model, optimizer, 1) if rank else saving.done()

    run_ranks(2, body)


def test_a_save_after_another_ranks_failure_gets_no_advice():
    for status, text, advised in [
        (sw.Status.PEER, "rank 1 failed: Input/output error", False),
        (sw.Status.PEER, "rank 1 left the job", True),
        (sw.Status.TIMEOUT, "rank 1 has not come", True),
    ]:
        with pytest.raises(sw.Error) as caught, advising("Take part"):
            raise sw.Error(text, status)
        assert ("Take part" in str(caught.value)) == advised


@host_only
@pytest.mark.parametrize("fails", [False, True])
def test_a_child_of_multiprocessing_finishes_its_save_too(tmp_path, fails):
    def body(environment):
        os.environ.update(environment)
        sys.argv[1:] = [str(tmp_path)]
        before = "resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99))" * fails
        exec(PROGRAM.format(before=before, after=""), vars(sys.modules[__name__]))

    child = multiprocessing.get_context("fork").Process(target=body, args=launcher_environments(1))
    child.start()
    child.join(120)
    child.kill()
    assert (child.exitcode, checkpoint.read_data(tmp_path)) == (
        (1, b"old") if fails else (0, b"new")
    )


def test_the_engines_latest_names_only_a_whole_checkpoint(tmp_path):
    def body(rank):
        engine = test_engine.start(3)
        engine.save_checkpoint(tmp_path, "first")
        with full_disk(rank == 1):
            engine.save_checkpoint(tmp_path, "failed", wait=False)
            with pytest.raises(sw.Error, match="File too large"):
                engine.load_checkpoint(tmp_path)
        engine.save_checkpoint(tmp_path, "second", wait=False)
        assert (tmp_path / "latest").read_text() == "first"
        while (tmp_path / "latest").read_text() != "second":
            test_engine.train(engine, 0, 1)
        engine.save_checkpoint(tmp_path, "third", wait=False)
        assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "third")

    run_ranks(2, body)


def test_a_failed_save_leaves_the_engines_steps_alone(tmp_path):
    def body(rank):
        engine, steady = (test_engine.start(3, gradient_accumulation_steps=2) for _ in range(2))
        with full_disk(rank == 1):
            engine.save_checkpoint(tmp_path, "failed", wait=False)
            while _saving._under_way:
                test_engine.train(engine, engine.micro_steps, 1)
        test_engine.train(engine, engine.micro_steps, 4)
        test_engine.train(steady, 0, engine.micro_steps)
        weights = [swt.full_state_dict(each.module, rank0_only=False) for each in (engine, steady)]
        torch.testing.assert_close(*weights, rtol=0, atol=0)
        with pytest.raises(sw.Error, match=r"File too large.* this one was not made"):
            engine.save_checkpoint(tmp_path / "elsewhere")
        assert not (tmp_path / "elsewhere").exists()
        engine.save_checkpoint(tmp_path / "again")

    run_ranks(2, body)


def test_another_engine_waits_for_a_save_and_so_does_destroy(tmp_path):
    def body(_rank):
        engine, other = test_engine.start(3), test_engine.start(2)
        engine.save_checkpoint(tmp_path, "first")
        engine.save_checkpoint(tmp_path, "second", wait=False)
        assert other.load_checkpoint(tmp_path)[0] == str(tmp_path / "second")
        engine.save_checkpoint(tmp_path, "third", wait=False)
        other.save_checkpoint(tmp_path, "fourth")
        assert engine.load_checkpoint(tmp_path)[0] == str(tmp_path / "fourth")
        engine.save_checkpoint(tmp_path, "fifth", wait=False)
        engine.destroy()
        assert (tmp_path / "latest").read_text() == "fifth"

    run_ranks(2, body)


def test_whole_weights_that_fail_at_their_close_leave_the_old_files(tmp_path):
    opened = Path.open

    @contextlib.contextmanager
    def uploading(path, mode="r", *arguments, **options):
        with opened(path, mode, *arguments, **options) as file:
            yield file
        if "w" in mode:
            raise OSError(errno.EIO, "the upload failed")

    def body(_rank):
        engine = test_engine.start(3)
        saves = [
            lambda: swt.save_pretrained(engine.module, tmp_path),
            lambda: engine.save_16bit_model(tmp_path, "other.safetensors"),
            lambda: engine.save_16bit_model(tmp_path, "model.bin"),
        ]
        for save in saves:
            save()
        old = {path: path.read_bytes() for path in tmp_path.iterdir()}
        test_engine.train(engine, 0, 1)
        for save in saves:
            with mock.patch.object(Path, "open", uploading), pytest.raises(OSError, match="upload"):
                save()
        assert {path: path.read_bytes() for path in tmp_path.iterdir()} == old

    run_ranks(1, body)


def test_safetensors_reads_what_is_written(tmp_path):
    base = torch.arange(12.0).view(3, 4)
    tensors = {"tied": base, "again": base, "view": base.T[1:], "none": base[:0], "名": base[1, 2]}
    for dtype in (torch.bool, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.complex64):
        tensors[str(dtype)] = base[:, 1].to(dtype)
    write_tensors(tensors, tmp_path / "file")
    loaded = safetensors.torch.load_file(tmp_path / "file")
    torch.testing.assert_close(loaded, tensors, rtol=0, atol=0)
