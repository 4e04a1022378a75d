"""Transformers' trainers, against themselves under DistributedDataParallel."""

import json
import shutil
from functools import partial

import pytest
import torch
import transformers
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer

import shardwire as sw
import shardwire.torch as swt
from ranks import DEVICE, host_only, run_ranks
from shardwire.dsconfig import ConfigError
from shardwire.integrations._hooks import require_hooks
from shardwire.integrations.transformers import sharded
from shardwire.torch._state import state_of
from trainers import (
    TOKENS,
    arguments,
    assert_alike,
    assert_like_ddp_and_resumes,
    at_stage,
    llama,
    logged,
    rows,
    tokenizer,
    weights,
)
from unsharded import RELEASING, ranks, run

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 2}


def make(stage, folder, model=llama, kind=Trainer, settings=None, count=19, **options):
    """An epoch of 19 rows ends with a step of fewer passes."""
    args = arguments(folder, **options)
    data = {"train_dataset": rows(count), "eval_dataset": rows(5, 1)}
    return at_stage(kind, stage, **(settings or {}))(model(), args, **data)


def trained(*given, **options):
    trainer = make(*given, **options)
    trainer.train()
    return trainer


def lora(**options):
    peft = pytest.importorskip("peft")
    options = {"r": 2, "target_modules": ["q_proj"], "task_type": "CAUSAL_LM"} | options
    return peft.get_peft_model(llama(), peft.LoraConfig(**options))


@pytest.mark.parametrize("world_size", [1, 3])
def test_trainer(world_size, tmp_path):
    dropping = partial(make, model=partial(llama, attention_dropout=0.2), **EVALUATING)
    run(world_size, assert_like_ddp_and_resumes, dropping, tmp_path, ["eval_loss"])


def test_seq2seq_trainer_generates(tmp_path):
    def make_seq2seq(stage, folder, **options):
        torch.manual_seed(0)
        sizes = {"d_model": 8, "d_kv": 4, "d_ff": 11, "num_layers": 2, "num_heads": 2}
        config = transformers.T5Config(decoder_start_token_id=0, **sizes, **TOKENS)
        options |= EVALUATING | {"predict_with_generate": True, "generation_max_length": 7}
        return at_stage(Seq2SeqTrainer, stage)(
            transformers.T5ForConditionalGeneration(config),
            arguments(folder, Seq2SeqTrainingArguments, **options),
            train_dataset=rows(19),
            eval_dataset=rows(5, 1),
            compute_metrics=lambda result: {"words": float(result.predictions.clip(0).sum())},
        )

    run(2, assert_like_ddp_and_resumes, make_seq2seq, tmp_path, ["eval_loss", "eval_words"])


def test_other_optimizers_and_no_clipping(tmp_path):
    def body():
        for stage, optim in [(1, "sgd"), (2, "adafactor"), (3, "rmsprop"), (3, "adagrad")]:
            options = {"optim": optim, "max_grad_norm": 0, "max_steps": 2, "learning_rate": 1e-3}
            ours, theirs = (trained(each, tmp_path, **options) for each in (stage, 0))
            assert_alike(ours, theirs, tolerance=1e-4)

    run(2, body)


def test_16_bits(tmp_path):
    def body():
        mixed = [trained(stage, tmp_path, bf16=True, max_steps=2) for stage in (3, 0)]
        assert_alike(*mixed, tolerance=5e-3)
        reference = trained(0, tmp_path, max_steps=2)
        # The first step overflows. It is skipped, and the schedule waits.
        settings = {"dtype": torch.float16, "loss_scale": 2.0**40, "hysteresis": 1}
        skipping = trained(3, tmp_path, fp16=True, settings=settings, max_steps=2)
        assert logged(skipping, "learning_rate") == [0.02, 0.02]
        assert skipping.optimizer.optimizer.loss_scale == 2.0**38
        for dtype, flag in [(torch.float16, "fp16"), (torch.bfloat16, "bf16")]:
            settings = {"dtype": dtype, "loss_scale": 256.0 if flag == "fp16" else None}
            trainer = trained(3, tmp_path, settings=settings, max_steps=2, **{flag: True})
            assert trainer.model.dtype is dtype
            for key in ("loss", "grad_norm"):
                assert logged(trainer, key) == pytest.approx(logged(reference, key), rel=0.03)

    run(2, body)


