/** Partitioned parameters: each rank holds a shard, and units are gathered whole while in use.
 *
 *  Callers see true lengths only. Calls that take a stream may use different ones, as long as the
 *  caller orders those streams as it would for its own memory. */
#ifndef SHARDWIRE_PARTITION_H
#define SHARDWIRE_PARTITION_H

#include <shardwire/memory.h>
#include <shardwire/model.h>

SW_BEGIN_DECLS

/** A model's parameters, sharded over the ranks of a communicator. */
typedef struct sw_partition sw_partition;

/** Callbacks through which the caller's allocator provides the memory of partitioned buffers (see
 *  model.h). Give both or neither. They run on the thread that called the library, and must not
 *  call back into it. */
typedef struct sw_gather_memory {
  /** Returns `bytes` of device memory for `buffer`, aligned to 16 bytes, or NULL on failure. The
   *  gather waits for the work that is on the caller's stream at that time. */
  void* (*acquire)(void* user, int32_t buffer, int64_t bytes);
  /** Takes the memory back. Later work on the caller's stream may reuse it. */
  void (*release)(void* user, int32_t buffer, void* data);
  void* user; /**< The first argument of both. */
} sw_gather_memory;

/** The settings of sw_partition_create. */
typedef struct sw_partition_config {
  size_t size; /**< The size of the caller's struct, which the library sets. */
  /** A unit of at most this many bytes is resident: whole on every rank, at a fixed address in the
   *  library's memory. SW_AUTO (the default) is 256 KiB; 0 keeps none. */
  int64_t keep_bytes;
  /** How far a prefetcher gathers ahead; 0 is off. SW_AUTO (the default): the largest unit that is
   *  not outer, or an eighth of the model up to 32 MiB if that is more. */
  int64_t prefetch_bytes;
  /** Nonzero: the shards of units that are not resident live in pinned host memory. */
  int32_t offload;
  /** Nonzero (the default): gathers run on a side stream. */
  int32_t overlap;
  /** Memory for gathered units. With no callbacks (the default), it is the library's pool. */
  sw_gather_memory memory;
} sw_partition_config;

/** Fills `config`, of which the caller has `size` bytes, with the defaults. */
SW_API sw_status sw_partition_config_init(sw_partition_config* config, size_t size);

/** Allocates the shards, all zero; NULL means the default config. Collective; blocks. It fails on
 *  every rank if their models or settings differ, or if one can't allocate. */
SW_API sw_status sw_partition_create(sw_comm* comm, const sw_model* model,
                                     const sw_partition_config* config, sw_partition** partition);

/** Waits for the partition's work, releases what is gathered, and frees the shards. */
SW_API sw_status sw_partition_destroy(sw_partition* partition);

/** Where a tensor lies when its unit is gathered, and which of its elements this rank holds. */
typedef struct sw_tensor_info {
  size_t size;  /**< The size of the caller's struct, which the library sets. */
  int32_t unit; /**< Its unit. */
  /** Its partitioned buffer, as the sw_gather_memory callbacks number them. */
  int32_t buffer;
  int32_t resident;     /**< Nonzero: the unit is whole on every rank at all times. */
  int64_t offset_bytes; /**< From the start of the buffer. */
  int64_t buffer_bytes; /**< The size of the whole buffer. */
  int64_t shard_begin;  /**< The first element of this rank's shard, as in sw_shard. */
  int64_t shard_count;  /**< The number of elements in that shard. */
  /** This rank's replica under an optimizer's `shard_size`, from 0. The ranks of each replica own
   *  all elements once. */
  int64_t replica;
  /** How many elements this rank keeps of each of the tensor's state arrays (see rule.h). It is
   *  `shard_count`, but 0 for a frozen tensor. Under SW_RULE_WHOLE it is all of them on the
   *  tensor's owner, and 0 elsewhere. */
  int64_t state_count;
} sw_tensor_info;

/** Fills `info`, of which the caller has `size` bytes. */
SW_API sw_status sw_partition_tensor_info(sw_partition* partition, int32_t tensor,
                                          sw_tensor_info* info, size_t size);

/** Sets the elements [begin, begin + count) of a tensor from `values`, in host or device memory,
 *  converting among fp32, fp16 and bf16. This rank keeps what it holds of them: its shard, any
 *  whole copy, and an optimizer's master weights (unrounded). So either every rank writes the same
 *  values, or each writes its shard and then all publish. Waits for `stream`, and blocks. */
SW_API sw_status sw_partition_write(sw_partition* partition, int32_t tensor, int64_t begin,
                                    int64_t count, const void* values, sw_dtype dtype,
                                    sw_stream* stream);

/** Copies a whole tensor, in its own type, to host or device memory. A rank that wants no copy
 *  gives NULL. Collective; waits for `stream`, and blocks. It gathers the tensor's whole unit, so
 *  gather that once before reading many of its tensors. */
SW_API sw_status sw_partition_read(sw_partition* partition, int32_t tensor, void* values,
                                   sw_stream* stream);

/** Gives this rank's part of a tensor, for a caller that applies its own update and then publishes.
 *  An optimizer at stage 3 may keep only master weights for a 16-bit tensor. This call then blocks,
 *  and has the shard of the tensor's buffer stored from now on, as spill (memory beyond the plan).
 *  A shard on disk has no address, and is SW_ERROR_STATE. */
SW_API sw_status sw_partition_shard(sw_partition* partition, int32_t tensor, sw_shard* shard);

/** Brings every whole copy up to date with the ranks' shards. Collective. An optimizer's master
 *  weights follow wherever a shard was edited; if it has any, the call blocks. */
