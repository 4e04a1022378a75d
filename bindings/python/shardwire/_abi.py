"""The declarations of include/shardwire. A test holds each one against the headers."""

from __future__ import annotations

from ctypes import POINTER, Structure, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from typing import Any

AUTO = -1
SHARD_BY_MACHINE = -2
PARAMS_IN_MEMORY = 2
FROZEN = -1
PASS_NONE = -1
UNIT_OUTER = 1
RULE_WHOLE = 1
CHECKPOINT_WEIGHTS_ONLY = 1
CHECKPOINT_PARTIAL = 2
CHECKPOINT_BACKGROUND = 4

# An enum's names, in the order of their values.
DTYPES = (
    "float32",
    "float16",
    "bfloat16",
    "float64",
    "int32",
    "int64",
    "uint8",
    "int8",
    "bool",
    "float8_e4m3fn",
    "float8_e5m2",
    "uint32",
    "uint64",
)
OPS = ("sum", "min", "max", "avg", "prod")
DEVICES = ("cpu", "cuda")
TIERS = ("device", "host")
PASSES = ("forward", "backward", "evaluate")
JOINS = ("all", "forward")
SYNCS = ("default", "now", "defer")
ALGORITHMS = ("adamw", "adam", "sgd", "sgd_momentum", "no_update")
STATES = ("master", "moment1", "moment2")
GRADIENTS = ("none", "local", "reducing", "reduced", "finished")
SCOPES = ("used", "all", "edit")
LOG_LEVELS = ("warn", "info", "debug")  # From 1.


class sw_comm_config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rank", c_int32),
        ("world_size", c_int32),
        ("device", c_int32),
        ("device_index", c_int32),
        ("threads", c_int32),
        ("timeout", c_double),
        ("job", c_char_p),
        ("address", c_char_p),
        ("token", c_char_p),
        ("allgather", c_void_p),
        ("allgather_user", c_void_p),
        ("nccl_comm", c_void_p),
        ("cancel", c_void_p),
    )


class sw_comm_info(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("rank", c_int32),
        ("world_size", c_int32),
        ("local_rank", c_int32),
        ("local_size", c_int32),
        ("device", c_int32),
        ("device_index", c_int32),
        ("threads", c_int32),
        ("transport", c_char_p),
    )


class sw_shard(Structure):
    _fields_ = (("begin", c_int64), ("count", c_int64), ("data", c_void_p), ("tier", c_int32))


class sw_gather_memory(Structure):
    _fields_ = (("acquire", c_void_p), ("release", c_void_p), ("user", c_void_p))


class sw_partition_config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("keep_bytes", c_int64),
        ("prefetch_bytes", c_int64),
        ("offload", c_int32),
        ("overlap", c_int32),
        ("memory", sw_gather_memory),
    )


class sw_tensor_info(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("unit", c_int32),
        ("buffer", c_int32),
        ("resident", c_int32),
        ("offset_bytes", c_int64),
        ("buffer_bytes", c_int64),
        ("shard_begin", c_int64),
        ("shard_count", c_int64),
        ("replica", c_int64),
        ("state_count", c_int64),
    )


class sw_reducer_config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("bucket_bytes", c_int64),
        ("reduce_dtype", c_int32),
        ("op", c_int32),
        ("defer", c_int32),
        ("overlap", c_int32),
    )


class sw_optimizer_config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("stage", c_int32),
        ("algorithm", c_int32),
        ("groups", c_int32),
        ("clip_norm", c_double),
        ("bucket_bytes", c_int64),
        ("prefetch_bytes", c_int64),
        ("keep_bytes", c_int64),
        ("reduce_dtype", c_int32),
        ("overlap", c_int32),
        ("memory", sw_gather_memory),
        ("offload_ratio", c_double),
        ("offload_params", c_int32),
        ("device_limit_bytes", c_int64),
        ("host_limit_bytes", c_int64),
        ("loss_scale", c_double),
        ("loss_scale_window", c_int32),
        ("hysteresis", c_int32),
        ("consecutive_hysteresis", c_int32),
        ("min_loss_scale", c_double),
        ("follow_edits", c_int64),
        ("gradient_memory", sw_gather_memory),
        ("shard_size", c_int64),
        ("all_slices", c_void_p),
        ("slice", c_int64),
        ("disk_path", c_char_p),
        ("disk_ratio", c_double),
    )


