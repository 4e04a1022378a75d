#pragma once

#include "optimizer/loss_scale.hpp"
#include "optimizer/rule.hpp"
#include "partition/partition_plan.hpp"
#include "reduce/reducer_plan.hpp"
#include "shard/sharding.hpp"

namespace sw {

// A ZeRO stage is data that the one engine reads. Every stage shards the optimizer's state.
struct Stage {
  bool shards_gradients;   // Otherwise passes defer, and gradients stay whole until the step.
  bool shards_parameters;  // Otherwise every unit is resident.
};

// Stages 1, 2 and 3.
inline constexpr std::array kStages{Stage{false, false}, Stage{true, false}, Stage{true, true}};

struct OptimizerOptions {
  int stage = 3;
  int shard_size = kShardOverAll;
  Algorithm algorithm = Algorithm::adamw;
  std::size_t groups = 0;
  double clip_norm = 0;
  PartitionOptions partition;
  ReducerOptions reducer;
  // The share of gradient shards and state that lives in the host tier. Absent: the least that
  // fits.
  std::optional<double> offload_ratio = 0;
  // The share of that which lives in files in `disk_path`. Absent: the least that fits.
  std::optional<double> disk_ratio = 0;
  std::string disk_path;
  PerTier<std::optional<std::size_t>> limits;
  std::optional<std::size_t> both_tiers;  // A limit on their sum, where they share memory.
  double loss_scale = 1;
  LossScaleRules loss_scale_rules;
  bool follow_edits = false;
  bool sliced = false;  // Whether it is to join other slices.

  // Also sets what the stage means for the partition and the reducer.
  void set_stage(int number);
  // The settings that ranks must share, a line each.
  [[nodiscard]] std::string describe() const;
};

}  // namespace sw
