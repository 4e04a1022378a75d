#pragma once

#include "comm/transports/shm/waiter.hpp"

namespace sw::shm {

// The barrier that collectives are made of. In a round each rank fills its slot, meets the others
// and reads theirs. Two slots suffice: a rank fills one again only after the next meeting, to which
// nobody comes before having read.
class Rounds {
 public:
  Rounds(const ControlBlock& control, Waiter& waiter, const Roster& roster)
      : control_(control), waiter_(waiter), rank_(roster.rank), size_(roster.size()) {}

  // The slot to fill for the next meeting.
  [[nodiscard]] Slot& next() const { return control_.slot(rank_, round_ + 1); }
  // Publishes that slot and waits for every rank's. The `first` round of a call compares
  // signatures.
  void meet(const Call& call, bool first);
  // The highest precedence of the last meeting, if some rank's call was overruled there.
  [[nodiscard]] const std::optional<Precedence>& contest() const { return contest_; }
  // A rank's slot of the last meeting.
  [[nodiscard]] Slot& slot_of(int rank) const { return control_.slot(rank, round_); }

  [[nodiscard]] std::uint64_t count() const { return rounds_; }

 private:
  [[nodiscard]] bool arrived(int rank) const { return slot_of(rank).round == round_; }
  bool all_arrived();
  // Whether the rank made the same call. Throws unless it did, or one overrules the other.
  bool compare(const Call& call, int rank) const;
  // Throws if a rank will never come. Returns the absent ranks that still may.
  [[nodiscard]] Stall find_absent(const Call& call, bool first) const;

  const ControlBlock& control_;
  Waiter& waiter_;
  int rank_;
  int size_;

  std::uint32_t round_ = 0;
  int awaited_ = 0;  // Ranks below it have arrived.
  std::optional<Precedence> contest_;
  std::atomic<std::uint64_t> rounds_{0};
};

}  // namespace sw::shm
