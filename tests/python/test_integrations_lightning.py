"""ShardwireStrategy against Lightning's own DDP strategy, on the same ranks."""

import copy
import importlib
import os
import re
import sys
import weakref
from functools import partial
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks, plugins
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.nn.functional import all_gather

import shardwire as sw
import shardwire.torch as swt
from lightnings import (
    Manual,
    Module,
    Normed,
    fitted,
    large,
    loader,
    run_in,
    sharding_stages,
    trainer,
    uneven,
)
from ranks import DEVICE, host_only
from shardwire.integrations.lightning import ShardwireStrategy
from unsharded import RELEASING, WIDTH, Net, assert_same_weights, ranks, sgd


@pytest.fixture
def run(tmp_path):
    return partial(run_in, tmp_path)


@pytest.mark.parametrize("world_size", [large(1), 2, large(3)])
def test_it_ends_with_the_weights_and_metrics_of_ddp(run, world_size):
    def body():
        for algorithm, limit, rule in (("norm", 0.5, "sgd"), ("value", 0.02, "adamw")):
            settings = {
                "max_epochs": 2 if algorithm == "norm" else 1,
                "accumulate_grad_batches": 2,
                "gradient_clip_val": limit,
                "gradient_clip_algorithm": algorithm,
                "validation": loader(2),
            }
            reference = fitted(None, Module(rule), **settings)
            for stage in (1, 2, 3) if algorithm == "norm" else (3,):
                model = fitted(stage, Module(rule, seed=ranks()[0]), **settings)
                assert_same_weights(model, reference)
                expected = reference.trainer.callback_metrics
                torch.testing.assert_close(model.trainer.callback_metrics, expected)

    run(world_size, body)


def test_evaluation_has_the_running_statistics_and_averages_of_ddp(run):
    def train(stage):
        model = fitted(stage, Normed(), validation=loader(2))
        return float(model.trainer.callback_metrics["loss"])

    found, expected = run(2, lambda: train(3), "shardwire"), run(2, lambda: train(None))
    assert found == pytest.approx(expected, rel=1e-4)


@host_only
def test_sync_batchnorm_converts_a_model_that_was_validated_first(run):
    def forward(self, x):
        """PyTorch's own runs only on GPUs."""
        rows = torch.cat(all_gather(x))
        normed = nn.functional.batch_norm(rows, None, None, self.weight, self.bias, True)
        return normed.chunk(2)[ranks()[0]]

    def body():
        nn.SyncBatchNorm.forward = forward
        nn.parallel.DistributedDataParallel._passing_sync_batchnorm_handle = lambda *_: None
        model = Normed()
        trainer(3).validate(model, loader(1), verbose=False)
        fitted(3, model, sync_batchnorm=True)
        assert_same_weights(model, fitted(None, Normed(), sync_batchnorm=True))

    run(2, body)


def test_accumulation_keeps_no_whole_gradients(run):
    def body():
        for stage in (2, 3):
            one, five = (fitted(stage, accumulate_grad_batches=count) for count in (1, 5))
            one, five = (model.trainer.optimizers[0].stats() for model in (one, five))
            assert five["spill_bytes"] == 0
            for key in ("buckets", "gradient_bytes_sent", "device_bytes"):
                assert five[key] == one[key], key

    run(2, body)


def mixed16():
    """Lightning would choose bf16 for the CPU. The first steps overflow."""
    scaler = torch.amp.GradScaler(DEVICE, init_scale=2.0**23)
    return {"plugins": [plugins.MixedPrecision("16-mixed", DEVICE, scaler)]}


