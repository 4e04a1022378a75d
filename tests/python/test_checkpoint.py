import json
import os
import pathlib
import subprocess
import sys

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

import shardwire as sw
from ranks import host_only, run_with_comm
from shardwire import checkpoint

NAME = 'a "quoted"/../名前\\'
WEIGHTS = np.arange(300_001, dtype=np.float32) / 7


def make_optimizer(comm):
    model = sw.Model()
    tensor = model.add_tensor(model.add_unit("unit"), NAME, WEIGHTS.shape, "float32", group=0)
    model.add_alias(tensor, "tied")
    return sw.Optimizer(comm, model)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("checkpoint")

    def body(comm):
        optimizer = make_optimizer(comm)
        optimizer.partition.write(0, WEIGHTS)
        with checkpoint.Extras(b"\0rank %d" % comm.rank) as extras:
            extras.add_buffer("count", np.array([comm.rank], np.int64))
            checkpoint.save(folder, optimizer, extras)

    run_with_comm(3, body)
    return folder


def test_the_specification_and_the_safetensors_package_suffice_to_read_it(saved):
    manifest = json.loads((saved / "manifest.json").read_text(encoding="utf-8"))
    (tensor,) = manifest["tensors"]
    assert (manifest["version"], tensor["name"], tensor["aliases"]) == (2, NAME, ["tied"])
    files = [load_file(saved / file["name"]) for file in manifest["files"]]
    pieces = [files[piece["rank"]][f"weights/{NAME}"] for piece in tensor["ranges"]]
    assert np.array_equal(np.concatenate(pieces), WEIGHTS)
    assert files[2]["extra"].tobytes() == b"\0rank 2"


def test_extras_come_back_to_their_rank(saved):
    def body(comm):
        count = np.array([-1], np.int64)
        with checkpoint.Extras() as extras:
            with pytest.raises(sw.ArgumentError, match="8 bytes, but its shape needs 3"):
                extras.add_buffer("count", count, dtype="bool", shape=[3])
            extras.add_buffer("count", count)
            checkpoint.load(saved, make_optimizer(comm), extras)
            return extras.data, count.item()

    assert run_with_comm(2, body) == [(b"\0rank 0", 0), (b"\0rank 1", 1)]
    assert checkpoint.read_data(saved, 2) == b"\0rank 2"


def test_an_exception_in_the_progress_function_ends_an_export(saved, tmp_path):
    def interrupt(done, total):
        if done > total / 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        sw.export(saved, tmp_path / "out.safetensors", progress=interrupt)
    assert not list(tmp_path.iterdir())


def run_export(*arguments):
    command = [sys.executable, "-m", "shardwire", "export", *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(pathlib.Path(sw.__file__).parents[1])}
    return subprocess.run(command, capture_output=True, text=True, env=environment, timeout=120)


def test_the_export_command_converts_and_shows_progress(saved, tmp_path):
    out = tmp_path / "new" / "model.safetensors"
    result = run_export(saved, out, "--dtype", "fp16")
    assert result.returncode == 0, result.stderr
    assert "100%" in result.stderr
    exported = load_file(out)
    assert exported.keys() == {NAME, "tied", "count"}
    assert np.array_equal(exported["tied"], WEIGHTS.astype(np.float16))
    assert exported["count"].dtype == np.int64
    with safe_open(out, "numpy") as file:
        assert file.metadata() == {"format": "pt"}


def test_the_export_command_names_a_missing_checkpoint(tmp_path):
    result = run_export(tmp_path / "absent", tmp_path / "out.safetensors")
    assert result.returncode != 0
    assert "there is no checkpoint at" in result.stderr
    assert "Traceback" not in result.stderr


@host_only
def test_padding_and_what_memory_held_reach_no_export(tmp_path):
    def body(comm):
        model = sw.Model()
        unit = model.add_unit("unit")
        tensors = [model.add_tensor(unit, f"w{count}", count) for count in (7, 10)]
        comm.empty(1 << 14, "float32")[:] = np.nan
        optimizer = sw.Optimizer(comm, model, sw.OptimizerConfig(algorithm="sgd", clip_norm=1))
        optimizer.set_group(0, sw.GroupSettings(lr=17**0.5))
        optimizer.begin_pass("backward")
        for tensor, count in zip(tensors, (7, 10), strict=True):
            optimizer.add_gradient(tensor, np.full(count, 5, np.float32))
        optimizer.end_pass()
        assert not optimizer.step().skipped
        checkpoint.save(tmp_path / "saved", optimizer)

    run_with_comm(3, body)
    sw.export(tmp_path / "saved", tmp_path / "whole.safetensors")
    whole = {name: w.tolist() for name, w in load_file(tmp_path / "whole.safetensors").items()}
    assert whole == {"w7": pytest.approx([-1] * 7), "w10": pytest.approx([-1] * 10)}
