#pragma once

#include <array>
#include <set>

#include "partition/partition.hpp"
#include "partition/pass.hpp"

namespace sw {

// Gathers units as passes use them, and ahead of that once it has seen the order. What it does
// depends only on the uses and the settings, so all ranks do the same.
class Prefetcher {
 public:
  Prefetcher(Partition& partition, const PassState& pass) : partition_(partition), pass_(pass) {}

  // The pass's state has just changed in this way.
  void began(Stream& stream);
  void entered(Id unit, Stream& stream);
  void left(Id unit, Stream& stream);
  void ended(Pass pass, Stream& stream);

  // Between passes: lets go of what is kept for a backward pass, as the weights are about to
  // change.
  void drop_all(Stream& stream);

  [[nodiscard]] bool all_held() const { return partition_.all_held(); }
  [[nodiscard]] bool gathers(Id unit) const { return !partition_.resident(unit); }
  [[nodiscard]] Counters counters() const;

 private:
  [[nodiscard]] std::vector<Id>& record(Pass pass) {
    return records_.at(static_cast<std::size_t>(pass));
  }
  [[nodiscard]] Pass current() const { return pass_.current(Track::weights); }
  [[nodiscard]] bool in_use(Id unit) const { return pass_.entered(Track::weights, unit); }
  std::vector<Id> upcoming(Pass pass);
  std::vector<Id> wanted(Pass pass);
  // Gathers the units that the pass wants next, and releases those that it neither wants nor uses.
  void refresh(Pass pass, Stream& stream);

  Partition& partition_;
  const PassState& pass_;
  std::array<std::vector<Id>, 3> records_;
  std::vector<Id> uses_;    // Of this pass, so far.
  bool on_record_ = false;  // Whether `uses_` is how the record begins.
  // The caller holds every unit. Ranks may be running different passes, so these leave no trace.
  bool passive_ = false;
  std::vector<Id> wanted_;
  std::set<Id> fetched_;
  std::size_t hits_ = 0;
  std::size_t misses_ = 0;
  std::size_t waits_ = 0;
};

}  // namespace sw
