#pragma once

#include "device/host/host_stream.hpp"
#include "partition/partition_plan.hpp"
#include "staging/side_stream.hpp"

namespace sw {

// Reads the weights' shards that live on disk into pinned windows, ahead of their gathers. It is
// this rank's own affair: a wrong guess, or a write since the read, only costs another read.
class ReadAhead {
 public:
  ReadAhead(Communicator& comm, const Slot& weights, const ReadAheadPlan& plan);

  // Starts reading the first of these parts' shards, which are to be gathered in this order.
  void expect(std::span<const Id> parts);
  // Waits for the part's shard to be read, and has `copies` take it to device memory.
  void copy(Id part, std::byte* destination, Stream& copies);

 private:
  // As much of a shard as a window holds.
  struct Piece {
    Id part = 0;
    std::size_t begin = 0;  // In bytes.
    std::size_t bytes = 0;
    bool operator==(const Piece&) const = default;
  };
  struct Holder {
    std::byte* data = nullptr;
    HostStream* reader = nullptr;
    std::optional<Piece> piece;
    std::size_t written = 0;  // The file's count, when the read was started.
    std::unique_ptr<Event> filled;
    EventPtr emptied;
  };

  [[nodiscard]] std::vector<Piece> pieces_of(Id part) const;
  // Has the windows hold the first of the wanted pieces.
  void fill();

  Communicator& comm_;
  const Slot& weights_;
  std::size_t window_bytes_;
  Buffer memory_;
  std::vector<Holder> holders_;
  std::vector<Piece> wanted_;
  std::array<std::unique_ptr<HostStream>, 2> readers_;  // They end before the memory is freed.
};

}  // namespace sw
