#pragma once

#include "comm/communicator.hpp"
#include "shard/map.hpp"

namespace sw {

// How many ranks share one copy of the model. The values are those of the C API.
inline constexpr int kShardOverAll = 0;
inline constexpr int kShardByMachine = -2;

// The first rank's group, for a plan. Refuses a size that doesn't divide the job.
ShardGroup planned_group(int world_size, int shard_size);

// Who shares shards. All ranks of the communicator make every call and agree on everything, but a
// call's data may move only within the groups, or only across them.
struct Sharding {
  // One group of all ranks.
  explicit Sharding(const Communicator& comm);
  // Collective, with the same size on every rank.
  Sharding(Communicator& comm, int shard_size, const Label& label);

  // The communicator's rank at a place in a replica's group.
  [[nodiscard]] int rank_at(int replica, int place) const {
    return within ? within->ranks_of(replica)[place] : place;
  }

  ShardGroup group;
  TeamsPtr within;              // The groups. Both are null if there is only one.
  TeamsPtr across;              // The ranks that hold the same shards.
  bool spans_machines = false;  // Whether any group does.
};

}  // namespace sw
