#pragma once

#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "comm/communicator.hpp"

namespace sw {

// Moves device memory through the CPU in chunks, so that the copy out, the CPU's work and the copy
// back overlap. It holds `depth` pinned chunks, and reuses none before its copy has ended.
class Pipeline {
 public:
  // One chunk's way through the CPU. `bytes` (at most a chunk) come from `source` unless it is
  // null, and go to `destination` unless it is null.
  struct Trip {
    const void* source = nullptr;
    void* destination = nullptr;
    std::size_t bytes = 0;
  };
  // Runs on the calling thread, for each trip in order, on the trip's pinned chunk.
  using Work = std::function<void(std::size_t trip, std::byte* chunk)>;

  // Allocates exactly chunk_bytes * depth in the host tier.
  Pipeline(std::shared_ptr<Communicator> comm, std::size_t chunk_bytes, std::size_t depth);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline();

  [[nodiscard]] std::size_t chunk_bytes() const { return chunk_bytes_; }

  // Copies start after the work that is on `stream` now, and later work on it waits for them.
  // Blocks until the CPU's work is done. No trip may read what an earlier one writes. If it
  // throws, no copy is still in flight.
  void run(std::span<const Trip> trips, const Work& work, Stream& stream);

 private:
  struct Chunk {
    std::byte* data;
    std::unique_ptr<Event> filled;   // The chunk is the CPU's.
    std::unique_ptr<Event> emptied;  // Its copy back has ended.
  };

  void flow(std::span<const Trip> trips, const Work& work, Stream& stream);
  void drain() noexcept;

  std::shared_ptr<Communicator> comm_;
  std::size_t chunk_bytes_;
  Buffer memory_;
  std::vector<Chunk> chunks_;
  std::size_t next_chunk_ = 0;
  std::unique_ptr<Event> boundary_;
  std::unique_ptr<Stream> to_host_;
  std::unique_ptr<Stream> to_device_;
};

}  // namespace sw
