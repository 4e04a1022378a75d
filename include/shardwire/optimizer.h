/** ZeRO stages 1 to 3: a partition, a reducer and a sharded update, with offload and a memory plan.
 *
 *  Stage 1 shards optimizer state, stage 2 also gradients, and stage 3 also parameters. 16-bit
 *  parameters get fp32 master weights. A master weight counts for as long as it rounds to its
 *  parameter, so an edit that is undone before the next step loses no precision. The built-in
 *  updates follow PyTorch's formulas. For an update of your own, see rule.h. */
#ifndef SHARDWIRE_OPTIMIZER_H
#define SHARDWIRE_OPTIMIZER_H

#include <shardwire/reducer.h>

SW_BEGIN_DECLS

/** A model's sharded parameters, gradients and optimizer state. */
typedef struct sw_optimizer sw_optimizer;

/** The built-in update. */
typedef int32_t sw_algorithm;
enum {
  SW_ADAMW = 0,        /**< Adam with decoupled weight decay. */
  SW_ADAM = 1,         /**< Adam, whose weight decay is added to the gradient. */
  SW_SGD = 2,          /**< Plain SGD, which holds no state; `momentum` must be 0. */
  SW_SGD_MOMENTUM = 3, /**< SGD with a momentum buffer. */
  /** None, and no state: the caller updates the shards, or only runs the model. */
  SW_NO_UPDATE = 4
};

/** As `shard_size`: the ranks of each machine form a replica, whatever their numbers. */
#define SW_SHARD_BY_MACHINE (-2)

/** As `offload_params`: parameter shards are offloaded to host memory, but never to disk. */
#define SW_PARAMS_IN_MEMORY (2)

/** The settings of sw_optimizer_create and sw_plan_memory. Where no default is named, it is SW_AUTO
 *  if the field takes that, and otherwise 0 or NULL. */
typedef struct sw_optimizer_config {
  size_t size;            /**< The size of the caller's struct, which the library sets. */
  int32_t stage;          /**< 1, 2 or 3 (the default). */
  sw_algorithm algorithm; /**< The default is SW_ADAMW. */
  /** The number of parameter groups, up to 2^20; some may be empty. SW_AUTO: as the model needs. */
  int32_t groups;
  /** Gradients are scaled by min(1, clip_norm / (norm + 1e-6)). 0 (the default) is off. */
  double clip_norm;

  int64_t bucket_bytes;   /**< As in sw_reducer_config. */
  int64_t prefetch_bytes; /**< As in sw_partition_config. */
  /** As in sw_partition_config. At stages 1 and 2 every unit is resident. */
  int64_t keep_bytes;
  sw_dtype reduce_dtype; /**< As in sw_reducer_config. The default is SW_FLOAT32. */
  /** Nonzero (the default): gathers and reductions run on side streams. */
  int32_t overlap;
  sw_gather_memory memory; /**< Memory for gathered units, as in sw_partition_config. */

  /** The share of gradient shards and optimizer state that lives in pinned host memory and is
   *  updated by the CPU, from 0 (the default) to 1. SW_AUTO: the smallest that fits the device. */
  double offload_ratio;
  /** At stage 3, 1 offloads the parameter shards too: to host memory, and with `disk_path` a share
   *  of them to disk. See also SW_PARAMS_IN_MEMORY. */
  int32_t offload_params;
  /** Bytes that the plan may take on the device. SW_AUTO: at creation, what is free there now; in
   *  sw_plan_memory, no limit. */
  int64_t device_limit_bytes;
  int64_t host_limit_bytes; /**< The same for the host tier. */

  /** The first loss scale. SW_AUTO: 65536 if a trained tensor is fp16, otherwise 1. */
  double loss_scale;
  /** The scale doubles after this many clean steps; 0 fixes it. SW_AUTO: 1000 if a trained tensor
   *  is fp16, otherwise 0. */
  int32_t loss_scale_window;
  /** The scale halves at this many overflows (default 1), and at each one after. The count starts
   *  again when it doubles. */
  int32_t hysteresis;
  /** Nonzero: that count also starts again after each clean step. */
  int32_t consecutive_hysteresis;
  /** Having to halve at this scale (default 1) is SW_ERROR_NUMERIC; the step is skipped. */
  double min_loss_scale;

  /** Nonzero: the caller may edit resident and gathered tensors in place, alike on every rank, with
   *  no further call. Each step and save then reads them once more, to find the edits. Ranks whose
   *  tensors differ get SW_ERROR_MISMATCH; for frozen tensors, within 16 steps. */
  int64_t follow_edits;

  /** With these callbacks, a partitioned buffer's gradient shard has memory only from its first
   *  reduction until the gradients are cleared, so that activations can use that memory before.
   *  Offloaded shards keep their own. The plan still counts it. */
  sw_gather_memory gradient_memory;

  /** Hybrid sharding: each run of this many consecutive ranks is a replica, which shards a whole
   *  copy of the state. Replicas average their gradient shards once in a step, and must be given
   *  the same weights. It must divide the number of ranks, or be SW_SHARD_BY_MACHINE. 0 (the
   *  default) shards over all ranks. */
  int64_t shard_size;

  /** Tensor parallelism: the optimizer's communicator has the ranks that hold one slice of a model,
   *  and this one has those of all slices. NULL (the default) is a whole model. It stays the
   *  caller's. Creation, finishing the gradients, their norms, steps and checkpoints are collective
   *  over it, so destroy it after those. Slices need the same number of ranks, settings and list of
   *  tensors. */
  sw_comm* all_slices;
  /** With `all_slices`: the number of this rank's slice, from 0. */
  int64_t slice;

  /** A folder, on a fast disk of this machine, for a share of the offloaded master weights,
   *  optimizer state and parameter shards. NULL (the default) keeps all in memory. The text is
   *  copied. The files have no names, so they end with the process. An I/O error poisons the
   *  communicator. */
  const char* disk_path;
  /** That share, from 0 to 1 (the default). SW_AUTO: the smallest that fits the host's limit. */
  double disk_ratio;
} sw_optimizer_config;

