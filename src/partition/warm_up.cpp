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

void warm_up_reductions(Communicator& comm, const Model& model, std::optional<DType> wire,
                        const Label& label) {
  const ShardMap map(model, {comm.size(), comm.rank()});
  Workload reductions{CollectiveKind::reduce_scatter, wire.value_or(DType::float32)};
  Workload exchanges{CollectiveKind::all_to_all, DType::bfloat16};
  for (Id part = 0; part < model.parts().size(); ++part) {
    const PartSpec& spec = model.parts()[part];
    if (!spec.trained) continue;
    include(reductions, map.shard_size(part));
    if (!wire && spec.type != DType::float32) include(exchanges, map.shard_size(part));
  }
  comm.warm_up(reductions, label);
  if (exchanges.most > 0) comm.warm_up(exchanges, label);
}

}  // namespace sw
