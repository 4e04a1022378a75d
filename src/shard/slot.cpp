#include "shard/slot.hpp"

#include "device/workers.hpp"
#include "staging/transfer.hpp"

namespace sw {
namespace {

// `elsewhere` says which places get no memory in the plan.
SlotPlan place_split(SlotPlan plan, const ShardMap& map,
                     const std::function<bool(Id, Tier)>& elsewhere) {
  for (Id part = 0; part < plan.parts.size(); ++part) {
    if (plan.kind == SlotKind::state && map.model().parts()[part].rule != plan.rule) continue;
    for (const Tier tier : kTiers) {
      SlotPlan::Place& place = plan.parts[part][tier];
      place.range = map.split(part)[tier];
      if (place.range.empty() || elsewhere(part, tier)) continue;
      place.offset = plan.storage[tier].add(place.range.size() * size_of(plan.type));
    }
  }
  return plan;
}

}  // namespace

SlotPlan::SlotPlan(SlotKind slot_kind, std::string slot_name, const ShardMap& map)
    : kind(slot_kind), name(std::move(slot_name)), parts(map.model().parts().size()) {}

SlotPlan SlotPlan::state(const ShardMap& map, Id rule, const StateSpec& spec) {
  SlotPlan plan(SlotKind::state, spec.name, map);
  plan.type = spec.type;
  plan.rule = rule;
  if (!map.model().rules()[rule].whole) {
    return place_split(std::move(plan), map, [](Id, Tier) { return false; });
  }
  for (const std::vector<Assignment::Task>& round : map.assignment(rule).rounds) {
    for (const auto& [tensor, owner, offset] : round) {
      if (owner != map.group().rank) continue;
      const std::size_t bytes = map.model().tensors()[tensor].count() * size_of(spec.type);
      plan.wholes[tensor] = plan.storage[map.tier_of_whole(tensor)].add(bytes);
    }
  }
  return plan;
}

SlotPlan SlotPlan::master(const ShardMap& map, const SlotPlan& weights) {
  return place_split({SlotKind::master, kMaster, map}, map, [&](Id part, Tier tier) {
    return map.model().parts()[part].type == DType::float32 && weights.tier_of(part) == tier;
  });
}

SlotPlan SlotPlan::gradient(const ShardMap& map, bool attached) {
  return place_split({SlotKind::gradient, kGradient, map}, map,
                     [&](Id part, Tier) { return attached && map.split(part).host.empty(); });
}

Slot::Slot(Communicator& comm, const ShardMap& map, SlotPlan plan, const Slot* weights)
    : map_(map), plan_(std::move(plan)), weights_(weights), attached_(plan_.parts.size()) {
  Device& device = comm.device();
  for (const Tier tier : kTiers) {
    const std::size_t bytes = plan_.storage[tier].bytes();
    const bool peers_read = kind() == SlotKind::weights && tier == Tier::device;
    storage_[tier] = peers_read ? comm.allocate(bytes) : device.allocate(bytes, tier);
  }
  if (kind() == SlotKind::gradient) return;
  device.workers().zero(storage_.host.data(), storage_.host.size());
  device.zero(storage_.device.data(), storage_.device.size(), device.default_stream());
  comm.synchronize(device.default_stream());
}

DType Slot::type(Id part) const {
  return kind() == SlotKind::weights ? map_.model().parts()[part].type : plan_.type;
}

bool Slot::covers(Id tensor) const {
  const TensorSpec& spec = map_.model().tensor(tensor);
  if (kind() == SlotKind::weights) return true;
  return spec.trained() && (kind() != SlotKind::state || spec.rule == plan_.rule);
}

Range Slot::held(Id tensor) const {
  return kind() == SlotKind::state ? map_.state_owned(tensor) : map_.owned(tensor);
}

std::size_t Slot::attached_bytes() const {
  std::size_t bytes = 0;
  for (const Buffer& memory : attached_) bytes += memory.size();
  return bytes;
}

bool Slot::stores(Id part, Tier tier) const {
  return plan_.parts[part][tier].offset || (tier == Tier::device && attached_[part].size() > 0);
}

std::byte* Slot::at(Id part, std::size_t index) const {
  const Tier tier = index < plan_.parts[part].device.range.end ? Tier::device : Tier::host;
  const SlotPlan::Place& place = plan_.parts[part][tier];
  if (place.range.empty()) return nullptr;
  if (!stores(part, tier)) return kind() == SlotKind::master ? weights_->at(part, index) : nullptr;
  std::byte* first = place.offset ? storage_[tier].data() + *place.offset : attached_[part].data();
  return element(first, type(part), index - place.range.begin);
}

Window Slot::window(Id tensor, Tier tier) const {
  if (const auto whole = plan_.wholes.find(tensor); whole != plan_.wholes.end()) {
    if (tier != map_.tier_of_whole(tensor)) return {{}, nullptr, tier};
    return {held(tensor), storage_[tier].data() + whole->second, tier};
  }
  const Id part = map_.model().tensor(tensor).part;
  const Slice slice = map_.slice(tensor, plan_.parts[part][tier].range);
  return {slice.elements, slice.elements.empty() ? nullptr : at(part, slice.index), tier};
}

std::vector<Window> Slot::windows(Id tensor, Range elements) const {
  const TensorSpec& spec = map_.model().tensor(tensor);
  require(elements.within(held(tensor)) == elements, "this rank does not own elements ",
          elements.begin, " to ", elements.end, " of tensor \"", spec.name, "\"");
  std::vector<Window> found;
  for (const Tier tier : kTiers) {
    const Window all = window(tensor, tier);
    const Range wanted = elements.within(all.elements);
    if (wanted.empty() || (kind() != SlotKind::state && !stores(spec.part, tier))) continue;
    found.push_back(
        {wanted, element(all.data, type(spec.part), wanted.begin - all.elements.begin), tier});
  }
  return found;
}

}  // namespace sw