/** Fills `config`, of which the caller has `size` bytes, with the defaults. */
SW_API sw_status sw_optimizer_config_init(sw_optimizer_config* config, size_t size);

/** What one rank holds and sends. Where ranks differ, as under SW_RULE_WHOLE, it is the most that
 *  any holds. It leaves out NCCL, UCX, the CUDA context, and spill: what irregular passes take
 *  beyond the plan. */
typedef struct sw_memory_plan {
  size_t size;          /**< The size of the caller's struct, which the library sets. */
  int64_t device_bytes; /**< Memory in the device tier. */
  int64_t host_bytes;   /**< Memory in the host tier. */
  /** Of both: parameters, gradients, master weights and optimizer state. The rest is buffers. */
  int64_t state_bytes;
  double offload_ratio; /**< As given, or as chosen. */
  int32_t fits;         /**< Whether both tiers are within the config's limits. */
  /** Gradients, by each pass that reduces; at stage 1, by each step. */
  int64_t gradient_bytes_sent;
  /** Parameters, at most, by each forward and each backward pass. */
  int64_t gather_bytes_sent;
  int64_t publish_bytes_sent; /**< New weights of resident units, by each step. */
  int64_t replica_bytes_sent; /**< Gradients for other replicas, by each step. */
  /** The most host memory that background saves add to `host_bytes`, from the first one on.
   *  Replicas share the writing, so each may need less. */
  int64_t snapshot_bytes;
  int64_t disk_bytes; /**< State in files, beyond `state_bytes`. */
  double disk_ratio;  /**< As given, or as chosen; 0 without a path. */
} sw_memory_plan;

/** Plans a job on `world_size` ranks without allocating. The caller has `size` bytes at `plan`. */
SW_API sw_status sw_plan_memory(const sw_model* model, const sw_optimizer_config* config,
                                int32_t world_size, sw_memory_plan* plan, size_t size);

/** Allocates all state, with parameters zero: set them through the partition. NULL means the
 *  default config. Collective; blocks. It fails on every rank if their models or settings differ,
 *  or if the plan doesn't fit on one. */
SW_API sw_status sw_optimizer_create(sw_comm* comm, const sw_model* model,
                                     const sw_optimizer_config* config, sw_optimizer** optimizer);

/** Waits for the optimizer's work and frees it, with its partition and reducer. With a background
 *  save under way it is collective, and returns that save's failure after freeing. */
SW_API sw_status sw_optimizer_destroy(sw_optimizer* optimizer);

/** Gives the optimizer's own partition, which is valid as long as it is. Don't destroy it. */
SW_API sw_status sw_optimizer_partition(sw_optimizer* optimizer, sw_partition** partition);

/** Gives the optimizer's own reducer, which is valid as long as it is. Don't destroy it. */
SW_API sw_status sw_optimizer_reducer(sw_optimizer* optimizer, sw_reducer** reducer);

