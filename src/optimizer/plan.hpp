// The memory plan: everything that an optimizer allocates, worked out with no communicator.
#pragma once

#include "optimizer/options.hpp"

namespace sw {

// What an update needs beside the weights and the gradients.
struct UpdatePlan {
  UpdatePlan(const ShardMap& map, Algorithm algorithm, const SlotPlan& weights);

  static constexpr std::size_t kPipelineDepth = 3;

  std::vector<SlotPlan> slots;  // Master weights, and the rules' state.
  // For the 16-bit weights that this tier's update sends to a shard in the other tier.
  PerTier<std::size_t> chunk_bytes;
  Footprint footprint;
  Footprint most;  // Ranks own different whole tensors. No rank's footprint passes this.
};

struct MemoryPlan {
  // For a ratio that is not automatic. Its footprint is the same for every rank.
  MemoryPlan(const Model& model, const OptimizerOptions& options, ShardGroup group);

  [[nodiscard]] bool fits(Tier tier) const {
    return !limits[tier] || footprint.bytes[tier] <= *limits[tier];
  }
  // Fails with need and limit. `both_tiers` is a limit on their sum.
  void require_fits(std::optional<std::size_t> both_tiers) const;

  PartitionPlan partition;
  ReducerPlan reducer;
  UpdatePlan update;
  Footprint footprint;
  std::size_t snapshot_bytes;  // The most that a background save copies. Not in the footprint.
  double offload_ratio;
  PerTier<std::optional<std::size_t>> limits;

 private:
  MemoryPlan(const ShardMap& map, const OptimizerOptions& options);
};

// The options with an automatic ratio replaced by the smallest that fits the device's limit. If
// none does, it is the one that comes closest.
OptimizerOptions choose_ratio(const Model& model, OptimizerOptions options, ShardGroup group);

}  // namespace sw
