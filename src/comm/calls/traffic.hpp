#pragma once

#include <array>
#include <atomic>
#include <map>
#include <span>

#include "base/counters.hpp"
#include "comm/calls/route.hpp"

namespace sw {

// Adds to a count that one thread at a time changes and any may read, with no locked instruction.
inline std::uint64_t bump(std::atomic<std::uint64_t>& total, std::uint64_t amount = 1) {
  const std::uint64_t sum = total.load(std::memory_order_relaxed) + amount;
  total.store(sum, std::memory_order_relaxed);
  return sum;
}

// Counts bytes as if each went straight to the ranks that need it, so that transports count alike.
class TrafficCounters {
 public:
  // Makes ring_bytes() count. `machines` has each rank's.
  void follow_rings(std::vector<int> machines, int rank);

  // Only one thread at a time may count.
  void count(std::span<const Collective> group, int rank, int size, bool control);
  void count(const Message& message);
  [[nodiscard]] Counters counters() const;
  // This rank's even share of what would leave its machine in a ring that enters each machine once.
  // Pieces that only one rank takes, and that are not summed on the way, go straight there.
  [[nodiscard]] std::uint64_t ring_bytes() const { return ring_bytes_; }

 private:
  using Total = std::atomic<std::uint64_t>;
  Total collectives_{0};
  std::array<Total, kPatterns.size()> sent_{};  // By kind.
  Total messages_{0};
  Total messages_sent_{0};
  Total control_sent_{0};
  Total ring_bytes_{0};
  std::vector<int> machines_;  // Empty unless rings are followed.
  int home_ = 0;
  std::map<std::uint64_t, MachineGroups> groups_;  // By the digest of a call's teams, or 0.
};

}  // namespace sw
