#pragma once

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
class Schedule {
 public:
  Schedule(const Model& model, const PassState& pass) : pass_(pass), units_(model.units().size()) {}

  // The pass's state has just changed in this way. With `held`, the caller holds every unit, so
  // this may be the only rank that makes the pass. A backward pass that gathers ignores the uses of
  // such forward passes, since its buckets must launch between the same gathers on every rank.
  void began(bool held) { held_ = held; }
  void entered(Id unit);
  void left(Id unit);
  void ended(Pass pass);
  // Forgets forward passes that had no backward pass.
  void forget_uses();

  // The reverse of the first forward pass, after the units that it didn't use.
  [[nodiscard]] std::vector<Id> proposed_order() const;
  void set_order(std::span<const Id> order);

  // In a backward pass, once the order is set.
  [[nodiscard]] bool closed(Id unit) const { return units_[unit].closed; }

 private:
  struct Unit {
    std::size_t uses = 0;  // By forward passes since the last backward pass.
    std::size_t held_uses = 0;
    std::size_t exits = 0;
    bool closed = false;
    bool seen = false;  // In the first forward pass.
    std::size_t position = 0;
  };

  [[nodiscard]] bool in_use(Id unit) const { return pass_.entered(Track::gradients, unit); }

  const PassState& pass_;
  bool held_ = false;
  std::vector<Unit> units_;
  std::vector<Id> first_forward_;
  bool learning_ = true;
  std::vector<Id> order_;
  std::size_t swept_ = 0;  // Skipped units before this position are closed.
};

}  // namespace sw
