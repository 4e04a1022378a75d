"""Modules and trainers for the tests of ShardwireStrategy."""

import datetime
import gc
import logging
import os
import warnings

import lightning as L
import pytest
import torch
import torch.distributed as dist
from lightning.pytorch import callbacks
from lightning.pytorch.strategies import DDPStrategy
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics import MeanMetric

from ranks import DEVICE, run_ranks
from shardwire.integrations.lightning import ShardwireStrategy
from unsharded import RELEASING, WIDTH, Net, adamw, batch, ranks, sgd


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


def run_in(folder, world_size, body, backend="nccl" if DEVICE == "cuda" else "gloo"):
    """Runs body() on each rank, with `folder` as its working directory."""

    def on_rank(rank):
        os.chdir(folder)
        warnings.simplefilter("ignore")
        logging.disable(logging.INFO)
        gc.freeze()  # Lightning collects often, and the imports have left many objects.
        store = folder / f"store-{os.environ['TORCHELASTIC_RUN_ID']}"
        limit = datetime.timedelta(seconds=60)
        dist.init_process_group(backend, f"file://{store}", limit, world_size, rank)
        return body()

    return run_ranks(world_size, on_rank)
