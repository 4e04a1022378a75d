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

void warm_up_gathers(Communicator& comm, const Model& model, const Sharding& sharding,
                     const Label& label) {
  const ShardMap map(model, sharding.group);
  std::map<DType, Workload> by_type;
  for (Id part = 0; part < model.parts().size(); ++part) {
    const DType type = model.parts()[part].type;
    const Workload none{.kind = CollectiveKind::all_gather, .type = type, .teams = sharding.within};
    include(by_type.try_emplace(type, none).first->second, map.shard_size(part));
  }
  for (const auto& [type, gathers] : by_type) comm.warm_up(gathers, label);
}

void warm_up_reductions(Communicator& comm, const Model& model, const Sharding& sharding,
                        std::optional<DType> wire, const Label& label) {
  const ShardMap map(model, sharding.group);
  Workload reductions{.kind = CollectiveKind::reduce_scatter,
                      .type = wire.value_or(DType::float32),
                      .teams = sharding.within};
  Workload exchanges{
      .kind = CollectiveKind::all_to_all, .type = DType::bfloat16, .teams = sharding.within};
  for (Id part = 0; part < model.parts().size(); ++part) {
    const PartSpec& spec = model.parts()[part];
    if (!spec.trained) continue;
    include(reductions, map.shard_size(part));
    if (!wire && spec.type != DType::float32) include(exchanges, map.shard_size(part));
  }
  comm.warm_up(reductions, label);
  if (exchanges.most > 0) comm.warm_up(exchanges, label);
  if (!sharding.across) return;
  comm.warm_up({CollectiveKind::all_reduce, DType::float32, reductions.least, reductions.most,
                sharding.across},
               label);
}

}  // namespace sw
