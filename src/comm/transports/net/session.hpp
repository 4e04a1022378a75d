#pragma once

#include "comm/calls/lanes.hpp"
#include "comm/health/health.hpp"
#include "comm/health/liveness.hpp"
#include "comm/transports/net/worker.hpp"

namespace sw::net {

// How long a wait polls before it sleeps: not at all where ranks share processors.
double spin_seconds_for(const Roster& roster);

// A rank may exit as soon as its own part of the last call or message is done. Its exit is a
// failure only once the work has stood still for this many seconds.
inline constexpr double kGraceSeconds = 1;
// The pause between two looks for news.
inline constexpr std::chrono::milliseconds kNap{2};

// A thread's use of the transport, which lasts for one call or one group of messages.
struct Session {
  Worker& worker;
  Liveness& liveness;
  Health& health;
  double spin_seconds;
  std::unique_lock<std::mutex> lock = worker.lock();

  // Makes progress until advance() returns Progress::done. Before each sleep, explain(seconds) gets
  // the time for which it has returned Progress::none, and throws if the wait is in vain.
  // The spin does not yield, which on a busy machine would give away a whole time slice.
  template <class Advance, class Explain>
  void wait(const Advance& advance, const Explain& explain) {
    Deadline spin(spin_seconds);
    Deadline stall(0);
    for (bool moved = true;; moved = worker.progress()) {
      const Progress progress = advance();
      if (progress == Progress::done) return;
      // Only advance() ends a stall, because progress() also reports connections that break.
      if (progress == Progress::some) stall = Deadline(0);
      if (moved || progress == Progress::some) {
        spin = Deadline(spin_seconds);
      } else if (spin.expired()) {
        explain(stall.elapsed());
        worker.sleep(lock);
      }
      health.check();
    }
  }

  void wake_threads() const { worker.wake_sleepers(); }

  // Fails unless `peer` has made the same call or message.
  void compare(const Signature& mine, int peer, const Signature& theirs, const char* advice);
  // Fails if a rank has refused what `caller` has made.
  void check_refusal(int caller, const Signature& made, const char* advice);
  [[nodiscard]] Error unreachable(const Transfers::Break& broken, const Signature& during) const;
};

}  // namespace sw::net
