#include "partition/warm_up.hpp"

#include <map>

namespace sw {
namespace {

// A call moves one part at least, and all of them at most.
void include(Workload& workload, std::size_t count) {
  if (count == 0) return;
  workload.least = workload.most == 0 ? count : std::min(workload.least, count);
  workload.most += count;
}

}  // namespace

void warm_up_gathers(Communicator& comm, const Model& model, const Label& label) {
  const ShardMap map(model, {comm.size(), comm.rank()});
  std::map<DType, Workload> by_type;
  for (Id part = 0; part < model.parts().size(); ++part) {
    const DType type = model.parts()[part].type;
    const auto entry = by_type.try_emplace(type, Workload{CollectiveKind::all_gather, type}).first;
    include(entry->second, map.shard_size(part));
  }
  for (const auto& [type, gathers] : by_type) comm.warm_up(gathers, label);
}

void warm_up_reductions(Communicator& comm, const Model& model, DType wire, const Label& label) {
  const ShardMap map(model, {comm.size(), comm.rank()});
  Workload reductions{CollectiveKind::reduce_scatter, wire};
  for (Id part = 0; part < model.parts().size(); ++part) {
    if (model.parts()[part].trained) include(reductions, map.shard_size(part));
  }
  comm.warm_up(reductions, label);
}

}  // namespace sw