class sw_memory_plan(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("device_bytes", c_int64),
        ("host_bytes", c_int64),
        ("state_bytes", c_int64),
        ("offload_ratio", c_double),
        ("fits", c_int32),
        ("gradient_bytes_sent", c_int64),
        ("gather_bytes_sent", c_int64),
        ("publish_bytes_sent", c_int64),
        ("replica_bytes_sent", c_int64),
        ("snapshot_bytes", c_int64),
        ("disk_bytes", c_int64),
        ("disk_ratio", c_double),
    )


class sw_group_settings(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("lr", c_double),
        ("weight_decay", c_double),
        ("beta1", c_double),
        ("beta2", c_double),
        ("eps", c_double),
        ("momentum", c_double),
        ("dampening", c_double),
        ("nesterov", c_int32),
        ("maximize", c_int32),
    )


class sw_phase(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("pass", c_int32),
        ("gradients", c_int32),
        ("backward_passes", c_int64),
    )


class sw_step_result(Structure):
    _fields_ = (("size", c_size_t), ("grad_norm", c_double), ("skipped", c_int32))


class sw_update_config(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("scope", c_int32),
        ("scale", POINTER(c_double)),
        ("settings_hash", c_int64),
    )


class sw_piece(Structure):
    _fields_ = (
        ("size", c_size_t),
        ("tensor", c_int32),
        ("group", c_int32),
        ("begin", c_int64),
        ("count", c_int64),
        ("step", c_int64),
        ("weights", c_void_p),
        ("gradient", c_void_p),
        ("state", POINTER(c_void_p)),
        ("tier", c_int32),
        ("state_tier", c_int32),
    )


# `ptr` is a handle or the caller's data, and `out` receives one.
ptr, text, i32, i64, f64, size = c_void_p, c_char_p, c_int32, c_int64, c_double, c_size_t
out, out_text, p_i32, p_i64, p_f64 = (POINTER(kind) for kind in (ptr, text, i32, i64, f64))

# The parameters of each collective and message, up to its communicator or group.
CALLS: dict[str, tuple[Any, ...]] = {
    "all_gather": (ptr, ptr, i64, i32),
    "all_gather_v": (ptr, ptr, p_i64, i32),
    "reduce_scatter": (ptr, ptr, i64, i32, i32),
    "reduce_scatter_v": (ptr, ptr, p_i64, i32, i32),
    "all_reduce": (ptr, ptr, i64, i32, i32),
    "broadcast": (ptr, ptr, i64, i32, i32),
    "reduce": (ptr, ptr, i64, i32, i32, i32),
    "gather": (ptr, ptr, i64, i32, i32),
    "scatter": (ptr, ptr, i64, i32, i32),
    "all_to_all": (ptr, ptr, i64, i32),
    "all_to_all_v": (ptr, p_i64, ptr, p_i64, i32),
    "send": (ptr, i64, i32, i32),
    "recv": (ptr, i64, i32, i32),
}

# The functions that return text. All others return a status.
RETURN_TEXT = ("sw_last_error", "sw_status_name")

