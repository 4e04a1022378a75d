#pragma once

#include <optional>

#include "partition/pool.hpp"
#include "shard/slot.hpp"

namespace sw {

struct ReducerOptions {
  std::optional<std::size_t> bucket_bytes;
  DType wire = DType::float32;
  ReduceOp op = ReduceOp::avg;
  bool defer = false;
  bool overlap = true;

  // The settings that ranks must share, a line each.
  [[nodiscard]] std::string describe() const;
};

// Where a reducer's memory lies, worked out without allocating.
struct ReducerPlan {
  ReducerPlan(const ShardMap& map, const ReducerOptions& options);

  SlotPlan gradient;
  std::vector<std::size_t> unit_bytes;  // Of whole fp32 gradients.
  std::size_t bucket_bytes = 0;
  PoolPlan pool;
  std::size_t wire_bytes = 0;     // For a bucket in a 16-bit type.
  std::size_t landing_bytes = 0;  // For a bucket's shards on their way to the host.
  Footprint footprint;
  std::size_t bytes_sent = 0;  // To reduce everything once.
};

}  // namespace sw
