#include "optimizer/plan.hpp"

#include "optimizer/edits.hpp"

namespace sw {
namespace {

// Long enough for a copy to reach the bus's speed, and short enough to stay in the CPU's cache.
constexpr std::size_t kChunkBytes = std::size_t{4} << 20;
constexpr int kRatioBits = 20;

}  // namespace

UpdatePlan::UpdatePlan(const ShardMap& map, Algorithm algorithm, const SlotPlan& weights) {
  if (algorithm == Algorithm::none) return;
  slots.push_back(SlotPlan::master(map, weights));
  for (std::size_t k = 0; k < moments_of(algorithm); ++k) {
    slots.push_back(SlotPlan::split(SlotKind::state, kMoments.at(k), map));
  }
  for (const SlotPlan& slot : slots) footprint = footprint + slot.footprint();

  for (Id part = 0; part < map.model().parts().size(); ++part) {
    if (map.model().parts()[part].type == DType::float32) continue;
    const Tier other = weights.tier_of(part) == Tier::host ? Tier::device : Tier::host;
    const std::size_t bytes = round_up(map.split(part)[other].size() * 2, kBufferAlignment);
    chunk_bytes[other] = std::max(chunk_bytes[other], std::min(bytes, kChunkBytes));
  }
  footprint = footprint + Footprint{{chunk_bytes.device, chunk_bytes.host * kPipelineDepth}};
}

// Every rank's plan has the same sizes.
MemoryPlan::MemoryPlan(const Model& model, const OptimizerOptions& options, int world_size)
    : MemoryPlan(ShardMap(model, {world_size, 0}, options.offload_ratio.value_or(0)), options) {}

MemoryPlan::MemoryPlan(const ShardMap& map, const OptimizerOptions& options)
    : partition(map, options.partition),
      reducer(map, options.reducer),
      update(map, options.algorithm, partition.weights),
      footprint(partition.footprint + reducer.footprint + update.footprint),
      offload_ratio(options.offload_ratio.value_or(0)),
      limits(options.limits) {
  // Where the device leaves its share of the norm, and its fingerprints. No counter has these.
  footprint.bytes.host += sizeof(double) + (options.follow_edits ? EditWatch::kHostBytes : 0);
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
  if (options.offload_ratio) return options;
  const auto plan_at = [&](double ratio) {
    options.offload_ratio = ratio;
    return MemoryPlan(model, options, world_size);
  };
  const MemoryPlan none = plan_at(0);
  if (none.fits(Tier::device)) return options;
  const MemoryPlan all = plan_at(1);
  if (!all.fits(Tier::device)) {
    if (none.footprint.bytes.device < all.footprint.bytes.device) options.offload_ratio = 0;
    return options;
  }
  // Above zero, the device's bytes fall as the ratio grows, but for a small rise where a derived
  // shard starts to be offloaded. So the result may pass the smallest by an eighth of a part.
  double too_low = 0;
  double enough = 1;
  for (int bit = 0; bit < kRatioBits; ++bit) {
    const double middle = (too_low + enough) / 2;
    (plan_at(middle).fits(Tier::device) ? enough : too_low) = middle;
  }
  options.offload_ratio = enough;
  return options;
}

}  // namespace sw
