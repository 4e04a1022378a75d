// How the ranks of one kernel divide its cores and its memory. They may be in different containers.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "device/limits.hpp"
#include "device/topology.hpp"

namespace sw {

// The same for all containers of a machine. They have their own host names, and machines may share
// one.
std::uint64_t kernel_id();

// What a rank may use, which it tells the others.
struct Claim {
  std::uint64_t kernel = 0;
  CpuSet cpus;
  std::vector<CgroupId> cgroups{};

  static Claim self();
  [[nodiscard]] std::string encode() const;
  static Claim decode(std::string_view bytes);
};

struct CoreShare {
  int count = 1;
  CpuSet cpus;  // Where the rank's threads may run.
};

// A rank divides each thing only with the ranks that claim it too.
class MachineShare {
 public:
  // For a rank that is alone.
  MachineShare();
  // From each rank's encoded claim.
  MachineShare(std::span<const std::string> claims, int rank);

  [[nodiscard]] const CpuSet& allowed() const { return allowed_; }
  // Ranks with the same CPUs each take a run of the cores, in rank order. A rank whose CPUs others
  // have only in part keeps them all, and counts each core as a fraction.
  [[nodiscard]] CoreShare cores(const Machine& machine) const;
  [[nodiscard]] const Sharers& sharers() const { return sharers_; }
  [[nodiscard]] std::size_t free_bytes() const { return free_memory_bytes("", sharers_); }

 private:
  CpuSet allowed_;
  std::vector<CpuSet> rivals_;  // The CPUs of the ranks that have any of ours, this one included.
  std::size_t place_ = 0;       // Among those.
  Sharers sharers_;
};

}  // namespace sw
