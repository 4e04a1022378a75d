#include "optimizer/state.hpp"

#include "kernels/cpu/kernels.hpp"
#include "staging/transfer.hpp"

namespace sw {
namespace {

constexpr std::size_t kCompareElements = std::size_t{1} << 18;

// Replaces the master weights that no longer round to their parameter.
void adopt_changes(std::span<float> master, const std::uint16_t* parameters, DType type) {
  std::vector<std::uint16_t> rounded(master.size());
  std::vector<float> widened(master.size());
  cpu::convert({master.data(), DType::float32, rounded.data(), type, master.size()});
  cpu::convert({parameters, type, widened.data(), DType::float32, master.size()});
  for (std::size_t i = 0; i < master.size(); ++i) {
    if (rounded[i] != parameters[i]) master[i] = widened[i];
  }
}

}  // namespace

State::State(Partition& partition, Algorithm algorithm, const MemoryPlan& plan)
    : partition_(partition), algorithm_(algorithm), parts_(plan.state.parts.size()) {
  Device& device = partition.comm().device();
  for (const Tier tier : kTiers) {
    storage_[tier] =
        allocate_zeroed(device, plan.state.storage[tier].bytes(), tier, device.default_stream());
    const auto at = [&](std::size_t offset) {
      return reinterpret_cast<float*>(storage_[tier].data() + offset);
    };
    for (Id part = 0; part < parts_.size() && algorithm != Algorithm::none; ++part) {
      const StatePlan::Stretch& planned = plan.state.parts[part][tier];
      Stretch& stretch = parts_[part][tier];
      stretch.range = plan.reducer.parts[part].stretch[tier];
      if (stretch.range.empty()) continue;
      stretch.own_master = planned.master.has_value();
      stretch.arrays[0] = planned.master ? at(*planned.master)
                                         : reinterpret_cast<float*>(partition.part_shard(part)) +
                                               stretch.range.begin;
      for (std::size_t k = 0; k < moments_of(algorithm); ++k) {
        stretch.arrays.at(k + 1) = at(planned.moments.at(k));
      }
    }
  }
  partition.comm().synchronize(device.default_stream());
}

Slice State::slice(Id tensor, Range range) const {
  const Communicator& comm = partition_.comm();
  const TensorSpec& spec = partition_.model().tensors()[tensor];
  const std::size_t first =
      partition_.model().layout(spec.part, comm.size()).owned_by(comm.rank()).begin;
  return slice_of(spec.place, {first + range.begin, first + range.end});
}

bool State::has(Id tensor, StateKind kind) const {
  return partition_.model().tensor(tensor).trained() && algorithm_ != Algorithm::none &&
         static_cast<std::size_t>(kind) <= moments_of(algorithm_);
}

void State::require_has(Id tensor, StateKind kind) const {
  const TensorSpec& spec = partition_.model().tensor(tensor);
  require(has(tensor, kind), "tensor \"", spec.name, "\" has no such state: it is ",
          spec.trained() ? cat("trained with ", name_of(algorithm_)) : "frozen");
}

void State::read(Id tensor, StateKind kind, Range elements, float* values, Stream& stream) const {
  for_runs(tensor, kind, elements, [&](float* state, std::size_t first, std::size_t count) {
    transfer(partition_.comm(), state, DType::float32, values + first, DType::float32, count,
             stream);
  });
}

void State::write(Id tensor, StateKind kind, Range elements, const float* values,
                  Stream& stream) const {
  for_runs(tensor, kind, elements, [&](float* state, std::size_t first, std::size_t count) {
    transfer(partition_.comm(), values + first, DType::float32, state, DType::float32, count,
             stream);
  });
}

void State::written(Id tensor, Range elements, const void* values, DType type, Stream& stream) {
  const PerTier<Stretch>& part = parts_[partition_.model().tensors()[tensor].part];
  if (!part.device.own_master && !part.host.own_master) return;
  for_runs(tensor, StateKind::master, elements,
           [&](float* master, std::size_t first, std::size_t count) {
             transfer(partition_.comm(), element(values, type, first), type, master, DType::float32,
                      count, stream);
           });
}

void State::edited(Id part, Stream& stream) {
  Communicator& comm = partition_.comm();
  const DType type = partition_.model().parts()[part].type;
  for (const Tier tier : kTiers) {
    const Stretch& stretch = parts_[part][tier];
    if (!stretch.own_master) continue;
    const std::byte* shard = element(partition_.part_shard(part), type, stretch.range.begin);
    float* master = stretch.array(StateKind::master);
    if (type == DType::float32) {
      transfer(comm, shard, type, master, type, stretch.range.size(), stream);
      continue;
    }
    // Weights that were not edited keep the precision that only their master copy has.
    for (std::size_t done = 0; done < stretch.range.size(); done += kCompareElements) {
      const std::size_t count = std::min(kCompareElements, stretch.range.size() - done);
      std::vector<float> values(count);
      std::vector<std::uint16_t> parameters(count);
      transfer(comm, master + done, DType::float32, values.data(), DType::float32, count, stream);
      transfer(comm, element(shard, type, done), type, parameters.data(), type, count, stream);
      adopt_changes(values, parameters.data(), type);
      transfer(comm, values.data(), DType::float32, master + done, DType::float32, count, stream);
    }
  }
}

void State::for_runs(Id tensor, StateKind kind, Range elements,
                     const std::function<void(float*, std::size_t, std::size_t)>& visit) const {
  require_has(tensor, kind);
  const TensorSpec& spec = partition_.model().tensors()[tensor];
  require(elements.within(partition_.shard(tensor).elements) == elements,
          "this rank does not own elements ", elements.begin, " to ", elements.end, " of tensor \"",
          spec.name, "\"");
  for (const Tier tier : kTiers) {
    const Stretch& stretch = parts_[spec.part][tier];
    const Slice held = slice(tensor, stretch.range);
    const Range run = elements.within(held.elements);
    if (run.empty()) continue;
    visit(stretch.array(kind) + held.offset + (run.begin - held.elements.begin),
          run.begin - elements.begin, run.size());
  }
}

}  // namespace sw
