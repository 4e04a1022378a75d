#include "reduce/landing.hpp"

#include <numeric>

#include "device/workers.hpp"

namespace sw {

Landing::Landing(Communicator& comm, const ShardMap& map, const Slot& shards,
                 const LandingPlan& plan, bool overlap)
    : comm_(comm),
      map_(map),
      shards_(shards),
      pool_(comm, PoolPlan(plan.ring_bytes)),
      chunk_(comm.device().allocate(plan.chunk_bytes, Tier::device)),
      norms_(comm.device().allocate(plan.norm_bytes, Tier::host)),
      exposed_(map.model().parts().size()),
      copies_(comm, "gradient copies", overlap && map.offloads()) {}

float* Landing::take(std::span<const Id> parts, Stream& reductions) {
  std::size_t count = 0;
  for (const Id part : parts) count += serves(part) ? map_.shard_size(part) : 0;
  if (count == 0) return nullptr;
  end_ = other(end_);
  return reinterpret_cast<float*>(pool_.take_at(end_, count * sizeof(float), reductions));
}

void Landing::deliver(std::span<const Id> parts, float* landed, Earlier earlier, const Amend& amend,
                      Stream& reductions) {
  if (landed == nullptr) return;
  Device& device = comm_.device();
  Stream& copies = copies_.stream(reductions);
  copies.wait(*record_event(device, reductions));
  const StreamRange range(copies, "copy", "gradient shard");
  float* shard = landed;
  for (const Id part : parts) {
    if (!serves(part)) continue;
    if (earlier != Earlier::drop) fetch_earlier(part, shard, earlier == Earlier::add, copies);
    const FloatSpan values{shard, map_.shard_size(part)};
    amend({shard, values.count}, copies);
    device.sum_squares({&values, 1}, norm_of(part), copies);
    for (const Tier tier : kTiers) {
      const Range stretch = map_.split(part)[tier];
      if (stretch.empty()) continue;
      device.copy(shard + stretch.begin, shards_.at(part, stretch.begin),
                  stretch.size() * sizeof(float), copies);
    }
    shard += values.count;
  }
  pool_.give(reinterpret_cast<std::byte*>(landed), record_event(device, copies));
  copies_.track_use(copies);
}

void Landing::fetch_earlier(Id part, float* landed, bool add, Stream& copies) {
  Device& device = comm_.device();
  const auto fetch = [&](const void* earlier, std::size_t begin, std::size_t count) {
    device.convert({earlier, DType::float32, landed + begin, DType::float32, count, add}, copies);
  };
  const auto& [near, far] = map_.split(part);
  if (!near.empty()) fetch(shards_.at(part, 0), 0, near.size());
  const std::size_t most = chunk_.size() / sizeof(float);
  for (std::size_t begin = far.begin; begin < far.end; begin += most) {
    const std::size_t count = std::min(most, far.end - begin);
    device.copy(shards_.at(part, begin), chunk_.data(), count * sizeof(float), copies);
    fetch(chunk_.data(), begin, count);
  }
}

void Landing::await(Stream& stream) {
  if (map_.offloads()) copies_.await_use(stream);
}

double Landing::add_squares(double sum, Stream& stream) {
  for (Id part = 0; part < exposed_.size(); ++part) {
    if (!serves(part)) continue;
    if (exposed_[part]) {
      const auto& [near, far] = map_.split(part);
      const FloatSpan head{shards_.floats(part, 0), near.size()};
      const FloatSpan tail{shards_.floats(part, far.begin), far.size()};
      comm_.device().sum_squares({&head, 1}, norm_of(part), stream);
      copies_.track_use(stream);
      comm_.synchronize(stream);
      // The tail starts at a block, so this continues the order in which a whole shard is summed.
      const std::vector<double> blocks = comm_.device().workers().sum_squares({&tail, 1});
      *norm_of(part) = std::accumulate(blocks.begin(), blocks.end(), *norm_of(part));
    }
    sum += *norm_of(part);
  }
  return sum;
}

}  // namespace sw
