#include <shardwire/staging.h>

#include <limits>

#include "api/boundary.hpp"
#include "api/pointers.hpp"
#include "staging/pinned_pool.hpp"
#include "staging/pipeline.hpp"

struct sw_pinned_pool : sw::api::Handle {
  sw_pinned_pool(const std::shared_ptr<sw::Communicator>& owner, std::size_t limit)
      : comm(owner), pool(owner, limit) {}
  std::shared_ptr<sw::Communicator> comm;
  sw::PinnedPool pool;
};

struct sw_pipeline : sw::api::Handle {
  sw_pipeline(const std::shared_ptr<sw::Communicator>& owner, std::size_t chunk, std::size_t depth)
      : comm(owner), pipeline(owner, chunk, depth) {}
  std::shared_ptr<sw::Communicator> comm;
  sw::Pipeline pipeline;
  bool running = false;
};

using sw::require;
using sw::api::checked;
using sw::api::guard;
using sw::api::output;
using sw::api::to_size;

namespace {

constexpr std::size_t kDefaultChunkBytes = std::size_t{4} << 20;
constexpr std::int32_t kDefaultDepth = 3;
constexpr std::int32_t kMaxDepth = 64;
constexpr std::size_t kMaxChunks = std::size_t{1} << 24;

std::vector<sw::Pipeline::Trip> cut(const void* source, void* destination, std::size_t bytes,
                                    std::size_t chunk) {
  require(sw::ceil_div(bytes, chunk) <= kMaxChunks, "a run of ", bytes, " bytes in chunks of ",
          chunk, " is above the limit of 2^24 chunks; use larger chunks");
  std::vector<sw::Pipeline::Trip> trips;
  for (std::size_t at = 0; at < bytes; at += chunk) {
    trips.push_back({source == nullptr ? nullptr : static_cast<const std::byte*>(source) + at,
                     destination == nullptr ? nullptr : static_cast<std::byte*>(destination) + at,
                     std::min(chunk, bytes - at)});
  }
  return trips;
}

}  // namespace

sw_status sw_pinned_pool_create(sw_comm* comm, int64_t limit_bytes, sw_pinned_pool** pool) {
  return guard([&] {
    sw_pinned_pool*& out = output(pool, "pool");
    const std::size_t limit = limit_bytes == SW_AUTO ? std::numeric_limits<std::size_t>::max()
                                                     : to_size(limit_bytes, "limit_bytes");
    out = std::make_unique<sw_pinned_pool>(checked(comm, "comm").comm, limit).release();
  });
}

sw_status sw_pinned_pool_acquire(sw_pinned_pool* pool, int64_t bytes, void** data) {
  return guard([&] {
    void*& out = output(data, "data");
    out = checked(pool, "pool").pool.acquire(to_size(bytes, "bytes"));
  });
}

sw_status sw_pinned_pool_release(sw_pinned_pool* pool, void* data, sw_stream* stream) {
  return guard([&] {
    sw::Stream& resolved = sw::api::resolve(*checked(pool, "pool").comm, stream);
    pool->pool.release(data, resolved);
  });
}

sw_status sw_pinned_pool_trim(sw_pinned_pool* pool) {
  return guard([&] { checked(pool, "pool").pool.shrink_to(0); });
}

sw_status sw_pinned_pool_counter(sw_pinned_pool* pool, const char* key, int64_t* value) {
  return guard([&] { sw::api::read_counter(checked(pool, "pool").pool.counters(), key, value); });
}

sw_status sw_pinned_pool_counter_key(sw_pinned_pool* pool, int32_t index, const char** key) {
  return guard(
      [&] { sw::api::read_counter_key(checked(pool, "pool").pool.counters(), index, key); });
}

sw_status sw_pinned_pool_destroy(sw_pinned_pool* pool) { return sw::api::destroy(pool); }

sw_status sw_pipeline_create(sw_comm* comm, int64_t chunk_bytes, int32_t depth,
                             sw_pipeline** pipeline) {
  return guard([&] {
    sw_pipeline*& out = output(pipeline, "pipeline");
    const std::size_t chunk =
        chunk_bytes == SW_AUTO ? kDefaultChunkBytes : to_size(chunk_bytes, "chunk_bytes");
    require(chunk > 0 && chunk % sw::kBufferAlignment == 0, "chunk_bytes is ", chunk,
            "; it must be a positive multiple of 256, or SW_AUTO");
    const std::int32_t chunks = depth == SW_AUTO ? kDefaultDepth : depth;
    require(chunks >= 1 && chunks <= kMaxDepth, "depth is ", depth, "; it must be from 1 to ",
            kMaxDepth, ", or SW_AUTO");
    out = std::make_unique<sw_pipeline>(checked(comm, "comm").comm, chunk, chunks).release();
  });
}

sw_status sw_pipeline_run(sw_pipeline* pipeline, const void* source, void* destination,
                          int64_t bytes, sw_chunk_fn work, void* user, sw_stream* stream) {
  return guard([&] {
    sw::require_state(!checked(pipeline, "pipeline").running,
                      "the pipeline is running; its callback must not use it");
    const std::size_t size = to_size(bytes, "bytes");
    require(size == 0 || source != nullptr || work != nullptr,
            "source and work are both null, so nothing would fill the chunks");
    require(source == nullptr || destination == nullptr || source == destination ||
                sw::api::distance(source, destination) >= size,
            "source and destination overlap without being the same");
    const std::size_t chunk = pipeline->pipeline.chunk_bytes();
    const auto trips = cut(source, destination, size, chunk);
    const auto call = [&](std::size_t trip, std::byte* data) {
      if (work == nullptr) return;
      pipeline->running = true;
      const int32_t code = work(user, data, static_cast<int64_t>(trip * chunk),
                                static_cast<int64_t>(trips[trip].bytes));
      pipeline->running = false;
      if (code != 0) {
        sw::fail(SW_ERROR_CALLBACK, "work returned ", code, " for the chunk at ", trip * chunk);
      }
    };
    sw::api::on_stream(*pipeline->comm, stream, [&](sw::Stream& resolved) {
      pipeline->pipeline.run(trips, call, resolved);
    });
  });
}

sw_status sw_pipeline_destroy(sw_pipeline* pipeline) { return sw::api::destroy(pipeline); }
