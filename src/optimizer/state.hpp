#pragma once

#include "optimizer/plan.hpp"
#include "partition/partition.hpp"

namespace sw {

// The values are those of the C API.
enum class StateKind : std::int32_t { master, moment1, moment2 };

// This rank's fp32 master weights and moments, split between the tiers.
class State final : public ShardFollower {
 public:
  State(Partition& partition, Algorithm algorithm, const MemoryPlan& plan);

  // One tier's stretch of a part's shard. Arrays that the algorithm lacks are null.
  struct Stretch {
    Range range;  // In the shard.
    std::array<float*, 3> arrays{};
    bool own_master = false;  // Otherwise the master weights are the parameter shard itself.

    [[nodiscard]] float* array(StateKind kind) const {
      return arrays.at(static_cast<std::size_t>(kind));
    }
  };
  [[nodiscard]] const Stretch& stretch(Id part, Tier tier) const { return parts_[part][tier]; }
  // The tensor's elements in `range` of its part's shard.
  [[nodiscard]] Slice slice(Id tensor, Range range) const;

  [[nodiscard]] bool has(Id tensor, StateKind kind) const;
  void require_has(Id tensor, StateKind kind) const;
  // Copy `elements` of a tensor, all owned by this rank, to and from host memory. Local; they
  // block. Writing master weights leaves the parameters alone.
  void read(Id tensor, StateKind kind, Range elements, float* values, Stream& stream) const;
  void write(Id tensor, StateKind kind, Range elements, const float* values, Stream& stream) const;

  // Calls visit(state, first, count) for each tier's run, with `first` counted from elements.begin.
  void for_runs(Id tensor, StateKind kind, Range elements,
                const std::function<void(float*, std::size_t, std::size_t)>& visit) const;

  void written(Id tensor, Range elements, const void* values, DType type, Stream& stream) override;
  void edited(Id part, Stream& stream) override;

  [[nodiscard]] PerTier<std::size_t> bytes() const {
    return {storage_.device.size(), storage_.host.size()};
  }

 private:
  Partition& partition_;
  Algorithm algorithm_;
  PerTier<Buffer> storage_;
  std::vector<PerTier<Stretch>> parts_;
};

}  // namespace sw
