#include "partition/prefetcher.hpp"

namespace sw {
namespace {

// Keeps the cost of a use constant, however many small units the budget would cover.
constexpr std::size_t kLookahead = 32;

bool contains(const std::vector<Id>& units, Id unit) {
  return std::ranges::find(units, unit) != units.end();
}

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
  if (fetched_.insert(unit).second) partition_.fetch({&unit, 1}, stream);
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

std::vector<Id> Prefetcher::upcoming(Pass pass) {
  std::vector<Id> next;
  const auto append = [&](const std::vector<Id>& known, std::size_t from) {
    for (; from < known.size() && next.size() < kLookahead; ++from) next.push_back(known[from]);
  };
  if (!on_record_) return next;
  append(record(pass), uses_.size());
  if (pass == Pass::forward) append(record(Pass::backward), 0);
  return next;
}

// The units to have gathered besides those that are entered. An outer unit has memory of its own,
// and the very next one takes the place of the last; the others count against the budget.
std::vector<Id> Prefetcher::wanted(Pass pass) {
  const std::vector<UnitSpec>& specs = partition_.model().units();
  const PartitionPlan& plan = partition_.plan();
  bool vacant =
      std::ranges::none_of(fetched_, [&](Id unit) { return in_use(unit) && !specs[unit].outer; });
  std::size_t room = plan.prefetch_bytes;
  std::vector<Id> units;
  for (const Id unit : upcoming(pass)) {
    if (in_use(unit) || contains(units, unit)) continue;
    if (plan.prefetch_bytes == 0 && !fetched_.contains(unit)) break;
    if (!specs[unit].outer && !std::exchange(vacant, false)) {
      if (plan.units[unit].bytes > room) break;
      room -= plan.units[unit].bytes;
    }
    units.push_back(unit);
  }
  return units;
}

void Prefetcher::refresh(Pass pass, Stream& stream) {
  if (!passive_) wanted_ = wanted(pass);
  for (auto entry = fetched_.begin(); entry != fetched_.end();) {
    const Id unit = *entry;
    if (in_use(unit) || contains(wanted_, unit)) {
      ++entry;
    } else {
      entry = fetched_.erase(entry);
      partition_.drop(unit, stream);
    }
  }
  // A call for each, so that the first to be used doesn't wait for the others.
  for (const Id unit : wanted_) {
    if (fetched_.insert(unit).second) partition_.fetch({&unit, 1}, stream);
  }
}

Counters Prefetcher::counters() const {
  return {counter("prefetch_hits", hits_), counter("prefetch_misses", misses_),
          counter("prefetch_waits", waits_)};
}

}  // namespace sw
