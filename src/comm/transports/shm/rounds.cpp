#include "comm/transports/shm/rounds.hpp"

#include "comm/calls/traffic.hpp"

namespace sw::shm {

void Rounds::meet(const Call& call, bool first) {
  waiter_.finish_reading();
  Slot& mine = next();
  if (first) mine.signature.assign(call.signature);
  // This store and the loads that follow are sequentially consistent, as are a sleeper's. So the
  // last rank to arrive sees all the others, and sees a sleeper unless that sleeper sees it.
  mine.round = ++round_;
  awaited_ = 0;
  Bell& bell = control_.flags().rounds;
  if (all_arrived()) {
    bell.ring();
    Waiter::start_reading();
  } else {
    waiter_.wait(
        bell, call.background, [this] { return all_arrived(); },
        [&] { return find_absent(call, first); });
  }
  bump(rounds_);
  contest_.reset();
  for (int rank = 0; first && rank < size_; ++rank) {
    if (compare(call, rank)) continue;
    contest_ =
        contest_.value_or(call.signature.precedence).or_higher(slot_of(rank).signature.precedence);
  }
}

bool Rounds::all_arrived() {
  while (awaited_ < size_ && (awaited_ == rank_ || arrived(awaited_))) ++awaited_;
  return awaited_ == size_;
}

bool Rounds::compare(const Call& call, int rank) const {
  const Signature& theirs = slot_of(rank).signature;
  if (rank == rank_ || call.signature.matches(theirs)) return true;
  if (!call.signature.contests(theirs)) {
    waiter_.compare(call.signature, rank, theirs, control_.status(rank).refusals, call.advice);
  }
  return false;
}

Stall Rounds::find_absent(const Call& call, bool first) const {
  Stall stall{{}, &call.signature};
  for (int rank = 0; rank < size_; ++rank) {
    try {
      if (!arrived(rank))
        waiter_.check_absent(rank, control_.status(rank).refusals, call.signature);
    } catch (const Error&) {
      // A rank may arrive and then leave, so its fate counts only if it is absent afterwards.
      if (!arrived(rank)) throw;
    }
    if (!arrived(rank)) {
      stall.absent.push_back(rank);
    } else if (first) {
      compare(call, rank);
    }
  }
  return stall;
}

}  // namespace sw::shm
