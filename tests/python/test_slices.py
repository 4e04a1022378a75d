"""ZeRO beside tensor parallelism, driven from NumPy, and what reads only whole models."""

from pathlib import Path

import numpy as np
import pytest

import shardwire as sw
from ranks import host_only, run_with_comm
from shardwire import checkpoint
from shardwire._weight_files import find_weight_files
from shardwire.cli import main

pytestmark = host_only

FIXTURE = Path(__file__).parents[1] / "checkpoint/fixtures/slices"


def make_optimizer(job):
    model = sw.Model()
    unit = model.add_unit("layer")
    model.add_tensor(unit, "cut", 5)
    model.mark_replicated(model.add_tensor(unit, "shared", 3))
    config = sw.OptimizerConfig(algorithm="sgd", clip_norm=1)
    index = job.rank % 2
    optimizer = sw.Optimizer(job.split(index), model, config, all_slices=job, slice=index)
    optimizer.set_group(0, sw.GroupSettings(lr=1))
    return optimizer


def test_slices_clip_by_the_norm_of_the_uncut_model_and_resume(tmp_path):
    gradients = np.random.default_rng(0).normal(size=(2, 13)).astype(np.float32)
    mean = gradients.mean(0)
    norm = np.linalg.norm(mean)

    def body(job):
        pieces = [slice(job.rank % 2 * 5, job.rank % 2 * 5 + 5), slice(10, 13)]
        with make_optimizer(job) as optimizer:
            optimizer.begin_pass("backward")
            for tensor, piece in enumerate(pieces):
                optimizer.add_gradient(tensor, gradients[job.rank // 2, piece])
            optimizer.end_pass()
            assert optimizer.step().grad_norm == pytest.approx(norm)
            checkpoint.save(tmp_path, optimizer)
        with make_optimizer(job) as resumed:
            checkpoint.load(tmp_path, resumed)
            for tensor, piece in enumerate(pieces):
                resumed.partition.read(tensor, weights := np.empty_like(mean[piece]))
                np.testing.assert_allclose(weights, -mean[piece] / norm, rtol=1e-5)

    run_with_comm(4, body)


def test_arguments_that_one_slice_refuses_end_the_update_of_the_other():
    def body(job):
        with pytest.raises(sw.ArgumentError, match="all_slices must be a Communicator"):
            sw.Optimizer(job, sw.Model(), all_slices=2)
        with make_optimizer(job) as optimizer:
            if job.rank == 1:
                with pytest.raises(sw.ArgumentError, match="sideways"):
                    optimizer.begin_update(1, scope="sideways")
            with pytest.raises(sw.Error, match=r"refused"):
                optimizer.step()

    run_with_comm(2, body)


@pytest.mark.parametrize("path", [FIXTURE, FIXTURE / "shardwire-slice-1-of-2"], ids=["all", "one"])
def test_readers_of_whole_models_say_what_loads_slices(path, tmp_path, capsys):
    advice = "can't join them; load the slices into optimizers that have all_slices"
    for command in (["export", str(path), str(tmp_path / "out")], ["plan", "--model", str(path)]):
        assert main(command) != 0
        assert advice in capsys.readouterr().err
    with pytest.raises(sw.Error, match=advice):
        checkpoint.read_data(path)
    with pytest.raises(ValueError, match=advice):
        find_weight_files(path, several_unindexed=False)
