#pragma once

#include <future>
#include <optional>
#include <thread>

#include "comm/health.hpp"
#include "comm/shm/board.hpp"

namespace sw::shm {

// This rank's seat on the board, and what the other seats tell: who is alive, who refused a call,
// and who failed. Any thread may use it. Destroying it leaves the job.
class Presence {
 public:
  Presence(const Board& board, Health& health);
  Presence(const Presence&) = delete;
  Presence& operator=(const Presence&) = delete;
  ~Presence();

  [[nodiscard]] Fate fate_of(int rank) const;

  void announce_refusal(const Signature& refusal) noexcept;
  [[nodiscard]] std::optional<Signature> refusal_of(int rank, std::uint64_t call) const;

  void spread(const Error& error) noexcept;
  [[nodiscard]] bool any_failed() const {
    return board_.notices().first_failed.load(std::memory_order_acquire) != 0;
  }
  // Gives a peer's failure, if there is one, to this rank's health.
  void adopt_failure() const noexcept;

 private:
  void keep(std::promise<void>& seated) noexcept;

  const Board& board_;
  Health& health_;
  Seat& seat_;
  std::atomic<bool> leaving_{false};
  // Holds the seat's mutex, which the kernel marks when the process dies: sooner than it closes the
  // sockets of a large process, and whatever forked children live on.
  std::thread keeper_;
};

}  // namespace sw::shm
