#include "reduce/replica_sync.hpp"

namespace sw {
namespace {

constexpr std::size_t kStepsForAHabit = 3;

}  // namespace

void ReplicaSync::begin_pass() {
  due_ = ++passes_ == usual_passes_ && usual_steps_ >= kStepsForAHabit;
}

bool ReplicaSync::finish(bool deferred) {
  const bool averaged = std::exchange(due_, true);
  if (passes_ == 0) return false;
  if (passes_ != usual_passes_) usual_steps_ = 0;
  usual_steps_ = std::exchange(irregular_, false) || deferred ? 0 : usual_steps_ + 1;
  usual_passes_ = std::exchange(passes_, 0);
  return !averaged && store_.sharding().across;
}

void ReplicaSync::average(std::span<const std::span<float>> shards, const Label& label,
                          Stream& stream) {
  const TeamsPtr& replicas = store_.sharding().across;
  if (!replicas || !due_ || shards.empty()) return;
  std::vector<Collective> group;
  for (const std::span<float> shard : shards) {
    group.push_back({.kind = CollectiveKind::all_reduce,
                     .send = shard.data(),
                     .recv = shard.data(),
                     .count = shard.size(),
                     .op = ReduceOp::avg,
                     .teams = replicas});
    bytes_sent_ += store_.map().group().sent_to_average(shard.size()) * sizeof(float);
  }
  const StreamRange range(stream, "average", label.subject);
  store_.comm().submit(group, stream, label);
}

}  // namespace sw
