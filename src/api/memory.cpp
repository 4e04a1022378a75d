#include <shardwire/memory.h>

#include "api/boundary.hpp"
#include "api/pointers.hpp"

struct sw_buffer : sw::api::Handle {
  sw::Buffer buffer;
};

struct sw_event : sw::api::Handle {
  std::shared_ptr<sw::Communicator> comm;
  std::unique_ptr<sw::Event> event;
};

using sw::require;
using sw::api::checked;
using sw::api::guard;
using sw::api::output;

namespace {

template <class Make>
sw_status make_stream(sw_comm* comm, sw_stream** stream, const Make& make) {
  return guard([&] {
    sw_stream*& out = output(stream, "stream");
    auto made = std::make_unique<sw_stream>();
    made->comm = checked(comm, "comm").comm;
    made->stream = make(made->comm->device());
    out = made.release();
  });
}

}  // namespace

sw_status sw_buffer_create(sw_comm* comm, int64_t bytes, sw_buffer** buffer) {
  return guard([&] {
    sw_buffer*& out = output(buffer, "buffer");
    auto made = std::make_unique<sw_buffer>();
    made->buffer = checked(comm, "comm").comm->allocate(sw::api::to_size(bytes, "bytes"));
    out = made.release();
  });
}

sw_status sw_buffer_data(sw_buffer* buffer, void** data) {
  return guard([&] { output(data, "data") = checked(buffer, "buffer").buffer.data(); });
}

sw_status sw_buffer_destroy(sw_buffer* buffer) { return sw::api::destroy(buffer); }

sw_status sw_copy(sw_comm* comm, const void* source, void* destination, int64_t bytes,
                  sw_stream* stream) {
  return guard([&] {
    sw::Communicator& communicator = *checked(comm, "comm").comm;
    const std::size_t size = sw::api::to_size(bytes, "bytes");
    require(size == 0 || source != nullptr, "source is null");
    require(size == 0 || destination != nullptr, "destination is null");
    require(sw::api::distance(source, destination) >= size, "source and destination overlap");
    sw::api::on_stream(communicator, stream, [&](sw::Stream& resolved) {
      if (size != 0) communicator.device().copy(source, destination, size, resolved);
    });
  });
}

sw_status sw_memory_usage(sw_comm* comm, sw_tier tier, int64_t* in_use, int64_t* peak) {
  return guard([&] {
    const sw::Gauge& gauge = (*checked(comm, "comm").comm->device().ledger())[sw::to_tier(tier)];
    if (in_use != nullptr) *in_use = static_cast<int64_t>(gauge.in_use());
    if (peak != nullptr) *peak = static_cast<int64_t>(gauge.peak());
  });
}

sw_status sw_stream_create(sw_comm* comm, sw_stream** stream) {
  return make_stream(comm, stream, [](sw::Device& device) { return device.create_stream("user"); });
}

sw_status sw_stream_wrap(sw_comm* comm, void* cuda_stream, sw_stream** stream) {
  return make_stream(comm, stream,
                     [&](sw::Device& device) { return device.wrap_stream(cuda_stream); });
}

sw_status sw_stream_synchronize(sw_stream* stream) {
  return guard([&] { checked(stream, "stream").comm->synchronize(*stream->stream); });
}

sw_status sw_stream_wait(sw_stream* stream, sw_event* event) {
  return guard([&] {
    sw::Communicator& comm = *checked(event, "event").comm;
    if (stream == nullptr) return comm.wait(*event->event);
    sw::api::resolve(comm, stream).wait(*event->event);
  });
}

sw_status sw_stream_destroy(sw_stream* stream) { return sw::api::destroy(stream); }

sw_status sw_event_create(sw_comm* comm, sw_event** event) {
  return guard([&] {
    sw_event*& out = output(event, "event");
    auto made = std::make_unique<sw_event>();
    made->comm = checked(comm, "comm").comm;
    made->event = made->comm->device().create_event();
    out = made.release();
  });
}

sw_status sw_event_record(sw_event* event, sw_stream* stream) {
  return guard(
      [&] { sw::api::resolve(*checked(event, "event").comm, stream).record(*event->event); });
}

sw_status sw_event_query(sw_event* event, int32_t* done) {
  return guard([&] {
    int32_t& out = output(done, "done");
    const bool ended = checked(event, "event").event->done();
    // Whoever polls must learn that the work will never end.
    if (!ended) event->comm->check();
    out = ended ? 1 : 0;
  });
}

sw_status sw_event_synchronize(sw_event* event) { return sw_stream_wait(nullptr, event); }

sw_status sw_event_destroy(sw_event* event) { return sw::api::destroy(event); }
