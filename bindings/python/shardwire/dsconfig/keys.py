"""Every key of DeepSpeed 0.19's and 0.20's config: honoured, without effect on results, or refused.

A test holds docs/reference/deepspeed.md against these tables.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from .values import Reader, betas, boolean, count, dtype, names, number, one_of, rates


@dataclass(frozen=True)
class Spelling:
    """Another name for the key `of` in the same block."""

    of: str


@dataclass(frozen=True)
class Lacks:
    """A feature that Shardwire lacks. The key passes only while `read` finds it in `off`."""

    feature: str
    read: Reader = boolean
    off: tuple[Any, ...] = (False,)


@dataclass(frozen=True)
class Typed:
    """A block of a "type" and its "params"."""

    types: dict[str, Block]


class NoEffect:
    """Changes no result, here or in DeepSpeed."""


Block = dict[str, "Reader | Spelling | Lacks | Typed | NoEffect | Block"]


def _no_effect(keys: str) -> Block:
    return dict.fromkeys(keys.split(), NoEffect())


def _is_enabled(value: Any) -> bool:
    """Whether a block, or any block inside it, says "enabled": true."""
    if not isinstance(value, dict):
        return boolean(value)
    if "enabled" in value:
        return boolean(value["enabled"])
    return any(_is_enabled(inner) for inner in value.values() if isinstance(inner, dict))


def _switched_on(feature: str) -> Lacks:
    return Lacks(feature, _is_enabled)


def _present(feature: str) -> Lacks:
    return Lacks(feature, lambda value: isinstance(value, dict) or boolean(value))


def _above_one(feature: str, size_key: str | None = None) -> Lacks:
    def read(value: Any) -> bool:
        size = value.get(size_key) or 0 if isinstance(value, dict) else value
        return bool(count(-1)(size) > 1)

    return Lacks(feature, read)


def _offload_device(value: Any) -> str | bool:
    device: str = one_of("none", "cpu", "nvme")(value)
    return device != "none" and device


def _as_given(value: Any) -> Any:
    """For a key that counts only beside another, and is checked then."""
    return value


def _with_stage3_prefix(block: Block) -> Block:
    return block | {f"stage3_{key}": Spelling(key) for key in block}


_QUANTIZED = "quantized collectives (ZeRO++)"
_HALF_STATE = "16-bit master weights and optimizer state (it keeps them in fp32)"

_ZERO: Block = {
    "stage": count(0, 3),
    "reduce_bucket_size": count(1),
    "overlap_comm": boolean,
    **_with_stage3_prefix(
        {
            "prefetch_bucket_size": count(),
            "param_persistence_threshold": count(),
            "max_live_parameters": count(),
            **_no_effect(
                """max_reuse_distance model_persistence_threshold module_granularity_threshold
                gather_16bit_weights_on_model_save gather_fp16_weights_on_model_save
                use_all_reduce_for_fetch_params allgather_sequential"""
            ),
        }
    ),
    "offload_optimizer": {
        "device": _offload_device,
        "ratio": number(0, 1),
        "nvme_path": _as_given,
        "super_offload": Lacks("SuperOffload"),
        **_no_effect(
            """pin_memory buffer_count pipeline_read pipeline_write fast_init
            cpuadam_cores_perc"""
        ),
    },
    "offload_param": {
        "device": _offload_device,
        "nvme_path": _as_given,
        **_no_effect("pin_memory buffer_count buffer_size max_in_cpu"),
    },
    "cpu_offload": boolean,
    "cpu_offload_param": boolean,
    "cpu_offload_params": Spelling("cpu_offload_param"),
    "leaf_module": {"classes": names, "names": names, "name_suffixes": names},
    "zenflow": _present("ZenFlow"),
    "zero_quantized_weights": Lacks(_QUANTIZED),
    "zero_quantized_nontrainable_weights": Lacks(_QUANTIZED),
    "zero_quantized_gradients": Lacks(_QUANTIZED),
    "zeropp_loco_param": _present(_QUANTIZED),
    "mics_shard_size": count(-1),
    **_no_effect(
        """allgather_bucket_size allgather_partitions contiguous_gradients reduce_scatter
        sub_group_size round_robin_gradients use_multi_rank_bucket_allreduce elastic_checkpoint
        cpu_offload_use_pin_memory ignore_unused_parameters legacy_stage1 memory_efficient_linear
        mics_hierarchical_params_gather pipeline_loading_checkpoint override_module_apply
        log_trace_cache_warnings enable_sanity_checks save_muon_momentum_buffer_in_memory
        load_from_fp32_weights compute_grad_norm parameter_alignment reflow
        retain_gpu_grad_partition_until_step zero_hpz_partition_size"""
    ),
}

_ANY_OPTIMIZER: Block = {"lr": number(), "weight_decay": number()}
_TORCH_OPTIMIZER: Block = {**_ANY_OPTIMIZER, "maximize": boolean, **_no_effect("foreach fused")}
_FP32_STATE: Block = {"fp32_optimizer_states": Lacks(_HALF_STATE, off=(True,))}
_MOMENTS: Block = {"betas": betas, "eps": number()}
_ADAM: Block = {
    **_TORCH_OPTIMIZER,
    **_MOMENTS,
    **_FP32_STATE,
    "adam_w_mode": boolean,
    "bias_correction": boolean,
    "amsgrad": boolean,
    "torch_adam": boolean,
    **_no_effect("set_grad_none"),
}
_SGD: Block = {**_TORCH_OPTIMIZER, "momentum": number(), "dampening": number(), "nesterov": boolean}
_ADAGRAD: Block = {
    **_TORCH_OPTIMIZER,
    **_FP32_STATE,
    "eps": number(),
    "lr_decay": number(),
    "initial_accumulator_value": number(),
}
_LION: Block = {**_ANY_OPTIMIZER, **_FP32_STATE, "betas": betas, **_no_effect("set_grad_none")}
_LAMB: Block = {
    **_ANY_OPTIMIZER,
    **_MOMENTS,
    "bias_correction": boolean,
    "eps_inside_sqrt": boolean,
    "max_coeff": number(),
    "min_coeff": number(),
    "amsgrad": Lacks("AMSGrad for Lamb"),
}
_MUON: Block = {
    **_ANY_OPTIMIZER,
    **_MOMENTS,
    **_FP32_STATE,
    "muon_lr": number(),
    "adam_lr": number(),
    "momentum": number(0, 1),
    "ns_method": one_of("gram", "standard"),
    "adam_w_mode": boolean,
    "per_head_muon": Lacks("Muon for each attention head"),
    **_no_effect("torch_adam foreach"),
}

_WARMUP: Block = {
    "warmup_num_steps": count(),
    "warmup_type": one_of("log", "linear"),
    "last_batch_iteration": count(-1),
}
_RATES: Block = {"warmup_min_lr": rates, "warmup_max_lr": rates}
_TOTAL: Block = {"total_num_steps": count(1)}
_RATIOS: Block = {"warmup_min_ratio": number(), "cos_min_ratio": number()}

TOP_LEVEL: Block = {
    "train_batch_size": count(1),
    "train_micro_batch_size_per_gpu": count(1),
    "gradient_accumulation_steps": count(1),
    "managed_gradient_accumulation": boolean,
    "gradient_clipping": number(),
    "communication_data_type": dtype,
    "dataloader_drop_last": boolean,
    "steps_per_print": count(),
    "zero_optimization": _ZERO,
    "optimizer": Typed(
        {
            "Adam": _ADAM,
            "AdamW": _ADAM,
            "SGD": _SGD,
            "Adagrad": _ADAGRAD,
            "Lion": _LION,
            "Lamb": _LAMB,
            "Muon": _MUON,
        }
    ),
    "scheduler": Typed(
        {
            "WarmupLR": _WARMUP | _RATES,
            "WarmupDecayLR": _WARMUP | _RATES | _TOTAL,
            "WarmupCosineLR": _WARMUP | _RATIOS | _TOTAL,
        }
    ),
    "fp16": {
        "enabled": boolean,
        "auto_cast": boolean,
        "loss_scale": number(),
        "initial_scale_power": count(0, 127),
        "loss_scale_window": count(),
        "hysteresis": count(),
        "consecutive_hysteresis": boolean,
        "min_loss_scale": number(),
        "fp16_master_weights_and_grads": Lacks(_HALF_STATE),
    },
    "bf16": {
        "enabled": boolean,
        "bf16_master_weights_and_grads": Lacks(_HALF_STATE),
        "bf16_optimizer_states": Lacks(_HALF_STATE),
        "check_grad_overflow": Lacks("applying gradients that are not finite", off=(True,)),
        **_no_effect("immediate_grad_update"),
    },
    "bfloat16": Spelling("bf16"),
    "torch_autocast": {
        "enabled": boolean,
        "dtype": dtype,
        **_no_effect("lower_precision_safe_modules"),
    },
    "data_types": {
        "grad_accum_dtype": Lacks("16-bit gradient accumulation", dtype, ("float32",)),
        "param_dtype": dtype,
        "buffer_dtype": dtype,
        "keep_in_fp32_modules": names,
    },
    "checkpoint": {
        "use_node_local_storage": Lacks("checkpoints without a shared folder"),
        **_no_effect("tag_validation load_universal parallel_write writer"),
    },
    "gradient_allreduce_op": Lacks("gradients summed over ranks", one_of("mean", "sum"), ("mean",)),
    "sparse_gradients": Lacks("sparse gradients"),
    "amp": _switched_on("Apex AMP"),
    "autotuning": _switched_on("autotuning"),
    "compression_training": _switched_on("compression"),
    "curriculum_learning": _switched_on("curriculum learning"),
    "data_efficiency": _switched_on("curriculum learning and token dropping"),
    "eigenvalue": _switched_on("eigenvalue scheduling"),
    "elasticity": _switched_on("elastic batch sizes"),
    "hybrid_engine": _switched_on("the hybrid engine"),
    "progressive_layer_drop": _switched_on("progressive layer dropping"),
    "quantize_training": _switched_on("quantized training"),
    "weight_quantization": _present("quantized weights"),
    "sparse_attention": _present("sparse attention"),
    "pipeline": _present("pipeline parallelism"),
    "expert_parallel": _switched_on("expert parallelism"),
    "tensor_parallel": _above_one(
        "automatic tensor parallelism; docs/how-to/tensor-parallelism.md has ZeRO beside your own",
        "autotp_size",
    ),
    "sequence_parallel_size": _above_one("sequence parallelism"),
    **_no_effect(
        """zero_allow_untested_optimizer zero_force_ds_cpu_optimizer prescale_gradients
        gradient_predivide_factor disable_allgather allgather_size activation_checkpointing aio
        compile graph_harvesting data_parallel_size seq_parallel_communication_data_type
        use_data_before_expert_parallelism vocabulary_size nebula datastates wall_clock_breakdown
        memory_breakdown dump_state log_level timers flops_profiler comms_logger comms_config
        monitor_config tensorboard wandb comet csv_monitor disable_python_gc"""
    ),
}
