#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "comm/transports/transport.hpp"

namespace sw {

// Runs calls on the host transport one at a time, in the order of their tickets, whichever threads
// bring them. Queued calls share it, so it may outlive its communicator.
class Channel {
 public:
  Channel(Roster roster, WaitLimits limits) : health_(std::move(roster), limits) {}

  Health& health() { return health_; }

  void open(std::unique_ptr<HostTransport> transport);
  // Waits for the call that is running, and leaves the job.
  void close() noexcept;

  // Waits for the ticket's turn and runs the call. Tickets count from zero. A failure poisons.
  void run(std::uint64_t ticket, const Call& call);
  // Blocks until that many calls have run, or throws the poison.
  void wait_for_calls(std::uint64_t count);
  // Blocks until the running call has ended. A poisoned channel starts no other, so nothing touches
  // the caller's memory afterwards.
  void wait_until_idle() { const std::lock_guard lock(turn_mutex_); }

  // Runs work(transport) unless closed, without waiting for the call that is running.
  template <class Work>
  void with_transport(const Work& work) {
    const std::lock_guard lock(transport_mutex_);
    if (transport_) work(*transport_);
  }

 private:
  void wait_for_turn(std::uint64_t ticket, std::unique_lock<std::mutex>& lock);

  Health health_;

  std::mutex turn_mutex_;  // Held while a call runs.
  std::condition_variable turn_changed_;
  std::uint64_t turn_ = 0;

  std::mutex transport_mutex_;
  std::unique_ptr<HostTransport> transport_;  // Changed with both mutexes held.
};

}  // namespace sw
