#include "comm/transports/shm/control_block.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <climits>

namespace sw::shm {

void sleep_on(Word& word, std::uint32_t seen, std::chrono::nanoseconds at_most) {
  constexpr std::int64_t kPerSecond = 1'000'000'000;
  const timespec timeout{at_most.count() / kPerSecond, at_most.count() % kPerSecond};
  syscall(SYS_futex, &word, FUTEX_WAIT, seen, &timeout, nullptr, 0);
}

void wake_all(Word& word) {
  ++word;
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

void RefusalRecord::add(const Signature& refusal) {
  refusal_.assign(refusal);
  if (last_ + 1 != refusal.number) first_ = refusal.number;
  last_ = refusal.number;
}

// first_ and last_ are read in the opposite order to their writing, so a read that races with a
// write sees an empty range.
std::optional<Signature> RefusalRecord::find(std::uint64_t number) const {
  if (last_ < number || first_ > number) return std::nullopt;
  Signature refusal = refusal_;
  refusal.number = number;
  return refusal;
}

std::size_t ControlBlock::bytes_for(int ranks) {
  const auto count = static_cast<std::size_t>(ranks);
  return sizeof(SharedFlags) +
         count * (sizeof(RankStatus) + 2 * sizeof(Slot) + count * sizeof(PipeEnds));
}

ControlBlock::ControlBlock(const Arena& arena, int rank, int ranks)
    : mapping_(arena.file(), 0, bytes_for(ranks), true),
      ranks_(static_cast<std::size_t>(ranks)),
      statuses_(reinterpret_cast<RankStatus*>(mapping_.data() + sizeof(SharedFlags))),
      slots_(reinterpret_cast<Slot*>(statuses_ + ranks_)),
      pipes_(reinterpret_cast<PipeEnds*>(slots_ + 2 * ranks_)) {
  const auto take = [&](const void* data, std::size_t bytes) {
    arena.take_pages(
        static_cast<std::size_t>(static_cast<const std::byte*>(data) - mapping_.data()), bytes);
  };
  take(&flags(), sizeof(SharedFlags));
  take(&status(rank), sizeof(RankStatus));
  take(&slot(rank, 0), 2 * sizeof(Slot));
}

}  // namespace sw::shm
