#pragma once

#include <cmath>

#include "device/memory.hpp"
#include "shard/assignment.hpp"

namespace sw {

// The ranks that share one copy of the model, and this rank's place among them. A job may have
// several such groups, its replicas, which hold the same shards.
struct ShardGroup {
  int size = 1;
  int rank = 0;
  int replicas = 1;
  int replica = 0;

  [[nodiscard]] bool alone() const { return size == 1 && replicas == 1; }
  // What a rank sends in an all-reduce of `count` elements over the replicas.
  [[nodiscard]] std::size_t sent_to_average(std::size_t count) const {
    return 2 * (count - count / static_cast<std::size_t>(replicas));
  }
  // A rank's term in a sum over the whole job. Only one replica counts, but for an overflow.
  [[nodiscard]] double counted_once(double term) const {
    return replica == 0 || !std::isfinite(term) ? term : 0;
  }
};

// Consecutive elements of this rank's shard of a part.
struct Run {
  Id part = 0;
  Range range;
};

// The elements of one tensor that lie in a run.
struct Slice {
  Range elements;         // In the tensor.
  std::size_t index = 0;  // Of the first one, in the shard.
};

// Which elements of a model a rank holds, and in which tier. A part is padded to equal, aligned
// shards, one for each rank of the group. The map refers to the model, which must outlive it.
class ShardMap {
 public:
  // `offload_ratio` is the share of the trained elements whose state lives in the host tier,
  // and `disk_ratio` the share of those whose master weights and rules' state live in files.
  ShardMap(const Model& model, ShardGroup group, double offload_ratio = 0, double disk_ratio = 0);

  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] ShardGroup group() const { return group_; }

  // In elements.
  [[nodiscard]] std::size_t shard_size(Id part) const { return parts_[part].shard; }
  [[nodiscard]] std::size_t padded_size(Id part) const { return shard_size(part) * ranks(); }
  // What a rank sends in one gather or reduce-scatter.
  [[nodiscard]] std::size_t sent_size(Id part) const { return shard_size(part) * (ranks() - 1); }
  // Where this rank's shard starts in the padded part.
  [[nodiscard]] std::size_t shard_begin(Id part) const {
    return shard_size(part) * static_cast<std::size_t>(group_.rank);
  }

  // The elements of the shard whose state is in each tier; none, for a frozen part. The host has
  // the last parts, whose gradients are finished first, and the tail of one more, cut at a norm
  // block.
  [[nodiscard]] const PerTier<Range>& split(Id part) const { return parts_[part].split; }
  [[nodiscard]] bool offloads() const { return offloads_; }
  // The last of the host's elements, chosen in the same way.
  [[nodiscard]] Range on_disk(Id part) const { return parts_[part].on_disk; }
  [[nodiscard]] double disk_ratio() const { return disk_ratio_; }

  // The tensor's elements in `range` of its part's shard.
  [[nodiscard]] Slice slice(Id tensor, Range range) const;
  // The tensor's elements that this rank holds.
  [[nodiscard]] Range owned(Id tensor) const;
  // The tensors that reach into the run, found without visiting the others.
  [[nodiscard]] std::span<const Id> tensors_in(Run run) const;

  struct Owner {
    int rank = 0;
    Range elements;
  };
  // The ranks that hold some of the tensor, in the order of its elements.
  [[nodiscard]] std::vector<Owner> owners(Id tensor) const;

  // It has no rounds unless the rule needs whole tensors.
  [[nodiscard]] const Assignment& assignment(Id rule) const { return assignments_[rule]; }
  // Where the owner of a whole tensor keeps its state. The host has the same share of a part's
  // tensors as of its shards, to within half a tensor.
  [[nodiscard]] Tier tier_of_whole(Id tensor) const;
  [[nodiscard]] bool whole_on_disk(Id tensor) const;
  // As `owners` and `owned`, for the state of the tensor's rule.
  [[nodiscard]] std::vector<Owner> state_owners(Id tensor) const;
  [[nodiscard]] Range state_owned(Id tensor) const;

 private:
  struct Part {
    std::size_t shard = 0;
    PerTier<Range> split;
    Range on_disk;
  };

  [[nodiscard]] std::size_t ranks() const { return static_cast<std::size_t>(group_.size); }
  // Whether the tensor's middle lies in its part as `tail` does in a shard.
  [[nodiscard]] bool lies_in(Id tensor, Range tail) const;

  const Model* model_;
  ShardGroup group_;
  double disk_ratio_;
  std::vector<Part> parts_;
  std::vector<Assignment> assignments_;
  std::unordered_map<Id, int> whole_owners_;
  bool offloads_ = false;
};

}  // namespace sw
