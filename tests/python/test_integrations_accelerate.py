"""The Accelerator, against Accelerate's own under DistributedDataParallel."""

import warnings
from itertools import pairwise

import accelerate
import pytest
import torch
from accelerate.utils import ProjectConfiguration
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import DataLoader

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from shardwire.integrations.accelerate import Accelerator
from unsharded import RELEASING, Net, adamw, assert_same_weights, batch, build, ranks, run, sgd

ON_DEVICE = {"cpu": DEVICE == "cpu"}


def start(stage, settings=None, **options):
    """Stage 0 is the stock class."""
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    if not stage:
        return accelerate.Accelerator(**ON_DEVICE, **options)
    return Accelerator(
        shard=RELEASING | {"stage": stage} | (settings or {}), **ON_DEVICE, **options
    )


class Job:
    """A loop as Accelerate's manual has it."""

    def __init__(self, stage, make=Net, apart=False, **options):
        options["dataloader_config"] = accelerate.DataLoaderConfiguration(split_batches=True)
        self.accelerator = start(stage, gradient_accumulation_steps=2, **options)
        model = build(make)
        if apart:
            model = self.accelerator.prepare(model)
        optimizer = adamw(model)
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        rows = batch(0, shape=(30, 6)).cpu()
        loader = DataLoader(rows, batch_size=6)
        prepared = self.accelerator.prepare(*[model][apart:], optimizer, schedule, loader)
        self.model, self.optimizer, self.schedule, self.loader = (*[model][:apart], *prepared)
        self.norms = []

    def epoch(self, factor=1.0):
        accelerator = self.accelerator
        for rows in self.loader:
            with accelerator.accumulate(self.model):
                accelerator.backward(self.model(rows).float().square().mean() * factor)
                if accelerator.sync_gradients:
                    norm = accelerator.clip_grad_norm_(self.model.parameters(), 0.7)
                    self.norms.append(float(norm))
                self.optimizer.step()
                self.schedule.step()
                self.optimizer.zero_grad()
        return self

    def weights(self):
        return self.accelerator.unwrap_model(self.model).state_dict()


@pytest.mark.parametrize("world_size", [1, 3])
def test_it_trains_like_ddp_and_resumes(world_size, tmp_path):
    def body():
        reference = Job(0).epoch().epoch()
        for stage in (1, 2, 3):
            project = ProjectConfiguration(str(tmp_path / str(stage)), None, True, total_limit=1)
            job = Job(stage, apart=stage == 2, project_config=project)
            job.accelerator.save_state(wait=stage != 3)
            job.epoch().accelerator.save_state(wait=stage != 3)
            assert_same_weights(job.epoch().model, reference.weights())
            assert job.norms == pytest.approx(reference.norms, rel=1e-4)
            job.accelerator._finish_saves()
            job.accelerator.wait_for_everyone()
            assert [path.name for path in tmp_path.glob(f"{stage}/*/*")] == ["checkpoint_1"]
            assert job.optimizer.optimizer.stats()["spill_bytes"] == 0
            resumed = Job(stage, project_config=project)
            resumed.accelerator.load_state()
            assert_same_weights(resumed.epoch().model, swt.full_state_dict(job.model), 0)

    run(world_size, body)


def test_it_resumes_on_other_ranks_and_saves_a_model(tmp_path):
    def first(_rank):
        (job := Job(3)).epoch().accelerator.save_state(tmp_path / "state")
        job.epoch().accelerator.save_model(job.model, tmp_path / "model")

    def second(_rank):
        (job := Job(2)).accelerator.load_state(tmp_path / "state")
        torch.testing.assert_close(
            dict(job.epoch().accelerator.get_state_dict(job.model)),
            load_file(tmp_path / "model/model.safetensors"),
            check_device=False,
        )

    run_ranks(2, first)
    run_ranks(3, second)


@pytest.mark.parametrize("limit", [1, 2])
def test_unfinished_folders_are_never_loaded_and_never_replace_a_whole_one(tmp_path, limit):
    def restart():
        project = ProjectConfiguration(str(tmp_path), None, True, total_limit=limit)
        return Job(3, project_config=project)

    def whole():
        torch.distributed.barrier()
        found = {int(path.parts[-3][-1]) for path in tmp_path.glob("*/*/shardwire/manifest.json")}
        torch.distributed.barrier()
        return found

    def body():
        first = restart().epoch()
        first.accelerator.save_state()
        saved = swt.full_state_dict(first.model)
        first.epoch().accelerator.save_state(wait=False)
        if ranks()[0] == 0:  # The commit can't rename over a folder.
            (obstacle := tmp_path / "checkpoints/checkpoint_1/shardwire/manifest.json").mkdir()
        with pytest.raises(sw.Error, match="background save"):
            first.accelerator.save_state(wait=False)
        if ranks()[0] == 0:
            obstacle.rmdir()
        assert whole() == {0}
        second = restart()
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            second.accelerator.load_state()
        assert ranks()[0] or "checkpoint_1 never finished" in str(caught[0].message)
        assert_same_weights(second.model, saved, 0)
        second.accelerator.save_state(wait=False)
        assert whole() == {0}
        second.accelerator.save_state()
        assert whole() == set(range(3 - limit, 3))
        assert len(list(tmp_path.glob("*/*"))) == limit

    run(2, body)


