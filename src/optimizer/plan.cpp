#include "optimizer/plan.hpp"

namespace sw {
namespace {

// Long enough for a copy to reach the bus's speed, and short enough to stay in the CPU's cache.
constexpr std::size_t kChunkBytes = std::size_t{4} << 20;
constexpr int kRatioBits = 20;

}  // namespace

std::string OptimizerOptions::describe() const {
  return cat("stage ", stage, "\nalgorithm ", name_of(algorithm), "\n", groups,
             " groups\nclip_norm ", clip_norm, "\noffload_ratio ",
             automatic_ratio ? "auto" : cat(reducer.offload_ratio), "\nloss_scale ", loss_scale,
             "\nloss_scale_window ", loss_scale_rules.window, "\nhysteresis ",
             loss_scale_rules.hysteresis,
             loss_scale_rules.consecutive_hysteresis ? ", consecutive" : "", "\nmin_loss_scale ",
             loss_scale_rules.minimum, "\n", partition.describe(), reducer.describe());
}

StatePlan::StatePlan(const Model& model, Algorithm algorithm, const PartitionPlan& partition,
                     const ReducerPlan& reducer)
    : parts(model.parts().size()) {
  for (Id id = 0; id < parts.size() && algorithm != Algorithm::none; ++id) {
    const DType type = model.parts()[id].type;
    for (const Tier tier : kTiers) {
      const std::size_t count = reducer.parts[id].stretch[tier].size();
      if (count == 0) continue;
      Stretch& stretch = parts[id][tier];
      const bool apart = partition.parts[id].tier != tier;
      if (apart || type != DType::float32)
        stretch.master = storage[tier].add(count * sizeof(float));
      for (std::size_t k = 0; k < moments_of(algorithm); ++k) {
        stretch.moments.at(k) = storage[tier].add(count * sizeof(float));
      }
      if (apart && type != DType::float32) {
        const std::size_t bytes = round_up(count * size_of(type), kBufferAlignment);
        chunk_bytes[tier] = std::max(chunk_bytes[tier], std::min(bytes, kChunkBytes));
      }
    }
  }
  footprint = {{storage.device.bytes() + chunk_bytes.device,
                storage.host.bytes() + chunk_bytes.host * kPipelineDepth},
               storage.device.bytes() + storage.host.bytes()};
}

MemoryPlan::MemoryPlan(const Model& model, const OptimizerOptions& options, int world_size)
    : partition(model, options.partition, world_size),
      reducer(model, options.reducer, world_size),
      state(model, options.algorithm, partition, reducer),
      footprint(partition.footprint + reducer.footprint + state.footprint),
      offload_ratio(options.reducer.offload_ratio),
      limits(options.limits) {
  footprint.bytes.host += sizeof(double);  // Where the device leaves its share of the norm.
}

void MemoryPlan::require_fits(std::optional<std::size_t> both_tiers) const {
  const auto shortage = [](std::size_t need, const char* kind, std::optional<std::size_t> limit) {
    return cat(format_bytes(need), " of ", kind, " memory (", need, " bytes) but the limit is ",
               format_bytes(limit.value_or(0)), " (", limit.value_or(0), " bytes)");
  };
  const PerTier<std::size_t>& need = footprint.bytes;
  if (both_tiers && need.device + need.host > *both_tiers) {
    fail(SW_ERROR_MEMORY, "the job needs ", shortage(need.device + need.host, "host", both_tiers),
         "; without a GPU offload saves nothing, so raise the stage or add machines");
  }
  if (!fits(Tier::device)) {
    fail(SW_ERROR_MEMORY, "at offload_ratio ", offload_ratio, " the job needs ",
         shortage(need.device, "device", limits.device),
         "; raise the stage, offload more or add ranks");
  }
  if (!fits(Tier::host)) {
    fail(SW_ERROR_MEMORY, "offload needs ", shortage(need.host, "pinned host", limits.host),
         "; lower offload_ratio or add ranks");
  }
}

OptimizerOptions choose_ratio(const Model& model, OptimizerOptions options, int world_size) {
  if (!std::exchange(options.automatic_ratio, false)) return options;
  const auto plan_at = [&](double ratio) {
    options.reducer.offload_ratio = ratio;
    return MemoryPlan(model, options, world_size);
  };
  const MemoryPlan none = plan_at(0);
  if (none.fits(Tier::device)) return options;
  const MemoryPlan all = plan_at(1);
  if (!all.fits(Tier::device)) {
    if (none.footprint.bytes.device < all.footprint.bytes.device) options.reducer.offload_ratio = 0;
    return options;
  }
  // Above zero, the device's bytes only fall as the ratio grows.
  double too_low = 0;
  double enough = 1;
  for (int bit = 0; bit < kRatioBits; ++bit) {
    const double middle = (too_low + enough) / 2;
    (plan_at(middle).fits(Tier::device) ? enough : too_low) = middle;
  }
  options.reducer.offload_ratio = enough;
  return options;
}

}  // namespace sw
