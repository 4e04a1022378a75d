#include "reduce/reducer_plan.hpp"

namespace sw {

std::string ReducerOptions::describe() const {
  return cat("bucket_bytes ", bucket_bytes ? cat(*bucket_bytes) : "auto", "\nreduce_dtype ",
             name_of(wire), "\nop ", name_of(op), "\ndeferral ", defer ? "on" : "off", "\n");
}

ReducerPlan::ReducerPlan(const ShardMap& map, const ReducerOptions& options)
    : gradient(SlotPlan::split(SlotKind::gradient, kGradient, map)),
      unit_bytes(map.model().units().size()) {
  const Model& model = map.model();
  std::vector<PoolPlan::Need> needs(model.parts().size());
  std::size_t total = 0;
  for (Id id = 0; id < needs.size(); ++id) {
    const PartSpec& spec = model.parts()[id];
    if (!spec.trained) continue;
    needs[id] = {map.padded_size(id) * sizeof(float),
                 options.defer || model.units()[spec.unit].outer};
    const std::size_t bytes = round_up(needs[id].bytes, kBufferAlignment);
    unit_bytes[spec.unit] += bytes;
    total += bytes;
    bytes_sent += map.sent_size(id) * size_of(options.wire);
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
  if (map.offloads()) {
    landing_bytes = ceil_div(any_bucket, static_cast<std::size_t>(map.group().size));
  }
  footprint = gradient.footprint() + Footprint{{pool.ring.end + wire_bytes + landing_bytes, 0},
                                               options.defer ? pool.ring.end : 0};
}

}  // namespace sw