def test_it_evaluates_first_and_trains_again(tmp_path):
    def body():
        reference, trainer = make(0, tmp_path), make(3, tmp_path)
        loss = make(0, tmp_path).evaluate()["eval_loss"]
        assert trainer.evaluate()["eval_loss"] == pytest.approx(loss)
        assert trainer.optimizer is None
        for each in (reference, trainer):
            each.args.learning_rate = 0.01
            each.train()
        assert_alike(trainer, reference)
        plain = llama()
        plain.load_state_dict(weights(trainer))
        reference = trained(0, tmp_path, model=lambda: plain)
        assert_alike(second := trained(2, tmp_path, model=lambda: trainer.model), reference)
        for each in (reference, second):
            each.train()
        assert_alike(second, reference, tolerance=1e-4)

    run(2, body)


def test_it_resumes_on_other_ranks_and_stages(tmp_path):
    def body(_rank, stage, resume):
        batch = {"per_device_train_batch_size": 6 // ranks()[1], "count": 36}
        saving = {} if resume else {"save_strategy": "steps", "save_steps": 2}
        trainer = make(stage, tmp_path, **batch, **saving)
        trainer.train(resume)
        return weights(trainer)

    expected = run_ranks(2, body, 3, None)[0]
    shutil.rmtree(tmp_path / "checkpoint-4")
    for world_size, stage in [(3, 2), (1, 3)]:
        torch.testing.assert_close(run_ranks(world_size, body, stage, True)[0], expected)


@pytest.mark.parametrize("model", [llama, lora])
def test_it_rotates_checkpoints_and_ends_with_the_best(tmp_path, model):
    options = {"eval_strategy": "steps", "save_strategy": "steps", "eval_steps": 1, "save_steps": 1}
    options |= {"load_best_model_at_end": True, "metric_for_best_model": "score", "model": model}

    def body():
        trainers = []
        for name, stage, only in [("ddp", 0, False), ("all", 3, False), ("weights", 3, True)]:
            trainer = make(
                stage, tmp_path / name, save_total_limit=2, save_only_model=only, **options
            )
            scores = iter([1, 3, 2, 0])
            trainer.compute_metrics = lambda _, scores=scores: {"score": next(scores)}
            trainer.train()
            trainer.accelerator.wait_for_everyone()
            kept = {path.name for path in (tmp_path / name).iterdir()}
            assert kept == {"checkpoint-2", "checkpoint-4"}
            trainers.append(trainer)
            assert_alike(trainer, trainers[0])
        resumed = make(3, tmp_path, model=model, max_steps=3, learning_rate=0.0)
        with pytest.warns(UserWarning, match="weights only"):
            resumed.train(str(tmp_path / "weights/checkpoint-2"))
        assert_alike(resumed, trainers[-1], (), tolerance=0)
        with pytest.raises(ValueError, match=r"another engine \(optimizer.pt"):
            make(3, tmp_path, model=model).train(str(tmp_path / "ddp/checkpoint-2"))
        if model is lora:
            other = make(3, tmp_path, model=partial(lora, target_modules=["k_proj"]))
            with pytest.raises(ValueError, match="trains other weights"):
                other.train(str(tmp_path / "all/checkpoint-2"))

    run(2, body)


def test_it_saves_in_the_background_and_always_keeps_a_whole_checkpoint(tmp_path):
    options = EVALUATING | {"eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    options["save_strategy"] = "steps"
    whole = []

    class Watch(transformers.TrainerCallback):
        def on_save(self, *_, **__):
            manifests = tmp_path.glob("*/shardwire/manifest.json")
            whole.append({path.parents[1].name[-1] for path in manifests})

    def make_trainer(**more):
        kind = sharded(Trainer, stage=3, background_saves=True, **RELEASING)
        return kind(llama(), arguments(tmp_path, **options | more), None, rows(32), rows(4))

    def body():
        trainer = make_trainer(load_best_model_at_end=True, metric_for_best_model="score")
        scores = iter([1, 0, 3, 2])
        trainer.compute_metrics = lambda _: {"score": next(scores)}
        trainer.add_callback(Watch)
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        assert whole[:3] == [set(), {"1"}, {"1", "2"}]
        assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-3"]
        trainer.accelerator.wait_for_everyone()
        best = make_trainer()
        best._load_weights(str(tmp_path / "checkpoint-3"))
        assert_alike(best, trainer, (), tolerance=0)
        for wanted in (True, str(tmp_path / "checkpoint-9")):
            (tmp_path / "checkpoint-9/shardwire").mkdir(parents=True, exist_ok=True)
            resumed = make_trainer(save_strategy="no")
            with pytest.warns(UserWarning, match="checkpoint-9 never finished"):
                resumed.train(resume_from_checkpoint=wanted)
            assert logged(resumed, "grad_norm") == logged(trainer, "grad_norm")
            resumed.accelerator.wait_for_everyone()
        (tmp_path / "checkpoint-9/shardwire").mkdir(parents=True, exist_ok=True)
        make_trainer(max_steps=2).train()  # Rotation must not keep that one as the newest.
        resumed.accelerator.wait_for_everyone()
        assert not (tmp_path / "checkpoint-9").exists()
        (tmp_path / "other/checkpoint-1").mkdir(parents=True, exist_ok=True)
        with pytest.raises(ValueError, match="checkpoint-1 never finished"):
            resumed.train(str(tmp_path / "other/checkpoint-1"))

    run(2, body)


def test_a_background_save_ends_before_trainer_tidies_up_without_a_stop(tmp_path):
    options = {"save_strategy": "epoch", "eval_strategy": "epoch", "save_total_limit": 1}

    class NoStop(transformers.TrainerCallback):
        def on_step_end(self, _args, _state, control, **_):
            control.should_training_stop = False

    def body():
        args = arguments(tmp_path, max_steps=2, metric_for_best_model="score", **options)
        kind = sharded(Trainer, background_saves=True, **RELEASING)
        trainer = kind(llama(), args, None, rows(8), rows(4), callbacks=[NoStop])
        scores = iter([1, 0])
        trainer.compute_metrics = lambda _: {"score": next(scores)}
        trainer.train()
        trainer.accelerator.wait_for_everyone()
        assert [path.name for path in tmp_path.iterdir()] == ["checkpoint-1"]

    run(2, body)


def test_only_the_last_save_to_a_folder_counts(tmp_path):
    def saving(stage, **options):
        trainer = trained(stage, tmp_path, max_steps=1, save_strategy="steps", **options)
        trainer.accelerator.wait_for_everyone()
        return trainer

    def body():
        saving(3, learning_rate=0.1)
        reference = saving(0)
        with pytest.raises(ValueError, match="another engine"):
            make(3, tmp_path).train(True)
        best = EVALUATING | {"eval_steps": 1, "save_steps": 1, "load_best_model_at_end": True}
        assert_alike(saving(3, save_only_model=True, **best), reference)
        with pytest.warns(UserWarning, match="weights only"):
            make(3, tmp_path, max_steps=2).train(True)

    run(2, body)


def test_a_stop_between_two_steps_saves_and_a_new_trainer_loads_it(tmp_path):
    class Stop(transformers.TrainerCallback):
        def on_substep_end(self, _args, state, control, **_):
            control.should_training_stop = state.global_step == 1

    def body():
        trainer = make(3, tmp_path, model=lora, save_strategy="epoch")
        trainer.add_callback(Stop)
        trainer.train()
        other = make(3, tmp_path, model=lora)
        other._load_from_checkpoint(str(tmp_path / "checkpoint-1"))
        assert_alike(other, trainer, (), tolerance=0)

    run(2, body)


def test_a_compiled_model_trains_after_an_evaluation(tmp_path):
    def body():
        trainer = make(3, tmp_path, max_steps=1, torch_compile_backend="eager")
        with torch.compiler.set_stance("force_eager"):  # Only the wrapper matters.
            trainer.evaluate()
            trainer.train()
        assert trainer.model_wrapped is not trainer.model
        assert_alike(trainer, trained(0, tmp_path, max_steps=1))

    run(2, body)


def test_save_model_writes_what_from_pretrained_reads(tmp_path):
    class OwnSave(Trainer):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            (tmp_path / "own").touch()

    def body():
        for kind in (Trainer, OwnSave):
            trainer = make(3, folder := tmp_path / kind.__name__, kind=kind, max_steps=1)
            trainer.processing_class = tokenizer()
            trainer.train()
            trainer.save_model()
            trainer.accelerator.wait_for_everyone()
            loaded = transformers.AutoModelForCausalLM.from_pretrained(folder).state_dict()
            torch.testing.assert_close(dict(loaded), weights(trainer), rtol=0, atol=0)
            assert {"tokenizer.json", "training_args.bin"} <= {p.name for p in folder.iterdir()}
        assert (tmp_path / "own").exists()

    run(2, body)


def test_a_model_on_the_meta_device(tmp_path):
    llama().save_pretrained(tmp_path / "base")

    def empty():
        with torch.device("meta"):
            return llama()

    def body():
        trainer = make(3, tmp_path, model=empty, settings={"weights": tmp_path / "base"})
        trainer.evaluate()
        trainer.train()
        assert_alike(trainer, trained(0, tmp_path))

    run(2, body)


AUTOMATIC = {
    "train_batch_size": "auto",
    "train_micro_batch_size_per_gpu": "auto",
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "optimizer": {
        "type": "AdamW",
        "params": dict.fromkeys(("lr", "betas", "eps", "weight_decay"), "auto"),
    },
    "scheduler": {
        "type": "WarmupDecayLR",
        "params": dict.fromkeys(("warmup_max_lr", "warmup_num_steps", "total_num_steps"), "auto"),
    },
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "reduce_bucket_size": "auto",
        "stage3_param_persistence_threshold": 0,
    },
}


def test_a_deepspeed_config(tmp_path):
    (path := tmp_path / "ds_config.json").write_text(json.dumps(AUTOMATIC))

    def configured(config=path, **options):
        args = arguments(tmp_path, warmup_steps=2, adam_beta1=0.8, **options)
        return sharded(Trainer, config=config)(llama(), args, train_dataset=rows(19))

    def body():
        model = llama().to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 0.02, (0.8, 0.999), 1e-3, 0.1)
        schedule = swt.WarmupDecayLR(optimizer, 4, warmup_max_lr=0.02, warmup_num_steps=2)
        reference = Trainer(
            model, arguments(tmp_path), train_dataset=rows(19), optimizers=(optimizer, schedule)
        )
        reference.train()
        (trainer := configured(save_strategy="steps", save_steps=3)).train()
        assert_alike(trainer, reference)
        assert trainer.optimizer.optimizer.stats()["host_bytes"] > 0
        (resumed := configured()).train(str(tmp_path / "checkpoint-3"))
        assert_alike(resumed, trainer, ["learning_rate"], tolerance=0)
        muon = {"optimizer": {"type": "Muon", "params": {"lr": "auto"}}, "gradient_clipping": 0}
        options = {"bf16": True, "max_grad_norm": 0, "save_strategy": "steps", "save_steps": 3}
        muon["zero_optimization"] = AUTOMATIC["zero_optimization"]
        (trainer := configured(muon, **options)).evaluate(rows(4))
        trainer.train()
        assert trainer.model.dtype is torch.bfloat16
        (resumed := configured(muon, **options)).train(str(tmp_path / "checkpoint-3"))
        assert_alike(resumed, trainer, (), tolerance=0)
        for key, value in [("train_batch_size", 3), ("gradient_clipping", 2.0)]:
            with pytest.raises(ConfigError, match=f"disagrees .* {key} is {value}"):
                configured(AUTOMATIC | {key: value})

    run(2, body)


