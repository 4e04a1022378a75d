#include "shard/slot.hpp"

#include "device/workers.hpp"
#include "staging/transfer.hpp"

namespace sw {
namespace {

// `elsewhere` says which places get no memory in the plan.
SlotPlan place_split(SlotPlan plan, const ShardMap& map,
                     const std::function<bool(Id, Tier)>& elsewhere) {
  for (Id part = 0; part < plan.parts.size(); ++part) {
    for (const Tier tier : kTiers) {
      SlotPlan::Place& place = plan.parts[part][tier];
      place.range = map.split(part)[tier];
      if (place.range.empty() || elsewhere(part, tier)) continue;
      place.offset = plan.storage[tier].add(place.range.size() * sizeof(float));
    }
  }
  return plan;
}

}  // namespace

SlotPlan::SlotPlan(SlotKind slot_kind, std::string slot_name, const ShardMap& map)
    : kind(slot_kind), name(std::move(slot_name)), parts(map.model().parts().size()) {}

SlotPlan SlotPlan::split(SlotKind kind, std::string name, const ShardMap& map) {
  return place_split({kind, std::move(name), map}, map, [](Id, Tier) { return false; });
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
  return kind() == SlotKind::weights ? map_.model().parts()[part].type : DType::float32;
}

bool Slot::covers(Id tensor) const {
  return map_.model().tensor(tensor).trained() || kind() == SlotKind::weights;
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
  const Id part = map_.model().tensor(tensor).part;
  const Slice slice = map_.slice(tensor, plan_.parts[part][tier].range);
  return {slice.elements, slice.elements.empty() ? nullptr : at(part, slice.index), tier};
}

std::vector<Window> Slot::windows(Id tensor, Range elements) const {
  const TensorSpec& spec = map_.model().tensor(tensor);
  require(elements.within(map_.owned(tensor)) == elements, "this rank does not own elements ",
          elements.begin, " to ", elements.end, " of tensor \"", spec.name, "\"");
  std::vector<Window> found;
  for (const Tier tier : kTiers) {
    const Window held = window(tensor, tier);
    const Range wanted = elements.within(held.elements);
    if (wanted.empty() || !stores(spec.part, tier)) continue;
    found.push_back(
        {wanted, element(held.data, type(spec.part), wanted.begin - held.elements.begin), tier});
  }
  return found;
}

}  // namespace sw
