#include "partition/prefetcher.hpp"

namespace sw {
namespace {

// Starting a gather of this much costs more than moving it does.
constexpr std::size_t kSmallBytes = std::size_t{64} << 10;

}  // namespace

void Prefetcher::began(Pass pass, bool held, Upcoming upcoming, Stream& stream) {
  pass_ = pass;
  passive_ = held;
  make_room(upcoming, stream);
  fetch_wanted(upcoming, stream);
}

void Prefetcher::entered(Id unit, Upcoming upcoming, Stream& stream) {
  Marks& marks = marks_[unit];
  ++marks.entries;
  const bool fetched = marks.fetched;
  if (!fetched) note_fetched(unit);
  make_room(upcoming, stream);
  if (!fetched) {
    marks.on_demand = !present(unit);
    partition_.fetch({&unit, 1}, stream);
  }
  fetch_wanted(upcoming, stream);
}

void Prefetcher::left(Id unit, Upcoming upcoming, Stream& stream) {
  if (in_use(unit)) --marks_[unit].entries;
  make_room(upcoming, stream);
  fetch_wanted(upcoming, stream);
}

void Prefetcher::ended(Upcoming upcoming, Stream& stream) {
  for (const Id unit : fetched_) marks_[unit].entries = 0;
  make_room(upcoming, stream);
  fetch_wanted(upcoming, stream);
  // A model that is only evaluated takes no step, which would otherwise free the spill.
  if (pass_ == Pass::evaluate) partition_.trim();
  passive_ = false;
}

void Prefetcher::use(Id unit, Stream& stream) {
  if (!gathers(unit)) return;
  if (!passive_) {
    const bool missed = std::exchange(marks_[unit].on_demand, false);
    ++(missed ? misses_ : hits_);
    if (!missed && !partition_.arrived(unit)) ++waits_;
  }
  partition_.pin(unit, stream);
}

void Prefetcher::serve_hold(Id unit, Stream& stream) {
  partition_.fetch({&unit, 1}, stream, true);
  partition_.drop(unit, stream);
}

void Prefetcher::drop_all(Stream& stream) {
  passive_ = false;
  make_room({}, stream);
}

// Finds the units to have gathered besides those that are entered. An outer unit has memory of its
// own, and the very next one takes the place of the last; the others count against the budget.
void Prefetcher::look_ahead(Upcoming upcoming) {
  for (const Id unit : wanted_) marks_[unit].wanted = false;
  wanted_.clear();
  const std::vector<UnitSpec>& specs = partition_.model().units();
  const PartitionPlan& plan = partition_.plan();
  bool vacant =
      std::ranges::none_of(fetched_, [&](Id unit) { return in_use(unit) && !specs[unit].outer; });
  std::size_t room = plan.prefetch_bytes;
  for (const Id unit : upcoming) {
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

void Prefetcher::make_room(Upcoming upcoming, Stream& stream) {
  if (!passive_) look_ahead(upcoming);
  for (std::size_t at = 0; at < fetched_.size();) {
    const Id unit = fetched_[at];
    if (marks_[unit].wanted || in_use(unit)) {
      ++at;
    } else {
      fetched_.erase(fetched_.begin() + static_cast<std::ptrdiff_t>(at));
      marks_[unit] = {};
      partition_.drop(unit, stream);
    }
  }
}

// A call for each unit, so that the first to be used doesn't wait for the others. But small ones
// that are far ahead wait until they are many, and then share a call.
void Prefetcher::fetch_wanted(Upcoming upcoming, Stream& stream) {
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
  if (due) fetch(std::exchange(small, {}), stream);
  partition_.expect(upcoming);
  // A passive pass, which one rank may make alone, must find every wanted unit fetched.
  for (const Id unit : small) marks_[unit].wanted = false;
  std::erase_if(wanted_, [&](Id unit) { return !marks_[unit].wanted; });
}

void Prefetcher::fetch(std::span<const Id> units, Stream& stream) {
  for (const Id unit : units) note_fetched(unit);
  if (!units.empty()) partition_.fetch(units, stream);
}

void Prefetcher::note_fetched(Id unit) {
  marks_[unit].fetched = true;
  fetched_.insert(std::ranges::upper_bound(fetched_, unit), unit);
}

Counters Prefetcher::counters() const {
  return {counter("prefetch_hits", hits_), counter("prefetch_misses", misses_),
          counter("prefetch_waits", waits_)};
}

}  // namespace sw
