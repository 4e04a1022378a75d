// A partition's memory under SHARDWIRE_NCCL_REGISTER.
#include "partition/partition.hpp"

namespace sw {

// NCCL's registration waits for every rank, so it comes only after all are known to have their
// memory. Spill stays outside, since a rank allocates that alone.
void Partition::make_windows(const Label& label) {
  comm_.make_window(weights_.storage(Tier::device), label);
  comm_.make_window(pool_.memory(), label);
}

const Buffer& Partition::callers_pool() {
  const Label label{"creating a gather pool"};
  const bool wanted = memory_.acquire != nullptr && comm_.registers() && callers_pool_.size() == 0;
  Buffer memory;
  comm_.agree(label, [&] { memory = comm_.allocate(wanted ? plan_.gathered_bytes : 0); });
  comm_.make_window(memory, label);
  if (wanted) callers_pool_ = std::move(memory);
  return callers_pool_;
}

void Partition::move_gathered(Id part, void* data) {
  constexpr std::size_t kCallerAlignment = 16;
  require(part < wholes_.size(), "there is no buffer ", part, ": the model has ", wholes_.size());
  const Id unit = model_.parts()[part].unit;
  require_state(memory_.acquire != nullptr && units_[unit].awaited && wholes_[part] != nullptr,
                "buffer ", part, " of unit \"", model_.units()[unit].name,
                "\" is not gathered in an acquire callback's memory");
  require(data != nullptr && reinterpret_cast<std::uintptr_t>(data) % kCallerAlignment == 0,
          "data is null, or not aligned to ", kCallerAlignment, " bytes");
  comm_.device().require_reachable(data, "data");
  wholes_[part] = static_cast<std::byte*>(data);
}

}  // namespace sw
