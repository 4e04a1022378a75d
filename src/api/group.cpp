#include "api/calls.hpp"
#include "comm/calls/checks.hpp"

using sw::CollectiveKind;
using sw::Communicator;
using sw::Message;
using sw::api::checked;
using sw::api::guard;

struct sw_group : sw::api::Handle {
  std::shared_ptr<Communicator> comm;
  std::vector<sw::Collective> collectives{};
  std::vector<Message> messages{};

  // What check() makes of the messages, so that launching again needs no second check.
  bool ready = true;
  std::vector<Message> with_peers{};
  std::vector<Message> own_sends{};
  std::vector<Message> own_receives{};

  [[nodiscard]] bool is_collective() const { return !collectives.empty() || messages.empty(); }
};

namespace {

constexpr std::size_t kMaxGroup = std::size_t{1} << 24U;

sw_group& with_room(sw_group* handle) {
  sw_group& group = checked(handle, "group");
  sw::require(group.collectives.size() + group.messages.size() < kMaxGroup,
              "the group has reached the limit of ", kMaxGroup, " collectives and messages");
  group.ready = false;
  return group;
}

sw_status add(const sw::api::CollectiveArguments& given, sw_group* handle) {
  return guard([&] {
    sw_group& group = with_room(handle);
    group.collectives.push_back(parse(given, *group.comm));
  });
}

sw_status add_message(const sw::api::MessageArguments& given, sw_group* handle) {
  return guard([&] {
    sw_group& group = with_room(handle);
    Communicator& comm = *group.comm;
    group.messages.push_back(sw::api::or_refuse(
        comm, [&] { return parse(given, comm); },
        [&](const char* reason) {
          comm.refuse(reason, {given.sends, given.peer});
        }));
  });
}

void check(sw_group& group) {
  if (group.ready) return;
  const int rank = group.comm->rank();
  sw::check_independent(group.collectives, group.messages, rank, group.comm->size());
  for (auto* list : {&group.with_peers, &group.own_sends, &group.own_receives}) list->clear();
  for (const Message& message : group.messages) {
    auto& own = message.sends ? group.own_sends : group.own_receives;
    (message.peer == rank ? own : group.with_peers).push_back(message);
  }
  std::ranges::stable_sort(group.with_peers, {}, &Message::lane);
  sw::require(group.own_sends.size() == group.own_receives.size(), "the group has ",
              group.own_sends.size(), " sends to this rank itself, but ", group.own_receives.size(),
              " receives from it");
  for (std::size_t i = 0; i < group.own_sends.size(); ++i) {
    const Message& send = group.own_sends[i];
    const Message& receive = group.own_receives[i];
    sw::require(send.count == receive.count && send.type == receive.type, "this rank sends itself ",
                send.count, " x ", name_of(send.type), ", but expects ", receive.count, " x ",
                name_of(receive.type));
  }
  group.ready = true;
}

void refuse(const sw_group& group, const char* reason) {
  if (group.is_collective()) group.comm->refuse(reason);
  for (const Message& message : group.messages) group.comm->refuse(reason, message);
}

}  // namespace

sw_status sw_group_create(sw_comm* comm, sw_group** group) {
  return guard([&] {
    sw::api::output(group, "group") = nullptr;
    *group = new sw_group{{}, checked(comm, "comm").comm};
  });
}

sw_status sw_group_all_gather(const void* send, void* recv, int64_t count, sw_dtype dtype,
                              sw_group* group) {
  return add({CollectiveKind::all_gather, send, recv, count, dtype}, group);
}

sw_status sw_group_all_gather_v(const void* send, void* recv, const int64_t* counts, sw_dtype dtype,
                                sw_group* group) {
  return add({CollectiveKind::all_gather, send, recv, 0, dtype, SW_SUM, 0, true, nullptr, counts},
             group);
}

sw_status sw_group_reduce_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype,
                                  sw_op op, sw_group* group) {
  return add({CollectiveKind::reduce_scatter, send, recv, count, dtype, op}, group);
}

sw_status sw_group_reduce_scatter_v(const void* send, void* recv, const int64_t* counts,
                                    sw_dtype dtype, sw_op op, sw_group* group) {
  return add({CollectiveKind::reduce_scatter, send, recv, 0, dtype, op, 0, true, counts}, group);
}

sw_status sw_group_all_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                              sw_group* group) {
  return add({CollectiveKind::all_reduce, send, recv, count, dtype, op}, group);
}

sw_status sw_group_broadcast(const void* send, void* recv, int64_t count, sw_dtype dtype,
                             int32_t root, sw_group* group) {
  return add({CollectiveKind::broadcast, send, recv, count, dtype, SW_SUM, root}, group);
}

sw_status sw_group_reduce(const void* send, void* recv, int64_t count, sw_dtype dtype, sw_op op,
                          int32_t root, sw_group* group) {
  return add({CollectiveKind::reduce, send, recv, count, dtype, op, root}, group);
}

sw_status sw_group_gather(const void* send, void* recv, int64_t count, sw_dtype dtype, int32_t root,
                          sw_group* group) {
  return add({CollectiveKind::gather, send, recv, count, dtype, SW_SUM, root}, group);
}

sw_status sw_group_scatter(const void* send, void* recv, int64_t count, sw_dtype dtype,
                           int32_t root, sw_group* group) {
  return add({CollectiveKind::scatter, send, recv, count, dtype, SW_SUM, root}, group);
}

sw_status sw_group_all_to_all(const void* send, void* recv, int64_t count, sw_dtype dtype,
                              sw_group* group) {
  return add({CollectiveKind::all_to_all, send, recv, count, dtype}, group);
}

sw_status sw_group_all_to_all_v(const void* send, const int64_t* send_counts, void* recv,
                                const int64_t* recv_counts, sw_dtype dtype, sw_group* group) {
  return add(
      {CollectiveKind::all_to_all, send, recv, 0, dtype, SW_SUM, 0, true, send_counts, recv_counts},
      group);
}

sw_status sw_group_send(const void* send, int64_t count, sw_dtype dtype, int32_t peer,
                        sw_group* group) {
  return add_message({true, send, count, dtype, peer}, group);
}

sw_status sw_group_recv(void* recv, int64_t count, sw_dtype dtype, int32_t peer, sw_group* group) {
  return add_message({false, recv, count, dtype, peer}, group);
}

sw_status sw_group_launch(sw_group* group, sw_stream* stream) {
  return guard([&] {
    Communicator& comm = *checked(group, "group").comm;
    sw::Stream& resolved = sw::api::or_refuse(
        comm,
        [&]() -> sw::Stream& {
          check(*group);
          return sw::api::resolve(comm, stream);
        },
        [&](const char* reason) { refuse(*group, reason); });
    comm.check();
    if (group->is_collective()) comm.submit(group->collectives, resolved);
    comm.submit_messages(group->with_peers, resolved);
    for (std::size_t i = 0; i < group->own_sends.size(); ++i) {
      const Message& send = group->own_sends[i];
      comm.device().copy(send.data, group->own_receives[i].data, send.bytes(), resolved);
    }
    if (stream == nullptr) comm.synchronize(resolved);
  });
}

sw_status sw_group_destroy(sw_group* group) { return sw::api::destroy(group); }
