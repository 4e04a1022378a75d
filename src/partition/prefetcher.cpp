#include "partition/prefetcher.hpp"

namespace sw {
namespace {

// Keeps the cost of a use constant, however many small units the budget would cover.
constexpr std::size_t kLookahead = 32;

bool holds(const std::vector<Id>& units, Id unit) {
  return std::ranges::find(units, unit) != units.end();
}

}  // namespace

void Prefetcher::begin_pass(Pass pass, Stream& stream) {
  pass_.begin(pass);
  uses_.clear();
  passive_ = partition_.all_held();
  on_record_ = true;
  settle(stream);
}

void Prefetcher::enter(Id unit, Stream& stream) {
  pass_.enter(unit);
  if (partition_.resident(unit)) return;
  const bool present = partition_.present(unit);
  if (!passive_) {
    const std::vector<Id>& known = record(pass_.kind());
    on_record_ = on_record_ && uses_.size() < known.size() && known[uses_.size()] == unit;
    uses_.push_back(unit);
    ++(present ? hits_ : misses_);
    if (present && !partition_.arrived(unit)) ++waits_;
  }
  // Make room first, if a wrong guess holds it.
  if (!on_record_) settle(stream);
  if (fetched_.insert(unit).second) partition_.fetch({&unit, 1}, stream);
  settle(stream);
  partition_.await(unit, stream);
}

void Prefetcher::leave(Id unit, Stream& stream) {
  pass_.leave(unit);
  if (!partition_.resident(unit)) settle(stream);
}

void Prefetcher::end_pass(Stream& stream) {
  pass_.end();
  if (!uses_.empty()) record(pass_.kind()) = uses_;
  on_record_ = !uses_.empty();
  settle(stream);
  // A model that is only run has no step to do this.
  if (pass_.kind() == Pass::evaluate) partition_.trim();
}

void Prefetcher::drop_all(Stream& stream) {
  on_record_ = passive_ = false;
  settle(stream);
}

std::vector<Id> Prefetcher::upcoming() {
  std::vector<Id> next;
  const auto append = [&](const std::vector<Id>& known, std::size_t from) {
    for (; from < known.size() && next.size() < kLookahead; ++from) next.push_back(known[from]);
  };
  if (!on_record_) return next;
  append(record(pass_.kind()), uses_.size());
  if (pass_.kind() == Pass::forward) append(record(Pass::backward), 0);
  return next;
}

// The units to have gathered besides those that are entered. An outer unit has memory of its own,
// and the very next one takes the place of the last; the others count against the budget.
std::vector<Id> Prefetcher::window() {
  const std::vector<UnitSpec>& specs = partition_.model().units();
  const PartitionPlan& plan = partition_.plan();
  bool vacant = std::ranges::none_of(
      fetched_, [&](Id unit) { return pass_.entered(unit) && !specs[unit].outer; });
  std::size_t room = plan.prefetch_bytes;
  std::vector<Id> wanted;
  for (const Id unit : upcoming()) {
    if (pass_.entered(unit) || holds(wanted, unit)) continue;
    if (plan.prefetch_bytes == 0 && !fetched_.contains(unit)) break;
    if (!specs[unit].outer && !std::exchange(vacant, false)) {
      if (plan.units[unit].bytes > room) break;
      room -= plan.units[unit].bytes;
    }
    wanted.push_back(unit);
  }
  return wanted;
}

void Prefetcher::settle(Stream& stream) {
  if (!passive_) wanted_ = window();
  for (auto entry = fetched_.begin(); entry != fetched_.end();) {
    const Id unit = *entry;
    if (pass_.entered(unit) || holds(wanted_, unit)) {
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
