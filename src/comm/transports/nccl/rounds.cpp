#include "comm/transports/nccl/rounds.hpp"

#include "base/error.hpp"
#include "device/memory.hpp"

namespace sw::nccl {
namespace {

// Stretches start at multiples of this many elements, so cutting a part keeps its alignment.
constexpr std::size_t kGrain = kBufferAlignment / sizeof(std::uint16_t);

// Each peer's piece lands `stride` after that of the peer before it, from `landing` on.
void add_stretch(Round& round, const Move& move, Piece stretch, std::uint16_t* landing,
                 std::size_t stride) {
  const Collective& call = *move.collective;
  const auto given = [&](int taker) {
    return static_cast<const std::uint16_t*>(call.send) + move.gives(taker).begin + stretch.begin;
  };
  round.sums.push_back({.own = given(move.rank),
                        .peers = landing,
                        .stride = stride,
                        .type = call.type,
                        .destination = static_cast<float*>(call.recv) + stretch.begin,
                        .count = stretch.count,
                        .add = call.add,
                        .divisor = call.op == ReduceOp::avg ? static_cast<float>(move.size) : 1});
  for (int peer = 0, place = 0; peer < move.size; ++peer) {
    if (peer == move.rank) continue;
    auto* sent = const_cast<std::uint16_t*>(given(peer));
    round.messages.push_back({true, peer, sent, stretch.count, call.type});
    round.messages.push_back({false, peer, landing + place++ * stride, stretch.count, call.type});
  }
}

}  // namespace

std::vector<Round> plan_rounds(std::span<const Move> moves) {
  if (moves.empty()) return {};
  const std::span<std::byte> scratch = moves.front().collective->scratch;
  const auto peers = static_cast<std::size_t>(moves.front().size - 1);
  const std::size_t stride = scratch.size() / peers / kBufferAlignment * kGrain;
  require(stride != 0, "a reduction's scratch has ", scratch.size(), " bytes, but ", peers,
          " peers need ", peers * kBufferAlignment);

  std::vector<Round> rounds;
  std::size_t used = stride;
  for (const Move& move : moves) {
    for (std::size_t done = 0; done < move.longest;) {
      if (used == stride) {
        rounds.emplace_back();
        used = 0;
      }
      const Piece stretch = Piece{0, move.longest}.slice(done, stride - used);
      add_stretch(rounds.back(), move, stretch,
                  reinterpret_cast<std::uint16_t*>(scratch.data()) + used, stride);
      done += stretch.count;
      used += round_up(stretch.count, kGrain);
    }
  }
  return rounds;
}

}  // namespace sw::nccl
