#include "comm/transports/shm/control_block.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace sw::shm {
namespace {

// A window is small enough to stay in cache between its writer and its readers. It grows with the
// number of ranks, because a reduce-scatter divides it among them.
std::size_t slot_bytes_for(int ranks) {
  constexpr std::size_t kPerRank = std::size_t{64} << 10U;
  return sizeof(Slot) + std::clamp<std::size_t>(static_cast<std::size_t>(ranks), 4, 32) * kPerRank;
}

}  // namespace

void sleep_on(Word& word, std::uint32_t seen, std::chrono::nanoseconds at_most) {
  constexpr std::int64_t kPerSecond = 1'000'000'000;
  const timespec timeout{at_most.count() / kPerSecond, at_most.count() % kPerSecond};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

void wake_all(Word& word) {
  ++word;
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

std::size_t ControlBlock::bytes_for(int ranks) {
  return sizeof(SharedFlags) +
         static_cast<std::size_t>(ranks) * (sizeof(RankStatus) + 2 * slot_bytes_for(ranks));
}

ControlBlock::ControlBlock(const Arena& arena, int rank, int ranks)
    : mapping_(arena.file(), 0, bytes_for(ranks), true),
      slot_bytes_(slot_bytes_for(ranks)),
      statuses_(reinterpret_cast<RankStatus*>(mapping_.data() + sizeof(SharedFlags))),
      slots_(reinterpret_cast<std::byte*>(statuses_ + ranks)) {
  const auto take = [&](const void* data, std::size_t bytes) {
    arena.take_pages(
        static_cast<std::size_t>(static_cast<const std::byte*>(data) - mapping_.data()), bytes);
  };
  take(&flags(), sizeof(SharedFlags));
  take(&status(rank), sizeof(RankStatus));
  take(&slot(rank, 0), 2 * slot_bytes_);
}

}  // namespace sw::shm
