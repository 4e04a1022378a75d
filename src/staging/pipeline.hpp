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
  // `bytes` (at most a chunk) come from `source` unless it is null, and go to `destination` unless
  // it is null.
  struct Piece {
    const void* source = nullptr;
    void* destination = nullptr;
    std::size_t bytes = 0;
  };
  // Runs on the calling thread, for each piece in order, on the piece's pinned chunk.
  using Work = std::function<void(std::size_t piece, std::byte* chunk)>;

  // Allocates exactly chunk_bytes * depth in the host tier.
  Pipeline(std::shared_ptr<Communicator> comm, std::size_t chunk_bytes, std::size_t depth);
  ~Pipeline();

  [[nodiscard]] std::size_t chunk_bytes() const;

  // Copies start after the work that is on `stream` now, and later work on it waits for them.
  // Blocks until the CPU's work is done.
  void run(std::span<const Piece> pieces, const Work& work, Stream& stream);
};

}  // namespace sw
