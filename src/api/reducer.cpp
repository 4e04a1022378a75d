#include "api/training.hpp"
#include "partition/warm_up.hpp"

using namespace sw;
using namespace sw::api;

namespace {

constexpr sw_reducer_config kReducerDefaults{
    sizeof(sw_reducer_config), SW_AUTO, SW_FLOAT32, SW_AVG, 0, 1};

Reducer& reducer_of(sw_reducer* handle) { return *checked(handle, "reducer").reducer; }

template <class Body>
sw_status call(sw_reducer* handle, sw_stream* stream, Body body) {
  return guard([&] { together(reducer_of(handle).comm(), Refusal::local, stream, body); });
}

template <class Body>
sw_status call_all(sw_reducer* handle, sw_stream* stream, Body body) {
  return guard([&] { across_slices(reducer_of(handle), stream, body); });
}

Counters counters_of(sw_reducer* handle) {
  Counters all = reducer_of(handle).counters();
  all.push_back(counter("spill_bytes", handle->reducer->footprint().spill));
  return all;
}

}  // namespace

sw_status sw_reducer_config_init(sw_reducer_config* config, size_t size) {
  return guard([&] { write_struct(kReducerDefaults, config, size, "config"); });
}

sw_status sw_reducer_create(sw_comm* comm, const sw_model* model, const sw_reducer_config* config,
                            sw_reducer** reducer) {
  return guard([&] {
    const std::shared_ptr<Communicator>& ranks = checked(comm, "comm").comm;
    const Label label{"creating a reducer"};
    auto given =
        agree_on_ingredients(*ranks, label, model, config, kReducerDefaults, reducer, "reducer");
    const Sharding flat(*ranks);
    given.options.adapt_to(ranks->device(), flat);
    warm_up_reductions(*ranks, *given.model, flat, given.options.wire, label);
    auto handle = std::make_unique<sw_reducer>();
    ranks->agree(label, [&] {
      handle->owned = std::make_unique<sw_reducer::Owned>(ranks, given.model, given.options);
    });
    handle->attach(handle->owned->reducer, handle->owned->driver);
    *reducer = handle.release();
  });
}

sw_status sw_reducer_destroy(sw_reducer* reducer) { return destroy_own(reducer, "reducer"); }

sw_status sw_reducer_begin_pass(sw_reducer* reducer, sw_pass pass, sw_sync sync,
                                sw_stream* stream) {
  return call(reducer, stream, [&](Stream& on) {
    reducer->driver->begin(Tracks::gradients, to_pass(pass), to_sync(sync), on);
  });
}

sw_status sw_reducer_enter(sw_reducer* reducer, int32_t unit) {
  return guard([&] {
    Stream& unused = reducer_of(reducer).comm().device().default_stream();
    reducer->driver->enter(Tracks::gradients, to_id(unit, "unit"), unused);
  });
}

sw_status sw_reducer_leave(sw_reducer* reducer, int32_t unit, sw_stream* stream) {
  return call(reducer, stream, [&](Stream& on) {
    reducer->driver->leave(Tracks::gradients, to_id(unit, "unit"), on);
  });
}

sw_status sw_reducer_add_gradient(sw_reducer* reducer, int32_t tensor, const void* gradient,
                                  sw_dtype dtype, sw_stream* stream) {
  return sw_reducer_add_gradients(reducer, &tensor, &gradient, &dtype, 1, stream);
}

sw_status sw_reducer_add_gradients(sw_reducer* reducer, const int32_t* tensors,
                                   const void* const* gradients, const sw_dtype* dtypes,
                                   int32_t count, sw_stream* stream) {
  return call(reducer, stream, [&](Stream& on) {
    std::vector<Gradient> all(to_size(count, "count"));
    require(all.empty() || (tensors != nullptr && gradients != nullptr && dtypes != nullptr),
            "tensors, gradients or dtypes is null");
    for (std::size_t i = 0; i < all.size(); ++i) {
      all[i] = {to_id(tensors[i], "tensor"), gradients[i], to_dtype(dtypes[i])};
    }
    reducer->reducer->add_gradients(all, on);
  });
}

sw_status sw_reducer_gradient_buffer(sw_reducer* reducer, int32_t tensor, sw_dtype dtype,
                                     void** data, sw_stream* stream) {
  return call(reducer, stream, [&](Stream& on) {
    void*& buffer = output(data, "data");
    buffer = reducer->reducer->gradient_buffer(to_id(tensor, "tensor"), to_dtype(dtype), on);
  });
}

sw_status sw_reducer_end_pass(sw_reducer* reducer, sw_stream* stream) {
  return call(reducer, stream, [&](Stream& on) { reducer->driver->end(Tracks::gradients, on); });
}

sw_status sw_reducer_finish(sw_reducer* reducer, sw_stream* stream) {
  return call_all(reducer, stream, [&](Stream& on) { reducer->reducer->finish(on); });
}

sw_status sw_reducer_shard(sw_reducer* reducer, int32_t tensor, sw_tier tier, sw_shard* shard,
                           int32_t* used) {
  return guard([&] {
    Reducer& source = reducer_of(reducer);
    const Id id = to_id(tensor, "tensor");
    source.require_readable(id);
    if (used == nullptr || shard != nullptr) {
      output(shard, "shard") = to_shard(source.shard(id, to_tier(tier)));
    }
    if (used != nullptr) *used = source.used(id) ? 1 : 0;
  });
}

sw_status sw_reducer_norms(sw_reducer* reducer, double* norms, sw_stream* stream) {
  return call_all(reducer, stream, [&](Stream& on) {
    double& first = output(norms, "norms");
    std::ranges::copy(reducer->reducer->norms(on), &first);
  });
}

sw_status sw_reducer_clear(sw_reducer* reducer, sw_stream* stream) {
  return call(reducer, stream, [&](Stream& on) { reducer->reducer->clear(on); });
}

sw_status sw_reducer_counter(sw_reducer* reducer, const char* key, int64_t* value) {
  return guard([&] { read_counter(counters_of(reducer), key, value); });
}

sw_status sw_reducer_counter_key(sw_reducer* reducer, int32_t index, const char** key) {
  return guard([&] { read_counter_key(counters_of(reducer), index, key); });
}
