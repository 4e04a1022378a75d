#include "optimizer/across_slices.hpp"

#include <cmath>

#include "base/hash.hpp"

namespace sw {
namespace {

using SliceSummaries = std::vector<std::vector<SliceSummary>>;

constexpr const char* kNotTaken = "; the step was not taken";

void require_same_settings(const SliceSummaries& all, bool finite_scale) {
  for (std::size_t slice = 1; slice < all.size(); ++slice) {
    for (std::size_t rank = 0; rank < all[slice].size(); ++rank) {
      const SliceSummary& first = all[0][rank];
      const SliceSummary& other = all[slice][rank];
      if (other.settings != first.settings) {
        fail(SW_ERROR_MISMATCH,
             "the update's scope or the parameter groups' settings, such as lr, ",
             "differ between slice 0 and slice ", slice, kNotTaken);
      }
      if (other.loss_scale != first.loss_scale) {
        fail(SW_ERROR_MISMATCH, "the loss scale is ", first.loss_scale, " in slice 0 but ",
             other.loss_scale, " in slice ", slice, kNotTaken);
      }
      if (finite_scale && other.scale != first.scale) {
        fail(SW_ERROR_MISMATCH, "the gradients' scale is ", first.scale, " in slice 0 but ",
             other.scale, " in slice ", slice, kNotTaken);
      }
    }
  }
}

// The margins leave room for kernels that round differently in each run, also where a gradient is
// nothing but rounding.
void require_same_replicated_norms(const SliceSummaries& all, double whole_norm) {
  constexpr double kOfOwnNorm = 1e-2;
  constexpr double kOfWholeNorm = 1e-5;
  const auto norm_in = [&](std::size_t slice) {
    double sum = 0;
    for (const SliceSummary& rank : all[slice]) sum += rank.replicated_squares;
    return std::sqrt(sum);
  };
  const double first = norm_in(0);
  for (std::size_t slice = 1; slice < all.size(); ++slice) {
    const double other = norm_in(slice);
    if (std::abs(other - first) <= kOfOwnNorm * first + kOfWholeNorm * whole_norm) continue;
    fail(SW_ERROR_MISMATCH, "the gradients of the replicated tensors have the norm ", first,
         " in slice 0 but ", other, " in slice ", slice, kNotTaken,
         ". Give every slice the whole gradient of such a tensor; if each computes a part of it, "
         "sum the parts first");
  }
}

// Slices may shard a tensor at different places, so this is a sum with a term for each element.
std::uint32_t digest_of_shard(const ShardStore& store, Id tensor, Stream& stream) {
  constexpr std::size_t kElementsAtOnce = std::size_t{1} << 18;
  const Slot& weights = *store.find(kWeights);
  const Range held = weights.held(tensor);
  const std::size_t width = size_of(store.model().tensor(tensor).type);
  std::vector<std::byte> values(std::min(held.size(), kElementsAtOnce) * width);
  std::uint32_t sum = 0;
  for (std::size_t begin = held.begin; begin < held.end; begin += kElementsAtOnce) {
    const Range some = held.within({begin, begin + kElementsAtOnce});
    store.read(weights, tensor, some, values.data(), stream);
    for (std::size_t i = 0; i < some.size(); ++i) {
      sum += static_cast<std::uint32_t>(hash_bytes(&values[i * width], width, begin + i));
    }
  }
  return sum;
}

}  // namespace

void require_same_first_weights(const ShardStore& store, Stream& stream) {
  const Slices& slices = store.slices();
  const std::vector<TensorSpec>& tensors = store.model().tensors();
  const Label label{"comparing the replicated tensors"};
  std::vector<std::int64_t> digests(tensors.size() * slices.count());
  slices.everyone().agree(label, [&] {
    for (Id tensor = 0; tensor < tensors.size(); ++tensor) {
      if (!tensors[tensor].replicated || store.map().group().replica != 0) continue;
      digests[tensor * slices.count() + slices.index()] = digest_of_shard(store, tensor, stream);
    }
  });
  slices.everyone().host_all_reduce(digests.data(), digests.size(), DType::int64, ReduceOp::sum,
                                    label);
  for (std::size_t i = 0; i < digests.size(); ++i) {
    const std::size_t slice = i % slices.count();
    if (static_cast<std::uint32_t>(digests[i] - digests[i - slice]) == 0) continue;
    fail(SW_ERROR_MISMATCH, "the weights of the replicated tensor \"",
         tensors[i / slices.count()].name, "\" differ between slice 0 and slice ", slice, kNotTaken,
         ". Give it the same first weights in every slice");
  }
}

StepTotals agree_across_slices(const Slices& slices, const SliceSummary& mine, const Label& label) {
  const SliceSummaries all = slices.gather(mine, label);
  StepTotals totals;
  for (const std::vector<SliceSummary>& ranks : all) {
    totals.sum_of_squares += ranks[0].totals.sum_of_squares;
    totals.finite_scale = totals.finite_scale && ranks[0].totals.finite_scale;
    totals.save_stage_ended = totals.save_stage_ended && ranks[0].totals.save_stage_ended;
  }
  require_same_settings(all, totals.finite_scale);
  if (totals.finite_scale && std::isfinite(totals.sum_of_squares)) {
    require_same_replicated_norms(all, std::sqrt(totals.sum_of_squares));
  }
  return totals;
}

}  // namespace sw
