#pragma once

#include "optimizer/edits.hpp"
#include "optimizer/updater.hpp"
#include "reduce/pass_driver.hpp"

namespace sw {

struct StepResult {
  double grad_norm = 0;
  bool skipped = false;
};

// One engine for every stage.
// include/shardwire/optimizer.h gives the contract of the calls that it shares.
class Optimizer {
 public:
  // Collective. It fails on every rank or on none.
  static std::unique_ptr<Optimizer> create(const std::shared_ptr<Communicator>& comm,
                                           const std::shared_ptr<const Model>& model,
                                           OptimizerOptions options);
  // Local. `plan` is that of `options`.
  Optimizer(const std::shared_ptr<Communicator>& comm, const std::shared_ptr<const Model>& model,
            const OptimizerOptions& options, MemoryPlan plan);

  [[nodiscard]] Communicator& comm() const { return partition_.comm(); }
  [[nodiscard]] const Model& model() const { return partition_.model(); }
  [[nodiscard]] const OptimizerOptions& options() const { return options_; }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  Partition& partition() { return partition_; }
  Prefetcher& prefetcher() { return prefetcher_; }
  Reducer& reducer() { return reducer_; }
  ShardStore& store() { return store_; }
  PassState& pass() { return pass_; }
  // Drives both the prefetcher and the reducer.
  PassDriver& driver() { return driver_; }

  [[nodiscard]] const GroupSettings& group(std::size_t index) const;
  void set_group(std::size_t index, const GroupSettings& settings);
  // How many updates each tensor has had.
  std::span<std::int64_t> tensor_steps() { return tensor_steps_; }
  LossScale& loss_scale() { return loss_scale_; }
  void set_loss_scale(double scale);

  // Collective. Has the shards show what the whole weights do, or fails with `outcome` if ranks
  // edited those differently.
  void require_same_weights(const char* outcome, Stream& stream);

  StepResult step(Stream& stream);
  double local_norm(Stream& stream);
  StepResult apply(double scale, Stream& stream);

  [[nodiscard]] Counters counters() const;

 private:
  void require_updates() const;
  // Collective. Without a scale it clips.
  StepResult agree_and_update(std::optional<double> scale, Stream& stream);
  void update(double gradient_scale, Stream& stream);

  OptimizerOptions options_;
  MemoryPlan plan_;
  Buffer device_sum_;  // The reducer's work writes it, so it is freed later.
  ShardStore store_;
  PassState pass_;
  Partition partition_;
  Prefetcher prefetcher_;
  Reducer reducer_;
  PassDriver driver_;
  Updater updater_;
  EditWatch edits_;

  std::vector<GroupSettings> groups_;
  std::vector<std::int64_t> tensor_steps_;
  LossScale loss_scale_;
  double local_norm_ = 0;
  std::size_t norm_revision_ = 0;  // The reducer's, when `local_norm_` was found.
  std::size_t steps_ = 0;
  std::size_t skipped_steps_ = 0;
};

}  // namespace sw
