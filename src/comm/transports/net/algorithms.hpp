// The two ways in which a call's data crosses the network. Both combine values in the same order,
// with the kernel that shared memory uses, and so give the same bits.
#pragma once

#include <new>

#include "comm/calls/route.hpp"
#include "comm/transports/net/exchange.hpp"
#include "device/workers.hpp"

namespace sw::net {

// Memory whose pages count only once they are used.
class Scratch {
 public:
  explicit Scratch(std::size_t bytes)
      : bytes_(bytes), data_(static_cast<std::byte*>(::operator new(bytes, kAlignment))) {}
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() { ::operator delete(data_, kAlignment); }

  [[nodiscard]] std::byte* data() const { return data_; }
  [[nodiscard]] std::size_t size() const { return bytes_; }

 private:
  static constexpr std::align_val_t kAlignment{64};

  std::size_t bytes_;
  std::byte* data_;
};

// Begins every call by gathering signatures: in log2(W) rounds each rank learns that all have made
// the same call. A small call's data travels in the same messages, and then nothing is left to do.
class BruckAllGather {
 public:
  BruckAllGather(const Roster& roster, SumOrder order);
  // Returns whether nothing is left to do.
  bool run(Exchange& exchange, Workers& workers);
  // The highest precedence of the last run, if some rank's call was overruled there.
  [[nodiscard]] std::optional<Precedence> contest() const;
  [[nodiscard]] std::size_t scratch_bytes() const { return blocks_.size() + inbox_.size(); }

 private:
  void circulate(Exchange& exchange, std::size_t block_bytes);
  void reduce(const Move& move, std::span<const void* const> sources, Workers& workers) const;

  std::vector<int> machines_;
  bool spread_;  // Over several machines.
  SumOrder order_;
  std::size_t max_block_bytes_;
  Scratch blocks_;  // This rank's header, then each rank's block, starting with its own.
  Scratch inbox_;
};

// Larger collectives: each rank follows its route a chunk at a time, and works on one chunk while
// the next are on their way.
class ChunkedCollectives {
 public:
  ChunkedCollectives(const Roster& roster, SumOrder order);
  void run(Exchange& exchange, Workers& workers, const Move& move);
  [[nodiscard]] std::size_t scratch_bytes() const { return slots_.size(); }

 private:
  std::vector<int> machines_;
  SumOrder order_;
  std::size_t chunk_bytes_;
  Scratch slots_;
};

}  // namespace sw::net
