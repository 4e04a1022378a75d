#pragma once

#include <future>
#include <thread>

#include "comm/health/health.hpp"
#include "comm/transports/shm/control_block.hpp"

namespace sw::shm {

// Keeps this rank's RankStatus, and reads the others': who is alive, and who failed.
// Any thread may use it. Destroying it leaves the job.
class Presence {
 public:
  Presence(const ControlBlock& control, Health& health);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence();

  [[nodiscard]] Fate fate_of(int rank) const;

  void announce_refusal(const Signature& refusal) noexcept;

  void spread(const Error& error) noexcept;
  [[nodiscard]] bool any_failed() const {
    return control_.flags().first_failed.load(std::memory_order_acquire) != 0;
  }
  // Gives a peer's failure, if there is one, to this rank's health.
  void adopt_failure() const noexcept;

 private:
  void hold_life_mutex(std::promise<void>& locked) noexcept;

  const ControlBlock& control_;
  Health& health_;
  RankStatus& status_;
  std::atomic<bool> leaving_{false};
  // Holds RankStatus::life, which the kernel marks when the process dies. That happens sooner than
  // the sockets of a large process close, and even if forked children live on.
  std::thread liveness_thread_;
};

}  // namespace sw::shm
