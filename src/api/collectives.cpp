#include "api/calls.hpp"

using sw::CollectiveKind;
using sw::Communicator;
using sw::api::checked;
using sw::api::guard;
using sw::api::or_refuse;
using sw::api::resolve;

namespace {

sw_status run(const sw::api::CollectiveArguments& given, sw_comm* handle, sw_stream* stream) {
  return guard([&] {
    Communicator& comm = *checked(handle, "comm").comm;
    sw::Stream* resolved = nullptr;
    const sw::Collective collective = or_refuse(
        comm,
        [&] {
          resolved = &resolve(comm, stream);
          return parse(given, comm);
        },
        [&](const char* reason) { comm.refuse(reason); });
    comm.submit({&collective, 1}, *resolved);
    if (stream == nullptr) comm.synchronize(*resolved);
  });
}

sw_status run_message(const sw::api::MessageArguments& given, sw_comm* handle, sw_stream* stream) {
  return guard([&] {
    Communicator& comm = *checked(handle, "comm").comm;
    sw::require(given.peer != comm.rank(), "peer ", given.peer,
                " is this rank, which needs a group that has both the send and the receive");
    sw::Stream* resolved = nullptr;
    const sw::Message message = or_refuse(
        comm,
        [&] {
          resolved = &resolve(comm, stream);
          return parse(given, comm);
        },
        [&](const char* reason) {
          comm.refuse(reason, {given.sends, given.peer});
        });
    comm.submit_messages({&message, 1}, *resolved);
    if (stream == nullptr) comm.synchronize(*resolved);
  });
}

const char* or_no_reason(const char* reason) {
  return reason == nullptr ? "no reason was given" : reason;
}

}  // namespace

sw_status sw_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_comm* comm,
                        sw_stream* stream) {
  return run({CollectiveKind::all_gather, send, recv, count, dtype}, comm, stream);
}

sw_status sw_all_gather_v(const void* send, void* recv, const int64_t* counts, sw_dtype dtype,
                          sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::all_gather, send, recv, 0, dtype, SW_SUM, 0, true, nullptr, counts},
             comm, stream);
}

sw_status sw_reduce_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                            sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::reduce_scatter, send, recv, count, dtype, op}, comm, stream);
}

sw_status sw_reduce_scatter_v(const void* send, void* recv, const int64_t* counts, sw_dtype dtype,
                              sw_op op, sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::reduce_scatter, send, recv, 0, dtype, op, 0, true, counts}, comm,
             stream);
}

sw_status sw_all_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                        sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::all_reduce, send, recv, count, dtype, op}, comm, stream);
}

sw_status sw_broadcast(const void* send, void* recv, int64_t count, sw_dtype dtype, int32_t root,
                       sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::broadcast, send, recv, count, dtype, SW_SUM, root}, comm, stream);
}

sw_status sw_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                    int32_t root, sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::reduce, send, recv, count, dtype, op, root}, comm, stream);
}

sw_status sw_gather(const void* send, void* recv, int64_t count, sw_dtype dtype, int32_t root,
                    sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::gather, send, recv, count, dtype, SW_SUM, root}, comm, stream);
}

sw_status sw_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype, int32_t root,
                     sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::scatter, send, recv, count, dtype, SW_SUM, root}, comm, stream);
}

sw_status sw_all_to_all(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_comm* comm,
                        sw_stream* stream) {
  return run({CollectiveKind::all_to_all, send, recv, count, dtype}, comm, stream);
}

sw_status sw_all_to_all_v(const void* send, const int64_t* send_counts, void* recv,
                          const int64_t* recv_counts, sw_dtype dtype, sw_comm* comm,
                          sw_stream* stream) {
  return run(
      {CollectiveKind::all_to_all, send, recv, 0, dtype, SW_SUM, 0, true, send_counts, recv_counts},
      comm, stream);
}

sw_status sw_send(const void* send, int64_t count, sw_dtype dtype, int32_t peer, sw_comm* comm,
                  sw_stream* stream) {
  return run_message({true, send, count, dtype, peer}, comm, stream);
}

sw_status sw_recv(void* recv, int64_t count, sw_dtype dtype, int32_t peer, sw_comm* comm,
                  sw_stream* stream) {
  return run_message({false, recv, count, dtype, peer}, comm, stream);
}

sw_status sw_barrier(sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::barrier}, comm, stream);
}

sw_status sw_refuse(const char* reason, sw_comm* comm) {
  return guard([&] {
    Communicator& communicator = *checked(comm, "comm").comm;
    communicator.check();
    communicator.refuse(or_no_reason(reason));
  });
}

sw_status sw_refuse_message(const char* reason, int32_t sender, int32_t receiver, sw_comm* comm) {
  return guard([&] {
    Communicator& communicator = *checked(comm, "comm").comm;
    communicator.check();
    const bool sends = sender == communicator.rank();
    sw::require(sends || receiver == communicator.rank(), "neither sender ", sender,
                " nor receiver ", receiver, " is this rank");
    communicator.refuse(or_no_reason(reason), {sends, sends ? receiver : sender});
  });
}
