#pragma once

#include "shard/store.hpp"

namespace sw {

// Replicas exchange no weights, and stay alike only by making the same updates. This compares their
// shards, and fails with `outcome` if they differ: the weights, and the rules' state if a caller
// has set any. Collective; blocks.
void require_same_replicas(ShardStore& store, const char* outcome, Stream& stream);

}  // namespace sw