# The parameters of each function.
FUNCTIONS: dict[str, tuple[Any, ...]] = {
    # types.h
    "sw_last_error": (),
    "sw_status_name": (i32,),
    "sw_set_log_callback": (ptr, ptr, i32),
    "sw_version": (out_text,),
    "sw_describe": (out_text,),
    # comm.h
    "sw_comm_config_init": (POINTER(sw_comm_config), size),
    "sw_comm_create": (POINTER(sw_comm_config), out),
    "sw_comm_split": (ptr, i32, i32, out),
    "sw_comm_abort": (ptr, text),
    "sw_comm_check": (ptr,),
    "sw_comm_destroy": (ptr,),
    "sw_comm_get_info": (ptr, POINTER(sw_comm_info), size),
    "sw_comm_counter": (ptr, text, p_i64),
    "sw_comm_counter_key": (ptr, i32, out_text),
    # memory.h
    "sw_buffer_create": (ptr, i64, out),
    "sw_buffer_data": (ptr, out),
    "sw_buffer_destroy": (ptr,),
    "sw_copy": (ptr, ptr, ptr, i64, ptr),
    "sw_memory_usage": (ptr, i32, p_i64, p_i64),
    "sw_stream_create": (ptr, out),
    "sw_stream_wrap": (ptr, ptr, out),
    "sw_stream_synchronize": (ptr,),
    "sw_stream_wait": (ptr, ptr),
    "sw_stream_destroy": (ptr,),
    "sw_event_create": (ptr, out),
    "sw_event_record": (ptr, ptr),
    "sw_event_query": (ptr, p_i32),
    "sw_event_synchronize": (ptr,),
    "sw_event_destroy": (ptr,),
    # collectives.h
    **{f"sw_{name}": (*parameters, ptr, ptr) for name, parameters in CALLS.items()},
    "sw_barrier": (ptr, ptr),
    "sw_refuse": (text, ptr),
    "sw_refuse_message": (text, i32, i32, ptr),
    "sw_group_create": (ptr, out),
    **{f"sw_group_{name}": (*parameters, ptr) for name, parameters in CALLS.items()},
    "sw_group_launch": (ptr, ptr),
    "sw_group_destroy": (ptr,),
    # staging.h
    "sw_pinned_pool_create": (ptr, i64, out),
    "sw_pinned_pool_acquire": (ptr, i64, out),
    "sw_pinned_pool_release": (ptr, ptr, ptr),
    "sw_pinned_pool_trim": (ptr,),
    "sw_pinned_pool_counter": (ptr, text, p_i64),
    "sw_pinned_pool_counter_key": (ptr, i32, out_text),
    "sw_pinned_pool_destroy": (ptr,),
    "sw_pipeline_create": (ptr, i64, i32, out),
    "sw_pipeline_run": (ptr, ptr, ptr, i64, ptr, ptr, ptr),
    "sw_pipeline_destroy": (ptr,),
    # model.h
    "sw_model_create": (i64, out),
    "sw_model_add_unit": (ptr, text, i32, p_i32),
    "sw_model_add_tensor": (ptr, i32, text, i32, p_i64, i32, i32, p_i32),
    "sw_model_add_alias": (ptr, i32, text),
    "sw_model_mark_replicated": (ptr, i32),
    "sw_model_destroy": (ptr,),
    # checkpoint.h
    "sw_extras_create": (out,),
    "sw_extras_destroy": (ptr,),
    "sw_extras_add_buffer": (ptr, text, text, p_i64, i32, ptr),
    "sw_extras_set_data": (ptr, ptr, i64),
    "sw_extras_get_data": (ptr, out, p_i64),
    "sw_extras_set_tensor_data": (ptr, i32, ptr, i64),
    "sw_extras_get_tensor_data": (ptr, i32, out, p_i64),
    "sw_checkpoint_save": (ptr, text, i32, ptr, ptr),
    "sw_checkpoint_wait": (ptr,),
    "sw_checkpoint_poll": (ptr, POINTER(i32)),
    "sw_checkpoint_load": (ptr, text, i32, ptr, ptr),
    "sw_checkpoint_read_data": (text, i32, ptr),
    "sw_checkpoint_export": (text, text, i32, ptr, ptr),
    # partition.h
    "sw_partition_config_init": (POINTER(sw_partition_config), size),
    "sw_partition_create": (ptr, ptr, POINTER(sw_partition_config), out),
    "sw_partition_destroy": (ptr,),
    "sw_partition_tensor_info": (ptr, i32, POINTER(sw_tensor_info), size),
    "sw_partition_write": (ptr, i32, i64, i64, ptr, i32, ptr),
    "sw_partition_read": (ptr, i32, ptr, ptr),
    "sw_partition_shard": (ptr, i32, POINTER(sw_shard)),
    "sw_partition_publish": (ptr, ptr),
    "sw_partition_gather": (ptr, p_i32, i32, ptr),
    "sw_partition_data": (ptr, i32, out),
    "sw_partition_gather_pool": (ptr, out, p_i64),
    "sw_partition_move_gathered": (ptr, i32, ptr),
    "sw_partition_commit": (ptr, p_i32, i32, i32, ptr),
    "sw_partition_write_back": (ptr, p_i32, i32, ptr),
    "sw_partition_release": (ptr, p_i32, i32, ptr),
    "sw_partition_counter": (ptr, text, p_i64),
    "sw_partition_counter_key": (ptr, i32, out_text),
    "sw_prefetch_begin_pass": (ptr, i32, ptr),
    "sw_prefetch_enter": (ptr, i32, ptr),
    "sw_prefetch_leave": (ptr, i32, ptr),
    "sw_prefetch_end_pass": (ptr, ptr),
    "sw_prefetch_join": (ptr, i32, ptr),
    # reducer.h
    "sw_reducer_config_init": (POINTER(sw_reducer_config), size),
    "sw_reducer_create": (ptr, ptr, POINTER(sw_reducer_config), out),
    "sw_reducer_destroy": (ptr,),
    "sw_reducer_begin_pass": (ptr, i32, i32, ptr),
    "sw_reducer_enter": (ptr, i32),
    "sw_reducer_leave": (ptr, i32, ptr),
    "sw_reducer_add_gradient": (ptr, i32, ptr, i32, ptr),
    "sw_reducer_add_gradients": (ptr, p_i32, POINTER(ptr), p_i32, i32, ptr),
    "sw_reducer_gradient_buffer": (ptr, i32, i32, out, ptr),
    "sw_reducer_end_pass": (ptr, ptr),
    "sw_reducer_finish": (ptr, ptr),
    "sw_reducer_shard": (ptr, i32, i32, POINTER(sw_shard), p_i32),
    "sw_reducer_norms": (ptr, p_f64, ptr),
    "sw_reducer_clear": (ptr, ptr),
    "sw_reducer_counter": (ptr, text, p_i64),
    "sw_reducer_counter_key": (ptr, i32, out_text),
    # optimizer.h
    "sw_optimizer_config_init": (POINTER(sw_optimizer_config), size),
    "sw_plan_memory": (ptr, POINTER(sw_optimizer_config), i32, POINTER(sw_memory_plan), size),
    "sw_optimizer_create": (ptr, ptr, POINTER(sw_optimizer_config), out),
    "sw_optimizer_destroy": (ptr,),
    "sw_optimizer_partition": (ptr, out),
    "sw_optimizer_reducer": (ptr, out),
    "sw_optimizer_get_plan": (ptr, POINTER(sw_memory_plan), size),
    "sw_group_settings_init": (POINTER(sw_group_settings), size),
    "sw_optimizer_set_group": (ptr, i32, POINTER(sw_group_settings)),
    "sw_optimizer_get_group": (ptr, i32, POINTER(sw_group_settings), size),
    "sw_optimizer_begin_pass": (ptr, i32, i32, ptr),
    "sw_optimizer_enter": (ptr, i32, ptr),
    "sw_optimizer_leave": (ptr, i32, ptr),
    "sw_optimizer_add_gradient": (ptr, i32, ptr, i32, ptr),
    "sw_optimizer_end_pass": (ptr, ptr),
    "sw_optimizer_begin_recompute": (ptr, i32, ptr),
    "sw_optimizer_end_recompute": (ptr, i32, ptr),
    "sw_optimizer_get_phase": (ptr, POINTER(sw_phase), size),
    "sw_optimizer_compare_weights": (ptr, ptr),
    "sw_optimizer_loss_scale": (ptr, p_f64),
    "sw_optimizer_set_loss_scale": (ptr, f64),
    "sw_optimizer_step": (ptr, POINTER(sw_step_result), size, ptr),
    "sw_optimizer_local_norm": (ptr, p_f64, ptr),
    "sw_optimizer_apply": (ptr, f64, POINTER(sw_step_result), size, ptr),
    "sw_optimizer_read_state": (ptr, i32, i32, ptr, p_i64, ptr),
    "sw_optimizer_write_state": (ptr, i32, i32, ptr, p_i64, ptr),
    "sw_optimizer_counter": (ptr, text, p_i64),
    "sw_optimizer_counter_key": (ptr, i32, out_text),
    # rule.h
    "sw_model_add_rule": (ptr, text, i32, p_i32, i32, p_i32),
    "sw_model_add_state": (ptr, i32, text, i32),
    "sw_update_config_init": (POINTER(sw_update_config), size),
    "sw_optimizer_begin_update": (
        ptr,
        i32,
        POINTER(sw_update_config),
        POINTER(sw_step_result),
        size,
        ptr,
    ),
    "sw_optimizer_next_batch": (ptr, p_i32, ptr),
    "sw_optimizer_get_piece": (ptr, i32, POINTER(sw_piece), size),
    "sw_optimizer_end_update": (ptr, ptr),
    "sw_optimizer_read_array": (ptr, i32, text, ptr, i64, ptr),
    "sw_optimizer_write_array": (ptr, i32, text, ptr, i64, ptr),
    "sw_optimizer_state_shard": (ptr, i32, text, i32, POINTER(sw_shard), ptr),
}
