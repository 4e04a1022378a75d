#pragma once

#include <map>
#include <optional>
#include <vector>

#include "shard/model.hpp"
#include "staging/side_stream.hpp"

namespace sw {

// Where a pool keeps whole copies of parts: each has a home of its own or takes turns in a ring.
struct PoolPlan {
  struct Need {
    std::size_t bytes = 0;
    bool home = false;
  };

  PoolPlan() = default;
  // If the ring could hold all the parts at once, they get homes instead.
  PoolPlan(const std::vector<Need>& needs, std::size_t ring_bytes);
  // For blocks that are taken by their size.
  explicit PoolPlan(std::size_t ring_bytes) : ring{0, round_up(ring_bytes, kBufferAlignment)} {}

  std::vector<std::size_t> sizes;
  std::vector<std::optional<std::size_t>> homes;
  Range ring;  // It lies after the homes, so its end is the pool's size.
};

// Lends out memory in stream order, without ever blocking the host. What the plan has no room for
// is allocated apart, as spill, and kept for reuse.
class Pool {
 public:
  Pool(Communicator& comm, PoolPlan plan);

  // Later work on `stream` waits until the memory's earlier users are done.
  std::byte* take(Id part, Stream& stream);
  // As take, with a block as near to one end of the ring as there is room. Batches of blocks that
  // take turns at the two ends leave no gaps, whatever their sizes.
  enum class End { low, high };
  std::byte* take_at(End end, std::size_t bytes, Stream& stream);
  // As take, but leaves the ring to others.
  std::byte* take_spill(std::size_t bytes, Stream& stream);
  // The memory is free once `done` is.
  void give(std::byte* data, EventPtr done);

  // Frees the spill that nothing has taken since the last trim.
  void trim();

  [[nodiscard]] const Buffer& memory() const { return memory_; }
  [[nodiscard]] std::size_t planned_bytes() const { return memory_.size(); }
  [[nodiscard]] std::size_t spill_bytes() const { return spill_bytes_; }

 private:
  struct Block {
    std::size_t bytes = 0;
    bool held = false;
    EventPtr done;
  };
  struct Spill {
    Buffer memory;
    EventPtr done;
    bool taken_lately = true;
  };

  [[nodiscard]] std::optional<std::size_t> find_room(std::size_t bytes, std::size_t from) const;
  [[nodiscard]] std::optional<std::size_t> find_last_room(std::size_t bytes) const;
  std::byte* claim(std::size_t offset, std::size_t bytes, Stream& stream);

  Communicator& comm_;
  PoolPlan plan_;
  Buffer memory_;
  std::map<std::size_t, Block> blocks_;  // By offset; they tile `memory_`.
  std::size_t cursor_;                   // The ring is taken in turn, so the oldest use goes first.
  std::size_t ring_held_ = 0;
  std::map<std::byte*, Spill> lent_spill_;
  std::multimap<std::size_t, Spill> idle_spill_;
  std::size_t spill_bytes_ = 0;
};

constexpr Pool::End other(Pool::End end) {
  return end == Pool::End::low ? Pool::End::high : Pool::End::low;
}

}  // namespace sw
