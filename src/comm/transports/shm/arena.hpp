// The job's shared memory: one sparse, sealed file with no name. It starts with the control block,
// and then each rank has a range for its buffers. So a rank holds one descriptor, however many
// ranks and buffers there are, and pages that their owner frees leave every mapping at once.
#pragma once

#include <array>
#include <atomic>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "comm/meeting/local_socket.hpp"
#include "device/memory.hpp"

namespace sw::shm {

inline constexpr std::size_t kHugePage = std::size_t{2} << 20U;

// Part of the file, at an address that is aligned to huge pages.
class Mapping {
 public:
  Mapping() = default;
  Mapping(const Descriptor& file, std::size_t offset, std::size_t bytes, bool writable);

  [[nodiscard]] std::byte* data() const { return memory_.data(); }
  [[nodiscard]] std::size_t size() const { return memory_.size(); }

 private:
  Buffer memory_;
};

class Arena {
 public:
  static Descriptor make_file(int ranks, std::size_t control_bytes);
  Arena(Descriptor file, int ranks, std::size_t control_bytes);

  [[nodiscard]] const Descriptor& file() const { return file_; }
  [[nodiscard]] std::size_t range_bytes() const { return range_bytes_; }
  [[nodiscard]] std::size_t range_of(int rank) const {
    return first_range_ + static_cast<std::size_t>(rank) * range_bytes_;
  }
  // Gives that part of the file its memory now.
  void take_pages(std::size_t offset, std::size_t bytes) const;

 private:
  Descriptor file_;
  std::size_t first_range_;
  std::size_t range_bytes_;
};

// Part of a rank's heap, and where peers find it.
struct SharedRegion {
  std::byte* data = nullptr;
  std::size_t offset = 0;
};

// This rank's range. Its buffers keep it alive. Any thread may use it.
class Heap : public std::enable_shared_from_this<Heap> {
 public:
  Heap(std::shared_ptr<const Arena> arena, int rank);

  Buffer allocate(std::size_t bytes);
  // Its pages go only with the file, so peers can read what a rank staged after it has left.
  SharedRegion make_region(std::size_t bytes);
  // Where peers find these bytes, if they are the heap's. Takes no lock.
  [[nodiscard]] std::optional<std::uint64_t> locate(const void* data, std::size_t bytes) const;

 private:
  // A segment is at least as large as all before it, so there are few. None is ever unmapped.
  struct Segment {
    std::size_t offset = 0;
    Mapping mapping;
  };

  std::size_t reserve(std::size_t bytes);
  void grow(std::size_t bytes);
  void commit(std::size_t offset, std::size_t bytes);
  void release(std::size_t offset, std::size_t bytes) noexcept;
  [[nodiscard]] std::byte* address_of(std::size_t offset) const;

  std::shared_ptr<const Arena> arena_;
  std::size_t range_;
  int owner_;  // A forked child shares the pages, and must not free them.

  std::array<Segment, 32> segments_;
  std::atomic<std::size_t> segment_count_{0};

  std::mutex mutex_;
  std::size_t end_ = 0;
  std::map<std::size_t, std::size_t> gaps_;  // From offset to size. Neighbours are merged.
};

// A read-only view of another rank's range, mapped as far as it is used. For one thread at a time.
class PeerView {
 public:
  PeerView(std::shared_ptr<const Arena> arena, int rank) : arena_(std::move(arena)), rank_(rank) {}

  // The result is valid until the next call.
  const std::byte* find(std::size_t offset, std::size_t bytes) {
    if (offset + bytes > view_.size()) widen(offset + bytes);
    return view_.data() + offset;
  }

 private:
  void widen(std::size_t bytes);

  std::shared_ptr<const Arena> arena_;
  int rank_;
  Mapping view_;
};

}  // namespace sw::shm
