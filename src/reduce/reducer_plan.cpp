#include "reduce/reducer_plan.hpp"

#include <cmath>

namespace sw {

std::string ReducerOptions::describe() const {
  return cat("bucket_bytes ", bucket_bytes ? cat(*bucket_bytes) : "auto", "\nreduce_dtype ",
             name_of(wire), "\nop ", name_of(op), "\ndeferral ", defer ? "on" : "off", "\n");
}

ReducerPlan::ReducerPlan(const Model& model, const ReducerOptions& options, int world_size)
    : parts(model.parts().size()), unit_bytes(model.units().size()) {
  std::vector<PoolPlan::Need> needs(parts.size());
  std::size_t elements = 0;
  std::size_t total = 0;
  for (Id id = 0; id < parts.size(); ++id) {
    const PartSpec& spec = model.parts()[id];
    if (!spec.trained) continue;
    const Layout layout = model.layout(id, world_size);
    needs[id] = {layout.padded() * sizeof(float), options.defer || model.units()[spec.unit].outer};
    const std::size_t bytes = round_up(needs[id].bytes, kBufferAlignment);
    unit_bytes[spec.unit] += bytes;
    total += bytes;
    elements += layout.shard();
    bytes_sent += layout.sent() * size_of(options.wire);
  }

  auto for_host =
      static_cast<std::size_t>(std::ceil(options.offload_ratio * static_cast<double>(elements)));
  for (Id id = parts.size(); id-- > 0;) {
    if (!model.parts()[id].trained) continue;
    const std::size_t shard = model.layout(id, world_size).shard();
    const std::size_t moved = std::min(for_host, shard);
    const std::size_t cut = moved == 0 ? shard : (shard - moved) / kNormBlock * kNormBlock;
    for_host -= moved;
    parts[id].stretch = {{0, cut}, {cut, shard}};
    for (const Tier tier : kTiers) {
      parts[id].offset[tier] = shards[tier].add(parts[id].stretch[tier].size() * sizeof(float));
    }
  }

  bucket_bytes = std::min(total, options.bucket_bytes.value_or(default_budget(total)));
  std::size_t inner_bucket = bucket_bytes;
  std::size_t any_bucket = bucket_bytes;
  for (Id unit = 0; unit < unit_bytes.size(); ++unit) {
    any_bucket = std::max(any_bucket, unit_bytes[unit]);
    if (!model.units()[unit].outer) inner_bucket = std::max(inner_bucket, unit_bytes[unit]);
  }
  // One bucket fills while another is being reduced.
  pool = PoolPlan(needs, 2 * inner_bucket);
  if (options.wire != DType::float32) wire_bytes = ceil_div(any_bucket, 2);
  if (shards.host.bytes() > 0) {
    landing_bytes = ceil_div(any_bucket, static_cast<std::size_t>(world_size));
  }
  footprint = {
      {shards.device.bytes() + pool.ring.end + wire_bytes + landing_bytes, shards.host.bytes()},
      shards.device.bytes() + shards.host.bytes() + (options.defer ? pool.ring.end : 0)};
}

}  // namespace sw
