/** Gradient sync: whole gradients go in, and each rank gets its shard of their reduction.
 *
 *  Gradients add up in fp32 over all passes until they are cleared. Ranks may give gradients for
 *  different tensors, in any order; a missing one counts as zero. A unit closes when backward has
 *  left it as often as forward entered it. Buckets of closed units are reduce-scattered on a side
 *  stream, in the reverse order of rank 0's first forward pass. */
#ifndef SHARDWIRE_REDUCER_H
#define SHARDWIRE_REDUCER_H

#include <shardwire/partition.h>

SW_BEGIN_DECLS

/** A model's gradients: their buckets, and this rank's shards of their reduction. */
typedef struct sw_reducer sw_reducer;

/** When a backward pass's gradients are reduced. Ranks may differ. */
typedef int32_t sw_sync;
enum {
  SW_SYNC_DEFAULT = 0, /**< Deferred at stage 1, or with `defer`; otherwise now. */
  SW_SYNC_NOW = 1,     /**< During the pass, together with those deferred before it. */
  SW_SYNC_DEFER = 2    /**< Later: the pass only adds up whole gradients locally. */
};

/** The settings of sw_reducer_create. */
typedef struct sw_reducer_config {
  size_t size; /**< The size of the caller's struct, which the library sets. */
  /** The most bytes in a bucket; a larger unit travels alone. SW_AUTO (the default): an eighth of
   *  the gradients, up to 32 MiB. */
  int64_t bucket_bytes;
  /** The type on the wire: SW_FLOAT32 (the default), SW_FLOAT16 or SW_BFLOAT16, to which each
   *  rank's sum is rounded. SW_AUTO rounds nothing. It is for a caller that gives each tensor one
   *  gradient in a pass, in the tensor's own type: those are kept and sent as they are, and summed
   *  in fp32 by their owner. Any other gradient, and a sum over deferred passes, travels as fp32.
   *  On CUDA with shards on several machines, SW_AUTO means SW_FLOAT32. */
  sw_dtype reduce_dtype;
  /** SW_AVG (the default) or SW_SUM, over ranks. */
  sw_op op;
  /** Nonzero: passes defer by default, and whole gradients get memory of their own. */
  int32_t defer;
  /** Nonzero (the default): reductions run on a side stream. */
  int32_t overlap;
} sw_reducer_config;

/** Fills `config`, of which the caller has `size` bytes, with the defaults. */
SW_API sw_status sw_reducer_config_init(sw_reducer_config* config, size_t size);

/** Allocates the buckets and the gradient shards; NULL means the default config. Collective;
 *  blocks. It fails on every rank if their models or settings differ, or if one can't allocate. */
SW_API sw_status sw_reducer_create(sw_comm* comm, const sw_model* model,
                                   const sw_reducer_config* config, sw_reducer** reducer);

/** Waits for the reducer's work and frees it. */
SW_API sw_status sw_reducer_destroy(sw_reducer* reducer);

/** Begins a pass. Passes don't nest. `sync` matters in a backward pass only. One that reduces needs
 *  every rank; a rank that is finishing its gradients or joining takes part with no new ones. Every
 *  other pass is local. */
SW_API sw_status sw_reducer_begin_pass(sw_reducer* reducer, sw_pass pass, sw_sync sync,
                                       sw_stream* stream);

/** Begins a use of a unit in this pass. */
SW_API sw_status sw_reducer_enter(sw_reducer* reducer, int32_t unit);

/** Ends a use of a unit. In a backward pass that may close the unit, and launch buckets. */
SW_API sw_status sw_reducer_leave(sw_reducer* reducer, int32_t unit, sw_stream* stream);

/** Adds a whole gradient (device memory; fp32, fp16 or bf16) at any time in a backward pass. Never
 *  communicates. Later work on `stream` may reuse `gradient`. Calls may give different streams:
 *  the additions run in the order of the calls, and a reduction waits for all before it. */
SW_API sw_status sw_reducer_add_gradient(sw_reducer* reducer, int32_t tensor, const void* gradient,
                                         sw_dtype dtype, sw_stream* stream);

/** As sw_reducer_add_gradient, with `count` entries in each of the three arrays. If one is refused,
 *  none is added. */
SW_API sw_status sw_reducer_add_gradients(sw_reducer* reducer, const int32_t* tensors,
                                          const void* const* gradients, const sw_dtype* dtypes,
                                          int32_t count, sw_stream* stream);

/** Lends device memory for the next gradient of a tensor whose unit is entered in a backward pass.
 *  Overwrite all of it with values of `dtype`, after the work on `stream`, and give it to
 *  sw_reducer_add_gradient before leaving the unit. The memory is the tensor's place in its bucket,
 *  so that nothing is copied, unless the gradient has to be converted or added to an earlier one.
 *  Then it is spill (memory beyond the plan). */
SW_API sw_status sw_reducer_gradient_buffer(sw_reducer* reducer, int32_t tensor, sw_dtype dtype,
                                            void** data, sw_stream* stream);

/** Ends the pass. One that reduces launches what is left, and blocks until every rank has ended
 *  it. */
SW_API sw_status sw_reducer_end_pass(sw_reducer* reducer, sw_stream* stream);

/** Finishes the gradients, by reducing what was deferred. Collective, between passes; takes part in
 *  other ranks' passes until all have called it. Work put on `stream` afterwards sees the finished
 *  shards. */
SW_API sw_status sw_reducer_finish(sw_reducer* reducer, sw_stream* stream);

/** After sw_reducer_finish, gives this rank's fp32 gradient of a tensor, as far as it lies in
 *  `tier` (only an optimizer that offloads has any on the host; synchronize before reading it). The
 *  caller may edit it. With an optimizer's `gradient_memory`, it lasts only until the gradients are
 *  cleared. `used` tells whether any rank gave a gradient. One of the two outputs may be NULL. */
SW_API sw_status sw_reducer_shard(sw_reducer* reducer, int32_t tensor, sw_tier tier,
                                  sw_shard* shard, int32_t* used);

/** After sw_reducer_finish, gives the 2-norm of each tensor's gradient over all ranks, with any
 *  loss scale still in it. `norms` is host memory with a place for each of the model's tensors. A
 *  norm is 0 for a tensor with no gradient, and not finite if an element isn't. With an optimizer's
 *  `all_slices`, it is that of the uncut tensor. Collective; blocks. */
SW_API sw_status sw_reducer_norms(sw_reducer* reducer, double* norms, sw_stream* stream);

/** Discards all gradients, between passes. Every rank must do so at the same point, or the next
 *  sw_reducer_finish discards them everywhere and fails with SW_ERROR_MISMATCH. */
SW_API sw_status sw_reducer_clear(sw_reducer* reducer, sw_stream* stream);

/** Reads a counter, such as "gradient_bytes_sent". An unknown key is an error. */
SW_API sw_status sw_reducer_counter(sw_reducer* reducer, const char* key, int64_t* value);

/** The key of counter number `index`, or NULL past the last. The library owns the text. */
SW_API sw_status sw_reducer_counter_key(sw_reducer* reducer, int32_t index, const char** key);

SW_END_DECLS

#endif
