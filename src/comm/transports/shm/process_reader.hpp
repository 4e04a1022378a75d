#pragma once

#include <cstdint>

#include "comm/health/roster.hpp"
#include "comm/meeting/bootstrap.hpp"

namespace sw::shm {

// Reads the peers' own memory with process_vm_readv, which saves a copy. Containers and Yama often
// deny that, so the constructor tests it.
class ProcessReader {
 public:
  // Collective. It is usable if every rank wants it and can read every other.
  ProcessReader(const Roster& roster, Bootstrap& bootstrap, bool wanted);

  [[nodiscard]] bool usable() const { return usable_; }
  // Returns zero or an errno.
  int read(int rank, std::uint64_t address, void* destination, std::size_t bytes) const noexcept;

 private:
  const Roster& roster_;
  bool usable_ = false;
};

}  // namespace sw::shm
