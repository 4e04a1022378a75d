#pragma once

#include "optimizer/plan.hpp"
#include "shard/store.hpp"
#include "staging/pipeline.hpp"

namespace sw {

// The update of this rank's shards. The device works on its tier while the CPU works on the other.
class Updater {
 public:
  // Adds the plan's slots to the store, which must have weights and gradients.
  Updater(const std::shared_ptr<Communicator>& comm, ShardStore& store, const UpdatePlan& plan);

  // For each tensor, its coefficients, or nothing to leave it alone.
  using Coefficients = std::span<const std::optional<UpdateCoefficients>>;
  // In these calls the CPU writes to the host tier at once, so the stream must have no work on that
  // tier left.

  // Brings master weights in line with the weights: those of the edited parts, or of one tensor.
  void refresh_masters(Stream& stream);
  void refresh_master(Id tensor, Tier tier, Stream& stream);
  // The built-in rule, which also rounds the master weights to the weights.
  void update(Coefficients coefficients, Stream& stream) {
    carry_out({kBuiltIn, coefficients}, stream);
  }
  // Only that rounding, for the parts that a caller's rule has updated.
  void round(Id rule, Stream& stream) { carry_out({rule, {}}, stream); }
  // Keeps the store until the work that is on `stream` has ended, as the two calls above do.
  void track_use(Stream& stream) { copies_.track_use(stream); }
  DiskWalk& walk() { return walk_; }

 private:
  struct Job {
    Id rule;
    Coefficients coefficients;  // None for a caller's rule.
  };

  // Where a run's first master weight and moments are.
  using Arrays = std::array<float*, 3>;

  // What `tier` updates in memory of a rule's parts whose weights are in `weights_tier`, cut into
  // runs.
  [[nodiscard]] std::vector<Run> runs(Id rule, Tier tier, Tier weights_tier,
                                      std::size_t longest) const;
  // `rounded` stands for the run's first 16-bit weight, or is null.
  void add_segments(std::vector<UpdateSegment>& segments, Run run, Coefficients coefficients,
                    std::byte* rounded, const std::optional<Arrays>& elsewhere = {}) const;
  [[nodiscard]] std::vector<UpdateSegment> segments_beside_weights(Tier tier, Job job) const;
  // What those segments would round, for a job that has none.
  [[nodiscard]] std::vector<Conversion> roundings_beside_weights(Tier tier, Job job) const;
  [[nodiscard]] DType type_of(Run run) const { return weights_.type(run.part); }
  [[nodiscard]] std::byte* weights(Run run) const { return weights_.at(run.part, run.range.begin); }
  [[nodiscard]] float* master(Run run) const { return master_->floats(run.part, run.range.begin); }

  void refresh_masters(Run run, Tier tier, Stream& stream);
  void carry_out(Job job, Stream& stream);
  void update_device(Job job, Stream& stream);
  void update_host(Job job, Stream& copies);

  // disk_update.cpp has these. The first starts to read.
  void begin_disk_update(Job job);
  void update_disk(Job job, Stream& copies);
  void refresh_masters_by_copies(Run run, Stream& stream);

  Communicator& comm_;
  ShardStore& store_;
  const Slot& weights_;
  const Slot& gradient_;
  const Slot* master_ = nullptr;  // Null if there is no update rule.
  std::array<const Slot*, 2> moments_{};
  Buffer device_chunk_;
  std::unique_ptr<Pipeline> pipeline_;
  DiskWalk walk_;
  SideStream copies_;
};

}  // namespace sw
