#include "shard/store.hpp"

#include "kernels/cpu/kernels.hpp"
#include "staging/transfer.hpp"

namespace sw {

ShardStore::ShardStore(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
                       double offload_ratio)
    : comm_(std::move(comm)),
      model_(std::move(model)),
      map_(*model_, {comm_->size(), comm_->rank()}, offload_ratio),
      edited_(model_->parts().size()) {}

const Slot& ShardStore::add(SlotPlan plan) {
  return slots_.emplace_back(*comm_, map_, std::move(plan), find(kWeights));
}

const Slot* ShardStore::find(std::string_view name) const {
  const auto found = std::ranges::find(slots_, name, &Slot::name);
  return found == slots_.end() ? nullptr : &*found;
}

void ShardStore::read(const Slot& slot, Id tensor, Range elements, void* values,
                      Stream& stream) const {
  if (slot.kind() != SlotKind::master) return copy_out(slot, tensor, elements, values, stream);
  const DType type = model_->tensor(tensor).type;
  if (type == DType::float32) return copy_out(*find(kWeights), tensor, elements, values, stream);
  std::vector<std::uint16_t> weights(elements.size());
  copy_out(*find(kWeights), tensor, elements, weights.data(), stream);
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
