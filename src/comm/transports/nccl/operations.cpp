#include "comm/transports/nccl/operations.hpp"

#include <bit>

namespace sw::nccl {
namespace {

// NCCL's average rounds 1/W to the element type, and before 2.29.7 it can skip elements when there
// is one rank. So as a rule it sums, and our kernels divide.
ncclRedOp_t op_for(const Move& move) {
  const ReduceOp op = move.collective->op;
  const DType type = move.collective->type;
  if (averaged_by_nccl(move)) return ncclAvg;
  constexpr std::array kOps{ncclSum, ncclMin, ncclMax, ncclSum, ncclProd};
  static_assert(kOps.size() == static_cast<std::size_t>(kLastOp) + 1);
  return kOps.at(static_cast<std::size_t>(type == DType::boolean ? op_on_bytes(op) : op));
}

// A send only reads its buffer, and a gradient reduce-scatter may overwrite it, hence the cast.
void* given(const Move& move, int taker) {
  return const_cast<std::byte*>(move.source) + move.gives(taker).begin * move.element;
}

void* taken(const Move& move, int giver) {
  return move.result + move.takes(giver).begin * move.element;
}

}  // namespace

// 1/W is exact for a power of two, so NCCL's average then gives the bits of a division, short of
// underflow. `add` has no say: it differs on a rank that has cleared its gradients alone, and NCCL
// may hang if operations differ.
bool averaged_by_nccl(const Move& move) {
  const Collective& c = *move.collective;
  return c.widen && c.op == ReduceOp::avg && c.type == DType::float32 && move.size > 1 &&
         std::has_single_bit(static_cast<unsigned>(move.size));
}

bool finished_by_nccl(const Move& move) {
  const Collective& c = *move.collective;
  if (!c.widen) return !move.reduces || c.op != ReduceOp::avg;
  return c.type == DType::float32 && !c.add && move.size > 1 &&
         (c.op == ReduceOp::sum || averaged_by_nccl(move));
}

void* sums_of(const Move& move) {
  return move.collective->widen && !finished_by_nccl(move) ? given(move, move.rank) : move.result;
}

void Operations::add(const Move& move) {
  if (move.reduces) return add_reduction(move);
  if (by_messages(move)) return add_messages(move);
  add_broadcasts(move);
}

void Operations::add(const Message& message) {
  const auto with = [&](auto function) {
    call(message.count, function, message.data, message.count, to_nccl(message.type), message.peer);
  };
  message.sends ? with(nccl_.send) : with(nccl_.recv);
}

// NCCL's collectives have equal counts, so listed ones become a reduction to each rank.
void Operations::add_reduction(const Move& move) {
  const ncclDataType_t type = to_nccl(move.collective->type);
  const ncclRedOp_t op = op_for(move);
  if (move.takers.only == kNoRank && move.source_parts.starts == nullptr) {
    return call(move.longest, move.scatters ? nccl_.reduce_scatter : nccl_.all_reduce, move.source,
                sums_of(move), move.longest, type, op);
  }
  for (int taker = 0; taker < move.size; ++taker) {
    const std::size_t count = move.gives(taker).count;
    call(count, nccl_.reduce, given(move, taker), taker == move.rank ? move.result : nullptr, count,
         type, op, taker);
  }
}

// Every rank takes the same pieces.
void Operations::add_broadcasts(const Move& move) {
  const ncclDataType_t type = to_nccl(move.collective->type);
  if (move.gathers && move.result_parts.starts == nullptr) {
    return call(move.longest, nccl_.all_gather, move.source, move.result, move.longest, type);
  }
  for (int giver = 0; giver < move.size; ++giver) {
    const std::size_t count = move.takes(giver).count;
    void* piece = taken(move, giver);
    call(count, nccl_.broadcast, giver == move.rank ? move.source : piece, piece, count, type,
         giver);
  }
}

// NCCL's own gather, scatter and all-to-all need 2.28, and have no listed counts.
void Operations::add_messages(const Move& move) {
  const DType type = move.collective->type;
  for (int peer = 0; peer < move.size; ++peer) {
    if (peer == move.rank) continue;
    add(Message{true, peer, given(move, peer), move.gives(peer).count, type});
    add(Message{false, peer, taken(move, peer), move.takes(peer).count, type});
  }
}

}  // namespace sw::nccl
