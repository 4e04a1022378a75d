"""ShardwireStrategy against Lightning's own DDP strategy, on the same ranks."""

import copy
import datetime
import gc
import importlib
import logging
import os
import re
import signal
import sys
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.nn.functional import all_gather
from torch.utils.data import DataLoader

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from unsharded import RELEASING, WIDTH, Net, adamw, assert_same_weights, batch, ranks, sgd

L = pytest.importorskip("lightning")

from lightning.pytorch import callbacks, plugins  # noqa: E402
from lightning.pytorch.plugins.environments import SLURMEnvironment  # noqa: E402
from lightning.pytorch.strategies import DDPStrategy  # noqa: E402
from lightning.pytorch.trainer.connectors import signal_connector  # noqa: E402
from torchmetrics import MeanMetric  # noqa: E402

from shardwire.integrations.lightning import ShardwireStrategy  # noqa: E402


def large(value):
    return pytest.param(value, marks=pytest.mark.large)


sharding_stages = pytest.mark.parametrize("stage", [large(2), 3])


class Module(L.LightningModule):
    def __init__(self, rule="sgd", seed=0):
        super().__init__()
        self.save_hyperparameters()
        torch.manual_seed(seed)
        self.net = Net()
        self.register_buffer("shift", torch.full((WIDTH,), 0.1, device="cpu"))
        self.mean = MeanMetric().cpu() if self.shift.device == self.net.last.bias.device else None

    def forward(self, x):
        return self.net(x) + self.shift

    def loss(self, x):
        return self(x).float().square().mean()

    def training_step(self, x, _index):
        return self.loss(x)

    def validation_step(self, x, _index, dataloader_idx=0):
        self.log("loss", loss := self.loss(x), sync_dist=True, reduce_fx="sum")
        self.log("own", loss, batch_size=len(x))
        if self.mean is not None and dataloader_idx == 0:  # It calls torch.distributed itself.
            self.mean(loss)
            self.log("mean", self.mean)

    test_step = validation_step

    def on_predict_epoch_end(self):
        dist.barrier()

    def configure_optimizers(self):
        optimizer = {"sgd": sgd, "adamw": adamw}[self.hparams.rule](self)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Manual(Module):
    """Two optimizers take turns, as in a GAN."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, x, _index):
        for optimizer in self.optimizers():
            with optimizer.toggle_model():
                self.manual_backward(self.loss(x))
                self.clip_gradients(optimizer, 0.3, "norm")
                optimizer.step()
                optimizer.zero_grad()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        ends = [*self.net.first.parameters(), *self.net.last.parameters()]
        optimizers = [sgd(self.net.blocks), torch.optim.RMSprop(ends, lr=0.01, eps=1e-3)]
        return optimizers, [torch.optim.lr_scheduler.StepLR(optimizers[0], 2)]


class Normed(Module):
    def __init__(self):
        super().__init__()
        self.net.blocks[0].norm = nn.BatchNorm1d(WIDTH)

    def validation_step(self, x, _index):
        self.log("loss", self.loss(x), sync_dist=True)


def loader(count=5, seed=0):
    """This rank's own batches."""
    return DataLoader([batch(seed, ranks()[0], i).cpu() for i in range(count)], batch_size=None)


def uneven():
    return loader(1 + ranks()[0], seed=1)


def trainer(stage=None, options=None, **settings):
    """With no stage, it is the reference."""
    if stage is None:
        strategy = DDPStrategy(find_unused_parameters=True)
    else:
        strategy = ShardwireStrategy(stage=stage, **RELEASING, **(options or {}))
    defaults = {
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": any(
            isinstance(each, callbacks.ModelCheckpoint) for each in settings.get("callbacks", ())
        ),
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "use_distributed_sampler": False,
    }
    if DEVICE == "cuda":  # Ranks may share a GPU, which `devices` can't say.
        count = torch.cuda.device_count()
        strategy.parallel_devices = [torch.device("cuda", r % count) for r in range(ranks()[1])]
    else:
        defaults["devices"] = ranks()[1]
    return L.Trainer(accelerator=DEVICE, strategy=strategy, **(defaults | settings))


def fitted(stage=None, model=None, options=None, ckpt_path=None, validation=None, **settings):
    model = Module() if model is None else model
    trainer(stage, options, **settings).fit(model, loader(), validation, ckpt_path=ckpt_path)
    return model


@pytest.fixture
def run(tmp_path):
    """Runs body() on each rank, in a folder of their own."""

    def run(world_size, body, backend="nccl" if DEVICE == "cuda" else "gloo"):
        def on_rank(rank):
            os.chdir(tmp_path)
            warnings.simplefilter("ignore")
            logging.disable(logging.INFO)
            gc.freeze()  # Lightning collects often, and the imports have left many objects.
            store = tmp_path / f"store-{os.environ['TORCHELASTIC_RUN_ID']}"
            limit = datetime.timedelta(seconds=60)
            dist.init_process_group(backend, f"file://{store}", limit, world_size, rank)
            return body()

        return run_ranks(world_size, on_rank)

    return run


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
    page = (Path(__file__).parents[2] / "docs/frameworks.md").read_text()
    section = page.partition("\n## Lightning\n")[2].partition("\n## ")[0]
    (code,) = re.findall("^```python\n(.*?)^```", section, re.DOTALL | re.MULTILINE)

    def body():
        names = {"model": Module(), "train_loader": loader(8), "validation_loader": loader(2)}
        exec(code, names)
        plain = Module(seed=1)
        plain.load_state_dict(load_file("model.safetensors"))
        assert_same_weights(names["model"], plain, 0)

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
