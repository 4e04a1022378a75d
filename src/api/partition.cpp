#include "api/training.hpp"
#include "partition/warm_up.hpp"

using namespace sw;
using namespace sw::api;

namespace {

constexpr sw_partition_config kDefaults{sizeof(sw_partition_config), SW_AUTO, SW_AUTO, 0, 1, {}};

Partition& partition_of(sw_partition* handle) { return *checked(handle, "partition").partition; }

// During a rule's update, some shards are new and others old, so no call may read or set them.
Partition& weights_of(sw_partition* handle) {
  Partition& partition = partition_of(handle);
  handle->state->require_no_update("reading or setting weights");
  return partition;
}

std::vector<Id> to_units(const int32_t* units, int32_t count) {
  require(units != nullptr || count == 0, "units is null");
  std::vector<Id> ids(to_size(count, "count"));
  for (std::size_t i = 0; i < ids.size(); ++i) ids[i] = to_id(units[i], "a unit");
  return ids;
}

template <class Body>
sw_status call(sw_partition* handle, Refusal refusal, sw_stream* stream, Body body) {
  return guard([&] { together(partition_of(handle).comm(), refusal, stream, body); });
}

Counters counters_of(sw_partition* handle) {
  Counters all = partition_of(handle).counters();
  for (const Counter& entry : handle->prefetcher->counters()) all.push_back(entry);
  all.push_back(counter("spill_bytes", handle->partition->footprint().spill));
  return all;
}

}  // namespace

sw_status sw_partition_config_init(sw_partition_config* config, size_t size) {
  return guard([&] { write_struct(kDefaults, config, size, "config"); });
}

sw_status sw_partition_create(sw_comm* comm, const sw_model* model,
                              const sw_partition_config* config, sw_partition** partition) {
  return guard([&] {
    const std::shared_ptr<Communicator>& ranks = checked(comm, "comm").comm;
    const Label label{"creating a partition"};
    const auto given =
        agree_on_ingredients(*ranks, label, model, config, kDefaults, partition, "partition");
    warm_up_gathers(*ranks, *given.model, Sharding(*ranks), label);
    auto handle = std::make_unique<sw_partition>();
    ranks->agree(label, [&] {
      handle->owned = std::make_unique<sw_partition::Owned>(ranks, given.model, given.options);
    });
    handle->owned->partition.make_windows(label);
    handle->attach(handle->owned->pass, handle->owned->partition, handle->owned->prefetcher,
                   handle->owned->driver);
    *partition = handle.release();
  });
}

sw_status sw_partition_destroy(sw_partition* partition) {
  return destroy_own(partition, "partition");
}

sw_status sw_partition_tensor_info(sw_partition* partition, int32_t tensor, sw_tensor_info* info,
                                   size_t size) {
  return guard([&] {
    const Partition& target = partition_of(partition);
    const Id id = to_id(tensor, "tensor");
    const TensorSpec& spec = target.model().tensor(id);
    const Range owned = target.store().map().owned(id);
    const Range state = spec.trained() ? target.store().map().state_owned(id) : Range{};
    const sw_tensor_info found{0,
                               static_cast<int32_t>(spec.unit),
                               static_cast<int32_t>(spec.part),
                               target.resident(spec.unit) ? 1 : 0,
                               static_cast<int64_t>(spec.place.begin * size_of(spec.type)),
                               static_cast<int64_t>(target.part_bytes(spec.part)),
                               static_cast<int64_t>(owned.begin),
                               static_cast<int64_t>(owned.size()),
                               target.store().map().group().replica,
                               static_cast<int64_t>(state.size())};
    write_struct(found, info, size, "info");
  });
}

sw_status sw_partition_write(sw_partition* partition, int32_t tensor, int64_t begin, int64_t count,
                             const void* values, sw_dtype dtype, sw_stream* stream) {
  return call(partition, Refusal::local, stream, [&](Stream& on) {
    const std::size_t first = to_size(begin, "begin");
    weights_of(partition).write(to_id(tensor, "tensor"), {first, first + to_size(count, "count")},
                                values, to_dtype(dtype), on);
  });
}

sw_status sw_partition_read(sw_partition* partition, int32_t tensor, void* values,
                            sw_stream* stream) {
  return call(partition, Refusal::numbered, stream,
              [&](Stream& on) { weights_of(partition).read(to_id(tensor, "tensor"), values, on); });
}

