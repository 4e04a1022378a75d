#include "api/boundary.hpp"
#include "comm/calls/checks.hpp"

using sw::Collective;
using sw::CollectiveKind;
using sw::Communicator;
using sw::api::checked;
using sw::api::guard;

struct sw_group : sw::api::Handle {
  std::shared_ptr<Communicator> comm;
  std::vector<Collective> members;
  bool independent = true;  // Known to be, so that launching again needs no second check.
};

namespace {

constexpr std::size_t kMaxGroup = std::size_t{1} << 24U;

// A collective as the caller gave it.
struct Arguments {
  CollectiveKind kind;
  const void* send = nullptr;
  void* recv = nullptr;
  int64_t count = 0;
  sw_dtype dtype = SW_UINT8;
  sw_op op = SW_SUM;
  int32_t root = 0;
  bool uneven = false;
  const int64_t* counts = nullptr;
};

Collective parse(const Arguments& given, const Communicator& comm) {
  Collective collective{.kind = given.kind,
                        .send = given.send,
                        .recv = given.recv,
                        .count = sw::api::to_size(given.count, "count"),
                        .type = sw::to_dtype(given.dtype),
                        .op = sw::to_op(given.op),
                        .root = given.root};
  if (given.uneven) {
    sw::require(given.counts != nullptr, "counts is null");
    for (const int64_t count : std::span(given.counts, static_cast<std::size_t>(comm.size()))) {
      collective.counts.push_back(sw::api::to_size(count, "an entry of counts"));
    }
  }
  sw::check_collective(collective, comm.rank(), comm.size(), comm.device());
  return collective;
}

// Submits the collectives that `prepare` returns. If it throws, the call still takes its number.
template <class Prepare>
void launch(Communicator& comm, sw_stream* stream, const Prepare& prepare) {
  sw::Stream* resolved = nullptr;
  std::span<const Collective> group;
  try {
    group = prepare();
    resolved = &sw::api::resolve(comm, stream);
  } catch (...) {
    comm.check();
    comm.refuse(sw::current_error().what());
    throw;
  }
  comm.submit(group, *resolved);
  if (stream == nullptr) comm.synchronize(*resolved);
}

sw_status run(const Arguments& given, sw_comm* handle, sw_stream* stream) {
  return guard([&] {
    Communicator& comm = *checked(handle, "comm").comm;
    Collective collective;
    launch(comm, stream, [&] {
      collective = parse(given, comm);
      return std::span(&collective, 1);
    });
  });
}

sw_status add(const Arguments& given, sw_group* handle) {
  return guard([&] {
    sw_group& group = checked(handle, "group");
    sw::require(group.members.size() < kMaxGroup, "the group has reached the limit of ", kMaxGroup,
                " collectives");
    group.members.push_back(parse(given, *group.comm));
    group.independent = false;
  });
}

}  // namespace

sw_status sw_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_comm* comm,
                        sw_stream* stream) {
  return run({CollectiveKind::all_gather, send, recv, count, dtype}, comm, stream);
}

sw_status sw_all_gather_v(const void* send, void* recv, const int64_t* counts, sw_dtype dtype,
                          sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::all_gather, send, recv, 0, dtype, SW_SUM, 0, true, counts}, comm,
             stream);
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

sw_status sw_barrier(sw_comm* comm, sw_stream* stream) {
  return run({CollectiveKind::barrier}, comm, stream);
}

sw_status sw_refuse(const char* reason, sw_comm* comm) {
  return guard([&] {
    Communicator& communicator = *checked(comm, "comm").comm;
    communicator.check();
    communicator.refuse(reason == nullptr ? "no reason was given" : reason);
  });
}

sw_status sw_group_create(sw_comm* comm, sw_group** group) {
  return guard([&] {
    sw::api::output(group, "group") = nullptr;
    *group = new sw_group{{}, checked(comm, "comm").comm, {}};
  });
}

sw_status sw_group_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                              sw_group* group) {
  return add({CollectiveKind::all_gather, send, recv, count, dtype}, group);
}

sw_status sw_group_reduce_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                  sw_op op, sw_group* group) {
  return add({CollectiveKind::reduce_scatter, send, recv, count, dtype, op}, group);
}

sw_status sw_group_all_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                              sw_group* group) {
  return add({CollectiveKind::all_reduce, send, recv, count, dtype, op}, group);
}

sw_status sw_group_broadcast(const void* send, void* recv, int64_t count, sw_dtype dtype,
                             int32_t root, sw_group* group) {
  return add({CollectiveKind::broadcast, send, recv, count, dtype, SW_SUM, root}, group);
}

sw_status sw_group_launch(sw_group* group, sw_stream* stream) {
  return guard([&] {
    Communicator& comm = *checked(group, "group").comm;
    launch(comm, stream, [&] {
      if (!group->independent) sw::check_independent(group->members, comm.rank(), comm.size());
      group->independent = true;
      return std::span(group->members);
    });
  });
}

sw_status sw_group_destroy(sw_group* group) { return sw::api::destroy(group); }
