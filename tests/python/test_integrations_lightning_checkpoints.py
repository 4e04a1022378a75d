"""Saving and resuming under ShardwireStrategy."""

import datetime
import os
import signal
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.trainer.connectors import signal_connector
from safetensors.torch import load_file

import shardwire as sw
import shardwire.torch as swt
from lightnings import (
    Module,
    fitted,
    large,
    loader,
    run_in,
    uneven,
)
from unsharded import assert_same_weights, ranks


@pytest.fixture
def run(tmp_path):
    return partial(run_in, tmp_path)


@pytest.mark.parametrize("precision", ["32-true", large("bf16-true"), large("16-true")])
def test_it_resumes_exactly_and_on_other_ranks_and_stages(run, precision):
    settings = {"accumulate_grad_batches": 2, "gradient_clip_val": 0.5}

    def train(stage, epochs, name, **more):
        # A resumed run is due a save by steps at its first micro-batch.
        every = 3 if "ckpt_path" in more else None
        saver = callbacks.ModelCheckpoint(name, save_last=True, every_n_train_steps=every)
        more |= {"callbacks": [saver], "max_epochs": epochs, "precision": precision}
        return fitted(stage, Module("adamw", seed=int("ckpt_path" in more)), **settings, **more)

    def first():
        for stage in (2, 3):
            whole = train(stage, 2, "whole")
            train(stage, 1, f"{stage}")
            resumed = train(stage, 2, f"{stage}-on", ckpt_path=f"{stage}/last.ckpt")
            assert resumed.trainer.global_step == whole.trainer.global_step == 6
            assert_same_weights(resumed, swt.full_state_dict(whole), 0)
        train(None, 1, "ddp")

    def second():
        reference = train(None, 2, "ddp-on", ckpt_path="ddp/last.ckpt")
        assert_same_weights(train(3, 2, "on", ckpt_path="2/last.ckpt"), reference)

    run(2, first)
    if precision == "32-true":
        run(3, second)


def test_it_saves_in_the_background_and_always_keeps_a_whole_checkpoint(run):
    whole = []

    class Saver(callbacks.ModelCheckpoint):
        def on_train_batch_end(self, *arguments):
            super().on_train_batch_end(*arguments)
            whole.append([path.parent.name for path in Path("on").glob("*/manifest.json")])

    def body():
        saver = Saver("on", "{step}", every_n_train_steps=1)
        model = fitted(3, options={"background_saves": True}, callbacks=[saver], max_epochs=1)
        model.trainer.strategy.barrier()
        if ranks()[0] == 0:
            assert whole == [[], *([f"step={step}.ckpt"] for step in range(1, len(whole)))]
        assert os.listdir("on") == [f"step={len(whole)}.ckpt"]
        resumed = fitted(2, Module(seed=1), ckpt_path=saver.best_model_path, max_steps=len(whole))
        assert_same_weights(resumed, swt.full_state_dict(model), 0)

    run(2, body)


def test_it_forgets_a_failed_save_and_resumes_from_the_checkpoint_before(run):
    class Saver(callbacks.ModelCheckpoint):
        def _save_checkpoint(self, trainer, path):
            super()._save_checkpoint(trainer, path)
            if path.endswith("last.ckpt") and trainer.is_global_zero and not trainer.ckpt_path:
                Path(path, "manifest.json").mkdir()  # The commit can't rename over a folder.

    def train(saver, **more):
        return fitted(3, options={"background_saves": True}, callbacks=[saver], **more)

    def body():
        settings = {"filename": "{step}", "every_n_train_steps": 2, "save_last": True}
        with pytest.raises(sw.Error, match="background save"):
            train(saver := Saver("on", **settings))
        assert (Path(saver.best_model_path).name, saver.last_model_path) == ("step=2.ckpt", "")
        if ranks()[0] == 0:
            Path("on/last.ckpt/manifest.json").rmdir()
        dist.barrier()
        resumed = train(Saver("on", **settings), ckpt_path="last", max_steps=4)
        assert resumed.trainer.global_step == 4
        dist.barrier()
        assert sorted(os.listdir("on")) == ["last.ckpt", "step=4.ckpt"]

    run(2, body)


