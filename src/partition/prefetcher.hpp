#pragma once

#include <array>
#include <span>

#include "partition/partition.hpp"
#include "partition/pass.hpp"

namespace sw {

// Gathers units as passes use them, and ahead of that once it has seen the order. What it does
// depends only on the uses and the settings, so all ranks do the same.
class Prefetcher {
 public:
  Prefetcher(Partition& partition, const PassState& pass)
      : partition_(partition), pass_(pass), marks_(partition.plan().units.size()) {}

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
  void look_ahead(Pass pass);
  // Gathers the units that the pass wants next, and releases those that it neither wants nor uses.
  void refresh(Pass pass, Stream& stream);
  void fetch_wanted(Stream& stream);
  void fetch(std::span<const Id> units, Stream& stream);

  // Whether a unit is in the lists of these names.
  struct Marks {
    bool wanted = false;
    bool fetched = false;
  };

  Partition& partition_;
  const PassState& pass_;
  std::array<std::vector<Id>, 3> records_;
  std::vector<Id> uses_;    // Of this pass, so far.
  bool on_record_ = false;  // Whether `uses_` is how the record begins.
  // The caller holds every unit. Ranks may be running different passes, so these leave no trace.
  bool passive_ = false;
  std::vector<Id> wanted_;
  std::vector<Id> fetched_;  // Sorted.
  std::vector<Marks> marks_;
  std::size_t hits_ = 0;
  std::size_t misses_ = 0;
  std::size_t waits_ = 0;
};

}  // namespace sw
