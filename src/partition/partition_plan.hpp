#pragma once

#include <shardwire/partition.h>

#include <optional>

#include "partition/pool.hpp"
#include "shard/slot.hpp"

namespace sw {

struct PartitionOptions {
  std::optional<std::size_t> keep_bytes;
  std::optional<std::size_t> prefetch_bytes;
  bool offload = false;
  bool overlap = true;
  sw_gather_memory memory{};
  // Trained tensors will have master weights, from which 16-bit shards can be derived.
  bool masters = false;
  // Offloaded shards follow the map's disk ratio, a part at a time.
  bool offload_to_disk = false;

  // The settings that ranks must share, a line each.
  [[nodiscard]] std::string describe() const;
};

struct ReadAheadPlan {
  [[nodiscard]] std::size_t bytes() const { return windows * window_bytes; }

  std::size_t windows = 0;
  std::size_t window_bytes = 0;
};

// Where a partition's memory lies, worked out without allocating.
struct PartitionPlan {
  PartitionPlan(const ShardMap& map, const PartitionOptions& options);

  struct Unit {
    std::size_t bytes = 0;  // When gathered.
    bool resident = false;
  };

  std::vector<Unit> units;
  // A resident part is stored whole, and its shard is a stretch of that.
  SlotPlan weights;
  std::size_t prefetch_bytes = 0;
  // The most that a regular pass has gathered at once.
  std::size_t gathered_bytes = 0;
  PoolPlan pool;  // Empty when the caller supplies that memory.
  ReadAheadPlan read_ahead;
  Footprint footprint;

  std::size_t gather_bytes_sent = 0;   // To gather each unit that is not resident once.
  std::size_t publish_bytes_sent = 0;  // To refresh the trained resident parts.
};

}  // namespace sw
