#pragma once

#include "shard/store.hpp"
#include "staging/disk_pipeline.hpp"

namespace sw {

// The windows through which an update reaches what lives on disk.
struct DiskWalkPlan {
  DiskWalkPlan() = default;
  // `slots` are those of the update, beside the weights.
  DiskWalkPlan(const ShardMap& map, const SlotPlan& weights, std::span<const SlotPlan> slots);

  std::size_t window_bytes = 0;
  std::size_t depth = 0;
};

// Goes through runs of the host tier a window at a time, and gives each an address in some slots,
// whether those have it in memory or on disk.
class DiskWalk {
 public:
  struct Use {
    const Slot* slot = nullptr;  // Null: scratch memory for 16-bit values.
    bool reads = true;
    bool writes = true;
  };
  struct Visit {
    Run run;
    std::vector<std::byte*> data{};  // For each use.
  };

  DiskWalk(const ShardStore& store, const DiskWalkPlan& plan);

  // The host tier's elements of a part that an update needs no walk for. The rest follow them.
  [[nodiscard]] Range in_memory(Id part) const;

  // Starts a walk over the rest of each part for which `uses_of` gives any uses.
  void begin(const std::function<std::vector<Use>(Id part)>& uses_of);
  // Writes the last visits back, and returns the next ones, of different parts. When there are
  // none, all is written.
  std::vector<Visit> next();

  // For a walk of the caller's own. It exists if anything lives on disk.
  DiskPipeline* pipeline() { return pipeline_ ? &*pipeline_ : nullptr; }

 private:
  void add(Run run, std::span<const Use> uses, std::vector<DiskPipeline::Trip>& trips);

  const ShardStore& store_;
  std::optional<DiskPipeline> pipeline_;
  std::vector<std::vector<Visit>> visits_;  // For each trip. Its stretches fill the null addresses.
  std::size_t room_ = 0;                    // In the last trip.
};

}  // namespace sw
