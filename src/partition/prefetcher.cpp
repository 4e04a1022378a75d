#include "partition/prefetcher.hpp"

namespace sw {
namespace {

// Keeps the cost of a use constant, however many small units the budget would cover.
constexpr std::size_t kLookahead = 32;

// Starting a gather of this much costs more than moving it does.
constexpr std::size_t kSmallBytes = std::size_t{64} << 10;

}  // namespace

void Prefetcher::began(Stream& stream) {
  uses_.clear();
  passive_ = partition_.all_held();
  on_record_ = true;
  refresh(current(), stream);
}

void Prefetcher::entered(Id unit, Stream& stream) {
  if (partition_.resident(unit)) return;
  const bool present = partition_.present(unit);
  if (!passive_) {
    const std::vector<Id>& known = record(current());
    on_record_ = on_record_ && uses_.size() < known.size() && known[uses_.size()] == unit;
    uses_.push_back(unit);
    ++(present ? hits_ : misses_);
    if (present && !partition_.arrived(unit)) ++waits_;
  }
  // Release the prefetched units that this pass skipped, to make room.
  if (!on_record_) refresh(current(), stream);
  if (!marks_[unit].fetched) fetch({&unit, 1}, stream);
  refresh(current(), stream);
  partition_.await(unit, stream);
}

void Prefetcher::left(Id unit, Stream& stream) {
  if (!partition_.resident(unit)) refresh(current(), stream);
}

void Prefetcher::ended(Pass pass, Stream& stream) {
  if (!uses_.empty()) record(pass) = uses_;
  on_record_ = !uses_.empty();
  refresh(pass, stream);
  // A model that is only evaluated takes no step, which would otherwise free the spill.
  if (pass == Pass::evaluate) partition_.trim();
}

void Prefetcher::drop_all(Stream& stream) {
  on_record_ = passive_ = false;
  refresh(current(), stream);
}

// Finds the units to have gathered besides those that are entered. An outer unit has memory of its
// own, and the very next one takes the place of the last; the others count against the budget.
void Prefetcher::look_ahead(Pass pass) {
  for (const Id unit : wanted_) marks_[unit].wanted = false;
  wanted_.clear();
  if (!on_record_) return;
  const std::vector<UnitSpec>& specs = partition_.model().units();
  const PartitionPlan& plan = partition_.plan();
  bool vacant =
      std::ranges::none_of(fetched_, [&](Id unit) { return in_use(unit) && !specs[unit].outer; });
  std::size_t room = plan.prefetch_bytes;
  const auto rest = std::span(record(pass)).subspan(std::min(uses_.size(), record(pass).size()));
  const std::span<const Id> beyond = record(Pass::backward);
  const std::size_t count = rest.size() + (pass == Pass::forward ? beyond.size() : 0);
  for (std::size_t at = 0; at < std::min(count, kLookahead); ++at) {
    const Id unit = at < rest.size() ? rest[at] : beyond[at - rest.size()];
    if (marks_[unit].wanted || in_use(unit)) continue;
    if (plan.prefetch_bytes == 0 && !marks_[unit].fetched) break;
    if (!specs[unit].outer && !std::exchange(vacant, false)) {
      if (plan.units[unit].bytes > room) break;
      room -= plan.units[unit].bytes;
    }
    marks_[unit].wanted = true;
    wanted_.push_back(unit);
  }
}

void Prefetcher::refresh(Pass pass, Stream& stream) {
  if (!passive_) look_ahead(pass);
  for (std::size_t at = 0; at < fetched_.size();) {
    const Id unit = fetched_[at];
    if (marks_[unit].wanted || in_use(unit)) {
      ++at;
    } else {
      fetched_.erase(fetched_.begin() + static_cast<std::ptrdiff_t>(at));
      marks_[unit].fetched = false;
      partition_.drop(unit, stream);
    }
  }
  fetch_wanted(stream);
}

// A call for each unit, so that the first to be used doesn't wait for the others. But small ones
// that are far ahead wait until they are many, and then share a call.
void Prefetcher::fetch_wanted(Stream& stream) {
  std::vector<Id> small;
  std::size_t bytes = 0;
  bool due = false;
  for (std::size_t at = 0; at < wanted_.size(); ++at) {
    const Id unit = wanted_[at];
    if (marks_[unit].fetched) continue;
    const std::size_t size = partition_.plan().units[unit].bytes;
    if (at + 1 < kLookahead / 2 || bytes + size > kSmallBytes) {
      fetch(std::exchange(small, {}), stream);
      fetch({&unit, 1}, stream);
      bytes = 0;
    } else {
      due |= at < kLookahead / 2;
      small.push_back(unit);
      bytes += size;
    }
  }
  if (due) return fetch(small, stream);
  // A passive pass, which one rank may make alone, must find every wanted unit fetched.
  for (const Id unit : small) marks_[unit].wanted = false;
  std::erase_if(wanted_, [&](Id unit) { return !marks_[unit].wanted; });
}

void Prefetcher::fetch(std::span<const Id> units, Stream& stream) {
  for (const Id unit : units) {
    marks_[unit].fetched = true;
    fetched_.insert(std::ranges::upper_bound(fetched_, unit), unit);
  }
  if (!units.empty()) partition_.fetch(units, stream);
}

Counters Prefetcher::counters() const {
  return {counter("prefetch_hits", hits_), counter("prefetch_misses", misses_),
          counter("prefetch_waits", waits_)};
}

}  // namespace sw
