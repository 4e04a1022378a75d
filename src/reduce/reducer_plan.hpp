#pragma once

#include <shardwire/partition.h>

#include <optional>

#include "partition/pool.hpp"
#include "shard/sharding.hpp"
#include "shard/slot.hpp"

namespace sw {

struct ReducerOptions {
  std::optional<std::size_t> bucket_bytes;
  std::optional<DType> wire = DType::float32;  // Absent: gradients travel as they arrive.
  // The caller asked for that, and so gives a tensor one gradient in a pass, whatever the wire.
  bool as_they_arrive = false;
  ReduceOp op = ReduceOp::avg;
  bool defer = false;
  bool overlap = true;
  sw_gather_memory memory{};  // For the shards that are wholly on the device.

  // Only inside a machine can NCCL send 16-bit gradients and have them summed in fp32.
  void adapt_to(const Device& device, const Sharding& sharding);
  // The settings that ranks must share, a line each.
  [[nodiscard]] std::string describe() const;
};

// For the reduced shards of offloaded parts, on their way to the host.
struct LandingPlan {
  std::size_t ring_bytes = 0;
  std::size_t chunk_bytes = 0;  // For earlier sums, on their way back to be added.
  std::size_t norm_bytes = 0;   // In the host tier: a sum of squares for each part.
};

// Where a reducer's memory lies, worked out without allocating.
struct ReducerPlan {
  ReducerPlan(const ShardMap& map, const ReducerOptions& options);

  bool narrow = false;  // Whether some gradients travel in a 16-bit type because they arrive so.
  SlotPlan gradient;
  std::size_t acquired_bytes = 0;       // Of shards, from the caller.
  std::vector<std::size_t> unit_bytes;  // Of whole gradients, as a regular pass keeps them.
  std::size_t bucket_bytes = 0;
  PoolPlan pool;
  std::size_t wire_bytes = 0;     // For a bucket of fp32 sums in a 16-bit type.
  std::size_t scratch_bytes = 0;  // See Collective::scratch.
  LandingPlan landing;
  Footprint footprint;
  std::size_t bytes_sent = 0;          // To reduce everything once.
  std::size_t replica_bytes_sent = 0;  // To average everything over the replicas.
};

}  // namespace sw
