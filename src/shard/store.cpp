#include "shard/store.hpp"

#include "base/hash.hpp"
#include "device/workers.hpp"
#include "kernels/cpu/kernels.hpp"
#include "staging/transfer.hpp"

namespace sw {

ShardStore::ShardStore(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
                       Sharding sharding, const Offload& offload)
    : comm_(std::move(comm)),
      model_(std::move(model)),
      number_(static_cast<std::uint32_t>(comm_->calls())),
      sharding_(std::move(sharding)),
      map_(*model_, sharding_.group, offload.ratio, offload.disk_ratio),
      disk_path_(offload.disk_path),
      edited_(model_->parts().size()) {}

Slot& ShardStore::add(SlotPlan plan) {
  Slot& slot = slots_.emplace_back(*comm_, map_, std::move(plan), weights_, disk_path_);
  if (slot.kind() == SlotKind::weights) weights_ = &slot;
  return slot;
}

const Slot* ShardStore::find(std::string_view name, Id rule) const {
  const auto found = std::ranges::find_if(slots_, [&](const Slot& slot) {
    return slot.name() == name && (slot.kind() != SlotKind::state || slot.plan().rule == rule);
  });
  return found == slots_.end() ? nullptr : &*found;
}

void ShardStore::read(const Slot& slot, Id tensor, Range elements, void* values,
                      Stream& stream) const {
  const DType type = model_->tensor(tensor).type;
  const bool derives = derived(model_->tensor(tensor).part);
  if (derives && slot.kind() == SlotKind::weights) {
    for (const Window& window : find(kMaster)->windows(tensor, elements)) {
      transfer(*comm_, window.data, DType::float32, values, type, elements.size(), stream);
    }
    return;
  }
  if (derives || slot.kind() != SlotKind::master) {
    return copy_out(slot, tensor, elements, values, stream);
  }
  if (type == DType::float32) return copy_out(*weights_, tensor, elements, values, stream);
  std::vector<std::uint16_t> weights(elements.size());
  copy_out(*weights_, tensor, elements, weights.data(), stream);
  copy_out(slot, tensor, elements, values, stream);
  cpu::convert(refinement(weights.data(), type, static_cast<float*>(values), elements.size()));
}

void ShardStore::write(const Slot& slot, Id tensor, Range elements, const void* values, DType type,
                       Stream& stream) {
  if (slot.kind() == SlotKind::master) count_overwrite();
  if (slot.kind() == SlotKind::state) state_was_set_ = true;
  for (const Window& window : slot.windows(tensor, elements)) {
    window.write(*comm_, slot.type(model_->tensors()[tensor].part),
                 element(values, type, window.elements.begin - elements.begin), type, stream);
  }
}

bool ShardStore::on_disk(const Slot& slot, Id tensor) const {
  return !slot.disk_window(tensor).elements.empty();
}

Window ShardStore::window_of(const Slot& slot, Run run) {
  if (run.range.within(slot.on_disk(run.part)).empty())
    return {run.range, slot.at(run.part, run.range.begin)};
  return {run.range, nullptr, Tier::host, slot.disk_place(run.part, run.range.begin)};
}

void ShardStore::get(const Slot& slot, Run run, void* values, Stream& stream) const {
  window_of(slot, run).read(*comm_, slot.type(run.part), values, stream);
}

void ShardStore::put(const Slot& slot, Run run, const void* values, Stream& stream) const {
  window_of(slot, run).write(*comm_, slot.type(run.part), values, slot.type(run.part), stream);
}

void ShardStore::flush_disk() const {
  for (const Slot& slot : slots_) {
    if (slot.file() != nullptr) slot.file()->flush();
  }
}

Counters ShardStore::disk_counters() const {
  std::size_t read = 0;
  std::size_t written = 0;
  for (const Slot& slot : slots_) {
    if (slot.file() == nullptr) continue;
    read += slot.file()->bytes_read();
    written += slot.file()->bytes_written();
  }
  return {counter("disk_bytes_read", read), counter("disk_bytes_written", written)};
}

std::uint64_t ShardStore::fingerprint(Id part, Stream& stream) const {
  const std::size_t bytes = map_.shard_size(part) * size_of(weights_->type(part));
  if (bytes == 0) return 0;
  const Buffer copy = derived(part) ? derived_copy(part, stream) : Buffer();
  const ByteSpan shard{derived(part) ? copy.data() : weights_->at(part, 0), bytes};
  if (weights_->plan().tier_of(part) == Tier::device)
    return fingerprint_now(*comm_, {&shard, 1}, stream);
  std::vector<std::byte> fetched(weights_->on_disk(part).empty() ? 0 : bytes);
  if (!fetched.empty()) get(*weights_, {part, weights_->on_disk(part)}, fetched.data(), stream);
  const ByteSpan offloaded = fetched.empty() ? shard : ByteSpan{fetched.data(), bytes};
  comm_->synchronize(stream);
  return comm_->device().workers().fingerprint({&offloaded, 1});
}

std::uint64_t ShardStore::fingerprint_state(Id part, Stream& stream) const {
  std::uint64_t hash = 0;
  for (const Slot& slot : slots_) {
    for (const Id tensor : model_->parts()[part].tensors) {
      if (slot.kind() != SlotKind::state || !slot.covers(tensor)) continue;
      std::vector<std::byte> values(slot.held(tensor).size() * size_of(slot.plan().type));
      read(slot, tensor, slot.held(tensor), values.data(), stream);
      hash = hash_bytes(values.data(), values.size(), hash);
    }
  }
  return hash;
}

bool ShardStore::derived(Id part) const {
  return !weights_->plan().parts[part].device.range.empty() &&
         !weights_->stores(part, Tier::device);
}

void ShardStore::derive(Id part, void* shard, Stream& stream) const {
  comm_->device().convert({find(kMaster)->at(part, 0), DType::float32, shard, weights_->type(part),
                           map_.shard_size(part)},
                          stream);
}

Buffer ShardStore::derived_copy(Id part, Stream& stream) const {
  const DType type = weights_->type(part);
  const std::size_t count = map_.shard_size(part);
  Buffer copy = comm_->device().allocate(count * size_of(type), Tier::device);
  transfer(*comm_, find(kMaster)->at(part, 0), DType::float32, copy.data(), type, count, stream);
  return copy;
}

void ShardStore::keep_stored(Id part, Stream& stream) {
  if (derived(part)) weights_->attach(part, derived_copy(part, stream));
  stored_for_edits_.erase(part);
}

void ShardStore::edit(Id part, const void* shard, Stream& stream) {
  const DType type = weights_->type(part);
  if (derived(part)) {
    // Callers write back whatever they may have edited, which is often the whole model.
    Buffer copy = derived_copy(part, stream);
    const ByteSpan bytes{copy.data(), copy.size()};
    const std::uint64_t before = fingerprint_now(*comm_, {&bytes, 1}, stream);
    transfer(*comm_, shard, type, copy.data(), type, map_.shard_size(part), stream);
    if (fingerprint_now(*comm_, {&bytes, 1}, stream) == before) return;
    weights_->attach(part, std::move(copy));
    stored_for_edits_.insert(part);
  } else {
    put(*weights_, {part, {0, map_.shard_size(part)}}, shard, stream);
  }
  mark_edited(part);
}

void ShardStore::derive_again(Stream& stream) {
  if (stored_for_edits_.empty()) return;
  comm_->synchronize(stream);
  for (const Id part : std::exchange(stored_for_edits_, {})) weights_->attach(part, {});
}

std::vector<Id> ShardStore::take_edited() {
  std::vector<Id> parts;
  for (Id part = 0; part < edited_.size(); ++part) {
    if (edited_[part]) parts.push_back(part);
    edited_[part] = false;
  }
  return parts;
}

void ShardStore::copy_out(const Slot& slot, Id tensor, Range elements, void* values,
                          Stream& stream) const {
  const DType type = slot.type(model_->tensor(tensor).part);
  for (const Window& window : slot.windows(tensor, elements)) {
    window.read(*comm_, type, element(values, type, window.elements.begin - elements.begin),
                stream);
  }
}

}  // namespace sw