sw_status sw_partition_shard(sw_partition* partition, int32_t tensor, sw_shard* shard) {
  return guard([&] {
    output(shard, "shard") = to_shard(weights_of(partition).shard(to_id(tensor, "tensor")));
  });
}

sw_status sw_partition_publish(sw_partition* partition, sw_stream* stream) {
  return call(partition, Refusal::numbered, stream, [&](Stream& on) {
    ShardStore& store = weights_of(partition).store();
    for (Id part = 0; part < store.model().parts().size(); ++part) store.mark_edited(part);
    partition->partition->publish(on);
    if (store.find(kMaster) != nullptr) store.comm().synchronize(on);
  });
}

sw_status sw_partition_gather(sw_partition* partition, const int32_t* units, int32_t count,
                              sw_stream* stream) {
  return call(partition, Refusal::numbered, stream,
              [&](Stream& on) { weights_of(partition).gather(to_units(units, count), on); });
}

sw_status sw_partition_data(sw_partition* partition, int32_t tensor, void** data) {
  return guard(
      [&] { output(data, "data") = partition_of(partition).data(to_id(tensor, "tensor")); });
}

sw_status sw_partition_gather_pool(sw_partition* partition, void** data, int64_t* bytes) {
  return call(partition, Refusal::numbered, nullptr, [&](Stream&) {
    require(data != nullptr && bytes != nullptr, "data or bytes is null");
    const Buffer& pool = partition->partition->callers_pool();
    *data = pool.data();
    *bytes = static_cast<int64_t>(pool.size());
  });
}

sw_status sw_partition_move_gathered(sw_partition* partition, int32_t buffer, void* data) {
  return guard([&] { partition_of(partition).move_gathered(to_id(buffer, "buffer"), data); });
}

sw_status sw_partition_commit(sw_partition* partition, const int32_t* units, int32_t count,
                              int32_t root, sw_stream* stream) {
  return call(partition, Refusal::numbered, stream,
              [&](Stream& on) { weights_of(partition).commit(to_units(units, count), root, on); });
}

sw_status sw_partition_write_back(sw_partition* partition, const int32_t* units, int32_t count,
                                  sw_stream* stream) {
  return call(partition, Refusal::local, stream,
              [&](Stream& on) { weights_of(partition).write_back(to_units(units, count), on); });
}

sw_status sw_partition_release(sw_partition* partition, const int32_t* units, int32_t count,
                               sw_stream* stream) {
  return call(partition, Refusal::local, stream,
              [&](Stream& on) { partition->partition->release(to_units(units, count), on); });
}

sw_status sw_partition_counter(sw_partition* partition, const char* key, int64_t* value) {
  return guard([&] { read_counter(counters_of(partition), key, value); });
}

sw_status sw_partition_counter_key(sw_partition* partition, int32_t index, const char** key) {
  return guard([&] { read_counter_key(counters_of(partition), index, key); });
}

sw_status sw_prefetch_begin_pass(sw_partition* partition, sw_pass pass, sw_stream* stream) {
  return call(partition, Refusal::local, stream, [&](Stream& on) {
    partition->driver->begin(Tracks::weights, to_pass(pass), Sync::by_default, on);
  });
}

sw_status sw_prefetch_enter(sw_partition* partition, int32_t unit, sw_stream* stream) {
  return call(partition, Refusal::local, stream, [&](Stream& on) {
    partition->driver->enter(Tracks::weights, to_id(unit, "unit"), on);
  });
}

sw_status sw_prefetch_leave(sw_partition* partition, int32_t unit, sw_stream* stream) {
  return call(partition, Refusal::local, stream, [&](Stream& on) {
    partition->driver->leave(Tracks::weights, to_id(unit, "unit"), on);
  });
}

sw_status sw_prefetch_end_pass(sw_partition* partition, sw_stream* stream) {
  return call(partition, Refusal::local, stream,
              [&](Stream& on) { partition->driver->end(Tracks::weights, on); });
}

sw_status sw_prefetch_join(sw_partition* partition, sw_join until, sw_stream* stream) {
  return call(partition, Refusal::numbered, stream,
              [&](Stream& on) { partition->driver->join(to_join(until), on); });
}
