#include "comm/shm/board.hpp"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>

namespace sw::shm {
namespace {

// Small enough that a window stays in cache between its writer and its readers. A reduce-scatter
// divides it among the ranks, so it grows with them.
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

void ring(Word& word) {
  ++word;
  syscall(SYS_futex, &word, FUTEX_WAKE, INT_MAX, nullptr, nullptr, 0);
}

std::size_t Board::bytes_for(int ranks) {
  return sizeof(Notices) +
         static_cast<std::size_t>(ranks) * (sizeof(Seat) + 2 * slot_bytes_for(ranks));
}

Board::Board(const Arena& arena, int rank, int ranks)
    : mapping_(arena.file(), 0, bytes_for(ranks), true),
      slot_bytes_(slot_bytes_for(ranks)),
      seats_(reinterpret_cast<Seat*>(mapping_.data() + sizeof(Notices))),
      slots_(reinterpret_cast<std::byte*>(seats_ + ranks)) {
  const auto take = [&](const void* data, std::size_t bytes) {
    arena.take_pages(
        static_cast<std::size_t>(static_cast<const std::byte*>(data) - mapping_.data()), bytes);
  };
  take(&notices(), sizeof(Notices));
  take(&seat(rank), sizeof(Seat));
  take(&slot(rank, 0), 2 * slot_bytes_);
}

}  // namespace sw::shm
