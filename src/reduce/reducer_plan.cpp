#include "reduce/reducer_plan.hpp"

#include <numeric>

namespace sw {
namespace {

// Both are long enough for their transfers to reach full speed.
constexpr std::size_t kMostScratchBytes = std::size_t{64} << 20;
constexpr std::size_t kLandingChunkBytes = std::size_t{8} << 20;

// The bytes that buckets take, given those of each unit. One bucket fills while another is being
// reduced. A unit far above the rest, such as an embedding, seldom follows another such, and if it
// does it only waits.
struct BucketSizes {
  BucketSizes(const Model& model, std::span<const std::size_t> unit_bytes, std::size_t limit) {
    std::vector<std::size_t> inner;
    for (Id unit = 0; unit < unit_bytes.size(); ++unit) {
      total += unit_bytes[unit];
      largest = std::max(largest, unit_bytes[unit]);
      if (model.units()[unit].outer) {
        outer += unit_bytes[unit];
      } else if (unit_bytes[unit] > 0) {
        inner.push_back(unit_bytes[unit]);
      }
    }
    largest = std::max(largest, std::min(limit, total));
    if (inner.empty()) return;
    std::ranges::sort(inner);
    largest_inner = std::max(limit, inner.back());
    // Half of the bytes are in units no larger than this one.
    auto middle = inner.begin();
    for (std::size_t sum = *middle; 2 * sum < total - outer;) sum += *++middle;
    typical = std::max(limit, *middle);
  }

  std::size_t total = 0;
  std::size_t outer = 0;
  std::size_t largest = 0;
  std::size_t largest_inner = 0;
  std::size_t typical = 0;
};

// `limit` is for the shards of a bucket of several units.
LandingPlan plan_landing(const ShardMap& map, std::size_t limit) {
  if (!map.offloads()) return {};
  const Model& model = map.model();
  std::vector<std::size_t> unit_bytes(model.units().size());
  for (Id part = 0; part < model.parts().size(); ++part) {
    if (!model.parts()[part].trained) continue;
    unit_bytes[model.parts()[part].unit] += map.shard_size(part) * sizeof(float);
  }
  const BucketSizes sizes(model, unit_bytes, limit);
  const auto aligned = [](std::size_t bytes) { return round_up(bytes, kBufferAlignment); };
  return {aligned(sizes.largest) + aligned(std::min(sizes.typical, sizes.total - sizes.largest)),
          aligned(std::min(sizes.largest, kLandingChunkBytes)),
          model.parts().size() * sizeof(double)};
}

}  // namespace

void ReducerOptions::adapt_to(const Device& device, const Sharding& sharding) {
  if (!wire && device.kind() == DeviceKind::cuda && sharding.spans_machines) wire = DType::float32;
}

std::string ReducerOptions::describe() const {
  return cat("bucket_bytes ", bucket_bytes ? cat(*bucket_bytes) : "auto", "\nreduce_dtype ",
             wire ? name_of(*wire) : "auto", "\nop ", name_of(op), "\ndeferral ",
             defer ? "on" : "off", "\n");
}

ReducerPlan::ReducerPlan(const ShardMap& map, const ReducerOptions& options)
    : gradient(SlotPlan::gradient(map, options.memory.acquire != nullptr)),
      unit_bytes(map.model().units().size()) {
  const Model& model = map.model();
  const auto ranks = static_cast<std::size_t>(map.group().size);
  const std::optional<DType> wire = options.wire;
  const bool kept_wide = wire || options.defer;
  std::vector<PoolPlan::Need> homes(model.parts().size());
  for (Id id = 0; id < homes.size(); ++id) {
    const PartSpec& spec = model.parts()[id];
    if (!spec.trained || spec.count == 0) continue;
    homes[id] = {map.padded_size(id) * size_of(kept_wide ? DType::float32 : spec.type), true};
    unit_bytes[spec.unit] += round_up(homes[id].bytes, kBufferAlignment);
    if (map.split(id).host.empty() && options.memory.acquire != nullptr) {
      acquired_bytes += round_up(map.shard_size(id) * sizeof(float), kBufferAlignment);
    }
    bytes_sent += map.sent_size(id) * size_of(wire.value_or(spec.type));
    replica_bytes_sent += map.group().sent_to_average(map.shard_size(id)) * sizeof(float);
    narrow = narrow || (!wire && spec.type != DType::float32);
  }

  const std::size_t total = std::reduce(unit_bytes.begin(), unit_bytes.end());
  bucket_bytes = std::min(total, options.bucket_bytes.value_or(default_budget(total)));
  const BucketSizes sizes(model, unit_bytes, bucket_bytes);
  const std::size_t second = options.as_they_arrive ? sizes.typical : sizes.largest_inner;
  // An outer unit may get a gradient at the start of a pass, and is reduced at its end.
  pool = options.defer ? PoolPlan(homes, 0)
                       : PoolPlan(std::min(total, sizes.outer + sizes.largest_inner + second));
  if (kept_wide && (wire ? *wire != DType::float32 : narrow))
    wire_bytes = ceil_div(sizes.largest, 2);
  if (narrow) {
    const std::size_t most = std::min(kMostScratchBytes, sizes.largest / (kept_wide ? 2 : 1));
    scratch_bytes = (ranks - 1) * round_up(ceil_div(most, ranks), kBufferAlignment);
  }
  landing = plan_landing(map, ceil_div(bucket_bytes * (narrow && !kept_wide ? 2 : 1), ranks));

  const std::size_t buffers =
      pool.ring.end + wire_bytes + scratch_bytes + landing.ring_bytes + landing.chunk_bytes;
  footprint = gradient.footprint() + Footprint{{acquired_bytes, 0}, acquired_bytes} +
              Footprint{{buffers, landing.norm_bytes}, options.defer ? pool.ring.end : 0};
}

}  // namespace sw
