#include "comm/transports/shm/waiter.hpp"

#include <algorithm>
#include <system_error>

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
void order_reads() { __tsan_release(meeting_point()); }
void order_next_reads() { __tsan_acquire(meeting_point()); }
#else
void order_reads() { std::atomic_thread_fence(std::memory_order_acquire); }
void order_next_reads() {}
#endif

// One sleep counts for at most this many seconds of the timeout. A longer one means that this rank
// was itself suspended, which is no fault of its peers.
constexpr double kLongestNap = 1;

bool is_crowded(const ControlBlock& control, int ranks) {
  cpu_set_t all;
  CPU_ZERO(&all);
  for (int rank = 0; rank < ranks; ++rank) CPU_OR(&all, &all, &control.status(rank).cpus);
  return CPU_COUNT(&all) < ranks;
}

}  // namespace

Waiter::Waiter(const ControlBlock& control, const Presence& presence, Health& health)
    : control_(control),
      presence_(presence),
      health_(health),
      crowded_(is_crowded(control, health.roster().size())) {}

void Waiter::start_reading() { order_next_reads(); }

void Waiter::finish_reading() const {
  order_reads();
  if (presence_.any_failed()) check_failure();
}

bool Waiter::shares_core() const {
  const Roster& roster = health_.roster();
  const int cpu = sched_getcpu() + 1;
  std::atomic<int>& mine = control_.status(roster.rank).last_cpu;
  if (mine.load(std::memory_order_relaxed) != cpu) mine.store(cpu, std::memory_order_relaxed);
  for (int rank = 0; rank < roster.size(); ++rank) {
    const int theirs = control_.status(rank).last_cpu.load(std::memory_order_relaxed);
    if (rank != roster.rank && theirs == cpu) return true;
  }
  return false;
}

Waiter::SpinPolicy Waiter::policy_for(bool background) const {
  // Spinning could keep the awaited rank off this very core. A scheduler may put two ranks on one
  // even while another is idle.
  if (crowded_ || shares_core()) return {0, background ? 0 : 50e-6};
  // A stream's thread never yields: a computing thread would keep the core for a whole time slice,
  // whereas the scheduler runs a sleeper as soon as it wakes.
  if (background) return {10e-6, 0};
  // On its own core the caller has nothing else to do, and waking takes tens of microseconds.
  return {20e-6, 500e-6};
}

void Waiter::sleep(Bell& bell, const std::function<bool()>& ready,
                   const std::function<Stall()>& diagnose) {
  ++sleeps_;
  for (double waited = 0;;) {
    const Deadline nap(0);
    const std::uint32_t seen = bell.futex;
    if (ready()) return;
    bell.someone_sleeps = 1;
    try {
      const Stall stall = diagnose();
      check_failure();
      if (!stall.absent.empty() && waited >= health_.limits().timeout)
        throw health_.timeout_error(stall.absent, *stall.during);
    } catch (const Error&) {
      // A peer may do its part and then leave or fail, which is the next wait's concern.
      if (ready()) return;
      throw;
    }
    if (ready()) return;
    sleep_on(bell.futex, seen, kPollInterval);
    waited += std::min(nap.elapsed(), kLongestNap);
  }
}

void Waiter::check_absent(int rank, const RefusalRecord& refusals, const Signature& awaited) const {
  const Fate fate = presence_.fate_of(rank);
  if (const auto refusal = refusals.find(awaited.number)) {
    throw mismatch_error(health_.roster().rank, awaited, rank, *refusal, nullptr);
  }
  if (fate == Fate::present) return;
  check_failure();  // The rank may have reported an error before it went.
  throw health_.peer_error(rank, fate == Fate::died ? "exited" : "left the job", &awaited);
}

void Waiter::fail_to_match(const Signature& mine, int rank, const Signature& theirs,
                           const RefusalRecord& refusals, const char* advice) const {
  throw mismatch_error(health_.roster().rank, mine, rank,
                       refusals.find(mine.number).value_or(theirs), advice);
}

void Waiter::check_failure() const {
  presence_.adopt_failure();
  health_.check();
  // Another thread of this rank has told the peers, and is about to record the reason here.
  if (presence_.any_failed()) {
    presence_.adopt_failure();
    fail(SW_ERROR_ABORTED, "aborted");
  }
}

void Waiter::explain_failed_read(const Signature& during, int rank, int code) const {
  // The threads of a dying process end one by one, so its status may show the death only later.
  constexpr double kLastThreadEnds = 1;
  for (const Deadline deadline(kLastThreadEnds); !deadline.expired();) {
    const Fate fate = presence_.fate_of(rank);
    check_failure();
    if (fate != Fate::present) throw health_.peer_error(rank, "exited", &during);
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  fail(SW_ERROR_SYSTEM, "can't copy from the send buffer of ", health_.roster().describe(rank),
       ": ", std::generic_category().message(code),
       "; if send and recv are valid memory, set SHARDWIRE_SINGLE_COPY=off");
}

}  // namespace sw::shm
