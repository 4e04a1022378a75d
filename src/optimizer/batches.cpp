#include "optimizer/batches.hpp"

#include "device/workers.hpp"

namespace sw {

Batches::Batches(const ShardStore& store, WholeTensors& wholes, DiskWalk& walk, Id rule,
                 std::vector<Need> needs)
    : store_(store),
      wholes_(wholes),
      walk_(walk),
      rule_(rule),
      needs_(std::move(needs)),
      label_{cat("the tensors of ", store.model().rules()[rule].name),
             "every rank must end the update before its next collective call"} {
  for (const Slot& slot : store.slots()) {
    if (slot.kind() == SlotKind::state && slot.plan().rule == rule) states_.push_back(&slot);
  }
  walking_ = walk.pipeline() != nullptr;
  if (walking_) store.model().rules()[rule].whole ? begin_rounds() : begin_walk();
}

// A visit has the master weights, and then the rule's arrays.
void Batches::begin_walk() {
  std::vector<DiskWalk::Use> uses{{store_.find(kMaster)}};
  for (const Slot* slot : states_) uses.push_back({slot});
  const auto needed = [&](Id tensor) { return needs_[tensor] != Need::nothing; };
  walk_.begin([&](Id part) {
    return std::ranges::any_of(store_.model().parts()[part].tensors, needed)
               ? uses
               : std::vector<DiskWalk::Use>();
  });
}

// A trip has the arrays of a round's tensors, in their order.
void Batches::begin_rounds() {
  std::vector<DiskPipeline::Trip> trips;
  for (const std::vector<Assignment::Task>& round : store_.map().assignment(rule_).rounds) {
    DiskPipeline::Trip& trip = trips.emplace_back();
    for (const Assignment::Task& task : round) {
      for (const Slot* slot : states_) {
        const Window window = slot->disk_window(task.tensor);
        if (window.elements.empty() || needs_[task.tensor] == Need::nothing) continue;
        const std::size_t bytes = window.elements.size() * size_of(slot->plan().type);
        trip.push_back({window.disk.file, window.disk.offset, bytes, true, true});
      }
    }
  }
  walk_.pipeline()->begin(std::move(trips));
}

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
  // The caller's work on a window must end before that is written.
  if (walking_) store_.comm().synchronize(stream);
  if (!store_.model().rules()[rule_].whole) {
    while (pieces_.empty() && next_ < kTiers.size()) take_shards(kTiers.at(next_++));
    while (pieces_.empty() && walking_) take_visits(walk_.next());
    return;
  }
  const auto& rounds = store_.map().assignment(rule_).rounds;
  while (pieces_.empty()) {
    if (!away_.empty()) wholes_.give_back(std::exchange(away_, {}), label_, stream);
    if (walking_) walking_ = walk_.pipeline()->next().has_value();
    if (next_ == rounds.size()) return;
    take_wholes(rounds[next_++], stream);
  }
}

float* Batches::gradient_of(Id tensor, Id part, std::size_t index) const {
  return needs_[tensor] == Need::gradient_too ? store_.find(kGradient)->floats(part, index)
                                              : nullptr;
}

void Batches::take_shards(Tier tier) {
  const Slot& master = *store_.find(kMaster);
  for (Id tensor = 0; tensor < needs_.size(); ++tensor) {
    if (needs_[tensor] == Need::nothing) continue;
    const Id part = store_.model().tensors()[tensor].part;
    const Range range =
        tier == Tier::host ? walk_.in_memory(part) : store_.map().split(part).device;
    const auto [elements, index] = store_.map().slice(tensor, range);
    if (elements.empty()) continue;
    add(tensor, {elements, master.at(part, index), tier}, gradient_of(tensor, part, index), tier);
  }
}

void Batches::take_visits(std::span<const DiskWalk::Visit> visits) {
  walking_ = !visits.empty();
  for (const auto& [run, data] : visits) {
    for (const Id tensor : store_.map().tensors_in(run)) {
      const auto [elements, index] = store_.map().slice(tensor, run.range);
      if (needs_[tensor] == Need::nothing || elements.empty()) continue;
      const std::size_t skipped = index - run.range.begin;
      const Window weights{elements, data[0] + skipped * sizeof(float), Tier::host};
      RulePiece& piece = add(tensor, weights, gradient_of(tensor, run.part, index), Tier::host);
      for (std::size_t i = 0; i < states_.size(); ++i) {
        piece.state[i] = data[i + 1] + skipped * size_of(states_[i]->plan().type);
      }
    }
  }
}

void Batches::take_wholes(std::span<const Assignment::Task> round, Stream& stream) {
  const std::vector<std::byte*> from_disk =
      walking_ ? walk_.pipeline()->addresses() : std::vector<std::byte*>();
  auto address = from_disk.begin();
  for (const Assignment::Task& task : round) {
    const Need need = needs_[task.tensor];
    if (need == Need::nothing) continue;
    away_.push_back({task, need == Need::gradient_too});
    if (task.owner != store_.map().group().rank) continue;
    const Range all{0, store_.model().tensors()[task.tensor].count()};
    RulePiece& piece =
        add(task.tensor, {all, reinterpret_cast<std::byte*>(wholes_.weights(task)), Tier::device},
            need == Need::gradient_too ? wholes_.gradient(task) : nullptr,
            store_.map().tier_of_whole(task.tensor));
    if (!store_.map().whole_on_disk(task.tensor)) continue;
    for (void*& array : piece.state) array = *address++;
  }
  if (!away_.empty()) wholes_.fetch(away_, label_, stream);
}

RulePiece& Batches::add(Id tensor, Window weights, float* gradient, Tier state_tier) {
  RulePiece& piece = pieces_.emplace_back(RulePiece{tensor, weights, gradient, {}, state_tier});
  for (const Slot* slot : states_) piece.state.push_back(slot->window(tensor, state_tier).data);
  return piece;
}

}  // namespace sw
