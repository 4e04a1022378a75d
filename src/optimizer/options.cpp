#include "optimizer/options.hpp"

#include <limits>

namespace sw {

void OptimizerOptions::set_stage(int number) {
  require(number >= 1 && number <= 3, "stage is ", number, ", but must be 1, 2 or 3");
  const Stage& meaning = kStages.at(static_cast<std::size_t>(number - 1));
  require(meaning.shards_parameters || !partition.offload,
          "offload_params needs stage 3, but the stage is ", number);
  stage = number;
  reducer.defer = !meaning.shards_gradients;
  if (!meaning.shards_parameters) partition.keep_bytes = std::numeric_limits<std::size_t>::max();
}

std::string OptimizerOptions::describe() const {
  return cat(
      "stage ", stage, "\nshard_size ", shard_size == kShardByMachine ? "machine" : cat(shard_size),
      "\nalgorithm ", name_of(algorithm), "\n", groups, " groups\nclip_norm ", clip_norm,
      "\noffload_ratio ", offload_ratio ? cat(*offload_ratio) : "auto", "\ndisk_ratio ",
      disk_ratio ? cat(*disk_ratio) : "auto", "\nloss_scale ", loss_scale, "\nloss_scale_window ",
      loss_scale_rules.window, "\nhysteresis ", loss_scale_rules.hysteresis,
      loss_scale_rules.consecutive_hysteresis ? ", consecutive" : "", "\nmin_loss_scale ",
      loss_scale_rules.minimum, "\nfollow_edits ", follow_edits ? "on" : "off", "\nall_slices ",
      sliced ? "set" : "null", "\n", partition.describe(), reducer.describe());
}

}  // namespace sw
