// The kernel frees a dead process's memory before it closes its sockets, which for many GiB takes
// seconds. A rank on the same machine can see the death at once.
#pragma once

#include <cstdint>
#include <optional>
#include <span>

#include "comm/health/roster.hpp"

namespace sw::net {

// Where a process is in /proc. Its number means the same only to readers of the same mount.
struct ProcEntry {
  std::uint64_t mount = 0;
  std::uint64_t pid = 0;  // 0 without /proc.

  static ProcEntry self();
};

struct Neighbour {
  int rank;
  std::uint64_t pid;

  // Whether all its threads have let go of its memory. False if in doubt.
  [[nodiscard]] bool exiting() const;
};

// Picks the rank to watch: the next one on this machine, in a ring, so that some survivor there
// sees any death. It is never rank 0, whose death nobody could pass on. `entries` are by rank.
std::optional<Neighbour> choose_neighbour(const Roster& roster, std::span<const ProcEntry> entries);

}  // namespace sw::net
