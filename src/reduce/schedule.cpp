#include "reduce/schedule.hpp"

#include <algorithm>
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

Schedule::Schedule(const Model& model) : units_(model.units().size()) {
  for (Id id = 0; id < units_.size(); ++id) units_[id].outer = model.units()[id].outer;
}

void Schedule::began(Pass pass, bool held) {
  pass_ = pass;
  held_ = held;
  ++passes_;
}

void Schedule::entered(Id id) {
  Unit& unit = units_[id];
  if (pass_ == Pass::backward) ++unit.depth;
  if (pass_ != Pass::forward) return;
  Uses& uses = held_ ? unit.held_uses : unit.uses;
  if (uses.total++ == 0) uses.most = 0;
  if (std::exchange(uses.latest_pass, passes_) != passes_) uses.latest = 0;
  uses.most = std::max(uses.most, ++uses.latest);
  if (learning_ && !std::exchange(unit.seen, true)) first_forward_.push_back(id);
}

void Schedule::left(Id id, const ToCome& to_come) {
  if (!in_use(id)) return;
  --units_[id].depth;
  if (order_.empty()) return;
  ++units_[id].exits;
  close_if_done(id, to_come);
}

std::size_t Schedule::uses_by_one(const Unit& unit) const {
  const Uses& plain = unit.uses;
  const Uses& held = unit.held_uses;
  // What is left over from before the last backward pass counts only if nothing came since.
  if (!held_ || (held.total == 0 && plain.total > 0)) return plain.most;
  return held.total > 0 && plain.total == 0 ? held.most : std::max(plain.most, held.most);
}

std::size_t Schedule::uses_by_all(const Unit& unit) const {
  return std::max(uses_by_one(unit), unit.uses.total + (held_ ? unit.held_uses.total : 0));
}

bool Schedule::in_doubt(Id id) const {
  const Unit& unit = units_[id];
  return habit() == Habit::unknown && !unit.closed && !in_use(id) && unit.exits > 0 &&
         unit.exits == uses_by_one(unit);
}

void Schedule::assume_one_forward(bool one) {
  set_habit(one ? Habit::one : Habit::all);
  for (const Id id : order_) {
    if (units_[id].exits > 0) close_if_done(id);
  }
}

void Schedule::learn_habit() {
  const auto several = [&](const Unit& unit) { return uses_by_all(unit) > uses_by_one(unit); };
  if (habit() == Habit::irregular || std::ranges::none_of(units_, several)) return;
  if (std::ranges::all_of(units_, [&](const Unit& u) { return u.exits <= uses_by_one(u); })) {
    set_habit(Habit::one);
  } else {
    set_habit(habit() == Habit::one ? Habit::irregular : Habit::all);
  }
}

void Schedule::close_if_done(Id id, const ToCome& to_come) {
  Unit& unit = units_[id];
  const std::size_t expected = habit() == Habit::one ? uses_by_one(unit) : uses_by_all(unit);
  if (unit.exits < expected || in_use(id) || (to_come && to_come(id))) return;
  unit.closed = true;
  for (; swept_ < unit.position; ++swept_) {
    const Id ahead = order_[swept_];
    if (to_come && !units_[ahead].closed && to_come(ahead)) return;
    if (units_[ahead].exits == 0 && !in_use(ahead)) units_[ahead].closed = true;
  }
}

void Schedule::ended() {
  if (std::exchange(pass_, Pass::none) != Pass::backward) return;
  // A model may be run piece by piece, so all that comes before the first backward pass is learnt.
  learning_ = false;
  swept_ = 0;
  if (!order_.empty()) learn_habit();
  for (Unit& unit : units_) {
    unit.uses.total = unit.held_uses.total = 0;
    unit.depth = unit.exits = 0;
    unit.closed = false;
  }
}

void Schedule::forget_uses() {
  for (Unit& unit : units_) unit.uses = unit.held_uses = {};
}

std::vector<Id> Schedule::proposed_order() const {
  std::vector<Id> order = first_forward_;
  for (Id begin = 0, end = 0; begin < units_.size(); begin = end + 1) {
    std::vector<Id> skipped;
    for (end = begin; end < units_.size() && !units_[end].seen; ++end) skipped.push_back(end);
    if (skipped.empty()) continue;
    // An outer unit says nothing of the place: embeddings may run between it and the first block.
    const bool follows = begin > 0 && !units_[begin - 1].outer;
    const auto place =
        follows ? std::ranges::find(order, begin - 1) + 1 : std::ranges::find(order, end);
    order.insert(place, skipped.begin(), skipped.end());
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
