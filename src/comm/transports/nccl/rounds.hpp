// A 16-bit gradient reduce-scatter as messages and local sums. NCCL's own would round to 16 bits at
// every hop, in an order of its choice.
#pragma once

#include <vector>

#include "comm/calls/lowering.hpp"
#include "kernels/cuda/kernels.hpp"

namespace sw::nccl {

// As much of a call as the scratch holds: one NCCL group, and then one kernel.
struct Round {
  std::vector<Message> messages;
  std::vector<cuda::PieceSum> sums;
};

inline bool in_rounds(const Move& move) {
  const Collective& collective = *move.collective;
  return collective.widen && move.element == 2 && !collective.scratch.empty() && move.size > 1;
}

// `moves` are in_rounds, and all use the scratch of the first. Small ones share a round, and a
// large one takes several.
std::vector<Round> plan_rounds(std::span<const Move> moves);

}  // namespace sw::nccl
