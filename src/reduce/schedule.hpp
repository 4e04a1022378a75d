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
  explicit Schedule(const Model& model);

  [[nodiscard]] const PassState& pass() const { return pass_; }
  // With `held`, the caller holds every unit, so other ranks may not be making this pass. Such a
  // forward pass doesn't delay the buckets of a backward pass that gathers, which ranks make in
  // step.
  void begin(Pass pass, bool held);
  void enter(Id unit);
  void leave(Id unit);
  void end();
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

  PassState pass_;
  bool held_ = false;
  std::vector<Unit> units_;
  std::vector<Id> first_forward_;
  bool learning_ = true;
  std::vector<Id> order_;
  std::size_t swept_ = 0;  // Skipped units before this position are closed.
};

}  // namespace sw
