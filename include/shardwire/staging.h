/** Pinned host memory, and a pipeline that moves device memory through the CPU.
 *
 *  Pinned memory takes whole pages and no more. It lies on the NUMA node nearest the GPU, in huge
 *  pages where the system offers them, and counts in the communicator's host tier. If pinning is
 *  denied, the memory is pageable instead: everything works, copies are slower, and the counter
 *  "pageable_bytes" says so. A forked child does not inherit the memory. Every call is local. */
#ifndef SHARDWIRE_STAGING_H
#define SHARDWIRE_STAGING_H

#include <shardwire/memory.h>

SW_BEGIN_DECLS

/** Blocks of pinned memory, which are kept for reuse since pinning is slow. */
typedef struct sw_pinned_pool sw_pinned_pool;

/** A few pinned chunks, through which device memory passes while the CPU works on it. */
typedef struct sw_pipeline sw_pipeline;

/** Makes an empty pool that holds at most `limit_bytes`, in use and idle together. SW_AUTO: no
 *  limit. It also frees idle blocks rather than hold over four times its peak use. */
SW_API sw_status sw_pinned_pool_create(sw_comm* comm, int64_t limit_bytes, sw_pinned_pool** pool);

/** Gives a page-aligned block with undefined content: an idle one that is at most an eighth larger,
 *  or a new one. Zero bytes give NULL. It may block until the work on a released block has ended.
 */
SW_API sw_status sw_pinned_pool_acquire(sw_pinned_pool* pool, int64_t bytes, void** data);

/** Takes a block back; NULL does nothing. The block is not reused or freed before the work that is
 *  on `stream` now has ended, so it may be released right after a copy is queued. Does not block.
 */
SW_API sw_status sw_pinned_pool_release(sw_pinned_pool* pool, void* data, sw_stream* stream);

/** Returns the idle blocks to the system. Blocks until the work on them has ended. */
SW_API sw_status sw_pinned_pool_trim(sw_pinned_pool* pool);

/** Reads a counter: the pool's "bytes_in_use", "bytes_held", "allocations" and "reuses", or the
 *  whole host tier's "pinned_bytes" and "pageable_bytes". */
SW_API sw_status sw_pinned_pool_counter(sw_pinned_pool* pool, const char* key, int64_t* value);

/** The key of counter number `index`, or NULL past the last. The library owns the text. */
SW_API sw_status sw_pinned_pool_counter_key(sw_pinned_pool* pool, int32_t index, const char** key);

/** Waits for the work on released blocks, and frees all blocks, acquired ones too. */
SW_API sw_status sw_pinned_pool_destroy(sw_pinned_pool* pool);

/** Makes a pipeline that holds `depth` pinned chunks (1 to 64; SW_AUTO: 3) of `chunk_bytes` (a
 *  multiple of 256; SW_AUTO: 4 MiB). From 3 on, both copies overlap the CPU's work. */
SW_API sw_status sw_pipeline_create(sw_comm* comm, int64_t chunk_bytes, int32_t depth,
                                    sw_pipeline** pipeline);

/** Reads or writes `chunk`, which stands for bytes [offset, offset + bytes) of a run. It must not
 *  use the pipeline. Returns 0 on success. */
typedef int32_t (*sw_chunk_fn)(void* user, void* chunk, int64_t offset, int64_t bytes);

/** For each chunk in order: copies it from `source`, calls `work` on the calling thread, and copies
 *  it to `destination`. With a NULL source `work` must fill the chunks; a NULL destination or
 *  `work` leaves that step out. Source and destination are device or host memory, the same or
 *  disjoint. A run has at most 2^24 chunks.
 *
 *  The copies follow the work that is on `stream` now, and later work on it follows them. Blocks
 *  until the last `work` has returned. If one fails, the call returns SW_ERROR_CALLBACK with the
 *  earlier chunks written, the others untouched, and the pipeline still usable. */
SW_API sw_status sw_pipeline_run(sw_pipeline* pipeline, const void* source, void* destination,
                                 int64_t bytes, sw_chunk_fn work, void* user, sw_stream* stream);

/** Waits for the pipeline's copies, and frees it. */
SW_API sw_status sw_pipeline_destroy(sw_pipeline* pipeline);

SW_END_DECLS

#endif
