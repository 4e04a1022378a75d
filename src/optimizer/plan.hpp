// The memory plan: everything that an optimizer allocates, worked out with no communicator.
#pragma once

#include "optimizer/loss_scale.hpp"
#include "optimizer/rule.hpp"
#include "partition/partition_plan.hpp"
#include "reduce/reducer_plan.hpp"

namespace sw {

// A stage is data: stage 2 is stage 3 with every unit resident, and stage 1 is stage 2 deferred.
struct OptimizerOptions {
  int stage = 3;
  Algorithm algorithm = Algorithm::adamw;
  std::size_t groups = 0;
  double clip_norm = 0;
  PartitionOptions partition;
  ReducerOptions reducer;
  bool automatic_ratio = false;
  PerTier<std::optional<std::size_t>> limits;
  double loss_scale = 1;
  LossScaleRules loss_scale_rules;

  // The settings that ranks must share, a line each.
  [[nodiscard]] std::string describe() const;
};

// Where master weights and moments lie: in the same tier as their gradients.
struct StatePlan {
  StatePlan(const Model& model, Algorithm algorithm, const PartitionPlan& partition,
            const ReducerPlan& reducer);

  struct Stretch {
    // Absent where the parameter shard is itself fp32 and in this tier.
    std::optional<std::size_t> master;
    std::array<std::size_t, 2> moments{};
  };

  static constexpr std::size_t kPipelineDepth = 3;

  std::vector<PerTier<Stretch>> parts;
  PerTier<Extent> storage;
  // For the 16-bit weights that this tier's update sends to a shard in the other tier.
  PerTier<std::size_t> chunk_bytes;
  Footprint footprint;
};

struct MemoryPlan {
  // Uses the options' ratio as it is.
  MemoryPlan(const Model& model, const OptimizerOptions& options, int world_size);

  [[nodiscard]] bool fits(Tier tier) const {
    return !limits[tier] || footprint.bytes[tier] <= *limits[tier];
  }
  // Fails with need and limit. `both_tiers` is a limit on their sum.
  void require_fits(std::optional<std::size_t> both_tiers) const;

  PartitionPlan partition;
  ReducerPlan reducer;
  StatePlan state;
  Footprint footprint;
  double offload_ratio;
  PerTier<std::optional<std::size_t>> limits;
};

// The options with an automatic ratio replaced by the smallest that fits the device's limit. If
// none does, it is the one that comes closest.
OptimizerOptions choose_ratio(const Model& model, OptimizerOptions options, int world_size);

}  // namespace sw
