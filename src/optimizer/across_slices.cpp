#include "optimizer/across_slices.hpp"

#include <cmath>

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

}  // namespace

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
