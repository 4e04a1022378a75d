#pragma once

#include <shardwire/partition.h>

#include "shard/store.hpp"

namespace sw {

// Device memory for a part from the caller's callbacks, which get it back when the buffer goes.
Buffer acquire_from(const sw_gather_memory& memory, const ShardStore& store, Id part,
                    std::size_t bytes);

}  // namespace sw
