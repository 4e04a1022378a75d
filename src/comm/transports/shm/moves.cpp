#include "comm/transports/shm/moves.hpp"

#include <algorithm>

#include "comm/calls/call.hpp"

namespace sw::shm {
namespace {

// Parts of an all-reduce start on cache lines of their own.
constexpr std::size_t kPartElements = 64;

void add_all_reduce(Plan& plan, Move move, int rank, int size) {
  const std::size_t count = move.collective->count;
  const auto ranks = static_cast<std::size_t>(size);
  move.offered = count;
  if (count * move.element <= kOneRoundBytes) {
    move.kind = Move::Kind::everywhere;
    plan.early.push_back(move);
    return;
  }
  move.kind = Move::Kind::scatter;
  move.longest = std::min(count, round_up(ceil_div(count, ranks), kPartElements));
  move.own_offset = std::min(count, move.longest * static_cast<std::size_t>(rank));
  std::byte* const whole = move.result;
  move.result = whole + move.own_offset * move.element;
  plan.early.push_back(move);

  move.kind = Move::Kind::gather;
  move.offer = move.result;
  move.result = whole;
  move.offered = move.part(rank);
  if (size > 1) plan.late.push_back(move);
}

}  // namespace

std::size_t Move::part(int rank) const {
  switch (collective->kind) {
    case CollectiveKind::broadcast:
      return rank == collective->root ? longest : 0;
    case CollectiveKind::all_reduce: {
      if (kind == Kind::everywhere) return longest;
      const std::size_t before = longest * static_cast<std::size_t>(rank);
      return std::min(longest, collective->count - std::min(collective->count, before));
    }
    default:
      return count_of(*collective, rank);
  }
}

bool Plan::out_of_place() const {
  return std::ranges::none_of(
      late, [](const Move& move) { return move.collective->send == move.collective->recv; });
}

void Plan::reduce_everywhere() {
  for (Move& move : early) {
    if (move.collective->kind != CollectiveKind::all_reduce) continue;
    move.kind = Move::Kind::everywhere;
    move.result = static_cast<std::byte*>(move.collective->recv);
    move.longest = move.collective->count;
    move.own_offset = 0;
  }
  late.clear();
}

void Plan::make(std::span<const Collective> group, int rank, int size) {
  early.clear();
  late.clear();
  for (const Collective& collective : group) {
    Move move{.kind = Move::Kind::gather,
              .collective = &collective,
              .offer = static_cast<const std::byte*>(collective.send),
              .result = static_cast<std::byte*>(collective.recv),
              .element = size_of(collective.type),
              .longest = collective.counts.empty() ? collective.count
                                                   : std::ranges::max(collective.counts),
              .own_offset = 0,
              .offered = 0};
    if (collective.kind == CollectiveKind::barrier || move.longest == 0) continue;
    if (collective.kind == CollectiveKind::all_reduce) {
      add_all_reduce(*this, move, rank, size);
      continue;
    }
    move.offered = move.part(rank);
    if (collective.kind == CollectiveKind::reduce_scatter) {
      move.kind = Move::Kind::scatter;
      move.own_offset = offset_of(collective, rank);
      move.offered = offset_of(collective, size);
    }
    early.push_back(move);
  }
}

}  // namespace sw::shm
