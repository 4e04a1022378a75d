#pragma once

#include <functional>
#include <span>
#include <vector>

#include "partition/pass.hpp"

namespace sw {

using Bucket = std::vector<Id>;

// Groups units, in order, into buckets of at most `limit` bytes. A larger unit travels alone, and
// one of no bytes not at all.
std::vector<Bucket> make_buckets(std::span<const Id> order, std::span<const std::size_t> unit_bytes,
                                 std::size_t limit);

// Follows the passes, and tells when a unit's gradients are taken to be complete. It counts entries
// and exits, never gradients.
//
// After several forward passes, a backward pass may go through all of them, as for a contrastive
// loss, or through one, as in a pipeline. It is taken to do what the last such pass did.
class Schedule {
 public:
  explicit Schedule(const Model& model);

  // The pass has taken this step. With `held`, the caller holds every unit, so
  // this may be the only rank that makes the pass. A backward pass that gathers ignores the uses of
  // such forward passes, since its buckets must launch between the same gathers on every rank.
  void began(Pass pass, bool held);
  void entered(Id unit);
  // Whether a unit is known to be entered again, which keeps it open.
  using ToCome = std::function<bool(Id unit)>;
  void left(Id unit, const ToCome& to_come = {});
  void ended();
  // Whether the unit, which was just left, closes only if the pass goes through one forward pass,
  // and there is no earlier pass to go by.
  [[nodiscard]] bool in_doubt(Id unit) const;
  void assume_one_forward(bool one);
  // Forgets forward passes that had no backward pass.
  void forget_uses();

  // The reverse of the first forward pass. A unit that it skipped, such as a dropped layer, is
  // taken to run beside its neighbour by number.
  [[nodiscard]] std::vector<Id> proposed_order() const;
  void set_order(std::span<const Id> order);

  // In a backward pass, once the order is set.
  [[nodiscard]] bool closed(Id unit) const { return units_[unit].closed; }

 private:
  struct Uses {
    std::size_t total = 0;  // By forward passes since the last backward pass.
    std::size_t most = 0;   // By one of the last forward passes.
    std::size_t latest = 0;
    std::size_t latest_pass = 0;
  };
  // How many forward passes a backward pass goes through. One wrong guess settles it for good.
  enum class Habit { unknown, one, all, irregular };
  struct Unit {
    Uses uses;
    Uses held_uses;
    std::size_t depth = 0;  // In a backward pass, its entries that were not left.
    std::size_t exits = 0;
    bool closed = false;
    bool outer = false;
    bool seen = false;  // In the first forward pass.
    std::size_t position = 0;
  };

  [[nodiscard]] bool in_use(Id unit) const { return units_[unit].depth > 0; }
  [[nodiscard]] std::size_t uses_by_one(const Unit& unit) const;
  [[nodiscard]] std::size_t uses_by_all(const Unit& unit) const;
  [[nodiscard]] Habit habit() const { return habits_.at(held_ ? 1 : 0); }
  void set_habit(Habit habit) { habits_.at(held_ ? 1 : 0) = habit; }
  void close_if_done(Id unit, const ToCome& to_come = {});
  void learn_habit();

  Pass pass_ = Pass::none;
  bool held_ = false;
  std::size_t passes_ = 0;
  std::array<Habit, 2> habits_{};  // Held passes have their own, which may differ between ranks.
  std::vector<Unit> units_;
  std::vector<Id> first_forward_;
  bool learning_ = true;
  std::vector<Id> order_;
  std::size_t swept_ = 0;  // Skipped units before this position are closed.
};

}  // namespace sw
