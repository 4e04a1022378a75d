#include "shard/sharding.hpp"

#include <numeric>

#include "base/log.hpp"

namespace sw {
namespace {

// `machines` numbers them in the order of their first ranks.
int ranks_per_machine(const std::vector<int>& machines) {
  std::vector<int> counts(machines.size());
  for (const int machine : machines) ++counts[machine];
  for (std::size_t rank = 0; rank < machines.size(); ++rank) {
    require(counts[machines[rank]] == counts[0],
            "sharding by machine needs equally many ranks on each, but rank 0's has ", counts[0],
            " and rank ", rank, "'s has ", counts[machines[rank]], "; give shard_size as a number");
  }
  return counts[0];
}

}  // namespace

ShardGroup planned_group(int world_size, int shard_size) {
  require(shard_size != kShardByMachine,
          "a plan knows no machines; give shard_size as the number of ranks on one");
  if (shard_size == kShardOverAll) return {world_size};
  require(world_size % shard_size == 0, "shard_size is ", shard_size,
          ", which does not divide the job's ", world_size, " ranks into equal groups");
  return {.size = shard_size, .replicas = world_size / shard_size};
}

Sharding::Sharding(const Communicator& comm)
    : group{comm.size(), comm.rank()}, spans_machines(comm.info().local_size < comm.size()) {}

Sharding::Sharding(Communicator& comm, int shard_size, const Label& label) : Sharding(comm) {
  const std::vector<int> machines = comm.machines();
  std::vector<int> ranks(machines.size());
  std::iota(ranks.begin(), ranks.end(), 0);
  if (shard_size == kShardByMachine) {
    shard_size = ranks_per_machine(machines);
    std::ranges::stable_sort(ranks, {}, [&](int rank) { return machines[rank]; });
  }
  if (planned_group(comm.size(), shard_size).replicas == 1) return;

  within = std::make_shared<const Teams>(ranks, shard_size);
  across = std::make_shared<const Teams>(within->crosswise());
  group = {shard_size, within->place_of(comm.rank()), within->count(),
           within->team_of(comm.rank())};
  spans_machines = std::ranges::any_of(ranks, [&](int rank) {
    return machines[rank] != machines[rank_at(within->team_of(rank), 0)];
  });
  if (spans_machines && shard_size <= comm.info().local_size && comm.rank() == 0) {
    log_notice("groups of ", shard_size,
               " consecutive ranks span machines, so weights cross the network; to keep them "
               "inside machines, shard by machine, or place ranks in blocks");
  }
  if (comm.registers() && comm.device().kind() == DeviceKind::cuda && comm.rank() == 0) {
    log_warn("SHARDWIRE_NCCL_REGISTER has no effect on the collectives of hybrid sharding");
  }
  comm.connect(*within, label);
  comm.connect(*across, label);
}

}  // namespace sw