SW_API sw_status sw_partition_publish(sw_partition* partition, sw_stream* stream);

/** Starts gathering `count` units in one call. Collective; returns before the data has arrived.
 *  Work put on `stream` afterwards sees whole tensors, which stay valid until the matching release.
 *  Gathers nest. While every unit is held so, passes don't gather, and need no other rank
 *  unless they reduce. */
SW_API sw_status sw_partition_gather(sw_partition* partition, const int32_t* units, int32_t count,
                                     sw_stream* stream);

/** Gives the address of a whole tensor. An error unless its unit is resident, gathered or
 *  entered. */
SW_API sw_status sw_partition_data(sw_partition* partition, int32_t tensor, void** data);

/** Gives memory that is registered with NCCL, for an acquire callback to hand out: as much as the
 *  memory plan counts for gathered units, aligned to 256 bytes. The partition owns it. Every rank
 *  must place a buffer at the same offset in it, or none may. `bytes` is 0 without callbacks, or
 *  unless SHARDWIRE_NCCL_REGISTER asks for registration. Collective; blocks. */
SW_API sw_status sw_partition_gather_pool(sw_partition* partition, void** data, int64_t* bytes);

/** Says that the caller has copied a gathered or entered buffer from its acquire callback's memory
 *  to `data`, which is device memory aligned to 16 bytes, and stays the caller's. The library uses
 *  `data` until the buffer is released. The release callback still gets the first address. */
SW_API sw_status sw_partition_move_gathered(sw_partition* partition, int32_t buffer, void* data);

/** Makes rank `root`'s whole copy of gathered units the value on every rank, after the caller has
 *  edited it. Master weights follow wherever the value changed. Collective; blocks. */
SW_API sw_status sw_partition_commit(sw_partition* partition, const int32_t* units, int32_t count,
                                     int32_t root, sw_stream* stream);

/** Takes this rank's shard from its own whole copy of gathered or entered units, after every rank
 *  has made the same edit. Local; blocks. If the copies differed, an optimizer's steps and saves
 *  fail with SW_ERROR_MISMATCH until the units are committed or a checkpoint is loaded (for a
 *  resident unit, only with `follow_edits`). */
SW_API sw_status sw_partition_write_back(sw_partition* partition, const int32_t* units,
                                         int32_t count, sw_stream* stream);

/** Ends a gather. The memory is reused after the work that is on `stream` now. */
SW_API sw_status sw_partition_release(sw_partition* partition, const int32_t* units, int32_t count,
                                      sw_stream* stream);

/** Reads a counter, such as "gathered_bytes_peak". An unknown key is an error. */
SW_API sw_status sw_partition_counter(sw_partition* partition, const char* key, int64_t* value);

/** The key of counter number `index`, or NULL past the last. The library owns the text. */
SW_API sw_status sw_partition_counter_key(sw_partition* partition, int32_t index, const char** key);

/** The kind of a pass through the model. Each has its own record of the order in which units are
 *  used. */
typedef int32_t sw_pass;
enum {
  SW_PASS_NONE = -1,    /**< Between passes; only the library gives this value. */
  SW_PASS_FORWARD = 0,  /**< A forward pass that a backward pass will follow. */
  SW_PASS_BACKWARD = 1, /**< A backward pass, which gives gradients. */
  SW_PASS_EVALUATE = 2  /**< A forward pass with no backward pass. */
};

/** Begins a pass. The prefetcher records the order in which one pass uses units, and gathers ahead
 *  in the next. Passes don't nest. The counters "prefetch_hits", "prefetch_misses" and
 *  "prefetch_waits" tell how well that works.
 *
 *  Ranks may skip units, repeat them or enter them in another order, and may make different numbers
 *  of passes. A gather needs every rank. So in this call, sw_prefetch_enter, sw_prefetch_leave and
 *  sw_prefetch_end_pass, a rank takes part in what others need, and may block until each has made
 *  such a call or a join. */
SW_API sw_status sw_prefetch_begin_pass(sw_partition* partition, sw_pass pass, sw_stream* stream);

/** Begins a use of a unit. Work put on `stream` afterwards sees the unit whole, until it is left.
 *  Entries nest. */
SW_API sw_status sw_prefetch_enter(sw_partition* partition, int32_t unit, sw_stream* stream);

/** Ends a use of a unit. Its memory may be reused after the work that is on `stream` now. */
SW_API sw_status sw_prefetch_leave(sw_partition* partition, int32_t unit, sw_stream* stream);

/** Ends the pass, and leaves every unit that is still entered. Blocks until no rank needs more of
 *  the pass. */
SW_API sw_status sw_prefetch_end_pass(sw_partition* partition, sw_stream* stream);

/** When sw_prefetch_join returns. */
typedef int32_t sw_join;
enum {
  SW_JOIN_ALL = 0, /**< When every rank has made such a join. Collective. */
  /** When no rank wants a forward or an evaluation pass: each is in a join, a step or the start of
   *  a backward pass. It does nothing while every unit is resident or held by
   *  sw_partition_gather. */
  SW_JOIN_FORWARD = 1
};

/** Takes part in the passes that other ranks still make. Call it before ranks that may have used
 *  different units, or made different passes, meet in another collective call. Finishing gradients,
 *  a step, a save and a load need none. An optimizer's partition also takes part in reductions,
 *  with no gradients of its own. Inside a pass, either kind ends when no rank needs more of that
 *  pass for now. Blocks. */
SW_API sw_status sw_prefetch_join(sw_partition* partition, sw_join until, sw_stream* stream);

SW_END_DECLS

#endif
