#include "optimizer/batches.hpp"

#include "device/workers.hpp"

namespace sw {

Batches::Batches(const ShardStore& store, WholeTensors& wholes, Id rule, std::vector<Need> needs)
    : store_(store),
      wholes_(wholes),
      rule_(rule),
      needs_(std::move(needs)),
      label_{cat("the tensors of ", store.model().rules()[rule].name),
             "every rank must end the update before its next collective call"} {}

void Batches::scale_gradients(double scale, Stream& stream) {
  if (scale == 1) return;
  Device& device = store_.comm().device();
  const Slot& gradient = *store_.find(kGradient);
  const auto works_in = [&](Tier tier) {
    std::vector<Conversion> works;
    for (Id part = 0; part < store_.model().parts().size(); ++part) {
      const Range range = store_.map().split(part)[tier];
      const auto has_gradient = [&](Id tensor) { return needs_[tensor] == Need::gradient_too; };
      if (range.empty() || std::ranges::none_of(store_.model().parts()[part].tensors, has_gradient))
        continue;
      float* values = gradient.floats(part, range.begin);
      works.push_back({.source = values,
                       .destination = values,
                       .count = range.size(),
                       .divisor = static_cast<float>(1 / scale)});
    }
    return works;
  };
  device.convert_all(works_in(Tier::device), stream);
  for (const Conversion& work : works_in(Tier::host)) device.workers().convert(work);
}

void Batches::next(Stream& stream) {
  pieces_.clear();
  if (!store_.model().rules()[rule_].whole) {
    while (pieces_.empty() && next_ < kTiers.size()) take_shards(kTiers.at(next_++));
    return;
  }
  const auto& rounds = store_.map().assignment(rule_).rounds;
  while (pieces_.empty()) {
    if (!away_.empty()) wholes_.give_back(std::exchange(away_, {}), label_, stream);
    if (next_ == rounds.size()) return;
    take_wholes(rounds[next_++], stream);
  }
}

void Batches::take_shards(Tier tier) {
  const Slot& master = *store_.find(kMaster);
  const Slot& gradient = *store_.find(kGradient);
  for (Id tensor = 0; tensor < needs_.size(); ++tensor) {
    if (needs_[tensor] == Need::nothing) continue;
    const Window weights = master.window(tensor, tier);
    if (weights.elements.empty()) continue;
    std::byte* values =
        needs_[tensor] == Need::gradient_too ? gradient.window(tensor, tier).data : nullptr;
    add(tensor, weights, reinterpret_cast<float*>(values), tier);
  }
}

void Batches::take_wholes(std::span<const Assignment::Task> round, Stream& stream) {
  for (const Assignment::Task& task : round) {
    const Need need = needs_[task.tensor];
    if (need == Need::nothing) continue;
    away_.push_back({task, need == Need::gradient_too});
    if (task.owner != store_.map().group().rank) continue;
    const Range all{0, store_.model().tensors()[task.tensor].count()};
    add(task.tensor, {all, reinterpret_cast<std::byte*>(wholes_.weights(task)), Tier::device},
        need == Need::gradient_too ? wholes_.gradient(task) : nullptr,
        store_.map().tier_of_whole(task.tensor));
  }
  if (!away_.empty()) wholes_.fetch(away_, label_, stream);
}

void Batches::add(Id tensor, Window weights, float* gradient, Tier state_tier) {
  RulePiece& piece = pieces_.emplace_back(RulePiece{tensor, weights, gradient, {}, state_tier});
  for (const Slot& slot : store_.slots()) {
    if (slot.kind() == SlotKind::state && slot.covers(tensor)) {
      piece.state.push_back(slot.window(tensor, state_tier).data);
    }
  }
}

}  // namespace sw
