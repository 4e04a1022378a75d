#include "comm/transports/shm/process_reader.hpp"

#include <sys/uio.h>

#include <algorithm>
#include <cerrno>
#include <random>

namespace sw::shm {

ProcessReader::ProcessReader(const Roster& roster, Bootstrap& bootstrap, bool wanted)
    : roster_(roster) {
  // In another pid namespace a peer's pid means some other process, which lacks the random value.
  struct Proof {
    std::uint64_t value;
    std::uint64_t address;
  };
  std::random_device random;
  const std::uint64_t value = std::uint64_t{random()} << 32U | random();
  const std::vector<Proof> proofs = gather_values(
      bootstrap, roster.size(), Proof{value, reinterpret_cast<std::uintptr_t>(&value)});
  bool works = wanted;
  for (int rank = 0; works && rank < roster.size(); ++rank) {
    const Proof& proof = proofs[static_cast<std::size_t>(rank)];
    std::uint64_t seen = 0;
    works = read(rank, proof.address, &seen, sizeof seen) == 0 && seen == proof.value;
  }
  const std::vector<char> all = gather_values(bootstrap, roster.size(), static_cast<char>(works));
  usable_ = std::ranges::count(all, 0) == 0;
}

int ProcessReader::read(int rank, std::uint64_t address, void* destination,
                        std::size_t bytes) const noexcept {
  const pid_t pid = roster_.members[static_cast<std::size_t>(rank)].pid;
  for (std::size_t done = 0; done < bytes;) {
    const iovec here{static_cast<std::byte*>(destination) + done, bytes - done};
    const iovec there{reinterpret_cast<void*>(address + done), bytes - done};
    const ssize_t moved = process_vm_readv(pid, &here, 1, &there, 1, 0);
    if (moved <= 0) return moved < 0 ? errno : EFAULT;
    done += static_cast<std::size_t>(moved);
  }
  return 0;
}

}  // namespace sw::shm
