#pragma once

#include <atomic>
#include <chrono>

#include "shard/slices.hpp"

namespace sw::checkpoint {

// A rank may spend minutes at its files with no collective. This tells it meanwhile of a peer that
// has died, or of the cancel word.
class FailurePoller {
 public:
  FailurePoller(const Communicator& comm, const Slices& slices)
      : comm_(comm), everyone_(slices.everyone()) {}

  // Throws the communicator's failure. Cheap enough for every chunk. Any thread.
  void poll() {
    const Clock::time_point now = Clock::now();
    Clock::time_point due = due_;
    if (now >= due && due_.compare_exchange_strong(due, now + kInterval)) {
      comm_.probe();
      if (&everyone_ != &comm_) everyone_.probe();
    }
    comm_.check();
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kInterval{100};

  const Communicator& comm_;
  const Communicator& everyone_;
  std::atomic<Clock::time_point> due_{Clock::now() + kInterval};
};

}  // namespace sw::checkpoint
