#pragma once

#include "device/host/host_stream.hpp"
#include "staging/disk_file.hpp"

namespace sw {

// Brings stretches of files through pinned windows, so that reading, the caller's work and writing
// overlap. Each window has a thread, which writes its last trip and then reads its next.
class DiskPipeline {
 public:
  // It starts at a block, and takes whole blocks of its window and of its file.
  struct Stretch {
    DiskFile* file = nullptr;  // Null for scratch memory.
    std::size_t offset = 0;
    std::size_t bytes = 0;
    bool reads = false;
    bool writes = false;
  };
  // What one window holds at a time.
  using Trip = std::vector<Stretch>;

  // Allocates exactly window_bytes * depth in the host tier.
  DiskPipeline(Communicator& comm, std::size_t window_bytes, std::size_t depth);

  [[nodiscard]] std::size_t window_bytes() const { return window_bytes_; }

  // Starts reading. No two trips share a block.
  void begin(std::vector<Trip> trips);
  // Hands the last trip back, and returns the next one's number once it is in memory. After the
  // last, it waits for all writes and returns nothing. The caller then flushes the files.
  std::optional<std::size_t> next();
  // Of the current trip's stretches.
  [[nodiscard]] std::vector<std::byte*> addresses() const { return addresses_of(taken_ - 1); }

 private:
  struct Lane {
    std::unique_ptr<HostStream> thread;
    std::unique_ptr<Event> done;
  };

  [[nodiscard]] std::vector<std::byte*> addresses_of(std::size_t trip) const;
  void enqueue(std::size_t trip, bool writing);

  Communicator& comm_;
  std::size_t window_bytes_;
  Buffer memory_;
  std::vector<Lane> lanes_;  // They end before the memory is freed.
  std::vector<Trip> trips_;
  std::size_t taken_ = 0;
};

}  // namespace sw