def test_model_checkpoint_keeps_what_it_does_under_ddp(run):
    def train(stage):
        # "own" differs between ranks, and so do the names that they make of it.
        best = callbacks.ModelCheckpoint(
            f"{stage}/best", "{epoch}-{own:.2f}", "loss", save_top_k=2, mode="max", save_last=True
        )
        light = callbacks.ModelCheckpoint(
            f"{stage}/light", save_weights_only=True, save_last="link"
        )
        model = fitted(stage, callbacks=[best, light], max_epochs=3, validation=loader(2))
        if stage is None:  # DDP would look for this rank's own name.
            best.best_model_path = model.trainer.strategy.broadcast(best.best_model_path)
        dist.barrier()
        files = sorted(str(path.relative_to(str(stage))) for path in Path(str(stage)).glob("*/*"))
        results = [
            model.trainer.test(model, loader(), ckpt_path=path, verbose=False)
            for path in ("best", f"{stage}/light/last.ckpt")
        ]
        return model, files, results

    def body():
        reference, files, expected = train(None)
        assert expected[0] != expected[1] and len(files) == 5
        model, ours, results = train(3)
        assert ours == files
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
        with pytest.raises(KeyError, match="only the model"):
            fitted(3, ckpt_path="3/light/last.ckpt", max_epochs=4)
        sw.export("3/light/last.ckpt", file := f"{ranks()[0]}.safetensors")
        plain = Module(seed=1)
        plain.load_state_dict(load_file(file))
        assert_same_weights(model, plain, 0)
        assert_same_weights(model, reference)

    run(2, body)


def test_saves_between_two_steps_wait_or_are_refused_at_the_start(run):
    class Stop(L.Callback):
        def on_train_batch_end(self, trainer, _module, _outputs, _batch, index):
            trainer.should_stop = index == 2

    class Early(L.Callback):
        def on_before_optimizer_step(self, trainer, _module, _optimizer):
            trainer.save_checkpoint("early")

    def body():
        with pytest.raises(sw.Error, match="would lose the gradients"):
            fitted(3, callbacks=[Early()], limit_train_batches=1)
        common = {"accumulate_grad_batches": 2, "validation": uneven()}
        always = datetime.timedelta(microseconds=1)
        timed = callbacks.ModelCheckpoint(
            "timed", "{step}", save_top_k=-1, train_time_interval=always
        )
        # The validation itself leaves the gradients alone.
        model = fitted(3, callbacks=[timed], val_check_interval=3, **common)
        assert_same_weights(model, fitted(accumulate_grad_batches=2))
        assert sorted(os.listdir("timed")) == [f"step={step}.ckpt" for step in (1, 2, 3)]
        fitted(3, callbacks=[Stop(), callbacks.ModelCheckpoint("stopped")], **common)
        assert os.listdir("stopped") == ["epoch=0-step=1.ckpt"]
        fitted(3, callbacks=[callbacks.ModelCheckpoint("even")], val_check_interval=2, **common)
        with pytest.raises(NotImplementedError, match="multiple of accumulate_grad_batches=2"):
            fitted(3, callbacks=[callbacks.ModelCheckpoint("odd")], val_check_interval=3, **common)

    run(2, body)


def test_slurm_requeues_after_the_step_that_its_signal_comes_in(run):
    class Signalled(Module):
        def training_step(self, x, index):
            loss = self.loss(x)
            if index == 1 + self.global_rank:
                signal.raise_signal(signal.SIGUSR1)
            return loss

    def body():
        rank, commands = ranks()[0], []
        job = {"JOB_ID": 7, "NTASKS": 2, "NTASKS_PER_NODE": 2, "NODEID": 0}
        job |= {"PROCID": rank, "LOCALID": rank}
        os.environ.update({f"SLURM_{key}": str(value) for key, value in job.items()})
        signal_connector.call = commands.append
        settings = {"accumulate_grad_batches": 2, "plugins": [SLURMEnvironment()]}
        fitted(3, Signalled(), **settings)
        assert commands == ([] if rank else [["scontrol", "requeue", "7"]])
        resumed = fitted(3, Module(seed=1), max_steps=2, **settings)  # It finds the checkpoint.
        for key in job:
            del os.environ[f"SLURM_{key}"]
        assert_same_weights(resumed, fitted(accumulate_grad_batches=2, max_steps=2))

    run(2, body)


def test_persistent_metrics_are_saved_and_a_save_on_rank_0_alone_times_out(run):
    def body():
        model, other = Module(), Module()
        for each in (model, other):
            each.mean.persistent(True)
        fitted(3, model, {"timeout": 2}).mean.update(7.0)
        model.trainer.save_checkpoint("saved")
        fitted(3, other, ckpt_path="saved")
        assert other.mean.mean_value == 7 and other.mean.weight == 1
        if ranks()[0] == 0:
            with pytest.raises(sw.Error, match="Every rank must take part in a save"):
                model.trainer.save_checkpoint("alone")
        dist.barrier()

    run(2, body)
