#include "comm/transports/shm/rounds.hpp"

#include <algorithm>
#include <system_error>

#include "comm/calls/traffic.hpp"

#if defined(__has_feature)
#if __has_feature(thread_sanitizer)
#define SHARDWIRE_TSAN
#endif
#endif
#if defined(__SANITIZE_THREAD__) || defined(SHARDWIRE_TSAN)
#include <sanitizer/tsan_interface.h>
#endif

namespace sw::shm {
namespace {

// Ranks that are threads map the control block at different addresses, so ThreadSanitizer has to be
// told that they meet.
#if defined(__SANITIZE_THREAD__) || defined(SHARDWIRE_TSAN)
void* meeting_point() {
  static char point = 0;
  return &point;
}
void finish_reading() { __tsan_release(meeting_point()); }
void start_reading() { __tsan_acquire(meeting_point()); }
#else
void finish_reading() { std::atomic_thread_fence(std::memory_order_acquire); }
void start_reading() {}
#endif

// Seconds into a wait at which a rank stops spinning, and at which it stops yielding and sleeps.
struct SpinPolicy {
  double spin;
  double yield;
};
// On its own core the caller has nothing else to do, and waking takes tens of microseconds.
constexpr SpinPolicy kOwnCore{20e-6, 500e-6};
// A stream's thread never yields: a computing thread would keep the core for a whole
// time slice, whereas the scheduler runs a sleeper as soon as it wakes.
constexpr SpinPolicy kBesideCompute{10e-6, 0};
// With more ranks than cores, spinning could keep the awaited rank off this very core.
constexpr SpinPolicy kCrowded{0, 50e-6};

constexpr int kSpinsPerClockReading = 16;
// One sleep counts for at most this many seconds of the timeout. A longer one means that this rank
// was itself suspended, which is no fault of its peers.
constexpr double kLongestNap = 1;

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

bool is_crowded(const ControlBlock& control, int ranks) {
  cpu_set_t all;
  CPU_ZERO(&all);
  for (int rank = 0; rank < ranks; ++rank) CPU_OR(&all, &all, &control.status(rank).cpus);
  return CPU_COUNT(&all) < ranks;
}

}  // namespace

Rounds::Rounds(const ControlBlock& control, const Presence& presence, Health& health)
    : control_(control),
      presence_(presence),
      health_(health),
      rank_(health.roster().rank),
      size_(health.roster().size()),
      crowded_(is_crowded(control, size_)) {}

void Rounds::meet(const Call& call, bool first) {
  // A peer that has failed returns early, and may have reused the memory that was just read.
  finish_reading();
  if (presence_.any_failed()) check_failure();

  Slot& mine = slot_of(rank_);
  if (first) mine.signature.assign(call.signature);
  // This store and the loads that follow are sequentially consistent, as are a sleeper's. So the
  // last rank to arrive sees all the others, and sees a sleeper unless that sleeper sees it.
  mine.round = round_;
  awaited_ = 0;
  if (all_arrived()) {
    SharedFlags& flags = control_.flags();
    if (flags.someone_sleeps != 0 && flags.someone_sleeps.exchange(0) != 0) wake_all(flags.futex);
  } else if (!spin(call.background)) {
    sleep(call, first);
  }
  start_reading();
  bump(rounds_);
  for (int rank = 0; first && rank < size_; ++rank) compare(call, rank);
}

bool Rounds::all_arrived() {
  while (awaited_ < size_ && (awaited_ == rank_ || arrived(awaited_))) ++awaited_;
  return awaited_ == size_;
}

bool Rounds::spin(bool background) {
  const SpinPolicy own = crowded_ ? kCrowded : kOwnCore;
  const SpinPolicy policy =
      background ? SpinPolicy{std::min(own.spin, kBesideCompute.spin), 0} : own;
  const auto spin_once = [this] {
    for (int i = 0; i < kSpinsPerClockReading; ++i) {
      relax();
      if (all_arrived()) return true;
    }
    return false;
  };
  if (!crowded_ && spin_once()) return true;
  const Deadline clock(0);
  while (clock.elapsed() < policy.spin) {
    if (spin_once()) return true;
  }
  while (clock.elapsed() < policy.yield) {
    sched_yield();
    if (all_arrived()) return true;
  }
  return false;
}

void Rounds::sleep(const Call& call, bool first) {
  bump(sleeps_);
  SharedFlags& flags = control_.flags();
  for (double waited = 0;;) {
    const Deadline nap(0);
    const std::uint32_t seen = flags.futex;
    if (all_arrived()) return;
    flags.someone_sleeps = 1;
    const std::vector<int> absent = find_absent(call, first);
    if (absent.empty()) return;
    try {
      check_failure();
    } catch (const Error&) {
      if (all_arrived()) return;  // The failure came after this round, and is the next one's.
      throw;
    }
    if (waited >= health_.limits().timeout) throw health_.timeout_error(absent, call.signature);
    sleep_on(flags.futex, seen, kPollInterval);
    waited += std::min(nap.elapsed(), kLongestNap);
  }
}

void Rounds::compare(const Call& call, int rank) const {
  const Signature& theirs = slot_of(rank).signature;
  if (rank == rank_ || theirs.matches(call.signature)) return;
  throw mismatch_error(rank_, call.signature, rank,
                       presence_.refusal_of(rank, call.signature.number).value_or(theirs),
                       call.advice);
}

std::vector<int> Rounds::find_absent(const Call& call, bool first) const {
  std::vector<int> absent;
  for (int rank = 0; rank < size_; ++rank) {
    // A rank may arrive and then leave, so its fate counts only if it is absent afterwards.
    const Fate fate = arrived(rank) ? Fate::present : presence_.fate_of(rank);
    if (arrived(rank)) {
      if (first) compare(call, rank);
      continue;
    }
    if (const auto refusal = presence_.refusal_of(rank, call.signature.number)) {
      throw mismatch_error(rank_, call.signature, rank, *refusal, nullptr);
    }
    if (fate != Fate::present) {
      check_failure();  // The rank may have reported an error before it went.
      throw health_.peer_error(rank, fate == Fate::died ? "exited" : "left the job",
                               &call.signature);
    }
    absent.push_back(rank);
  }
  return absent;
}

void Rounds::check_failure() const {
  presence_.adopt_failure();
  health_.check();
  // Another thread of this rank has told the peers, and is about to record the reason here.
  if (presence_.any_failed()) {
    presence_.adopt_failure();
    fail(SW_ERROR_ABORTED, "aborted");
  }
}

void Rounds::explain_failed_read(const Call& call, int rank, int code) const {
  // The threads of a dying process end one by one, so its status may show the death only later.
  constexpr double kLastThreadEnds = 1;
  for (const Deadline deadline(kLastThreadEnds); !deadline.expired();) {
    const Fate fate = presence_.fate_of(rank);
    check_failure();
    if (fate != Fate::present) throw health_.peer_error(rank, "exited", &call.signature);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  fail(SW_ERROR_SYSTEM, "can't copy from the send buffer of ", health_.roster().describe(rank),
       ": ", std::generic_category().message(code),
       "; if send and recv are valid memory, set SHARDWIRE_SINGLE_COPY=off");
}

Counters Rounds::counters() const {
  return {counter("shm_rounds", rounds_.load()), counter("shm_sleeps", sleeps_.load())};
}

}  // namespace sw::shm
