#pragma once

#include "shard/store.hpp"

namespace sw {

// The norm of each tensor's gradient over all ranks, from the finished shards. It is zero where
// `used` is. The device writes a value for each tensor to `pinned`. Collective; blocks.
std::vector<double> gradient_norms(const ShardStore& store, std::span<const std::uint8_t> used,
                                   double* pinned, Stream& stream);

}  // namespace sw
