#pragma once

#include "reduce/intake.hpp"
#include "reduce/landing.hpp"
#include "reduce/norms.hpp"
#include "reduce/replica_sync.hpp"

namespace sw {

// The values of both are those of the C API, which explains them.
enum class Sync : std::int32_t { by_default, now, defer };
enum class Gradients : std::int32_t { none, local, reducing, reduced, finished };

// What is known of the other ranks as this one leaves a unit. Those in step leave it at the same
// point among their collectives. For independent ones, only the order of buckets matters.
enum class Company { unknown, in_step, independent };

// Turns whole gradients into reduced shards. Every rank launches the same buckets in the same
// order, whatever gradients it got, so one in-order communicator can't deadlock.
// include/shardwire/reducer.h gives the contract of the calls that it shares.
class Reducer {
 public:
  // Adds the gradient slot to the store. Local: the caller checks that ranks agree on the model and
  // the options.
  Reducer(ShardStore& store, const PassState& pass, const ReducerOptions& options);

  [[nodiscard]] Communicator& comm() const { return comm_; }
  [[nodiscard]] const Slices& slices() const { return store_.slices(); }

  [[nodiscard]] bool reduces(Sync sync) const {
    return sync == Sync::now || (sync == Sync::by_default && !options_.defer);
  }
  // The pass has taken this step, which in one that gathers is a step of the ranks' course. `held`
  // is as for Schedule::began. Without `maybe_late`, no rank has_late().
  void began(Pass pass, bool reduces, bool held);
  void entered(Id unit) { schedule_.entered(unit); }
  void left(Id unit, Company company, const Schedule::ToCome& to_come, Stream& stream);
  void ended(bool maybe_late, Stream& stream);
  // Whether gradients have come for units that were closed.
  [[nodiscard]] bool has_late() const { return intake_.has_late(); }

  // The caller has left a unit, or all of them.
  void recall_loans(std::optional<Id> unit, Stream& stream);
  void add_gradients(std::span<const Gradient> gradients, Stream& stream);
  std::byte* gradient_buffer(Id tensor, DType type, Stream& stream);
  // Collective. Takes part in the other ranks' passes until all have come here.
  void join(Stream& stream);
  void finish(Stream& stream);
  void clear(Stream& stream);
  // Takes the gradients of a rule's tensors as used up. With the last ones, all are cleared.
  void use_up(Id rule, Stream& stream);
  // Whether some are used up, and others not yet.
  [[nodiscard]] bool left_over() const { return left_over_; }
  // A backward pass would add to both kinds.
  void require_none_left_over() const;
  // Collective. Whether the last ones were used up, and no rank has made or cleared any since.
  bool used_up_everywhere(Stream& stream);

  [[nodiscard]] Gradients state() const { return state_; }
  // The backward passes that have begun since the gradients were cleared.
  [[nodiscard]] std::size_t passes() const { return passes_; }
  // Refuses `call` unless the gradients are finished.
  void require_finished(const char* call) const;
  // Changes whenever the gradients are finished anew.
  [[nodiscard]] std::size_t revision() const { return revision_; }

  // Once the gradients are finished: whether any rank gave one for the tensor, and its shard.
  [[nodiscard]] bool used(Id tensor) const { return used_[tensor] != 0; }
  [[nodiscard]] bool any_used() const { return std::ranges::count(used_, 0) != std::ssize(used_); }
  void require_readable(Id tensor) const;
  [[nodiscard]] Window shard(Id tensor, Tier tier);
  // Of this rank's shards. The device writes to `pinned`. It blocks until the work on `stream` has
  // ended. The bits don't depend on the split between tiers, where the device is the host.
  double sum_of_squares(double* pinned, Stream& stream);
  // The part of that sum that is from tensors which other slices have too. It blocks if there are
  // any.
  double replicated_squares(Stream& stream) { return tensor_norms_.replicated_squares(stream); }
  std::vector<double> norms(Stream& stream);

  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] Counters counters() const;

 private:
  [[nodiscard]] Label label(std::string subject) const;
  // Collective. Whether `mine` is true on any rank.
  bool any_rank(bool mine, const char* subject);
  // Collective. The maximum over the ranks of the flags that `make` gives. It first takes part in
  // the passes that other ranks still make.
  std::vector<std::uint8_t> after_all_passes(const std::function<std::vector<std::uint8_t>()>& make,
                                             const char* subject, Stream& stream);
  // Collective. Makes `used_` that of all ranks, and says whether any has gradients to reduce.
  bool agree_on_gradients(Stream& stream);
  void settle_doubt(Id unit, Company company);
  void discard(Stream& stream);

  // launches.cpp has these.
  void agree_on_order();
  [[nodiscard]] std::vector<Id> parts_of(const Bucket& bucket) const;  // Those with gradients.
  void launch_closed(Stream& stream);
  void launch_rest(Stream& stream);
  void launch_late(Stream& stream);
  void launch(const Bucket& bucket, WholeGradients& gradients, Stream& stream);
  // Averages shards that are already reduced over the replicas.
  void launch_average(const Bucket& bucket, Stream& stream);
  // Takes reduced shards the rest of their way: over the replicas, and to their tiers.
  void deliver(std::span<const Id> parts, float* landed, Landing::Earlier earlier,
               const Label& units, Stream& side);

  const ShardStore& store_;
  Communicator& comm_;
  const Model& model_;
  const ShardMap& map_;
  const PassState& pass_;
  ReducerOptions options_;
  ReducerPlan plan_;
  Schedule schedule_;
  Slot& shards_;
  Buffer wire_;
  Buffer scratch_;
  TensorNorms tensor_norms_{store_};
  Pool pool_;
  Intake intake_;
  Landing landing_;
  ReplicaSync replicas_;

  bool in_reducing_pass_ = false;
  // Whether the ranks have agreed to send what is being reduced in the parts' own types.
  bool narrow_ = false;
  std::optional<std::vector<Bucket>> buckets_;
  std::size_t next_bucket_ = 0;
  std::size_t next_unit_ = 0;  // In the next bucket, those before it are closed.
  Gradients state_ = Gradients::none;
  std::size_t revision_ = 0;
  // Since the gradients were cleared. The first reduction overwrites the shards.
  std::vector<std::uint8_t> used_;
  std::size_t passes_ = 0;
  std::size_t reductions_ = 0;
  bool left_over_ = false;
  bool used_up_ = false;  // Whether that is what cleared them.
  // Since they were finished: the calls to clear them, and those that hit unfinished gradients.
  std::size_t clears_ = 0;
  std::size_t discards_ = 0;

  std::size_t launches_ = 0;
  std::size_t bytes_sent_ = 0;
  std::size_t late_units_ = 0;
  SideStream side_;
};

}  // namespace sw
