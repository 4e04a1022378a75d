#pragma once

#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <span>

#include "base/error.hpp"
#include "comm/calls/call.hpp"
#include "comm/health/roster.hpp"
#include "comm/meeting/bootstrap.hpp"

namespace sw {

// A communicator's first failure and its last calls. Every function may be called from any thread.
class Health {
 public:
  Health(Roster roster, WaitLimits limits) : roster_(std::move(roster)), limits_(limits) {}

  [[nodiscard]] const Roster& roster() const { return roster_; }
  [[nodiscard]] const WaitLimits& limits() const { return limits_; }

  [[nodiscard]] bool poisoned() const { return poisoned_.load(std::memory_order_acquire); }
  // Throws the first failure, followed by this rank's last calls. A set cancel word poisons here,
  // so every wait calls this once per kPollInterval or more often.
  void check() {
    if (poisoned() || limits_.cancel != nullptr) check_slowly();
  }

  // Records a failure that this rank found. If it is the first, the messenger sends it to peers.
  void poison(const Error& error) noexcept;
  // Records a failure that a peer's messenger sent.
  void adopt(const Error& error) noexcept;
  // Poisons, and throws the first failure.
  [[noreturn]] void raise(const Error& error);

  // The messenger runs on the poisoning thread, and must not poison. Once it has been replaced, it
  // is not running.
  void set_messenger(std::function<void(const Error&)> messenger);

  // A follower hears of the first failure, wherever that was found, for as long as it exists.
  using Follower = std::function<void(const Error&)>;
  void add_follower(const std::shared_ptr<const Follower>& follower);

  // The error for a peer that is gone. `during` is the call that this rank waits in, or null.
  // "rank 3 (pid 4117 on node-b) exited during call 88, reduce_scatter(...) of "blocks.7"", where
  // `fate` is such as "exited", "left the job" or "stopped answering".
  [[nodiscard]] Error peer_error(int rank, const char* fate, const Signature* during) const;
  // Names the ranks that have not arrived.
  [[nodiscard]] Error timeout_error(std::span<const int> absent, const Signature& during) const;

  void remember(const Signature& call);

 private:
  static constexpr std::size_t kHistory = 6;

  void check_slowly();
  bool keep_first(const Error& error);

  Roster roster_;
  WaitLimits limits_;
  std::atomic<bool> poisoned_{false};

  std::mutex mutex_;
  std::optional<Error> failure_;
  std::array<Signature, kHistory> history_{};
  std::size_t remembered_ = 0;
  std::vector<std::weak_ptr<const Follower>> followers_;

  std::mutex messenger_mutex_;
  std::function<void(const Error&)> messenger_;
};

}  // namespace sw