def test_a_stock_trainer_fails_to_resume_and_a_save_on_rank_0_alone_is_named(tmp_path):
    def body():
        (trainer := make(3, tmp_path, save_strategy="steps", save_steps=3)).train()
        with pytest.raises(FileNotFoundError, match=r"optimizer\.pt"):
            make(0, tmp_path).train(str(tmp_path / "checkpoint-3"))
        if trainer.is_world_process_zero():
            with pytest.raises(sw.Error, match="Every rank must take part in a save"):
                trainer.save_model()
        else:
            with pytest.raises(sw.Error, match="differs between ranks"):
                state_of(trainer.model).comm.barrier()

    run(2, body)


def test_what_it_cannot_do_is_refused_at_the_start(tmp_path):
    with pytest.raises(TypeError, match="expected the class Trainer"):
        sharded(dict)
    with pytest.raises(TypeError, match="stages"):
        sharded(Trainer, stages=3)
    with pytest.raises(TypeError, match="already"):
        sharded(sharded(Trainer))
    with pytest.raises(ImportError, match=r"Trainer of transformers \d.* lacks _gone, which"):
        require_hooks("transformers", Trainer, "train", "_gone")

    def body():
        for name in ("auto_find_batch_size", "save_on_each_node", "enable_jit_checkpoint"):
            with pytest.raises(ValueError, match=name):
                make(3, tmp_path, **{name: True})

    run(1, body)


@host_only
def test_ranks_that_trainer_does_not_know_of_are_refused(tmp_path):
    def body():
        trainer = make(3, tmp_path, use_cpu=False)
        if trainer.accelerator.num_processes > 1:
            pytest.skip("this Accelerate finds CPU ranks by itself")
        with pytest.raises(ValueError, match=r"1 of the 2 ranks.*use_cpu=True"):
            trainer.train()
        with pytest.raises(ValueError, match="1 of the 2 ranks"):
            trainer.accelerator.prepare(swt.shard(llama())[0])

    run(2, body)


@pytest.mark.parametrize("world_size", [1, 2])
def test_a_stock_trainer_says_what_to_use_instead(world_size, tmp_path):
    def body():
        for stage in (2, 3):
            args, model = arguments(tmp_path), llama().to(DEVICE)
            swt.shard(model, torch.optim.AdamW(model.parameters()), stage=stage, **RELEASING)
            with pytest.raises(RuntimeError, match=r"integrations\.transformers\.sharded"):
                Trainer(model, args, train_dataset=rows(8)).train()

    run(world_size, body)
