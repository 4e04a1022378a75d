#pragma once

#include "base/counters.hpp"
#include "comm/transports/shm/presence.hpp"

namespace sw::shm {

// The barrier that all of the transport is made of. In a round each rank fills its slot, meets the
// others and reads theirs. Two slots suffice: a rank fills one again only after the next meeting,
// to which nobody comes before having read.
class Rounds {
 public:
  // Every rank must have made its Presence.
  Rounds(const ControlBlock& control, const Presence& presence, Health& health);

  // Starts a round, and returns the slot to fill.
  Slot& open() { return control_.slot(rank_, ++round_); }
  // Publishes this rank's slot and waits for every rank's. The `first` round of a call compares
  // signatures.
  void meet(const Call& call, bool first);
  [[nodiscard]] Slot& slot_of(int rank) const { return control_.slot(rank, round_); }

  // Throws the reason why reading a peer's memory gave the errno `code`.
  [[noreturn]] void explain_failed_read(const Call& call, int rank, int code) const;

  [[nodiscard]] Counters counters() const;

 private:
  [[nodiscard]] bool arrived(int rank) const { return slot_of(rank).round == round_; }
  bool all_arrived();
  bool spin(bool background);
  void sleep(const Call& call, bool first);
  void compare(const Call& call, int rank) const;
  // Throws if a rank will never come. Returns the absent ranks that still may.
  [[nodiscard]] std::vector<int> find_absent(const Call& call, bool first) const;
  void check_failure() const;

  const ControlBlock& control_;
  const Presence& presence_;
  Health& health_;
  int rank_;
  int size_;
  bool crowded_;  // There are more ranks than cores.

  std::uint32_t round_ = 0;
  int awaited_ = 0;  // Ranks below it have arrived.
  std::atomic<std::uint64_t> rounds_{0};
  std::atomic<std::uint64_t> sleeps_{0};
};

}  // namespace sw::shm
