#pragma once

#include <sched.h>

#include <vector>

#include "comm/transports/shm/presence.hpp"

namespace sw::shm {

// The ranks that hold a wait up, and what they are awaited for. With none, it has no timeout.
struct Stall {
  std::vector<int> absent;
  const Signature* during;
};

// How a rank waits for its peers: it spins, then yields, then sleeps. Any thread may use it.
class Waiter {
 public:
  // Every rank must have made its Presence.
  Waiter(const ControlBlock& control, const Presence& presence, Health& health);

  // Returns once ready() has. Peers ring `bell` after each change that may make it so. diagnose()
  // returns the Stall, or throws if the wait can never end.
  template <class Ready, class Diagnose>
  void wait(Bell& bell, bool background, const Ready& ready, const Diagnose& diagnose) {
    if (!spin(background, ready)) sleep(bell, std::cref(ready), std::cref(diagnose));
    start_reading();
  }

  // Call it after reading a peer's memory: one that has failed returns early, and may have reused
  // that memory.
  void finish_reading() const;

  // Throws if `rank` has refused `awaited`, or is gone.
  void check_absent(int rank, const RefusalRecord& refusals, const Signature& awaited) const;
  // Throws unless the two match.
  void compare(const Signature& mine, int rank, const Signature& theirs,
               const RefusalRecord& refusals, const char* advice) const {
    if (!mine.matches(theirs)) fail_to_match(mine, rank, theirs, refusals, advice);
  }
  // Throws the reason why reading a peer's memory gave the errno `code`.
  [[noreturn]] void explain_failed_read(const Signature& during, int rank, int code) const;

  [[nodiscard]] std::uint64_t sleeps() const { return sleeps_; }

  static void start_reading();

 private:
  // Seconds into a wait at which a rank stops spinning, and at which it stops yielding and sleeps.
  struct SpinPolicy {
    double spin;
    double yield;
  };

  [[nodiscard]] bool shares_core() const;
  [[nodiscard]] SpinPolicy policy_for(bool background) const;

  template <class Ready>
  [[nodiscard]] bool spin(bool background, const Ready& ready) const {
    constexpr int kSpinsPerClockReading = 16;
    const auto spin_once = [&] {
      for (int i = 0; i < kSpinsPerClockReading; ++i) {
        relax();
        if (ready()) return true;
      }
      return false;
    };
    if (ready() || (!crowded_ && spin_once())) return true;
    const SpinPolicy policy = policy_for(background);
    const Deadline clock(0);
    while (clock.elapsed() < policy.spin) {
      if (spin_once()) return true;
    }
    while (clock.elapsed() < policy.yield) {
      sched_yield();
      if (ready()) return true;
    }
    return false;
  }

  static void relax() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("yield");
#endif
  }

  void sleep(Bell& bell, const std::function<bool()>& ready,
             const std::function<Stall()>& diagnose);
  void check_failure() const;
  [[noreturn]] void fail_to_match(const Signature& mine, int rank, const Signature& theirs,
                                  const RefusalRecord& refusals, const char* advice) const;

  const ControlBlock& control_;
  const Presence& presence_;
  Health& health_;
  bool crowded_;  // There are more ranks than cores.
  std::atomic<std::uint64_t> sleeps_{0};
};

}  // namespace sw::shm
