#include "staging/pipeline.hpp"

#include <algorithm>

namespace sw {

Pipeline::Pipeline(std::shared_ptr<Communicator> comm, std::size_t chunk_bytes, std::size_t depth)
    : comm_(std::move(comm)), chunk_bytes_(chunk_bytes) {
  require(chunk_bytes > 0 && depth > 0, "a pipeline needs at least one chunk of at least one byte");
  Device& device = comm_->device();
  memory_ = device.allocate(chunk_bytes * depth, Tier::host);
  for (std::size_t i = 0; i < depth; ++i) {
    chunks_.push_back(
        {memory_.data() + i * chunk_bytes, device.create_event(), device.create_event()});
  }
  boundary_ = device.create_event();
  to_host_ = device.create_stream("to host");
  to_device_ = device.create_stream("to device");
}

Pipeline::~Pipeline() { drain(); }

void Pipeline::run(std::span<const Trip> trips, const Work& work, Stream& stream) {
  for (const Trip& trip : trips) {
    require(trip.bytes <= chunk_bytes_, "a trip of ", trip.bytes, " bytes does not fit a chunk of ",
            chunk_bytes_);
  }
  if (trips.empty()) return;
  try {
    flow(trips, work, stream);
  } catch (...) {
    drain();
    throw;
  }
}

void Pipeline::flow(std::span<const Trip> trips, const Work& work, Stream& stream) {
  Device& device = comm_->device();
  // Runs take the chunks in turn, so that a short one need not wait for the last one's copies.
  const std::size_t first = next_chunk_;
  next_chunk_ = (first + trips.size()) % chunks_.size();
  const auto chunk_of = [&](std::size_t i) -> Chunk& {
    return chunks_[(first + i) % chunks_.size()];
  };

  // A trip with no source needs only a free chunk, so its CPU work can overlap that of `stream`.
  const auto fetch = [&](std::size_t i) {
    if (i >= trips.size() || trips[i].source == nullptr) return;
    const StreamRange range(*to_host_, "copy", "stage to host");
    to_host_->wait(*chunk_of(i).emptied);
    device.copy(trips[i].source, chunk_of(i).data, trips[i].bytes, *to_host_);
    to_host_->record(*chunk_of(i).filled);
  };

  stream.record(*boundary_);
  to_host_->wait(*boundary_);
  to_device_->wait(*boundary_);
  for (std::size_t i = 0; i < chunks_.size(); ++i) fetch(i);

  for (std::size_t i = 0; i < trips.size(); ++i) {
    const Chunk& chunk = chunk_of(i);
    comm_->wait(trips[i].source != nullptr ? *chunk.filled : *chunk.emptied);
    work(i, chunk.data);
    if (trips[i].destination != nullptr) {
      const StreamRange range(*to_device_, "copy", "stage to device");
      device.copy(chunk.data, trips[i].destination, trips[i].bytes, *to_device_);
      to_device_->record(*chunk.emptied);
    }
    fetch(i + chunks_.size());
  }

  to_device_->record(*boundary_);
  stream.wait(*boundary_);
}

void Pipeline::drain() noexcept {
  comm_->drain(*to_host_);
  comm_->drain(*to_device_);
}

}  // namespace sw
