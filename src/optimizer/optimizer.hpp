#pragma once

#include "optimizer/across_slices.hpp"
#include "optimizer/background.hpp"
#include "optimizer/batches.hpp"
#include "optimizer/edits.hpp"
#include "optimizer/updater.hpp"
#include "passes/driver.hpp"

namespace sw {

struct StepResult {
  double grad_norm = 0;
  bool skipped = false;
};

// The values are those of the C API.
enum class UpdateScope : std::int32_t { used, all, edit };

struct UpdateRequest {
  Id rule = kBuiltIn;
  UpdateScope scope = UpdateScope::used;
  std::optional<double> scale{};  // Without one, the gradients are finished and clipped.
  std::uint64_t settings = 0;
};

// One engine for every stage.
// optimizer.h and rule.h in include/shardwire give the contract of the calls that it shares.
class Optimizer {
 public:
  // Collective. It fails on every rank or on none.
  static std::unique_ptr<Optimizer> create(const std::shared_ptr<Communicator>& comm,
                                           const std::shared_ptr<const Model>& model,
                                           OptimizerOptions options);
  // Local. `plan` is that of `options`.
  Optimizer(const std::shared_ptr<Communicator>& comm, const std::shared_ptr<const Model>& model,
            const Sharding& sharding, const OptimizerOptions& options, MemoryPlan plan);

  [[nodiscard]] Communicator& comm() const { return partition_.comm(); }
  [[nodiscard]] const Model& model() const { return partition_.model(); }
  [[nodiscard]] const OptimizerOptions& options() const { return options_; }
  [[nodiscard]] const MemoryPlan& plan() const { return plan_; }
  [[nodiscard]] const Slices& slices() const { return store_.slices(); }
  Partition& partition() { return partition_; }
  Prefetcher& prefetcher() { return prefetcher_; }
  Reducer& reducer() { return reducer_; }
  ShardStore& store() { return store_; }
  PassState& pass() { return pass_; }
  PassDriver& driver() { return driver_; }

  [[nodiscard]] const GroupSettings& group(std::size_t index) const;
  void set_group(std::size_t index, const GroupSettings& settings);
  // How many updates each tensor has had.
  std::span<std::int64_t> tensor_steps() { return tensor_steps_; }
  LossScale& loss_scale() { return loss_scale_; }
  void set_loss_scale(double scale);
  // What tells the checkpoint that was last loaded from any other.
  std::string& loaded_checkpoint() { return loaded_checkpoint_; }
  // Steps move it on, until it is replaced.
  void set_background_save(BackgroundSave* save) { background_save_ = save; }

  // Collective. Has the shards show what the whole weights do, or fails with `outcome` if ranks
  // edited those differently.
  void require_same_weights(const char* outcome, Stream& stream);

  // The tensor's master weights, or a rule's state for it. Refuses what it lacks.
  [[nodiscard]] const Slot& slot_of(Id tensor, std::string_view name, Id rule) const;
  Window state_shard(Id tensor, std::string_view name, Tier tier, Stream& stream);

  // step.cpp has these.
  StepResult step(Stream& stream) { return update({}, stream); }
  double local_norm(Stream& stream);
  StepResult apply(double scale, Stream& stream) { return update({.scale = scale}, stream); }
  StepResult begin_update(const UpdateRequest& request, Stream& stream);
  Batches& batches();
  void end_update(Stream& stream);

  [[nodiscard]] Counters counters() const;

 private:
  struct Decision {
    StepResult result;
    double gradient_scale = 1;
  };
  // What the first update of a step finds, for all of them.
  struct Finding {
    double grad_norm = 0;
    double loss_scale = 1;
    bool overflow = false;        // Whether an update so far has met one.
    std::vector<bool> waiting{};  // For each rule, whether its update is still to come.
  };
  // An update that a caller's rule has begun.
  struct Open {
    UpdateRequest request;
    bool skipped;
    Batches batches;
  };

  // The whole update by the built-in rule.
  StepResult update(const UpdateRequest& request, Stream& stream);
  // Collective. Whether the rule's update belongs to the step that another has begun.
  bool continues_step(Id rule, Stream& stream);
  // Collective. An update that it skips has used up its gradients.
  Decision decide(const UpdateRequest& request, Stream& stream);
  // Collective. Fails unless ranks and slices are alike, and sums their squares. `first` is for the
  // first update of a step.
  StepTotals agree(const UpdateRequest& request, bool first, Stream& stream);
  // Also moves the loss scale, and fails if that can't fall.
  void count_step(bool clean, Stream& stream);
  bool overflowed(Id rule, Stream& stream);
  void publish(Id rule, Stream& stream);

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
  WholeTensors wholes_;
  EditWatch edits_;

  std::vector<GroupSettings> groups_;
  std::vector<std::int64_t> tensor_steps_;
  LossScale loss_scale_;
  std::string loaded_checkpoint_;
  BackgroundSave* background_save_ = nullptr;
  double local_norm_ = 0;
  double replicated_squares_ = 0;  // Found with it, and also without the loss scale.
  std::size_t norm_revision_ = 0;  // The reducer's, when `local_norm_` was found.
  Finding finding_;
  std::optional<Open> open_;
  std::size_t steps_ = 0;
  std::size_t skipped_steps_ = 0;
};

}  // namespace sw