/** Gives the plan that the optimizer was made from. The caller has `size` bytes at `plan`. */
SW_API sw_status sw_optimizer_get_plan(sw_optimizer* optimizer, sw_memory_plan* plan, size_t size);

/** A parameter group's settings for the built-in update, with PyTorch's meanings. */
typedef struct sw_group_settings {
  size_t size;         /**< The size of the caller's struct, which the library sets. */
  double lr;           /**< The learning rate (default 1e-3). */
  double weight_decay; /**< The rate of weight decay (default 0). */
  double beta1;        /**< The decay of Adam's first moment (default 0.9). */
  double beta2;        /**< The decay of Adam's second moment (default 0.999). */
  double eps;          /**< Added to Adam's denominator (default 1e-8). */
  /** The momentum factor (default 0). Only SW_SGD_MOMENTUM takes another. */
  double momentum;
  double dampening; /**< The momentum's dampening (default 0). */
  /** Nonzero: Nesterov momentum, which needs a momentum and no dampening. */
  int32_t nesterov;
  int32_t maximize; /**< Nonzero: the update goes up the gradient. */
} sw_group_settings;

/** Fills `settings`, of which the caller has `size` bytes, with the defaults. */
SW_API sw_status sw_group_settings_init(sw_group_settings* settings, size_t size);

/** Sets a parameter group's settings, which may change before any step. Every rank must set the
 *  same ones. */
SW_API sw_status sw_optimizer_set_group(sw_optimizer* optimizer, int32_t group,
                                        const sw_group_settings* settings);

/** Gives a parameter group's settings. The caller has `size` bytes at `settings`. */
SW_API sw_status sw_optimizer_get_group(sw_optimizer* optimizer, int32_t group,
                                        sw_group_settings* settings, size_t size);

/** Begins a pass, as sw_prefetch_begin_pass and sw_reducer_begin_pass do; see both for the rules.
 *  At stages 1 and 2 every unit is resident. At stage 1, give the last pass of a step SW_SYNC_NOW
 *  to overlap its reduction with backward. Every pass since the last step counts. Ranks may take
 *  different paths only if the optimizer's calls, and not the partition's and the reducer's, begin
 *  and end passes. */
SW_API sw_status sw_optimizer_begin_pass(sw_optimizer* optimizer, sw_pass pass, sw_sync sync,
                                         sw_stream* stream);

/** Begins a use of a unit, as sw_prefetch_enter and sw_reducer_enter do. sw_partition_data then
 *  gives its tensors. */
SW_API sw_status sw_optimizer_enter(sw_optimizer* optimizer, int32_t unit, sw_stream* stream);

/** Ends a use of a unit, as sw_prefetch_leave and sw_reducer_leave do. */
SW_API sw_status sw_optimizer_leave(sw_optimizer* optimizer, int32_t unit, sw_stream* stream);

/** Adds a tensor's whole gradient in a backward pass, as sw_reducer_add_gradient does. */
SW_API sw_status sw_optimizer_add_gradient(sw_optimizer* optimizer, int32_t tensor,
                                           const void* gradient, sw_dtype dtype, sw_stream* stream);

/** Ends the pass, as sw_prefetch_end_pass and sw_reducer_end_pass do. */
SW_API sw_status sw_optimizer_end_pass(sw_optimizer* optimizer, sw_stream* stream);

/** Keeps a unit's tensors whole until sw_optimizer_end_recompute, so that activation checkpointing
 *  can run its forward again. Unlike sw_optimizer_enter, it does not count as a use that leads to
 *  gradients. Within a pass; it may block, as sw_prefetch_enter may. */
SW_API sw_status sw_optimizer_begin_recompute(sw_optimizer* optimizer, int32_t unit,
                                              sw_stream* stream);

/** Ends what sw_optimizer_begin_recompute began. */
SW_API sw_status sw_optimizer_end_recompute(sw_optimizer* optimizer, int32_t unit,
                                            sw_stream* stream);

/** How far this rank's gradients are on their way to the shards. */
typedef int32_t sw_gradient_state;
enum {
  SW_GRADIENTS_NONE = 0,     /**< There are none. */
  SW_GRADIENTS_LOCAL = 1,    /**< Some are whole on this rank, since a pass deferred them. */
  SW_GRADIENTS_REDUCING = 2, /**< A backward pass that reduces is under way. */
  SW_GRADIENTS_REDUCED = 3,  /**< All are on their way to the shards. */
  SW_GRADIENTS_FINISHED = 4  /**< The shards may be read. */
};

