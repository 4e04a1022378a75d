#include "staging/pipeline.hpp"

#include <algorithm>

namespace sw {

Pipeline::Pipeline(std::shared_ptr<Communicator> comm, std::size_t chunk_bytes, std::size_t depth)
    : comm_(std::move(comm)), chunk_bytes_(chunk_bytes) {
  require(chunk_bytes > 0 && depth > 0, "a pipeline needs at least one chunk of at least one byte");
  Device& device = comm_->device();
  memory_ = device.allocate(chunk_bytes * depth, Tier::host);
  for (std::size_t i = 0; i < depth; ++i) {
    slots_.push_back(
        {memory_.data() + i * chunk_bytes, device.create_event(), device.create_event()});
  }
  boundary_ = device.create_event();
  to_host_ = device.create_stream("to host");
  to_device_ = device.create_stream("to device");
}

Pipeline::~Pipeline() { drain(); }

void Pipeline::run(std::span<const Piece> pieces, const Work& work, Stream& stream) {
  for (const Piece& piece : pieces) {
    require(piece.bytes <= chunk_bytes_, "a piece of ", piece.bytes,
            " bytes does not fit a chunk of ", chunk_bytes_);
  }
  if (pieces.empty()) return;
  try {
    flow(pieces, work, stream);
  } catch (...) {
    drain();
    throw;
  }
}

void Pipeline::flow(std::span<const Piece> pieces, const Work& work, Stream& stream) {
  Device& device = comm_->device();
  // Runs take the slots in turn, so that a short one need not wait for the last one's copies.
  const std::size_t first = next_slot_;
  next_slot_ = (first + pieces.size()) % slots_.size();
  const auto slot_of = [&](std::size_t i) -> Slot& { return slots_[(first + i) % slots_.size()]; };

  // A piece with no source needs only a free chunk, so its CPU work can overlap that of `stream`.
  const auto fetch = [&](std::size_t i) {
    if (i >= pieces.size() || pieces[i].source == nullptr) return;
    const StreamRange range(*to_host_, "copy", "stage to host");
    to_host_->wait(*slot_of(i).emptied);
    device.copy(pieces[i].source, slot_of(i).chunk, pieces[i].bytes, *to_host_);
    to_host_->record(*slot_of(i).filled);
  };

  stream.record(*boundary_);
  to_host_->wait(*boundary_);
  to_device_->wait(*boundary_);
  for (std::size_t i = 0; i < slots_.size(); ++i) fetch(i);

  for (std::size_t i = 0; i < pieces.size(); ++i) {
    const Slot& slot = slot_of(i);
    comm_->wait(pieces[i].source != nullptr ? *slot.filled : *slot.emptied);
    work(i, slot.chunk);
    if (pieces[i].destination != nullptr) {
      const StreamRange range(*to_device_, "copy", "stage to device");
      device.copy(slot.chunk, pieces[i].destination, pieces[i].bytes, *to_device_);
      to_device_->record(*slot.emptied);
    }
    fetch(i + slots_.size());
  }

  to_device_->record(*boundary_);
  stream.wait(*boundary_);
}

void Pipeline::drain() noexcept {
  comm_->drain(*to_host_);
  comm_->drain(*to_device_);
}

}  // namespace sw