@sharding_stages
def test_each_precision_trains_as_under_ddp(run, stage):
    common = {"gradient_clip_val": 0.5, "max_epochs": 2}

    def body():
        for settings in (lambda: {"precision": "bf16-mixed"}, mixed16):
            reference, model = (fitted(each, **settings(), **common) for each in (None, stage))
            assert_same_weights(model, reference, 1e-3)
            scaler = model.trainer.precision_plugin.state_dict()
            assert scaler == reference.trainer.precision_plugin.state_dict()
        assert 2.0**14 < scaler["scale"] < 2.0**23
        saver = callbacks.ModelCheckpoint("skipped")
        fitted(stage, **mixed16(), limit_train_batches=1, callbacks=[saver])
        assert os.listdir("skipped") == ["epoch=0-step=1.ckpt"]
        # Master weights keep these two within one rounding of float32, which DDP does not.
        exact = fitted(**common).state_dict()
        for precision, dtype in (("bf16-true", torch.bfloat16), ("16-true", torch.float16)):
            model = fitted(stage, None, {"loss_scale": 256}, precision=precision, **common)
            assert model.dtype == dtype
            rounded = {name: value.to(dtype) for name, value in exact.items()}
            assert_same_weights(model, rounded, torch.finfo(dtype).eps)
        dynamic = {"loss_scale": 2.0**21, "loss_scale_window": 100}
        (optimizer,) = fitted(
            stage, None, dynamic, precision="16-true", **common
        ).trainer.optimizers
        assert 1 < optimizer.loss_scale < 2.0**21 and not optimizer.step_skipped

    run(2, body)


@sharding_stages
def test_manual_optimization_with_two_optimizers_trains_and_resumes(run, stage):
    def body():
        whole = fitted(stage, Manual(), max_epochs=2)
        assert_same_weights(whole, fitted(None, Manual(), max_epochs=2))
        fitted(stage, Manual()).trainer.save_checkpoint("half")
        resumed = fitted(stage, Manual(), ckpt_path="half", max_epochs=2)
        assert_same_weights(resumed, swt.full_state_dict(whole), 0)

    run(2, body)


@sharding_stages
def test_every_entry_point_works_before_and_after_fit_on_uneven_batches(run, stage):
    def everything(stage):
        model, first = Module(), trainer(stage)

        def evaluate(runner):
            return [
                runner.validate(model, [uneven(), uneven()], verbose=False),
                runner.test(model, uneven(), verbose=False),
                runner.predict(model, uneven()),
            ]

        results = evaluate(first)
        first.save_checkpoint(f"untrained-{stage}")
        first.fit(model, loader(), uneven() if stage else None)
        results += evaluate(first)
        first.fit_loop.max_epochs = 2
        first.fit(model, loader())
        memory = stage and weakref.ref(first.optimizers[0]._state.library._resource)
        model.net.first.requires_grad_(False)
        torch.manual_seed(ranks()[0])
        model.net.last = nn.Linear(WIDTH, WIDTH)
        second = trainer(stage and 5 - stage)
        second.fit(model, loader())
        if stage:
            assert memory() is None, "the first trainer keeps its shards"
            with pytest.raises(RuntimeError, match="sharded again"):
                first.optimizers[0].step()
        return model, results + evaluate(second)

    def body():
        reference, expected = everything(None)
        model, results = everything(stage)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
        assert_same_weights(model, reference)

    run(3, body, "shardwire")  # Under Gloo, Lightning would not evaluate in inference mode.


def test_models_that_are_built_late_on_the_meta_device_or_sharded_beforehand(run):
    class Late(Module):
        def __init__(self, device=None):
            super().__init__()
            self.net, self.place = None, device

        def configure_model(self):
            if self.net is None:
                assert torch.empty(0).device.type == "cpu"
                torch.manual_seed(0)
                with torch.device(self.place or "cpu"):
                    self.net = Net()

    def body():
        reference = fitted()
        assert_same_weights(fitted(3, Late()), reference)
        save_file(Module().state_dict(), file := f"{ranks()[0]}.safetensors")
        model = fitted(3, Late("meta"), {"weights": file})
        assert_same_weights(model, reference)
        model.trainer.save_checkpoint("first")
        resumed = fitted(3, Late("meta"), ckpt_path="first", max_epochs=2)
        assert_same_weights(resumed, fitted(max_epochs=2))
        again = fitted(3, model, {"weights": file})  # It goes on from the trained weights.
        assert_same_weights(again, fitted(None, copy.deepcopy(reference)))

        model = Module()
        (optimizer,), schedulers = model.configure_optimizers()
        swt.shard(model, optimizer, device=DEVICE, **RELEASING)
        model.configure_optimizers = lambda: ([optimizer], schedulers)
        assert_same_weights(fitted(2, model), reference)
        trainer(3, precision="bf16-true").test(model, loader(), verbose=False)
        assert model.dtype == model.net.last.weight.dtype == torch.bfloat16

        model = Module()
        swt.shard(model.net, device=DEVICE, **RELEASING)
        assert_same_weights(fitted(3, model), reference)

    run(2, body)


