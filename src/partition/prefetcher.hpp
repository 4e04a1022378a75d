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
  explicit Prefetcher(Partition& partition) : partition_(partition), pass_(partition.model()) {}

  [[nodiscard]] const PassState& pass() const { return pass_; }
  void begin_pass(Pass pass, Stream& stream);
  void enter(Id unit, Stream& stream);
  void leave(Id unit, Stream& stream);
  void end_pass(Stream& stream);

  // Between passes: lets go of what is kept for a backward pass, as the weights are about to
  // change.
  void drop_all(Stream& stream);

  [[nodiscard]] Counters counters() const;

 private:
  [[nodiscard]] std::vector<Id>& record(Pass pass) {
    return records_.at(static_cast<std::size_t>(pass));
  }
  std::vector<Id> upcoming();
  std::vector<Id> window();
  void settle(Stream& stream);

  Partition& partition_;
  PassState pass_;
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
