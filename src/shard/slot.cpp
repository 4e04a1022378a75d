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
      const bool may_leave = tier == Tier::host && plan.kind != SlotKind::gradient;
      plan.store(part, tier, size_of(plan.type), may_leave ? map.on_disk(part) : Range());
    }
  }
  return plan;
}

}  // namespace

SlotPlan::SlotPlan(SlotKind slot_kind, std::string slot_name, const ShardMap& map)
    : kind(slot_kind), name(std::move(slot_name)), parts(map.model().parts().size()) {}

void SlotPlan::store(Id part, Tier tier, std::size_t width, Range on_disk) {
  Place& place = parts[part][tier];
  place.offset = storage[tier].add((place.range.size() - on_disk.size()) * width);
  place.on_disk = on_disk;
  place.disk_offset = disk.add(on_disk.size() * width, kDiskBlock);
}

Footprint SlotPlan::footprint() const {
  return {
      .bytes = {storage.device.bytes(), storage.host.bytes() + DiskFile::host_bytes(disk.bytes())},
      .state = storage.device.bytes() + storage.host.bytes(),
      .disk = disk.bytes()};
}

SlotPlan SlotPlan::state(const ShardMap& map, Id rule, const StateSpec& spec) {
  SlotPlan plan(SlotKind::state, spec.name, map);
  plan.type = spec.type;
  plan.rule = rule;
  if (!map.model().rules()[rule].whole) {
    return place_split(std::move(plan), map, [](Id, Tier) { return false; });
  }
  std::map<int, SlotPlan> all = wholes_by_owner(map, rule, spec);
  if (const auto own = all.find(map.group().rank); own != all.end()) {
    plan.wholes = std::move(own->second.wholes);
    plan.storage = own->second.storage;
    plan.disk = own->second.disk;
  }
  return plan;
}

std::map<int, SlotPlan> SlotPlan::wholes_by_owner(const ShardMap& map, Id rule,
                                                  const StateSpec& spec) {
  SlotPlan none(SlotKind::state, spec.name, map);
  none.parts.clear();
  std::map<int, SlotPlan> plans;
  for (const std::vector<Assignment::Task>& round : map.assignment(rule).rounds) {
    for (const auto& [tensor, owner, offset] : round) {
      SlotPlan& plan = plans.try_emplace(owner, none).first->second;
      const std::size_t bytes = map.model().tensors()[tensor].count() * size_of(spec.type);
      plan.wholes[tensor] = map.whole_on_disk(tensor)
                                ? plan.disk.add(bytes, kDiskBlock)
                                : plan.storage[map.tier_of_whole(tensor)].add(bytes);
    }
  }
  return plans;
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

Window Window::within(Range wanted, std::size_t width) const {
  const Range common = elements.within(wanted);
  const std::size_t skipped = (common.begin - elements.begin) * width;
  if (disk.file != nullptr) return {common, nullptr, tier, {disk.file, disk.offset + skipped}};
  return {common, data + skipped, tier};
}

void Window::read(Communicator& comm, DType stored, void* values, Stream& stream) const {
  if (disk.file == nullptr)
    return transfer(comm, data, stored, values, stored, elements.size(), stream);
  disk.file->copy_out(disk.offset, values, elements.size() * size_of(stored), stream);
}

void Window::write(Communicator& comm, DType stored, const void* values, DType type,
                   Stream& stream) const {
  if (disk.file == nullptr)
    return transfer(comm, values, type, data, stored, elements.size(), stream);
  disk.file->copy_in(values, type, disk.offset, stored, elements.size(), stream);
}

Slot::Slot(Communicator& comm, const ShardMap& map, SlotPlan plan, const Slot* weights,
           const std::string& folder)
    : map_(map), plan_(std::move(plan)), weights_(weights), attached_(plan_.parts.size()) {
  Device& device = comm.device();
  if (plan_.disk.bytes() > 0) file_ = std::make_unique<DiskFile>(comm, folder, plan_.disk.bytes());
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

const Slot& Slot::keeper(Id part) const {
  return kind() == SlotKind::master && !stores(part, Tier::host) ? *weights_ : *this;
}

Range Slot::on_disk(Id part) const {
  return plan_.parts[part].host.range.within(keeper(part).plan_.parts[part].host.on_disk);
}

DiskPlace Slot::disk_place(Id part, std::size_t index) const {
  const SlotPlan::Place& place = keeper(part).plan_.parts[part].host;
  return {keeper(part).file(),
          place.disk_offset + (index - place.on_disk.begin) * size_of(type(part))};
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
    if (tier != map_.tier_of_whole(tensor) || map_.whole_on_disk(tensor))
      return {{}, nullptr, tier};
    return {held(tensor), storage_[tier].data() + whole->second, tier};
  }
  const Id part = map_.model().tensor(tensor).part;
  Range in_memory = plan_.parts[part][tier].range;
  if (tier == Tier::host) in_memory.end -= on_disk(part).size();
  const Slice slice = map_.slice(tensor, in_memory);
  return {slice.elements, slice.elements.empty() ? nullptr : at(part, slice.index), tier};
}

Window Slot::disk_window(Id tensor) const {
  if (const auto whole = plan_.wholes.find(tensor); whole != plan_.wholes.end()) {
    if (!map_.whole_on_disk(tensor)) return {};
    return {held(tensor), nullptr, Tier::host, {file(), whole->second}};
  }
  const Id part = map_.model().tensor(tensor).part;
  const Slice slice = map_.slice(tensor, on_disk(part));
  if (slice.elements.empty()) return {};
  return {slice.elements, nullptr, Tier::host, disk_place(part, slice.index)};
}

Window Slot::lend(Id tensor, Tier tier) const {
  require_state(tier == Tier::device || disk_window(tensor).elements.empty(), "\"", name(),
                "\" of tensor \"", map_.model().tensor(tensor).name,
                "\" lives on disk, and has no address; read or write a copy");
  return window(tensor, tier);
}

std::vector<Window> Slot::windows(Id tensor, Range elements) const {
  const TensorSpec& spec = map_.model().tensor(tensor);
  require(elements.within(held(tensor)) == elements, "this rank does not own elements ",
          elements.begin, " to ", elements.end, " of tensor \"", spec.name, "\"");
  std::vector<Window> found;
  for (const Window& all :
       {window(tensor, Tier::device), window(tensor, Tier::host), disk_window(tensor)}) {
    if (elements.within(all.elements).empty()) continue;
    if (kind() != SlotKind::state && !stores(spec.part, all.tier)) continue;
    found.push_back(all.within(elements, size_of(type(spec.part))));
  }
  return found;
}

}  // namespace sw
