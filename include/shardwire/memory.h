/** Buffers, streams and events of a communicator's device.
 *
 *  Wherever a call takes a stream, its work is ordered on that stream and the call returns early.
 *  A NULL stream means "do it now": the call blocks until the work is done. An error in queued work
 *  is returned by the next call that waits for it. */
#ifndef SHARDWIRE_MEMORY_H
#define SHARDWIRE_MEMORY_H

#include <shardwire/comm.h>

SW_BEGIN_DECLS

/** A block of device memory that the library has allocated. */
typedef struct sw_buffer sw_buffer;

/** A queue whose work runs in order, while the caller goes on. */
typedef struct sw_stream sw_stream;

/** A mark in a stream's work, for which the caller or another stream can wait. */
typedef struct sw_event sw_event;

/** Allocates device memory that the transport uses with no extra copy. Its content is undefined.
 *  Ranks may mix such buffers with their own memory in one collective. */
SW_API sw_status sw_buffer_create(sw_comm* comm, int64_t bytes, sw_buffer** buffer);

/** Gives the buffer's address, which is aligned to 256 bytes. */
SW_API sw_status sw_buffer_data(sw_buffer* buffer, void** data);

/** Frees the buffer. Work that uses it must have ended. */
SW_API sw_status sw_buffer_destroy(sw_buffer* buffer);

/** Copies between any two places in host or device memory that don't overlap. */
SW_API sw_status sw_copy(sw_comm* comm, const void* source, void* destination, int64_t bytes,
                         sw_stream* stream);

/** Gives the bytes that the library holds in `tier` for this communicator, now and at their peak.
 *  Either output may be NULL. */
SW_API sw_status sw_memory_usage(sw_comm* comm, sw_tier tier, int64_t* in_use, int64_t* peak);

/** Makes a stream: on the host a queue with a thread, on CUDA a nonblocking cudaStream_t. */
SW_API sw_status sw_stream_create(sw_comm* comm, sw_stream** stream);

/** Wraps the caller's cudaStream_t (0 is a valid one), which must outlive the handle. */
SW_API sw_status sw_stream_wrap(sw_comm* comm, void* cuda_stream, sw_stream** stream);

/** Blocks until the stream's work has ended, or the communicator is poisoned. */
SW_API sw_status sw_stream_synchronize(sw_stream* stream);

/** Makes later work on `stream` wait for the latest record of `event`, if there is one. */
SW_API sw_status sw_stream_wait(sw_stream* stream, sw_event* event);

/** Waits for the work of a stream that the library made, and frees the handle. */
SW_API sw_status sw_stream_destroy(sw_stream* stream);

/** Makes an event that marks no work yet. */
SW_API sw_status sw_event_create(sw_comm* comm, sw_event** event);

/** Marks the work that is on `stream` now. */
SW_API sw_status sw_event_record(sw_event* event, sw_stream* stream);

/** Sets `done` to whether the marked work has ended. Does not block. */
SW_API sw_status sw_event_query(sw_event* event, int32_t* done);

/** Blocks until the marked work has ended, or the communicator is poisoned. */
SW_API sw_status sw_event_synchronize(sw_event* event);

/** Frees the event. */
SW_API sw_status sw_event_destroy(sw_event* event);

SW_END_DECLS

#endif
