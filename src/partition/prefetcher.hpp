#pragma once

#include <span>

#include "partition/partition.hpp"
#include "partition/pass.hpp"

namespace sw {

// Gathers the units of a pass's course, and ahead of it. What it gathers depends only on the course
// and the settings, so all ranks do the same.
class Prefetcher {
 public:
  // Keeps the cost of a use constant, however many small units the budget would cover.
  static constexpr std::size_t kLookahead = 32;
  // The next entries of the course, up to that many, without resident units.
  using Upcoming = std::span<const Id>;

  explicit Prefetcher(Partition& partition)
      : partition_(partition), marks_(partition.plan().units.size()) {}

  // The course has taken this step. With `held`, the caller holds every unit. Ranks may then be
  // making different passes, so these leave no trace.
  void began(Pass pass, bool held, Upcoming upcoming, Stream& stream);
  void entered(Id unit, Upcoming upcoming, Stream& stream);
  void left(Id unit, Upcoming upcoming, Stream& stream);
  void ended(Upcoming upcoming, Stream& stream);

  // The caller uses a unit that is present. It stays whole meanwhile, wherever the course goes.
  void use(Id unit, Stream& stream);
  void end_use(Id unit, Stream& stream) { partition_.unpin(unit, stream); }
  void end_uses(Stream& stream) { partition_.unpin_all(stream); }

  // Takes part in another rank's gather of a unit that is absent, and drops it.
  void serve_hold(Id unit, Stream& stream);

  // Between passes: lets go of what is kept for a backward pass, as the weights are about to
  // change.
  void drop_all(Stream& stream);

  [[nodiscard]] bool all_held() const { return partition_.all_held(); }
  [[nodiscard]] bool any_held() const { return partition_.any_held(); }
  [[nodiscard]] bool gathers(Id unit) const { return !partition_.resident(unit); }
  [[nodiscard]] bool present(Id unit) const { return partition_.present(unit); }
  [[nodiscard]] Counters counters() const;

 private:
  [[nodiscard]] bool in_use(Id unit) const { return marks_[unit].entries > 0; }
  void look_ahead(Upcoming upcoming);
  // Releases the units that the course neither wants next nor is inside.
  void make_room(Upcoming upcoming, Stream& stream);
  void fetch_wanted(Upcoming upcoming, Stream& stream);
  void fetch(std::span<const Id> units, Stream& stream);
  void note_fetched(Id unit);

  struct Marks {
    std::size_t entries = 0;
    // Whether it is in the lists of these names.
    bool wanted = false;
    bool fetched = false;
    bool on_demand = false;  // It was not prefetched, and has had no use yet.
  };

  Partition& partition_;
  Pass pass_ = Pass::none;
  bool passive_ = false;
  std::vector<Id> wanted_;
  std::vector<Id> fetched_;  // Sorted.
  std::vector<Marks> marks_;
  std::size_t hits_ = 0;
  std::size_t misses_ = 0;
  std::size_t waits_ = 0;
};

}  // namespace sw
