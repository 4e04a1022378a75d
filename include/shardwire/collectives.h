/** Collectives, sends and receives, with NCCL's argument order and aliasing rules.
 *
 *  Each is ordered on `stream` (see memory.h). Buffers are memory of the communicator's device and
 *  stay the caller's; they must be left alone until the work has ended. Any overlap but the one
 *  named is refused. After a communication failure the content of `recv` is undefined.
 *
 *  Ranks number their collective calls to pair them. A refused call changes no data but takes its
 *  number, so ranks that made the call get an error instead of pairing with this rank's next
 *  one. */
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

/** Reduces `count` elements and gives rank `root` the result. Other ranks may give NULL for `recv`.
 *  In place when send == recv. */
SW_API sw_status sw_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                           int32_t root, sw_comm* comm, sw_stream* stream);

/** Puts each rank's `count` elements at `recv` of rank `root`, in rank order. Other ranks may give
 *  NULL for `recv`. In place when send == recv + root * count. */
SW_API sw_status sw_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                           int32_t root, sw_comm* comm, sw_stream* stream);

/** Gives rank r the r-th `count` of the W * count elements at `send` of rank `root`. Other ranks
 *  may give NULL for `send`. In place when recv == send + root * count. */
SW_API sw_status sw_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype,
                            int32_t root, sw_comm* comm, sw_stream* stream);

/** Sends rank r the r-th `count` of the W * count elements at `send`, and puts what rank r sends to
 *  this one at the r-th place of `recv`. Never in place. */
SW_API sw_status sw_all_to_all(const void* send, void* recv, int64_t count, sw_dtype dtype,
                               sw_comm* comm, sw_stream* stream);

/** As sw_all_to_all, with send_counts[r] elements for rank r and recv_counts[r] from it, both end
 *  to end. A count may be zero. What a rank sends to another must be what that one expects. */
SW_API sw_status sw_all_to_all_v(const void* send, const int64_t* send_counts, void* recv,
                                 const int64_t* recv_counts, sw_dtype dtype, sw_comm* comm,
                                 sw_stream* stream);

/** Makes later work on `stream` wait until every rank's stream has reached its barrier. */
SW_API sw_status sw_barrier(sw_comm* comm, sw_stream* stream);

/** Stands in for a collective that the caller's own checks have refused, as a binding's do. Ranks
 *  that made the call get an error, with `reason` until this rank goes on. Does not block. */
SW_API sw_status sw_refuse(const char* reason, sw_comm* comm);

/** Sends `count` elements to rank `peer`, as a message that involves only those two ranks. The n-th
 *  send to a rank pairs with that rank's n-th receive from the sender, and both must give the same
 *  count and type. Each ends only once the other has begun, so two ranks that both send first wait
 *  for the timeout: use an sw_group.
 *
 *  On the host, a message waits for its stream, and for earlier messages from the same sender to
 *  the same receiver. On CUDA, all of a communicator's calls run in the order in which they were
 *  made. A rank sends to itself only in a group that also has the receive, as a plain copy on the
 *  stream. */
SW_API sw_status sw_send(const void* send, int64_t count, sw_dtype dtype, int32_t peer,
                         sw_comm* comm, sw_stream* stream);

/** Receives `count` elements from rank `peer`, under the rules of sw_send. */
SW_API sw_status sw_recv(void* recv, int64_t count, sw_dtype dtype, int32_t peer, sw_comm* comm,
                         sw_stream* stream);

/** As sw_refuse, for the message from `sender` to `receiver`, one of which is this rank. */
SW_API sw_status sw_refuse_message(const char* reason, int32_t sender, int32_t receiver,
                                   sw_comm* comm);

/** Several collectives and messages that run together, of which none may write what another reads
 *  or writes. The collectives run first, as one call. Then all of the messages proceed together, so
 *  they can't wait for each other.
 *
 *  The functions that add a call check it, and don't communicate. A message that they refuse takes
 *  its number at once, as with sw_refuse_message. */
typedef struct sw_group sw_group;

/** Makes an empty group for calls on `comm`. */
SW_API sw_status sw_group_create(sw_comm* comm, sw_group** group);

/** Adds an sw_all_gather to the group. */
SW_API sw_status sw_group_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                     sw_group* group);

/** Adds an sw_reduce_scatter to the group. */
SW_API sw_status sw_group_reduce_scatter(const void* send, void* recv, int64_t count,
                                         sw_dtype dtype, sw_op op, sw_group* group);

/** Adds an sw_all_reduce to the group. */
SW_API sw_status sw_group_all_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                     sw_op op, sw_group* group);

/** Adds an sw_broadcast to the group. */
SW_API sw_status sw_group_broadcast(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                    int32_t root, sw_group* group);

/** Adds an sw_all_gather_v to the group. The counts are copied. */
SW_API sw_status sw_group_all_gather_v(const void* send, void* recv, const int64_t* counts,
                                       sw_dtype dtype, sw_group* group);

/** Adds an sw_reduce_scatter_v to the group. The counts are copied. */
SW_API sw_status sw_group_reduce_scatter_v(const void* send, void* recv, const int64_t* counts,
                                           sw_dtype dtype, sw_op op, sw_group* group);

/** Adds an sw_reduce to the group. */
SW_API sw_status sw_group_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                 sw_op op, int32_t root, sw_group* group);

/** Adds an sw_gather to the group. */
SW_API sw_status sw_group_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                 int32_t root, sw_group* group);

/** Adds an sw_scatter to the group. */
SW_API sw_status sw_group_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                  int32_t root, sw_group* group);

/** Adds an sw_all_to_all to the group. */
SW_API sw_status sw_group_all_to_all(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                     sw_group* group);

/** Adds an sw_all_to_all_v to the group. The counts are copied. */
SW_API sw_status sw_group_all_to_all_v(const void* send, const int64_t* send_counts, void* recv,
                                       const int64_t* recv_counts, sw_dtype dtype, sw_group* group);

/** Adds an sw_send to the group. */
SW_API sw_status sw_group_send(const void* send, int64_t count, sw_dtype dtype, int32_t peer,
                               sw_group* group);

/** Adds an sw_recv to the group. */
SW_API sw_status sw_group_recv(void* recv, int64_t count, sw_dtype dtype, int32_t peer,
                               sw_group* group);

/** Runs the group. Collective, even when empty, unless it has messages and nothing else. The group
 *  keeps its calls, and may be launched again or destroyed at once. */
SW_API sw_status sw_group_launch(sw_group* group, sw_stream* stream);

/** Frees the group. Work that it has launched goes on. */
SW_API sw_status sw_group_destroy(sw_group* group);

SW_END_DECLS

#endif
