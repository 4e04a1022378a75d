// The layout of the memory through which ranks signal. It starts as zeros.
#pragma once

#include <pthread.h>
#include <sched.h>

#include <array>
#include <atomic>
#include <chrono>
#include <optional>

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

// What a waiting rank sleeps on. Ringing costs one load unless somebody sleeps.
struct Bell {
  alignas(kLinePair) Word someone_sleeps;
  alignas(kLinePair) Word futex;

  void ring() {
    if (someone_sleeps != 0 && someone_sleeps.exchange(0) != 0) wake_all(futex);
  }
};

// A rank's latest run of refused calls or messages, and the last of them.
class RefusalRecord {
 public:
  void add(const Signature& refusal);
  // The reason that is returned may be a later refusal's.
  [[nodiscard]] std::optional<Signature> find(std::uint64_t number) const;

 private:
  std::atomic<std::uint64_t> first_;
  std::atomic<std::uint64_t> last_;
  Signature refusal_;
};

// Where peers read a rank's source with no copy: at an offset in its heap, or at an address in its
// process. An empty location means that the source is staged.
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
  SourceLocation operator+(std::size_t bytes) const { return SourceLocation(bits_ + bytes); }

 private:
  static constexpr std::uint64_t kHeap = std::uint64_t{1} << 62U;
  static constexpr std::uint64_t kProcess = std::uint64_t{1} << 63U;
  explicit SourceLocation(std::uint64_t bits) : bits_(bits) {}

  std::uint64_t bits_ = 0;
};

// What one rank offers in one round.
struct alignas(kLinePair) Slot {
  static constexpr std::size_t kMaxSlices = 1984;
  static constexpr std::size_t kWindowBytes = std::size_t{16} << 10U;

  // All of this, up to what Signature::matches reads, shares a cache line.
  Word round;
  bool any_zero_copy;  // Some source has a location. Otherwise `locations` is not filled in.
  bool all_zero_copy;  // No source of the call needs a window.
  bool out_of_place;   // No relayed reduction of the call is in place.
  std::uint64_t window_offset;  // In the rank's heap, unless the call fits in `window`.
  SourceLocation first_location;
  Signature signature;  // Set in a call's first round.
  std::array<SourceLocation, kMaxSlices> locations;
  alignas(kLinePair) std::array<std::byte, kWindowBytes> window;

  // The location of the source of the round's `index`th slice.
  SourceLocation& location(std::size_t index) {
    return index == 0 ? first_location : locations[index];
  }
};

// What one end of a pipe posts for one message.
struct alignas(kLinePair) Envelope {
  std::atomic<std::uint64_t> turn;
  // The next three are the sender's.
  std::atomic<std::uint64_t> staged;  // The bytes of this message that have entered the ring.
  std::uint64_t ring_offset;
  SourceLocation source;
  Signature signature;
};

struct PipeEnd {
  // Two suffice: an end posts its next but one only after the other end has finished with this.
  std::array<Envelope, 2> envelopes;
  std::atomic<std::uint64_t> received;  // The receiver's bytes, of all messages.
  alignas(kLinePair) RefusalRecord refusals;

  Envelope& envelope(std::uint64_t turn) { return envelopes[turn & 1U]; }
};

struct PipeEnds {
  PipeEnd sender;
  PipeEnd receiver;
};

enum class Fate : std::uint32_t { present, left, died };

// What the other ranks can see of one rank, whether or not it is in a call.
struct alignas(kLinePair) RankStatus {
  pthread_mutex_t life;  // Robust, and held by a thread of the rank while it is present.
  std::atomic<Fate> fate;
  Word liveness_futex;  // The rank's liveness thread sleeps on it.
  cpu_set_t cpus;
  std::atomic<int> last_cpu;  // One more than the CPU on which the rank last waited, or 0.
  RefusalRecord refusals;     // Of collectives.
  // Each rank has its own place for a failure, so none can die while it holds a lock.
  sw_status failure_status;
  std::array<char, 2048> failure_text;
  Bell messages;  // For this rank's sends and receives.
};

struct SharedFlags {
  // One more than the rank whose status has the job's first failure, or 0.
  alignas(kLinePair) Word first_failed;
  Bell rounds;
};

class ControlBlock {
 public:
  static std::size_t bytes_for(int ranks);
  // Takes the pages that `rank` writes, so that a shortage is an error and not a SIGBUS.
  ControlBlock(const Arena& arena, int rank, int ranks);

  [[nodiscard]] SharedFlags& flags() const {
    return *reinterpret_cast<SharedFlags*>(mapping_.data());
  }
  [[nodiscard]] RankStatus& status(int rank) const { return statuses_[rank]; }
  // Even and odd rounds use different slots of a rank.
  [[nodiscard]] Slot& slot(int rank, std::uint32_t round) const {
    return slots_[2 * static_cast<std::size_t>(rank) + (round & 1U)];
  }
  // A pipe takes memory only once it is used.
  [[nodiscard]] PipeEnds& pipe(int sender, int receiver) const {
    return pipes_[static_cast<std::size_t>(sender) * ranks_ + static_cast<std::size_t>(receiver)];
  }

 private:
  Mapping mapping_;
  std::size_t ranks_;
  RankStatus* statuses_;
  Slot* slots_;
  PipeEnds* pipes_;
};

}  // namespace sw::shm
