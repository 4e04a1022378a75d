// The layout of the memory through which ranks signal. It starts as zeros.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>

#include "comm/call.hpp"
#include "comm/shm/arena.hpp"

namespace sw::shm {

// Adjacent cache lines are prefetched together, so words with different writers are this far apart.
inline constexpr std::size_t kLinePair = 128;

using Word = std::atomic<std::uint32_t>;

// Sleeps while `word` is `seen`. These work across processes, as std::atomic::wait does not.
void sleep_on(Word& word, std::uint32_t seen, std::chrono::nanoseconds at_most);
// Changes the word, and wakes all that sleep on it.
void ring(Word& word);

// Where a rank's offer lies: at an offset in its heap, at an address in its process, or, when it is
// not lent, in its window.
class Loan {
 public:
  Loan() = default;
  static Loan in_heap(std::uint64_t offset) { return Loan(kHeap | offset); }
  static Loan in_process(const void* data) {
    return Loan(kProcess | reinterpret_cast<std::uintptr_t>(data));
  }

  explicit operator bool() const { return bits_ != 0; }
  [[nodiscard]] bool is_in_process() const { return (bits_ & kProcess) != 0; }
  [[nodiscard]] std::uint64_t position() const { return bits_ & ~(kHeap | kProcess); }

 private:
  static constexpr std::uint64_t kHeap = std::uint64_t{1} << 62U;
  static constexpr std::uint64_t kProcess = std::uint64_t{1} << 63U;
  explicit Loan(std::uint64_t bits) : bits_(bits) {}

  std::uint64_t bits_ = 0;
};

// What one rank offers in one round. The window follows it.
struct alignas(kLinePair) Slot {
  static constexpr std::size_t kMaxLoans = 992;

  // The round, the flags, the first loan and what Signature::matches reads share a cache line.
  Word round;
  bool lends_some;  // If not, `loans` is not filled in.
  bool lends_all;
  bool reduces_apart;  // No all-reduce of the call is in place.
  Loan first_loan;
  Signature signature;  // In a call's first round.
  std::array<Loan, kMaxLoans> loans;

  // Of the round's `index`th move.
  Loan& loan(std::size_t index) { return index == 0 ? first_loan : loans[index]; }
  std::byte* window() { return reinterpret_cast<std::byte*>(this + 1); }
};

enum class Fate : std::uint32_t { present, left, died };

struct alignas(kLinePair) Seat {
  pthread_mutex_t life;  // Robust, and held by a thread of the rank while it is present.
  std::atomic<Fate> fate;
  Word keeper_bell;
  cpu_set_t cpus;
  // The rank's latest run of refused calls, and the last of them.
  std::atomic<std::uint64_t> first_refused;
  std::atomic<std::uint64_t> last_refused;
  Signature refusal;
  // Each rank has its own place for a failure, so none can die while it holds a lock.
  sw_status failure_status;
  std::array<char, 2048> failure_text;
};

struct Notices {
  // Every round reads these two, and they change only when a rank sleeps or fails.
  alignas(kLinePair) Word someone_sleeps;
  Word first_failed;  // One more than the rank whose seat has the job's first failure, or zero.
  alignas(kLinePair) Word bell;
};

class Board {
 public:
  static std::size_t bytes_for(int ranks);
  // Takes the pages that `rank` writes, so that a shortage is an error and not a SIGBUS.
  Board(const Arena& arena, int rank, int ranks);

  [[nodiscard]] std::size_t window_bytes() const { return slot_bytes_ - sizeof(Slot); }

  [[nodiscard]] Notices& notices() const { return *reinterpret_cast<Notices*>(mapping_.data()); }
  [[nodiscard]] Seat& seat(int rank) const { return seats_[rank]; }
  // Rounds take turns between a rank's two slots.
  [[nodiscard]] Slot& slot(int rank, std::uint32_t round) const {
    const std::size_t index = 2 * static_cast<std::size_t>(rank) + (round & 1U);
    return *reinterpret_cast<Slot*>(slots_ + index * slot_bytes_);
  }

 private:
  Mapping mapping_;
  std::size_t slot_bytes_;
  Seat* seats_;
  std::byte* slots_;
};

}  // namespace sw::shm
