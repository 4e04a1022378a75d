// What the slices of a tensor-parallel model tell each other in a step, once each has agreed.
#pragma once

#include "shard/store.hpp"

namespace sw {

// Of a slice, or of all of them.
struct StepTotals {
  double sum_of_squares = 0;
  bool finite_scale = true;      // Whether every rank's is.
  bool save_stage_ended = true;  // Whether a background save's has, on every rank.
};

// What a rank brings.
struct SliceSummary {
  StepTotals totals;          // Of its slice.
  double replicated_squares;  // Of its own shards.
  double scale;
  double loss_scale;
  std::uint64_t settings;
};

// Collective over several slices. It fails on every rank if the step would part them.
StepTotals agree_across_slices(const Slices& slices, const SliceSummary& mine, const Label& label);

// Collective over several slices; blocks. Fails on every rank unless their replicated tensors have
// the same bits. That holds only before training, since kernels may round their gradients unalike.
void require_same_first_weights(const ShardStore& store, Stream& stream);

}  // namespace sw
