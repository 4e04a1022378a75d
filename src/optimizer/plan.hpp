// The memory plan: everything that an optimizer allocates, worked out with no communicator.
#pragma once

#include "optimizer/disk_walk.hpp"
#include "optimizer/options.hpp"

namespace sw {

// What an update needs beside the weights and the gradients.
struct UpdatePlan {
  UpdatePlan(const ShardMap& map, Algorithm algorithm, const SlotPlan& weights);

  static constexpr std::size_t kPipelineDepth = 3;

  std::vector<SlotPlan> slots;  // Master weights, and the rules' state.
  // For the 16-bit weights that this tier's update sends to a shard in the other tier.
  PerTier<std::size_t> chunk_bytes;
  DiskWalkPlan walk;
  Footprint footprint;
  Footprint most;        // Ranks own different whole tensors. No rank's footprint passes this.
  Footprint most_whole;  // Of that, the state of whole tensors.
};

struct MemoryPlan {
  // For ratios that are not automatic. Its footprint is the same for every rank.
  MemoryPlan(const Model& model, const OptimizerOptions& options, ShardGroup group);

  [[nodiscard]] bool fits(Tier tier) const {
    return !limits[tier] || footprint.bytes[tier] <= *limits[tier];
  }
  [[nodiscard]] bool fits_both_tiers() const {
    return !both_tiers || footprint.bytes.device + footprint.bytes.host <= *both_tiers;
  }
  // Fails with need and limit.
  void require_fits() const;

  PartitionPlan partition;
  ReducerPlan reducer;
  UpdatePlan update;
  Footprint footprint;
  std::size_t snapshot_bytes;  // The most that a background save copies. Not in the footprint.
  double offload_ratio;
  double disk_ratio;
  PerTier<std::optional<std::size_t>> limits;
  std::optional<std::size_t> both_tiers;

 private:
  MemoryPlan(const ShardMap& map, const OptimizerOptions& options);
};

// The options with an automatic offload ratio replaced by the smallest that fits the device's
// limit, and then a disk ratio by the smallest that fits the host's. If none does, it is the one
// that comes closest.
OptimizerOptions choose_ratios(const Model& model, OptimizerOptions options, ShardGroup group);

}  // namespace sw
