#include "shard/store.hpp"

#include "device/workers.hpp"
#include "kernels/cpu/kernels.hpp"
#include "staging/transfer.hpp"

namespace sw {

ShardStore::ShardStore(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
                       Sharding sharding, double offload_ratio)
    : comm_(std::move(comm)),
      model_(std::move(model)),
      number_(static_cast<std::uint32_t>(comm_->calls())),
      sharding_(std::move(sharding)),
      map_(*model_, sharding_.group, offload_ratio),
      edited_(model_->parts().size()) {}

Slot& ShardStore::add(SlotPlan plan) {
  Slot& slot = slots_.emplace_back(*comm_, map_, std::move(plan), weights_);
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
  for (const Window& window : slot.windows(tensor, elements)) {
    transfer(*comm_, element(values, type, window.elements.begin - elements.begin), type,
             window.data, slot.type(model_->tensors()[tensor].part), window.elements.size(),
             stream);
  }
}

std::uint64_t ShardStore::fingerprint(Id part, Stream& stream) const {
  const std::size_t bytes = map_.shard_size(part) * size_of(weights_->type(part));
  if (bytes == 0) return 0;
  const Buffer copy = derived(part) ? derived_copy(part, stream) : Buffer();
  const ByteSpan shard{derived(part) ? copy.data() : weights_->at(part, 0), bytes};
  if (weights_->plan().tier_of(part) == Tier::device)
    return fingerprint_now(*comm_, {&shard, 1}, stream);
  comm_->synchronize(stream);
  return comm_->device().workers().fingerprint({&shard, 1});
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
  const auto copy_to = [&](void* stored) {
    transfer(*comm_, shard, type, stored, type, map_.shard_size(part), stream);
  };
  if (derived(part)) {
    // Callers write back whatever they may have edited, which is often the whole model.
    Buffer copy = derived_copy(part, stream);
    const ByteSpan bytes{copy.data(), copy.size()};
    const std::uint64_t before = fingerprint_now(*comm_, {&bytes, 1}, stream);
    copy_to(copy.data());
    if (fingerprint_now(*comm_, {&bytes, 1}, stream) == before) return;
    weights_->attach(part, std::move(copy));
    stored_for_edits_.insert(part);
  } else {
    copy_to(weights_->at(part, 0));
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
    transfer(*comm_, window.data, type,
             element(values, type, window.elements.begin - elements.begin), type,
             window.elements.size(), stream);
  }
}

}  // namespace sw
