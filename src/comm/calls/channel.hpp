#pragma once

#include <condition_variable>
#include <memory>
#include <mutex>

#include "comm/calls/counts.hpp"
#include "comm/transports/transport.hpp"

namespace sw {

// Runs calls on the host transport one at a time, in the order of their tickets, whichever threads
// bring them. Each lane of messages has such an order of its own. Queued work shares the channel,
// so it may outlive its communicator.
class Channel {
 public:
  Channel(Roster roster, WaitLimits limits)
      : health_(std::move(roster), limits), lane_turns_(2 * health_.roster().members.size()) {}

  Health& health() { return health_; }
  std::atomic<std::uint64_t>& turn_of(std::size_t lane) { return lane_turns_[lane]; }

  void open(std::unique_ptr<HostTransport> transport);
  // Waits for what is running, and leaves the job.
  void close() noexcept;

  // These wait for their tickets' turn, and run. Tickets count from zero. A failure poisons.
  // Without `moves_data` the ranks only compare the call. A call that is overruled returns the
  // precedence that did so.
  std::optional<Precedence> run(std::uint64_t ticket, const Call& call, bool moves_data = true);
  void run(std::span<const SignedMessage> messages, bool background);

  // Blocks until that many calls and messages have run, or throws the poison.
  void wait_for(std::uint64_t calls, std::uint64_t messages);
  // Blocks until what is running has ended. A poisoned channel starts nothing more, so nothing
  // touches the caller's memory afterwards.
  void wait_until_idle();

  // Runs work(transport) unless closed, without waiting for the call that is running.
  template <class Work>
  void with_transport(const Work& work) {
    const std::lock_guard lock(transport_mutex_);
    if (transport_) work(*transport_);
  }

 private:
  template <class Condition>
  void wait_until(std::unique_lock<std::mutex>& lock, std::condition_variable& changed,
                  const Condition& holds);

  Health health_;

  std::mutex turn_mutex_;  // Held while a call runs.
  std::condition_variable turn_changed_;
  std::uint64_t turn_ = 0;
  CountComparer counts_;

  std::vector<std::atomic<std::uint64_t>> lane_turns_;
  std::mutex messages_mutex_;
  std::condition_variable messages_changed_;
  std::uint64_t messages_run_ = 0;
  int running_ = 0;  // Threads that are running messages.

  std::mutex transport_mutex_;
  std::unique_ptr<HostTransport> transport_;  // Changed only while nothing runs.
};

}  // namespace sw
