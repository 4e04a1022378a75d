#pragma once

#include <optional>

#include "partition/pool.hpp"
#include "shard/footprint.hpp"

namespace sw {

struct ReducerOptions {
  std::optional<std::size_t> bucket_bytes;
  DType wire = DType::float32;
  ReduceOp op = ReduceOp::avg;
  bool defer = false;
  bool overlap = true;
  double offload_ratio = 0;  // The share of the shards that lives in the host tier.

  // The settings that ranks must share, a line each.
  [[nodiscard]] std::string describe() const;
};

// Where a reducer's memory lies, worked out without allocating.
struct ReducerPlan {
  ReducerPlan(const Model& model, const ReducerOptions& options, int world_size);

  struct Part {
    // Each tier's stretch of the shard. The host has the last parts, whose gradients are finished
    // first, and the tail of one more, cut at a norm block.
    PerTier<Range> stretch;
    PerTier<std::size_t> offset;
  };

  std::vector<Part> parts;
  std::vector<std::size_t> unit_bytes;  // Of whole fp32 gradients.
  std::size_t bucket_bytes = 0;
  PerTier<Extent> shards;
  PoolPlan pool;
  std::size_t wire_bytes = 0;     // For a bucket in a 16-bit type.
  std::size_t landing_bytes = 0;  // For a bucket's shards on their way to the host.
  Footprint footprint;
  std::size_t bytes_sent = 0;  // To reduce everything once.
};

}  // namespace sw
