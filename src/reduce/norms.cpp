#include "reduce/norms.hpp"

#include <cmath>
#include <numeric>

#include "device/host/host_device.hpp"
#include "device/workers.hpp"

namespace sw {

std::vector<double> gradient_norms(const ShardStore& store, std::span<const std::uint8_t> used,
                                   double* pinned, Stream& stream) {
  Communicator& comm = store.comm();
  const Slot& shards = *store.find(kGradient);
  const Tier cpus_first = tiers_share_memory(comm.device()) ? Tier::device : Tier::host;
  const auto values = [&](Id tensor, Tier tier) {
    const Window window = used[tensor] != 0 ? shards.window(tensor, tier) : Window();
    return FloatSpan{reinterpret_cast<const float*>(window.data), window.elements.size()};
  };
  for (Id tensor = 0; tensor < used.size(); ++tensor) {
    pinned[tensor] = 0;
    const FloatSpan near = cpus_first == Tier::host ? values(tensor, Tier::device) : FloatSpan();
    if (near.count > 0) comm.device().sum_squares({&near, 1}, pinned + tensor, stream);
  }
  comm.synchronize(stream);

  // The CPU sums in the blocks of the shard, so the bits don't depend on where the tiers meet.
  std::vector<double> norms(pinned, pinned + used.size());
  for (Id tensor = 0; tensor < used.size(); ++tensor) {
    for (const Tier tier : kTiers) {
      const FloatSpan all = tier >= cpus_first ? values(tensor, tier) : FloatSpan();
      if (all.count == 0) continue;
      const Range range = store.map().split(store.model().tensors()[tensor].part)[tier];
      const std::size_t index = store.map().slice(tensor, range).index;
      const std::size_t head = std::min(all.count, round_up(index, kNormBlock) - index);
      const std::array<FloatSpan, 2> spans{{{all.data, head}, {all.data + head, all.count - head}}};
      const std::vector<double> blocks = comm.device().workers().sum_squares(spans);
      norms[tensor] = std::accumulate(blocks.begin(), blocks.end(), norms[tensor]);
    }
  }
  for (double& norm : norms) norm = store.map().group().counted_once(norm);
  comm.host_all_reduce(norms.data(), norms.size(), DType::float64, ReduceOp::sum,
                       {"the norms of the gradients", "every rank must read them, or none"});
  for (double& norm : norms) norm = std::sqrt(norm);
  return norms;
}

}  // namespace sw
