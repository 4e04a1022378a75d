#pragma once

#include "reduce/reducer_plan.hpp"
#include "reduce/schedule.hpp"
#include "reduce/whole_gradient.hpp"

namespace sw {

// The values of both are those of the C API, which explains them.
enum class Sync : std::int32_t { by_default, now, defer };
enum class Gradients : std::int32_t { none, local, reducing, reduced, finished };

// Turns whole gradients into reduced shards. Every rank launches the same buckets in the same
// order, whatever gradients it got, so one in-order communicator can't deadlock.
// include/shardwire/reducer.h gives the contract of the calls that it shares.
class Reducer {
 public:
  // Adds the gradient slot to the store. Local: the caller checks that ranks agree on the model and
  // the options.
  Reducer(ShardStore& store, const PassState& pass, const ReducerOptions& options);

  [[nodiscard]] Communicator& comm() const { return comm_; }

  // The pass's state has just changed in this way. `held` is as for Schedule::began.
  void began(Sync sync, bool held);
  void entered(Id unit) { schedule_.entered(unit); }
  void left(Id unit, Stream& stream);
  void ended(Pass pass, Stream& stream);

  void add_gradient(Id tensor, const void* gradient, DType type, Stream& stream);
  void finish(Stream& stream);
  void clear(Stream& stream);

  [[nodiscard]] Gradients state() const { return state_; }
  // The backward passes that have begun since the gradients were cleared.
  [[nodiscard]] std::size_t passes() const { return passes_; }
  // Refuses `call` unless the gradients are finished.
  void require_finished(const char* call) const;
  // Changes whenever the gradients are finished anew.
  [[nodiscard]] std::size_t revision() const { return revision_; }

  // Once the gradients are finished: whether any rank gave one for the tensor, and its shard.
  [[nodiscard]] bool used(Id tensor) const { return used_[tensor] != 0; }
  [[nodiscard]] Window shard(Id tensor, Tier tier) const;

  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] Counters counters() const;

 private:
  void agree_on_order();
  // Collective. Makes `used_` that of all ranks, and says whether any has gradients to reduce.
  bool agree_on_gradients(Stream& stream);
  void discard(Stream& stream);
  void launch_closed(Stream& stream);
  void launch_rest(Stream& stream);
  void launch_late(Stream& stream);
  void launch(const Bucket& bucket, WholeGradients& gradients, Stream& stream);
  enum class Direction { to_landing, to_shards };
  void move_shard(Id part, std::byte* landing, Direction direction, Stream& stream);

  Communicator& comm_;
  const Model& model_;
  const ShardMap& map_;
  const PassState& pass_;
  ReducerOptions options_;
  ReducerPlan plan_;
  Schedule schedule_;
  const Slot& shards_;
  Buffer wire_;
  Buffer landing_;
  Pool pool_;
  WholeGradients open_;
  WholeGradients late_;  // What came after its unit had closed.

  std::optional<std::vector<Bucket>> buckets_;
  std::size_t next_bucket_ = 0;
  std::size_t next_unit_ = 0;  // In the next bucket, those before it are closed.
  Gradients state_ = Gradients::none;
  std::size_t revision_ = 0;
  // Since the gradients were cleared. The first reduction overwrites the shards.
  std::vector<std::uint8_t> used_;
  std::size_t passes_ = 0;
  std::size_t reductions_ = 0;
  // Since they were finished: the calls to clear them, and those that hit unfinished gradients.
  std::size_t clears_ = 0;
  std::size_t discards_ = 0;

  std::size_t launches_ = 0;
  std::size_t bytes_sent_ = 0;
  std::size_t late_units_ = 0;
  SideStream side_;
};

}  // namespace sw
