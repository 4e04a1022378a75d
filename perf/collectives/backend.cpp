#include "perf/collectives/backend.hpp"

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

namespace sw::perf {
namespace {

sw_status run(const Call& c, sw_comm* comm, sw_stream* stream) {
  switch (c.collective) {
    case Collective::all_gather:
      return sw_all_gather(c.send, c.recv, c.count, c.dtype, comm, stream);
    case Collective::reduce_scatter:
      return sw_reduce_scatter(c.send, c.recv, c.count, c.dtype, c.op, comm, stream);
    case Collective::all_reduce:
      return sw_all_reduce(c.send, c.recv, c.count, c.dtype, c.op, comm, stream);
    default:
      return sw_broadcast(c.send, c.recv, c.count, c.dtype, c.root, comm, stream);
  }
}

sw_status add(const Call& c, sw_group* group) {
  switch (c.collective) {
    case Collective::all_gather:
      return sw_group_all_gather(c.send, c.recv, c.count, c.dtype, group);
    case Collective::reduce_scatter:
      return sw_group_reduce_scatter(c.send, c.recv, c.count, c.dtype, c.op, group);
    case Collective::all_reduce:
      return sw_group_all_reduce(c.send, c.recv, c.count, c.dtype, c.op, group);
    default:
      return sw_group_broadcast(c.send, c.recv, c.count, c.dtype, c.root, group);
  }
}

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
    if (calls.size() > 1) check(sw_group_create(comm_, &group));
    group_.reset(group);
    if (!group_) return;
    for (const Call& call : calls) check(add(call, group));
  }

  void launch() override {
    check(group_ ? sw_group_launch(group_.get(), stream_.get()) : run(call_, comm_, stream_.get()));
  }

  void synchronize() override {
    if (stream_) check(sw_stream_synchronize(stream_.get()));
  }

 private:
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
