#include "optimizer/plan.hpp"

#include <map>

#include "optimizer/edits.hpp"
#include "optimizer/whole_tensors.hpp"

namespace sw {
namespace {

// Long enough for a copy to reach the bus's speed, and short enough to stay in the CPU's cache.
constexpr std::size_t kChunkBytes = std::size_t{4} << 20;
constexpr int kRatioBits = 20;

// The most state of whole tensors that any rank has, in each tier, in both, and on disk.
Footprint most_whole_state(const ShardMap& map) {
  std::map<int, Footprint> owners;
  for (Id rule = 0; rule < map.model().rules().size(); ++rule) {
    for (const StateSpec& state : map.model().rules()[rule].states) {
      for (const auto& [owner, plan] : SlotPlan::wholes_by_owner(map, rule, state)) {
        owners[owner] = owners[owner] + plan.footprint();
      }
    }
  }
  Footprint most;
  for (const auto& [owner, own] : owners) {
    for (const Tier tier : kTiers) most.bytes[tier] = std::max(most.bytes[tier], own.bytes[tier]);
    most.state = std::max(most.state, own.state);
    most.disk = std::max(most.disk, own.disk);
  }
  return most;
}

// What a checkpoint holds of one rank's shards in memory. fp32 weights are their own master weights
// there.
std::size_t most_saved_bytes(const ShardMap& map, const SlotPlan& weights,
                             const UpdatePlan& update) {
  const auto in_memory = [](const PerTier<SlotPlan::Place>& places) {
    return places.device.range.size() + places.host.range.size() - places.host.on_disk.size();
  };
  std::size_t bytes = update.most_whole.state;
  for (Id part = 0; part < map.model().parts().size(); ++part) {
    const DType type = map.model().parts()[part].type;
    bytes += in_memory(weights.parts[part]) * size_of(type);
    for (const SlotPlan& slot : update.slots) {
      if (slot.kind == SlotKind::master && type == DType::float32) continue;
      bytes += in_memory(slot.parts[part]) * size_of(slot.type);
    }
  }
  return bytes;
}

// The smallest ratio whose plan fits, or else the end whose plan needs fewer bytes in `tier`.
double least_ratio(const std::function<MemoryPlan(double)>& plan_at, Tier tier) {
  const auto fits = [tier](const MemoryPlan& plan) {
    return plan.fits(tier) && (tier == Tier::device || plan.fits_both_tiers());
  };
  const MemoryPlan none = plan_at(0);
  if (fits(none)) return 0;
  const MemoryPlan all = plan_at(1);
  if (!fits(all)) return none.footprint.bytes[tier] < all.footprint.bytes[tier] ? 0 : 1;
  // Above zero, the bytes fall as the ratio grows, but for small rises, as where a derived shard
  // starts to be offloaded. So the result may pass the smallest by a fraction of a part.
  double too_low = 0;
  double enough = 1;
  for (int bit = 0; bit < kRatioBits; ++bit) {
    const double middle = (too_low + enough) / 2;
    (fits(plan_at(middle)) ? enough : too_low) = middle;
  }
  return enough;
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
    const std::size_t count =
        map.split(part)[other].size() - (other == Tier::host ? map.on_disk(part).size() : 0);
    const std::size_t bytes = round_up(count * 2, kBufferAlignment);
    chunk_bytes[other] = std::max(chunk_bytes[other], std::min(bytes, kChunkBytes));
  }
  const std::size_t wholes = WholeTensors::Plan(map).bytes();
  walk = DiskWalkPlan(map, weights, slots);
  footprint = {{chunk_bytes.device + wholes,
                chunk_bytes.host * kPipelineDepth + walk.window_bytes * walk.depth}};
  most_whole = most_whole_state(map);
  most = footprint + most_whole;
  for (const SlotPlan& slot : slots) {
    footprint = footprint + slot.footprint();
    if (!rules[slot.rule].whole) most = most + slot.footprint();
  }
}

MemoryPlan::MemoryPlan(const Model& model, const OptimizerOptions& options, ShardGroup group)
    : MemoryPlan(
          ShardMap(model, group, options.offload_ratio.value_or(0), options.disk_ratio.value_or(0)),
          options) {}

MemoryPlan::MemoryPlan(const ShardMap& map, const OptimizerOptions& options)
    : partition(map, options.partition),
      reducer(map, options.reducer),
      update(map, options.algorithm, partition.weights),
      footprint(partition.footprint + reducer.footprint + update.most),
      snapshot_bytes(most_saved_bytes(map, partition.weights, update)),
      offload_ratio(options.offload_ratio.value_or(0)),
      disk_ratio(map.disk_ratio()),
      limits(options.limits),
      both_tiers(options.both_tiers) {
  // Where the device leaves its share of the norm, and its fingerprints. No counter has these.
  footprint.bytes.host += sizeof(double) + (options.follow_edits ? EditWatch::kHostBytes : 0);
}

void MemoryPlan::require_fits() const {
  const auto shortage = [](std::size_t need, const char* kind, std::optional<std::size_t> limit) {
    return cat(format_bytes(need), " of ", kind, " memory (", need, " bytes) but the limit is ",
               format_bytes(limit.value_or(0)), " (", limit.value_or(0), " bytes)");
  };
  const PerTier<std::size_t>& need = footprint.bytes;
  const bool hybrid = reducer.replica_bytes_sent > 0;
  const char* more_ranks = hybrid ? "raise shard_size" : "add ranks";
  if (!fits_both_tiers()) {
    fail(SW_ERROR_MEMORY, "the job needs ", shortage(need.device + need.host, "host", both_tiers),
         "; without a GPU offload saves only what goes to disk_path, so use that, raise the stage "
         "or ",
         hybrid ? more_ranks : "add machines");
  }
  if (!fits(Tier::device)) {
    fail(SW_ERROR_MEMORY, "at offload_ratio ", offload_ratio, " the job needs ",
         shortage(need.device, "device", limits.device), "; raise the stage, offload more or ",
         more_ranks);
  }
  if (!fits(Tier::host)) {
    fail(SW_ERROR_MEMORY, "offload needs ", shortage(need.host, "pinned host", limits.host),
         "; lower offload_ratio, ", disk_ratio < 1 ? "move more to disk_path, " : "", "or ",
         more_ranks);
  }
}

OptimizerOptions choose_ratios(const Model& model, OptimizerOptions options, ShardGroup group) {
  const auto choose = [&](std::optional<double>& ratio, Tier tier) {
    const auto plan_at = [&](double tried) {
      ratio = tried;
      return MemoryPlan(model, options, group);
    };
    if (!ratio) ratio = least_ratio(plan_at, tier);
  };
  choose(options.offload_ratio, Tier::device);
  choose(options.disk_ratio, Tier::host);
  return options;
}

}  // namespace sw
