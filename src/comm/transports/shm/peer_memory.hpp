#pragma once

#include "comm/transports/shm/process_reader.hpp"
#include "comm/transports/shm/store_chooser.hpp"
#include "comm/transports/shm/waiter.hpp"
#include "device/workers.hpp"

namespace sw::shm {

// Up to this size, a copy for the peers is quicker than waiting until they have read the original.
inline constexpr std::size_t kStagedBytes = 2048;

// The ways in which a rank's bytes reach a peer: where they lie in its heap, fetched from its
// process, or staged in memory that the peer maps. Any thread may use it.
class PeerMemory {
 public:
  PeerMemory(std::shared_ptr<const Arena> arena, Heap& heap, ProcessReader reader,
             const Waiter& waiter, Workers& workers, int ranks);

  // Where peers can read these bytes with no copy, if they lie in the heap.
  [[nodiscard]] SourceLocation locate(const void* data, std::size_t bytes) const;
  [[nodiscard]] bool can_fetch() const { return reader_.usable(); }

  [[nodiscard]] SharedRegion make_region(std::size_t bytes) const {
    return heap_.make_region(bytes);
  }
  void stage(const std::byte* source, std::byte* destination, std::size_t bytes);
  StoreChooser& chooser() { return chooser_; }

  [[nodiscard]] PeerView view_of(int rank) const { return {arena_, rank}; }
  void fetch(int rank, SourceLocation source, std::byte* destination, std::size_t bytes,
             const Signature& during) const;

  // For a call in which this rank reads and writes that many bytes of its own.
  [[nodiscard]] cpu::Stores stores_for(std::size_t bytes) const {
    return bytes >= cache_share_ ? cpu::Stores::streaming : cpu::Stores::cached;
  }
  [[nodiscard]] Workers& workers() const { return workers_; }
  [[nodiscard]] std::uint64_t staged_bytes() const { return staged_; }

 private:
  std::shared_ptr<const Arena> arena_;
  Heap& heap_;
  ProcessReader reader_;
  const Waiter& waiter_;
  Workers& workers_;
  std::size_t cache_share_;
  StoreChooser chooser_;
  std::atomic<std::uint64_t> staged_{0};
};

}  // namespace sw::shm
