#include "partition/partition_plan.hpp"

#include <set>

namespace sw {
namespace {

constexpr std::size_t kDefaultKeepBytes = std::size_t{256} << 10;

// Parts of one size never fragment the ring. Otherwise up to a unit's worth of it may be unusable.
std::size_t ring_bytes(const std::vector<PoolPlan::Need>& needs, std::size_t live,
                       std::size_t largest) {
  std::set<std::size_t> sizes;
  for (const PoolPlan::Need& need : needs) {
    if (!need.home && need.bytes > 0) sizes.insert(round_up(need.bytes, kBufferAlignment));
  }
  return sizes.size() == 1 ? live - live % *sizes.begin() : live + largest;
}

// Room for the shards of two units: one is copied while the next is read.
ReadAheadPlan plan_read_ahead(const Model& model, const SlotPlan& weights) {
  constexpr std::size_t kMostWindowBytes = std::size_t{4} << 20;
  constexpr std::size_t kMostWindows = 64;
  const auto bytes_of = [&](Id part) {
    return weights.parts[part].host.on_disk.size() * size_of(model.parts()[part].type);
  };
  ReadAheadPlan plan;
  for (Id part = 0; part < model.parts().size(); ++part) {
    plan.window_bytes =
        std::clamp(round_up(bytes_of(part), kDiskBlock), plan.window_bytes, kMostWindowBytes);
  }
  if (plan.window_bytes == 0) return {};
  for (const UnitSpec& unit : model.units()) {
    std::size_t pieces = 0;
    for (const Id part : unit.parts) pieces += ceil_div(bytes_of(part), plan.window_bytes);
    plan.windows = std::clamp(2 * pieces, plan.windows, kMostWindows);
  }
  return plan;
}

}  // namespace

std::string PartitionOptions::describe() const {
  return cat("keep_bytes ", keep_bytes ? cat(*keep_bytes) : "auto", "\nprefetch_bytes ",
             prefetch_bytes ? cat(*prefetch_bytes) : "auto", "\nparameter offload ",
             offload ? "on" : "off", offload_to_disk ? ", to disk" : "", "\n");
}

PartitionPlan::PartitionPlan(const ShardMap& map, const PartitionOptions& options)
    : units(map.model().units().size()), weights(SlotKind::weights, kWeights, map) {
  const Model& model = map.model();
  std::vector<PoolPlan::Need> needs(model.parts().size());
  std::size_t outer = 0;
  std::size_t inner = 0;
  std::size_t largest = 0;
  for (Id id = 0; id < units.size(); ++id) {
    const UnitSpec& spec = model.units()[id];
    Unit& unit = units[id];
    for (const Id part : spec.parts) {
      needs[part] = {map.padded_size(part) * size_of(model.parts()[part].type), spec.outer};
      unit.bytes += round_up(needs[part].bytes, kBufferAlignment);
    }
    unit.resident = unit.bytes <= options.keep_bytes.value_or(kDefaultKeepBytes);
    if (unit.resident) continue;
    (spec.outer ? outer : inner) += unit.bytes;
    if (!spec.outer) largest = std::max(largest, unit.bytes);
  }

  // The disk gets the last parts.
  const double in_memory = options.offload_to_disk ? 1 - map.disk_ratio() : 1;
  double room = in_memory * static_cast<double>(outer + inner);
  for (Id id = 0; id < needs.size(); ++id) {
    const PartSpec& spec = model.parts()[id];
    const std::size_t width = size_of(spec.type);
    const Range shard{0, map.shard_size(id)};
    if (units[spec.unit].resident) {
      const std::size_t whole = weights.storage.device.add(std::exchange(needs[id].bytes, 0));
      weights.parts[id].device = {shard, whole + map.shard_begin(id) * width};
      if (spec.trained) publish_bytes_sent += map.sent_size(id) * width;
    } else {
      const Tier tier = options.offload ? Tier::host : Tier::device;
      const bool derived = options.masters && spec.trained && spec.type != DType::float32 &&
                           tier == Tier::device && map.split(id).host.empty();
      weights.parts[id][tier].range = shard;
      room -= static_cast<double>(needs[id].bytes);
      if (!derived) weights.store(id, tier, width, room < 0 ? shard : Range());
      gather_bytes_sent += map.sent_size(id) * width;
    }
  }

  prefetch_bytes =
      options.prefetch_bytes.value_or(std::max(largest, default_budget(outer + inner)));
  const std::size_t live = std::min(inner, largest + std::min(inner, prefetch_bytes));
  gathered_bytes = outer + live;
  const bool pooled = options.memory.acquire == nullptr;
  if (pooled) pool = PoolPlan(needs, ring_bytes(needs, live, largest));
  read_ahead = plan_read_ahead(model, weights);
  footprint = weights.footprint() +
              Footprint{{pooled ? pool.ring.end : gathered_bytes, read_ahead.bytes()}};
}

}  // namespace sw
