/** Collectives, with NCCL's argument order and aliasing rules.
 *
 *  Each is collective, and ordered on `stream` (see memory.h). Buffers are memory of the
 *  communicator's device and stay the caller's; they must be left alone until the work has ended.
 *  Any overlap but the one named is refused. A refused call changes no data but takes its call
 *  number, so ranks that made the call get an error instead of pairing with this rank's next one.
 *  After a communication failure the content of `recv` is undefined. */
#ifndef SHARDWIRE_COLLECTIVES_H
#define SHARDWIRE_COLLECTIVES_H

#include <shardwire/memory.h>

SW_BEGIN_DECLS

/** Puts each rank's `count` elements at `recv`, in rank order.
 *  In place when send == recv + rank * count. */
SW_API sw_status sw_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                               sw_comm* comm, sw_stream* stream);

/** As sw_all_gather, with counts[r] elements from rank r, end to end. A count may be zero.
 *  In place when `send` is this rank's part of `recv`. */
SW_API sw_status sw_all_gather_v(const void* send, void* recv, const int64_t* counts,
                                 sw_dtype dtype, sw_comm* comm, sw_stream* stream);

/** Reduces W * count elements over the ranks, and gives rank r the r-th `count` of them.
 *  In place when recv == send + rank * count. */
SW_API sw_status sw_reduce_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                   sw_op op, sw_comm* comm, sw_stream* stream);

/** As sw_reduce_scatter, with counts[r] elements for rank r. A count may be zero.
 *  In place when `recv` is this rank's part of `send`. */
SW_API sw_status sw_reduce_scatter_v(const void* send, void* recv, const int64_t* counts,
                                     sw_dtype dtype, sw_op op, sw_comm* comm, sw_stream* stream);

/** Reduces `count` elements and gives every rank the result. In place when send == recv. */
SW_API sw_status sw_all_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype,
                               sw_op op, sw_comm* comm, sw_stream* stream);

/** Copies `send` of rank `root` to every `recv`. Other ranks may give NULL for `send`.
 *  In place when send == recv. */
SW_API sw_status sw_broadcast(const void* send, void* recv, int64_t count, sw_dtype dtype,
                              int32_t root, sw_comm* comm, sw_stream* stream);

/** Later work on `stream` waits until every rank's stream has reached its barrier. */
SW_API sw_status sw_barrier(sw_comm* comm, sw_stream* stream);

/** Stands in for a collective that the caller's own checks have refused, as a binding's do. Ranks
 *  that made the call get an error, with `reason` until this rank goes on. Does not block. */
SW_API sw_status sw_refuse(const char* reason, sw_comm* comm);

/** Several collectives that run as one call. None may write what another one reads or writes. */
typedef struct sw_group sw_group;

SW_API sw_status sw_group_create(sw_comm* comm, sw_group** group);

/** Each of these checks a collective and adds it to the group. They don't communicate. */
SW_API sw_status sw_group_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                     sw_group* group);
SW_API sw_status sw_group_reduce_scatter(const void* send, void* recv, int64_t count,
                                         sw_dtype dtype, sw_op op, sw_group* group);
SW_API sw_status sw_group_all_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                     sw_op op, sw_group* group);
SW_API sw_status sw_group_broadcast(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                    int32_t root, sw_group* group);

/** Runs the group's collectives. Collective. The group keeps them, and may be launched again or
 *  destroyed at once. */
SW_API sw_status sw_group_launch(sw_group* group, sw_stream* stream);

SW_API sw_status sw_group_destroy(sw_group* group);

SW_END_DECLS

#endif
