// The layout of the memory through which ranks signal. It starts as zeros.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>

#include "comm/calls/call.hpp"
#include "comm/transports/shm/arena.hpp"

namespace sw::shm {

// Adjacent cache lines are prefetched together, so words with different writers are this far apart.
inline constexpr std::size_t kLinePair = 128;

using Word = std::atomic<std::uint32_t>;

// Sleeps while `word` is `seen`. These work across processes, as std::atomic::wait does not.
void sleep_on(Word& word, std::uint32_t seen, std::chrono::nanoseconds at_most);
// Changes `word`, and wakes all that sleep on it.
void wake_all(Word& word);

// Where peers read a rank's offer with no copy: at an offset in its heap, or at an address in its
// process. An empty location means that the offer has been copied to the rank's window.
class SourceLocation {
 public:
  SourceLocation() = default;
  static SourceLocation in_heap(std::uint64_t offset) { return SourceLocation(kHeap | offset); }
  static SourceLocation in_process(const void* data) {
    return SourceLocation(kProcess | reinterpret_cast<std::uintptr_t>(data));
  }

  explicit operator bool() const { return bits_ != 0; }
  [[nodiscard]] bool is_in_process() const { return (bits_ & kProcess) != 0; }
  [[nodiscard]] std::uint64_t position() const { return bits_ & ~(kHeap | kProcess); }

 private:
  static constexpr std::uint64_t kHeap = std::uint64_t{1} << 62U;
  static constexpr std::uint64_t kProcess = std::uint64_t{1} << 63U;
  explicit SourceLocation(std::uint64_t bits) : bits_(bits) {}

  std::uint64_t bits_ = 0;
};

// What one rank offers in one round. The window follows it.
struct alignas(kLinePair) Slot {
  static constexpr std::size_t kMaxMoves = 992;

  // The round, the flags, the first location and what Signature::matches reads share a cache line.
  Word round;
  bool any_zero_copy;  // Some offer has a location. Otherwise `locations` is not filled in.
  bool all_zero_copy;  // No offer needs the window.
  bool out_of_place;   // No all-reduce of the call is in place.
  SourceLocation first_location;
  Signature signature;  // Set in a call's first round.
  std::array<SourceLocation, kMaxMoves> locations;

  // The location of the offer in the round's `index`th move.
  SourceLocation& location(std::size_t index) {
    return index == 0 ? first_location : locations[index];
  }
  std::byte* window() { return reinterpret_cast<std::byte*>(this + 1); }
};

enum class Fate : std::uint32_t { present, left, died };

// What the other ranks can see of one rank, whether or not it is in a call.
struct alignas(kLinePair) RankStatus {
  pthread_mutex_t life;  // Robust, and held by a thread of the rank while it is present.
  std::atomic<Fate> fate;
  Word liveness_futex;  // The rank's liveness thread sleeps on it.
  cpu_set_t cpus;
  // The rank's latest run of refused calls, and the last of them.
  std::atomic<std::uint64_t> first_refused;
  std::atomic<std::uint64_t> last_refused;
  Signature refusal;
  // Each rank has its own place for a failure, so none can die while it holds a lock.
  sw_status failure_status;
  std::array<char, 2048> failure_text;
};

struct SharedFlags {
  // Every round reads these two, and they change only when a rank sleeps or fails.
  alignas(kLinePair) Word someone_sleeps;
  Word first_failed;  // One more than the rank whose status has the job's first failure, or 0.
  alignas(kLinePair) Word futex;  // Ranks that wait for a round sleep on it.
};

class ControlBlock {
 public:
  static std::size_t bytes_for(int ranks);
  // Takes the pages that `rank` writes, so that a shortage is an error and not a SIGBUS.
  ControlBlock(const Arena& arena, int rank, int ranks);

  [[nodiscard]] std::size_t window_bytes() const { return slot_bytes_ - sizeof(Slot); }

  [[nodiscard]] SharedFlags& flags() const {
    return *reinterpret_cast<SharedFlags*>(mapping_.data());
  }
  [[nodiscard]] RankStatus& status(int rank) const { return statuses_[rank]; }
  // Even and odd rounds use different slots of a rank.
  [[nodiscard]] Slot& slot(int rank, std::uint32_t round) const {
    const std::size_t index = 2 * static_cast<std::size_t>(rank) + (round & 1U);
    return *reinterpret_cast<Slot*>(slots_ + index * slot_bytes_);
  }

 private:
  Mapping mapping_;
  std::size_t slot_bytes_;
  RankStatus* statuses_;
  std::byte* slots_;
};

}  // namespace sw::shm
