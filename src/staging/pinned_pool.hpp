#pragma once

#include <list>
#include <memory>
#include <unordered_map>

#include "comm/communicator.hpp"

namespace sw {

// Keeps pinned blocks for reuse, since pinning costs far more than a copy.
class PinnedPool {
 public:
  PinnedPool(std::shared_ptr<Communicator> comm, std::size_t limit_bytes)
      : comm_(std::move(comm)), limit_(limit_bytes) {}
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;
  ~PinnedPool();

  void* acquire(std::size_t bytes);
  // The block stays untouched until the work that is on `stream` now has ended.
  void release(void* data, Stream& stream);
  // Frees idle blocks, the longest idle first, until at most `bytes` are held or none is idle.
  void shrink_to(std::size_t bytes);

  [[nodiscard]] Counters counters() const;

 private:
  struct Block {
    Buffer memory;
    std::unique_ptr<Event> released;
  };
  using Blocks = std::list<Block>;

  Blocks::iterator find_idle(std::size_t length, bool may_wait);
  Blocks::iterator add_idle(std::size_t length);
  void wait_for(Block& block);

  std::shared_ptr<Communicator> comm_;
  std::size_t limit_;
  Blocks idle_;  // In order of release.
  std::unordered_map<void*, Block> acquired_;
  Gauge in_use_;
  std::size_t held_ = 0;
  std::size_t allocations_ = 0;
  std::size_t reuses_ = 0;
};

}  // namespace sw
