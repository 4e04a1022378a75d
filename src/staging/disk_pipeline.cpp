#include "staging/disk_pipeline.hpp"

#include "staging/side_stream.hpp"

namespace sw {

DiskPipeline::DiskPipeline(Communicator& comm, std::size_t window_bytes, std::size_t depth)
    : comm_(comm),
      window_bytes_(window_bytes),
      memory_(comm.device().allocate(window_bytes * depth, Tier::host)),
      lanes_(depth) {
  for (Lane& lane : lanes_) lane = {make_queue_stream("disk"), make_host_event()};
}

std::vector<std::byte*> DiskPipeline::addresses_of(std::size_t trip) const {
  std::vector<std::byte*> addresses;
  std::byte* place = memory_.data() + trip % lanes_.size() * window_bytes_;
  for (const Stretch& stretch : trips_[trip]) {
    addresses.push_back(std::exchange(place, place + round_up(stretch.bytes, kDiskBlock)));
  }
  return addresses;
}

void DiskPipeline::enqueue(std::size_t trip, bool writing) {
  if (trip >= trips_.size()) return;
  const Lane& lane = lanes_[trip % lanes_.size()];
  lane.thread->run([writing, stretches = trips_[trip], addresses = addresses_of(trip)] {
    for (std::size_t i = 0; i < stretches.size(); ++i) {
      const auto& [file, offset, bytes, reads, writes] = stretches[i];
      if (writing && writes) file->write(offset, addresses[i], bytes);
      if (!writing && reads) file->read(offset, addresses[i], bytes);
    }
  });
  lane.thread->record(*lane.done);
}

void DiskPipeline::begin(std::vector<Trip> trips) {
  trips_ = std::move(trips);
  taken_ = 0;
  for (std::size_t trip = 0; trip < lanes_.size(); ++trip) enqueue(trip, false);
}

std::optional<std::size_t> DiskPipeline::next() {
  if (taken_ > 0) {
    enqueue(taken_ - 1, true);
    enqueue(taken_ - 1 + lanes_.size(), false);
  }
  if (taken_ < trips_.size()) {
    wait_unless_poisoned(comm_, *lanes_[taken_ % lanes_.size()].done);
    return taken_++;
  }
  for (const Lane& lane : lanes_) wait_unless_poisoned(comm_, *lane.done);
  trips_.clear();
  taken_ = 0;
  return std::nullopt;
}

}  // namespace sw
