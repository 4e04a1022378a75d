#include "reduce/schedule.hpp"

#include <utility>

namespace sw {

std::vector<Bucket> make_buckets(std::span<const Id> order, std::span<const std::size_t> unit_bytes,
                                 std::size_t limit) {
  std::vector<Bucket> buckets;
  std::size_t filled = 0;
  for (const Id unit : order) {
    const std::size_t bytes = unit_bytes[unit];
    if (bytes == 0) continue;
    if (buckets.empty() || filled + bytes > limit) {
      buckets.emplace_back();
      filled = 0;
    }
    buckets.back().push_back(unit);
    filled += bytes;
  }
  return buckets;
}

void Schedule::entered(Id id) {
  if (pass_.current(Track::gradients) != Pass::forward) return;
  Unit& unit = units_[id];
  ++(held_ ? unit.held_uses : unit.uses);
  if (learning_ && !std::exchange(unit.seen, true)) first_forward_.push_back(id);
}

void Schedule::left(Id id) {
  if (pass_.current(Track::gradients) != Pass::backward || order_.empty()) return;
  Unit& unit = units_[id];
  if (++unit.exits < unit.uses + (held_ ? unit.held_uses : 0) || in_use(id)) return;
  unit.closed = true;
  for (; swept_ < unit.position; ++swept_) {
    const Id ahead = order_[swept_];
    if (units_[ahead].exits == 0 && !in_use(ahead)) units_[ahead].closed = true;
  }
}

void Schedule::ended(Pass pass) {
  if (pass != Pass::backward) return;
  // A model may be run piece by piece, so all that comes before the first backward pass is learnt.
  learning_ = false;
  swept_ = 0;
  forget_uses();
  for (Unit& unit : units_) {
    unit.exits = 0;
    unit.closed = false;
  }
}

void Schedule::forget_uses() {
  for (Unit& unit : units_) unit.uses = unit.held_uses = 0;
}

std::vector<Id> Schedule::proposed_order() const {
  std::vector<Id> order = first_forward_;
  for (Id id = 0; id < units_.size(); ++id) {
    if (!units_[id].seen) order.push_back(id);
  }
  std::ranges::reverse(order);
  return order;
}

void Schedule::set_order(std::span<const Id> order) {
  order_.assign(order.begin(), order.end());
  for (std::size_t position = 0; position < order.size(); ++position) {
    units_[order[position]].position = position;
  }
}

}  // namespace sw
