#include "reduce/pass_driver.hpp"

namespace sw {

PassDriver::PassDriver(PassState& state, Prefetcher* prefetcher, Reducer* reducer)
    : state_(state), prefetcher_(prefetcher), reducer_(reducer) {
  if (prefetcher != nullptr) tracks_.push_back(Track::weights);
  if (reducer != nullptr) tracks_.push_back(Track::gradients);
}

void PassDriver::begin(Pass pass, Sync sync, Stream& stream) {
  state_.begin(tracks_, pass);
  if (reducer_ != nullptr) reducer_->began(sync, prefetcher_ != nullptr && prefetcher_->all_held());
  if (prefetcher_ != nullptr) prefetcher_->began(stream);
}

void PassDriver::enter(Id unit, Stream& stream) {
  state_.enter(tracks_, unit);
  if (reducer_ != nullptr) reducer_->entered(unit);
  if (prefetcher_ != nullptr) prefetcher_->entered(unit, stream);
}

// Compute waits for gathers but not for reductions, so the gathers go first.
void PassDriver::leave(Id unit, Stream& stream) {
  state_.leave(tracks_, unit);
  if (prefetcher_ != nullptr) prefetcher_->left(unit, stream);
  if (reducer_ != nullptr) reducer_->left(unit, company(unit), stream);
}

Company PassDriver::company(Id unit) const {
  if (prefetcher_ == nullptr) return Company::unknown;
  if (prefetcher_->all_held()) return Company::independent;
  return prefetcher_->gathers(unit) ? Company::in_step : Company::unknown;
}

void PassDriver::end(Stream& stream) {
  const Pass gathering = state_.current(Track::weights);
  const Pass reducing = state_.current(Track::gradients);
  state_.end(tracks_);
  if (prefetcher_ != nullptr) prefetcher_->ended(gathering, stream);
  if (reducer_ != nullptr) reducer_->ended(reducing, stream);
}

}  // namespace sw