/** Where a rank is between two steps. */
typedef struct sw_phase {
  size_t size;                 /**< The size of the caller's struct, which the library sets. */
  sw_pass pass;                /**< The pass that is under way, or SW_PASS_NONE. */
  sw_gradient_state gradients; /**< How far the gradients are. */
  /** The backward passes that this rank has made or taken part in since the gradients were cleared.
   *  After a join with SW_JOIN_ALL, it is 0 only if it is so on every rank. */
  int64_t backward_passes;
} sw_phase;

/** Fills `phase`, of which the caller has `size` bytes. */
SW_API sw_status sw_optimizer_get_phase(sw_optimizer* optimizer, sw_phase* phase, size_t size);

/** Checks that all ranks have the same weights, as a save does: SW_ERROR_MISMATCH if they have
 *  edited them differently. Collective; blocks. */
SW_API sw_status sw_optimizer_compare_weights(sw_optimizer* optimizer, sw_stream* stream);

/** Gives the loss scale: what to multiply the loss by before backward. The step divides it out
 *  again. */
SW_API sw_status sw_optimizer_loss_scale(sw_optimizer* optimizer, double* scale);

/** Sets the loss scale, before a step's first backward pass. Every rank must set the same one. */
SW_API sw_status sw_optimizer_set_loss_scale(sw_optimizer* optimizer, double scale);

/** The outcome of a step or of a rule's update. */
typedef struct sw_step_result {
  size_t size; /**< The size of the caller's struct, which the library sets. */
  /** The gradients' 2-norm over all ranks and slices, before clipping. */
  double grad_norm;
  int32_t skipped; /**< Nonzero: a gradient was not finite, and this call changed no state. */
} sw_step_result;

/** Finishes the gradients, clips them, updates the tensors that any rank used, and clears the
 *  gradients. It leaves the tensors of a caller's rule to that rule. Collective, between passes;
 *  blocks until the norm is known. Work put on `stream` afterwards sees the new weights. `result`
 *  has `size` bytes, or is NULL. */
SW_API sw_status sw_optimizer_step(sw_optimizer* optimizer, sw_step_result* result, size_t size,
                                   sw_stream* stream);

/** Gives the sum of squares of this rank's finished gradient shards, without the loss scale. A step
 *  in three parts is sw_reducer_finish, this call and sw_optimizer_apply. The sum is not finite if
 *  a gradient isn't. Otherwise all ranks' sums add up to the squared norm, also over `all_slices`:
 *  only the first replica counts, and only slice 0 counts replicated tensors. Blocks. */
SW_API sw_status sw_optimizer_local_norm(sw_optimizer* optimizer, double* sum_of_squares,
                                         sw_stream* stream);

/** As sw_optimizer_step, but multiplies the gradients by `scale` instead of clipping them. A scale
 *  that is not finite, on any rank, skips the step. Slices must give the same. */
SW_API sw_status sw_optimizer_apply(sw_optimizer* optimizer, double scale, sw_step_result* result,
                                    size_t size, sw_stream* stream);

/** One of the fp32 arrays that the built-in update keeps for a tensor. */
typedef int32_t sw_state;
enum {
  SW_STATE_MASTER = 0,  /**< The fp32 weights. */
  SW_STATE_MOMENT1 = 1, /**< Adam's first moment, or the momentum buffer. */
  SW_STATE_MOMENT2 = 2  /**< Adam's second moment. */
};

/** Copies the state of this rank's shard of a trained tensor (see sw_tensor_info) to host
 *  memory, and tells how many updates the tensor has had. Either output may be NULL. Blocks. */
SW_API sw_status sw_optimizer_read_state(sw_optimizer* optimizer, int32_t tensor, sw_state state,
                                         float* values, int64_t* steps, sw_stream* stream);

/** The reverse of sw_optimizer_read_state, for a caller that keeps its own checkpoints. Either
 *  input may be NULL. Every rank must set the same `steps`. Master weights also set the parameter
 *  shard, as sw_partition_write does, so all ranks publish after the last of them. Blocks. */
SW_API sw_status sw_optimizer_write_state(sw_optimizer* optimizer, int32_t tensor, sw_state state,
                                          const float* values, const int64_t* steps,
                                          sw_stream* stream);

/** Reads one of the optimizer's, its partition's or its reducer's counters. */
SW_API sw_status sw_optimizer_counter(sw_optimizer* optimizer, const char* key, int64_t* value);

/** The key of counter number `index`, or NULL past the last. The library owns the text. */
SW_API sw_status sw_optimizer_counter_key(sw_optimizer* optimizer, int32_t index, const char** key);

SW_END_DECLS

#endif