@pytest.mark.large
def test_the_learning_rate_finder_restores_the_model(run):
    def train(stage):
        model, runner = Module(), trainer(stage)
        model.lr = 0.1
        finder = L.pytorch.tuner.Tuner(runner).lr_find(
            model, loader(), num_training=15, update_attr=False
        )
        runner.fit(model, loader())
        return model, finder.results

    def body():
        (reference, expected), (model, results) = train(None), train(3)
        torch.testing.assert_close(results, expected, rtol=1e-4, atol=1e-5)
        assert_same_weights(model, reference)

    run(2, body)


def test_what_it_cannot_do_is_refused_by_name(run):
    class Thawing(callbacks.BaseFinetuning):
        def freeze_before_training(self, module):
            self.freeze(module.net.first)

    class Editing(Module):
        def on_save_checkpoint(self, checkpoint):
            if self.global_rank == 0:
                checkpoint["state_dict"]["average"] = torch.zeros(1)

    def body():
        for keyword in ("dtype", "device", "start_method", "stag"):
            with pytest.raises(TypeError, match=keyword):
                ShardwireStrategy(**{keyword: None})
        inner = Module()
        _, optimizer = swt.shard(inner.net, sgd(inner.net), device=DEVICE)
        inner.configure_optimizers = lambda: optimizer
        for message, settings in {
            "64-true": {"precision": "64-true"},
            "StochasticWeightAveraging": {"callbacks": [callbacks.StochasticWeightAveraging(0.1)]},
            "Thawing": {"callbacks": [Thawing()]},
            "AsyncCheckpointIO": {"plugins": [plugins.AsyncCheckpointIO()]},
            "is a URL": {"callbacks": [callbacks.ModelCheckpoint("memory://run")]},
            "whole LightningModule": {"model": inner},
        }.items():
            with pytest.raises(NotImplementedError, match=message):
                fitted(3, **settings)
        with pytest.raises((NotImplementedError, sw.Error), match="on_save_checkpoint"):
            fitted(3, Editing()).trainer.save_checkpoint("edited")
        fitted().trainer.save_checkpoint("ddp.ckpt")
        with pytest.raises(ValueError, match="load_from_checkpoint"):
            fitted(3, ckpt_path="ddp.ckpt")

    run(2, body)


def test_a_release_that_lacks_a_hook_is_refused(monkeypatch):
    monkeypatch.delattr(
        L.pytorch.loops.evaluation_loop._EvaluationLoop, "_store_dataloader_outputs"
    )
    monkeypatch.delitem(sys.modules, "shardwire.integrations.lightning")
    with pytest.raises(ImportError, match="lacks _store_dataloader_outputs"):
        importlib.import_module("shardwire.integrations.lightning")


@host_only
def test_the_recipe_in_the_docs_runs(run, tmp_path):
    page = (Path(__file__).parents[2] / "docs/how-to/frameworks.md").read_text()
    section = page.partition("\n## Lightning\n")[2].partition("\n## ")[0]
    (code,) = re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)

    def body():
        names = {"model": Module(), "train_loader": loader(8), "validation_loader": loader(2)}
        exec(code, names)
        plain = Module(seed=1)
        plain.load_state_dict(load_file("model.safetensors"))
        assert_same_weights(names["model"], plain, 0)

    run(2, body)
