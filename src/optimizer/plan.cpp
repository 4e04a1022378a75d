#include "optimizer/plan.hpp"

#include <map>

#include "optimizer/edits.hpp"
#include "optimizer/whole_tensors.hpp"

namespace sw {
namespace {

// Long enough for a copy to reach the bus's speed, and short enough to stay in the CPU's cache.
constexpr std::size_t kChunkBytes = std::size_t{4} << 20;
constexpr int kRatioBits = 20;

// The most state of whole tensors that any rank has, in each tier and in both.
Footprint most_whole_state(const ShardMap& map) {
  std::map<int, PerTier<Extent>> owners;
  for (Id rule = 0; rule < map.model().rules().size(); ++rule) {
    for (const std::vector<Assignment::Task>& round : map.assignment(rule).rounds) {
      for (const auto& [tensor, owner, offset] : round) {
        Extent& memory = owners[owner][map.tier_of_whole(tensor)];
        for (const StateSpec& state : map.model().rules()[rule].states) {
          memory.add(map.model().tensors()[tensor].count() * size_of(state.type));
        }
      }
    }
  }
  Footprint most;
  for (const auto& [owner, own] : owners) {
    for (const Tier tier : kTiers) most.bytes[tier] = std::max(most.bytes[tier], own[tier].bytes());
    most.state = std::max(most.state, own.device.bytes() + own.host.bytes());
  }
  return most;
}

// What a checkpoint holds of one rank's shards. fp32 weights are their own master weights there.
std::size_t most_saved_bytes(const ShardMap& map, const UpdatePlan& update) {
  std::size_t bytes = most_whole_state(map).state;
  for (Id part = 0; part < map.model().parts().size(); ++part) {
    const DType type = map.model().parts()[part].type;
    bytes += map.shard_size(part) * size_of(type);
    for (const SlotPlan& slot : update.slots) {
      if (slot.kind == SlotKind::master && type == DType::float32) continue;
      for (const Tier tier : kTiers)
        bytes += slot.parts[part][tier].range.size() * size_of(slot.type);
    }
  }
  return bytes;
}

}  // namespace

UpdatePlan::UpdatePlan(const ShardMap& map, Algorithm algorithm, const SlotPlan& weights) {
  if (algorithm == Algorithm::none) return;
  slots.push_back(SlotPlan::master(map, weights));
  for (std::size_t k = 0; k < moments_of(algorithm); ++k) {
    slots.push_back(SlotPlan::state(map, kBuiltIn, {kMoments.at(k)}));
  }
  const std::vector<RuleSpec>& rules = map.model().rules();
  for (Id rule = 0; rule < rules.size(); ++rule) {
    for (const StateSpec& state : rules[rule].states) {
      slots.push_back(SlotPlan::state(map, rule, state));
    }
  }

  for (Id part = 0; part < map.model().parts().size(); ++part) {
    if (map.model().parts()[part].type == DType::float32) continue;
    const Tier other = weights.tier_of(part) == Tier::host ? Tier::device : Tier::host;
    const std::size_t bytes = round_up(map.split(part)[other].size() * 2, kBufferAlignment);
    chunk_bytes[other] = std::max(chunk_bytes[other], std::min(bytes, kChunkBytes));
  }
  const std::size_t wholes = WholeTensors::Plan(map).bytes();
  footprint = {{chunk_bytes.device + wholes, chunk_bytes.host * kPipelineDepth}};
  most = footprint + most_whole_state(map);
  for (const SlotPlan& slot : slots) {
    footprint = footprint + slot.footprint();
    if (!rules[slot.rule].whole) most = most + slot.footprint();
  }
}

MemoryPlan::MemoryPlan(const Model& model, const OptimizerOptions& options, ShardGroup group)
    : MemoryPlan(ShardMap(model, group, options.offload_ratio.value_or(0)), options) {}

MemoryPlan::MemoryPlan(const ShardMap& map, const OptimizerOptions& options)
    : partition(map, options.partition),
      reducer(map, options.reducer),
      update(map, options.algorithm, partition.weights),
      footprint(partition.footprint + reducer.footprint + update.most),
      snapshot_bytes(most_saved_bytes(map, update)),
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
  const bool hybrid = reducer.replica_bytes_sent > 0;
  const char* more_ranks = hybrid ? "raise shard_size" : "add ranks";
  if (both_tiers && need.device + need.host > *both_tiers) {
    fail(SW_ERROR_MEMORY, "the job needs ", shortage(need.device + need.host, "host", both_tiers),
         "; without a GPU offload saves nothing, so raise the stage or ",
         hybrid ? more_ranks : "add machines");
  }
  if (!fits(Tier::device)) {
    fail(SW_ERROR_MEMORY, "at offload_ratio ", offload_ratio, " the job needs ",
         shortage(need.device, "device", limits.device), "; raise the stage, offload more or ",
         more_ranks);
  }
  if (!fits(Tier::host)) {
    fail(SW_ERROR_MEMORY, "offload needs ", shortage(need.host, "pinned host", limits.host),
         "; lower offload_ratio or ", more_ranks);
  }
}

OptimizerOptions choose_ratio(const Model& model, OptimizerOptions options, ShardGroup group) {
  if (options.offload_ratio) return options;
  const auto plan_at = [&](double ratio) {
    options.offload_ratio = ratio;
    return MemoryPlan(model, options, group);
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
