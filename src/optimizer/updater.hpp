#pragma once

#include "optimizer/state.hpp"
#include "reduce/reducer.hpp"
#include "staging/pipeline.hpp"

namespace sw {

// The two passes of a step over this rank's shards. In each, the device works on its tier while the
// CPU works on the other.
class Updater {
 public:
  Updater(const std::shared_ptr<Communicator>& comm, Partition& partition, Reducer& reducer,
          State& state, const StatePlan& plan);

  // Blocks until the work on `stream` has ended. The bits don't depend on the split between tiers,
  // where the device is the host.
  double sum_of_squares(Stream& stream);

  // For each tensor, its coefficients, or nothing to leave it alone.
  using Orders = std::span<const std::optional<UpdateCoefficients>>;
  // The CPU writes to the host tier at once, so the stream must have no work on that tier left.
  void update(Orders orders, Stream& stream);

  [[nodiscard]] PerTier<std::size_t> buffer_bytes() const;

 private:
  // A run of one tier's stretch of a part.
  struct Run {
    Id part;
    Range range;  // In the shard.
  };

  // The stretches of `tier` whose parameter shards are in `shard_tier`, cut into runs.
  [[nodiscard]] std::vector<Run> runs(Tier tier, Tier shard_tier, std::size_t longest) const;
  // `rounded` stands for the run's first 16-bit weight, or is null.
  void add_segments(std::vector<UpdateSegment>& segments, Run run, Tier tier, Orders orders,
                    std::byte* rounded) const;
  [[nodiscard]] std::vector<UpdateSegment> segments_beside_shards(Tier tier, Orders orders) const;
  [[nodiscard]] DType type_of(Run run) const { return partition_.model().parts()[run.part].type; }
  [[nodiscard]] std::byte* weights(Run run) const;
  [[nodiscard]] float* master(Run run, Tier tier) const;

  void update_device(Orders orders, Stream& stream);
  void update_host(Orders orders, Stream& copies);

  Communicator& comm_;
  Partition& partition_;
  Reducer& reducer_;
  State& state_;
  Buffer device_sum_;
  Buffer device_chunk_;
  std::unique_ptr<Pipeline> pipeline_;
  bool host_works_;
  SideStream side_;
};

}  // namespace sw
