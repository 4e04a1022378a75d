#include "perf/collectives/backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace sw::perf {
namespace {

class Shardwire final : public Backend {
 public:
  Shardwire(sw_comm* comm, bool with_stream) : comm_(comm) {
    sw_stream* stream = nullptr;
    if (with_stream) check(sw_stream_create(comm, &stream));
    stream_.reset(stream);
  }

  void prepare(const std::vector<Call>& calls) override {
    call_ = calls.front();
    sw_group* group = nullptr;
    // In a ring, ranks that all send first would wait for each other.
    if (calls.size() > 1 || call_.collective == Collective::sendrecv) {
      check(sw_group_create(comm_, &group));
    }
    group_.reset(group);
    if (!group_) return;
    for (const Call& call : calls) submit(call);
  }

  void launch() override {
    if (!group_) return submit(call_);
    check(sw_group_launch(group_.get(), stream_.get()));
  }

  void synchronize() override {
    if (stream_) check(sw_stream_synchronize(stream_.get()));
  }

 private:
  // Adds the call to the group, or with no group runs it.
  void submit(const Call& c) {
    const auto make = [&](auto alone, auto grouped, auto... arguments) {
      check(group_ ? grouped(arguments..., group_.get())
                   : alone(arguments..., comm_, stream_.get()));
    };
    const auto on_buffers = [&](auto alone, auto grouped, auto... more) {
      make(alone, grouped, c.send, c.recv, c.count, c.dtype, more...);
    };
    switch (c.collective) {
      case Collective::all_gather:
        return on_buffers(sw_all_gather, sw_group_all_gather);
      case Collective::reduce_scatter:
        return on_buffers(sw_reduce_scatter, sw_group_reduce_scatter, c.op);
      case Collective::all_reduce:
        return on_buffers(sw_all_reduce, sw_group_all_reduce, c.op);
      case Collective::broadcast:
        return on_buffers(sw_broadcast, sw_group_broadcast, c.root);
      case Collective::reduce:
        return on_buffers(sw_reduce, sw_group_reduce, c.op, c.root);
      case Collective::gather:
        return on_buffers(sw_gather, sw_group_gather, c.root);
      case Collective::scatter:
        return on_buffers(sw_scatter, sw_group_scatter, c.root);
      case Collective::alltoall:
        return on_buffers(sw_all_to_all, sw_group_all_to_all);
      case Collective::alltoallv:
        return make(sw_all_to_all_v, sw_group_all_to_all_v, c.send, c.send_counts.data(), c.recv,
                    c.recv_counts.data(), c.dtype);
      case Collective::sendrecv:
      case Collective::send:
        for (const Piece& p : c.gives) {
          make(sw_send, sw_group_send, c.send, p.count, c.dtype, p.taker);
        }
        for (const Piece& p : c.takes) {
          make(sw_recv, sw_group_recv, c.recv, p.count, c.dtype, p.giver);
        }
    }
  }

  sw_comm* comm_;
  Call call_{};
  std::unique_ptr<sw_group, decltype(&sw_group_destroy)> group_{nullptr, sw_group_destroy};
  std::unique_ptr<sw_stream, decltype(&sw_stream_destroy)> stream_{nullptr, sw_stream_destroy};
};

}  // namespace

void check(sw_status status) {
  if (status != SW_OK) throw std::runtime_error(sw_last_error());
}

sw_comm_info info_of(sw_comm* comm) {
  sw_comm_info info;
  check(sw_comm_get_info(comm, &info, sizeof info));
  return info;
}

Memory library_memory(sw_comm* comm, std::int64_t bytes) {
  sw_buffer* buffer = nullptr;
  check(sw_buffer_create(comm, bytes, &buffer));
  const std::shared_ptr<sw_buffer> owner(buffer, sw_buffer_destroy);
  void* data = nullptr;
  check(sw_buffer_data(buffer, &data));
  return {owner, data};
}

Memory own_memory(sw_comm* comm, std::int64_t bytes) {
  if (info_of(comm).device == SW_DEVICE_CUDA) return cuda_memory(comm, bytes);
  void* data = nullptr;
  if (posix_memalign(&data, 4096, std::max<std::int64_t>(bytes, 1)) != 0) {
    throw std::runtime_error("can't allocate " + std::to_string(bytes) + " bytes");
  }
  return {data, std::free};
}

std::unique_ptr<Backend> make_shardwire(sw_comm* comm, bool with_stream) {
  return std::make_unique<Shardwire>(comm, with_stream);
}

}  // namespace sw::perf