@host_only
def test_a_save_blocks_and_warns_once_if_a_rank_has_no_room_for_a_snapshot(tmp_path):
    def body():
        # The snapshot is half of 12 bytes for each of 2**22 weights.
        accelerator = start(3, {"host_limit_bytes": 2**24} if ranks()[0] else {})
        model = nn.Linear(2**11, 2**11)
        accelerator.prepare(model, adamw(model))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for name in "ab":
                accelerator.save_state(tmp_path / name, wait=False)
                assert (tmp_path / name / "shardwire/manifest.json").exists()
        assert sum("training waits" in str(each.message) for each in caught) == 1

    run(2, body)


def test_only_the_last_save_to_a_folder_counts(tmp_path):
    def body():
        stock, ours = Job(0).accelerator, Job(3).accelerator
        ours.save_state(tmp_path)
        stock.save_state(tmp_path)
        stock.wait_for_everyone()
        with pytest.raises(ValueError, match="another engine"):
            ours.load_state(tmp_path)
        ours.save_state(tmp_path, wait=False)  # It blocks, since it replaces a checkpoint.
        assert len(list(tmp_path.glob("shardwire/*"))) == 3
        assert not any(tmp_path.glob("shardwire/.*"))
        ours.load_state(tmp_path)

    run(2, body)


def test_accumulation_keeps_no_whole_gradients_but_at_stage_1():
    def body():
        for stage, reductions in [(1, 1), (2, 2), (3, 2)]:
            job, sent = Job(stage, settings={"bucket_bytes": None}), []
            for rows in list(job.loader)[:2]:
                with job.accelerator.accumulate(job.model):
                    job.accelerator.backward(job.model(rows).sum())
                    sent.append(job.optimizer.optimizer.stats()["gradient_bytes_sent"])
            assert sum(after > before for before, after in pairwise([0, *sent])) == reductions

    run(2, body)


@host_only
def test_a_step_that_overflows_holds_the_schedule():
    def with_scaler(self, *arguments, **options):
        """Accelerate makes one only on a GPU."""
        construct(self, *arguments, **options)
        self.scaler, self.native_amp = torch.amp.GradScaler("cpu", init_scale=256), True

    def body():
        reference = Job(0).epoch()
        accelerate.Accelerator.__init__ = with_scaler
        for settings in ({}, {"dtype": torch.float16, "loss_scale": 256, "hysteresis": 1}):
            job = Job(3, mixed_precision="fp16", settings=settings).epoch(float("inf"))
            assert job.accelerator.optimizer_step_was_skipped
            assert (job.accelerator.scaler is None) == bool(settings)
            assert job.schedule.get_last_lr() == [0.01]
            assert job.epoch().norms[3:] == pytest.approx(reference.norms, rel=0.01)
            assert not job.accelerator.optimizer_step_was_skipped

    construct = accelerate.Accelerator.__init__
    run(2, body)


@pytest.mark.parametrize("shared", [False, True])
def test_several_models(shared, tmp_path):
    def train(stage, steps, resume=False):
        accelerator = start(stage)
        first, second, teacher = (build(Net, seed) for seed in range(3))
        optimizers = [sgd(nn.ModuleList([first, second]))] if shared else [sgd(first), sgd(second)]
        first, second, *optimizers = accelerator.prepare(first, second, *optimizers)
        loss = accelerator.prepare_model(nn.MSELoss(), evaluation_mode=True)
        teacher = accelerator.prepare_model(teacher, evaluation_mode=True)
        if resume:
            accelerator.load_state(tmp_path)
        for step in steps:
            rows = batch(ranks()[0], step)
            with torch.no_grad():
                target = teacher(rows)
            accelerator.backward(loss(second(first(rows)), target))
            accelerator.clip_grad_value_([*first.parameters(), *second.parameters()], 0.1)
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        if stage and not resume:
            accelerator.save_state(tmp_path)
        return [dict(accelerator.get_state_dict(model)) for model in (first, second)]

    def body():
        expected = train(0, range(3))
        train(3, range(2))
        found = train(3, [2], resume=True)
        torch.testing.assert_close(found, [{}, {}] if ranks()[0] else expected, check_device=False)

    run(2, body)


def test_a_rank_with_less_to_evaluate_waits_for_the_others():
    def body():
        job = Job(3)
        with torch.no_grad():
            total = sum(job.model(batch(step)).sum() for step in range(1 + 2 * ranks()[0]))
            expected = sum(build()(batch(step)).sum() for step in (0, 0, 1, 2))
        job.accelerator.wait_for_everyone()
        torch.testing.assert_close(job.accelerator.reduce(total, "sum"), expected)

    run(2, body)


def test_misuse_is_named():
    def body():
        accelerator, model = start(3), build()
        with pytest.raises(ValueError, match="together with its model, or after it"):
            accelerator.prepare(sgd(model))
        accelerator.prepare(model, sgd(model.blocks))
        with pytest.raises(ValueError, match="all the optimizers of a model in one call"):
            accelerator.prepare(sgd(model.last))
        with pytest.raises(NotImplementedError, match="every rank takes every step"):
            accelerator.join_uneven_inputs([model])
        with pytest.raises(ValueError, match="must be on the meta device"):
            start(3, {"weights": build().state_dict()}).prepare(build())
        pair = [build(), build()]
        with pytest.raises(NotImplementedError, match="one loss scale"):
            start(3, {"dtype": torch.float16}).prepare(*pair, *map(sgd, pair))
        pair = [build().half(), build()]
        with pytest.raises(NotImplementedError, match="one loss scale"):
            start(3).prepare(*pair, *map(sgd, pair))
        for stage in (2, 3):
            model, _ = swt.shard(build(), stage=stage, **RELEASING)
            with pytest.raises(RuntimeError, match=r"shardwire\.integrations"):
                start(0).prepare(model)(batch(0))

    run(2, body)
