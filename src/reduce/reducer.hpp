#pragma once

#include "partition/partition.hpp"
#include "reduce/reducer_plan.hpp"
#include "reduce/schedule.hpp"
#include "reduce/whole_gradient.hpp"

namespace sw {

// The values are those of the C API.
enum class Sync : std::int32_t { by_default, now, defer };

// Turns whole gradients into reduced shards. Every rank launches the same buckets in the same
// order, whatever gradients it got, so one in-order communicator can't deadlock.
// include/shardwire/reducer.h gives the contract of the calls that it shares.
class Reducer {
 public:
  // Local. The caller checks that ranks agree on the model and the options.
  Reducer(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
          const ReducerOptions& options);

  [[nodiscard]] Communicator& comm() const { return *comm_; }
  [[nodiscard]] const ReducerPlan& plan() const { return plan_; }
  [[nodiscard]] const PassState& pass() const { return schedule_.pass(); }

  // `held` is as for Schedule::begin.
  void begin_pass(Pass pass, Sync sync, bool held = false);
  void enter(Id unit) { schedule_.enter(unit); }
  void leave(Id unit, Stream& stream);
  void add_gradient(Id tensor, const void* gradient, DType type, Stream& stream);
  void end_pass(Stream& stream);

  void finish(Stream& stream);
  void clear(Stream& stream);

  // Whether any backward pass has begun since the gradients were cleared.
  [[nodiscard]] bool accumulating() const { return accumulating_; }
  // Refuses `call` unless the shards are finished.
  void require_finished(const char* call) const;
  // Changes whenever the shards are finished anew.
  [[nodiscard]] std::size_t revision() const { return revision_; }

  // Of finished shards.
  [[nodiscard]] bool used(Id tensor) const { return used_[tensor] != 0; }
  [[nodiscard]] ShardView shard(Id tensor, Tier tier) const;
  [[nodiscard]] float* part_shard(Id part, Tier tier) const;

  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] Counters counters() const;

 private:
  void agree_on_order();
  void launch_closed(Stream& stream);
  void launch_rest(Stream& stream);
  void launch_spilled(Stream& stream);
  void launch(const Bucket& bucket, WholeGradients& gradients, Stream& stream);
  enum class Direction { to_landing, to_shards };
  void move_shard(Id part, std::byte* landing, Direction direction, Stream& stream);

  std::shared_ptr<Communicator> comm_;
  std::shared_ptr<const Model> model_;
  ReducerOptions options_;
  ReducerPlan plan_;
  Schedule schedule_;
  PerTier<Buffer> shards_;
  Buffer wire_;
  Buffer landing_;
  Pool pool_;
  WholeGradients open_;
  WholeGradients late_;  // What came after its unit had closed.

  std::optional<std::vector<Bucket>> buckets_;
  std::size_t next_bucket_ = 0;
  std::size_t next_unit_ = 0;  // In the next bucket, those before it are closed.
  std::vector<std::uint8_t> used_;
  bool reducing_ = false;      // In this pass.
  bool deferred_ = false;      // `open_` holds passes that were not reduced.
  bool shards_valid_ = false;  // Otherwise the next reduction overwrites them.
  bool accumulating_ = false;
  bool finished_ = false;
  std::size_t revision_ = 0;

  std::size_t launches_ = 0;
  std::size_t bytes_sent_ = 0;
  std::size_t spilled_units_ = 0;
  SideStream side_;
};

}  // namespace sw
