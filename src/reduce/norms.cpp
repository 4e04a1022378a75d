#include "reduce/norms.hpp"

#include <cmath>
#include <numeric>

#include "device/host/host_device.hpp"
#include "device/workers.hpp"

namespace sw {
namespace {

std::vector<double> squares_of_shards(const ShardStore& store, std::span<const std::uint8_t> used,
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
  std::vector<double> sums(pinned, pinned + used.size());
  for (Id tensor = 0; tensor < used.size(); ++tensor) {
    for (const Tier tier : kTiers) {
      const FloatSpan all = tier >= cpus_first ? values(tensor, tier) : FloatSpan();
      if (all.count == 0) continue;
      const Range range = store.map().split(store.model().tensors()[tensor].part)[tier];
      const std::size_t index = store.map().slice(tensor, range).index;
      const std::size_t head = std::min(all.count, round_up(index, kNormBlock) - index);
      const std::array<FloatSpan, 2> spans{{{all.data, head}, {all.data + head, all.count - head}}};
      const std::vector<double> blocks = comm.device().workers().sum_squares(spans);
      sums[tensor] = std::accumulate(blocks.begin(), blocks.end(), sums[tensor]);
    }
  }
  for (double& sum : sums) sum = store.map().group().counted_once(sum);
  return sums;
}

}  // namespace

std::vector<double> TensorNorms::squares(std::span<const std::uint8_t> wanted, Stream& stream) {
  Communicator& comm = store_.comm();
  if (sums_.size() == 0) sums_ = comm.device().allocate(wanted.size() * sizeof(double), Tier::host);
  try {
    return squares_of_shards(store_, wanted, reinterpret_cast<double*>(sums_.data()), stream);
  } catch (...) {
    comm.drain(stream);
    throw;
  }
}

std::vector<double> TensorNorms::of_all(std::span<const std::uint8_t> used, Stream& stream) {
  const Slices& slices = store_.slices();
  std::vector<double> norms = squares(used, stream);
  for (Id tensor = 0; tensor < norms.size(); ++tensor) {
    double& sum = norms[tensor];
    if (store_.model().tensors()[tensor].replicated) sum = slices.counted_once(sum, sum);
  }
  slices.everyone().host_all_reduce(
      norms.data(), norms.size(), DType::float64, ReduceOp::sum,
      {"the norms of the gradients", "every rank must read them, or none"});
  for (double& norm : norms) norm = std::sqrt(norm);
  return norms;
}

double TensorNorms::replicated_squares(Stream& stream) {
  if (!store_.slices().several()) return 0;
  std::vector<std::uint8_t> wanted;
  for (const TensorSpec& spec : store_.model().tensors()) {
    wanted.push_back(spec.replicated && spec.trained() ? 1 : 0);
  }
  if (std::ranges::count(wanted, 1) == 0) return 0;
  const std::vector<double> sums = squares(wanted, stream);
  return std::accumulate(sums.begin(), sums.end(), 0.0);
}

}  // namespace sw
