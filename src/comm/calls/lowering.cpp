#include "comm/calls/lowering.hpp"

namespace sw {
namespace {

// The shares of a relay start on cache lines of their own.
constexpr std::size_t kShareElements = 64;

// Divides a buffer by its list, or evenly, and lets `longest` cover the parts.
Parts divide(const std::vector<std::size_t>& starts, std::size_t count, int size,
             std::size_t& longest) {
  if (starts.empty()) return {.total = count * static_cast<std::size_t>(size), .each = count};
  const Parts parts{.total = starts.back(), .starts = starts.data()};
  for (int rank = 0; rank < size; ++rank) longest = std::max(longest, parts.of(rank).count);
  return parts;
}

}  // namespace

std::size_t Move::source_count() const {
  if (!givers.has(rank)) return 0;
  if (scatters) return source_parts.total;
  return gathers ? result_parts.of(rank).count : longest;
}

std::size_t Move::result_count() const {
  if (!takers.has(rank)) return 0;
  if (gathers) return result_parts.total;
  return scatters ? source_parts.of(rank).count : longest;
}

bool Move::in_place() const {
  const auto address = [this](const std::byte* buffer, Piece piece) {
    return reinterpret_cast<std::uintptr_t>(buffer) + piece.begin * element;
  };
  return givers.has(rank) && takers.has(rank) &&
         address(source, gives(rank)) == address(result, takes(rank));
}

cpu::Reduction Move::reduction(std::span<const void* const> sources, void* destination,
                               std::size_t count) const {
  return {.sources = sources,
          .source_type = collective->type,
          .destination = destination,
          .destination_type = collective->widen ? DType::float32 : collective->type,
          .count = count,
          .op = collective->op,
          .add = collective->add};
}

Move lower(const Collective& collective, int rank, int size) {
  const Pattern& pattern = collective.pattern();
  Move move{.collective = &collective,
            .rank = rank,
            .size = size,
            .givers = {pattern.has(Pattern::kFromRoot) ? collective.root : kNoRank},
            .takers = {pattern.has(Pattern::kToRoot) ? collective.root : kNoRank},
            .scatters = pattern.has(Pattern::kScatters),
            .gathers = pattern.has(Pattern::kGathers),
            .reduces = pattern.has(Pattern::kReduces),
            .source = static_cast<const std::byte*>(collective.send),
            .result = static_cast<std::byte*>(collective.recv),
            .element = size_of(collective.type),
            .longest = collective.count};
  move.source_parts = divide(collective.send_starts, collective.count, size, move.longest);
  move.result_parts = divide(collective.recv_starts, collective.count, size, move.longest);
  return move;
}

Relay relay(const Move& whole) {
  const int sole_giver = whole.givers.only;
  const auto holders = static_cast<std::size_t>(whole.size - (sole_giver == kNoRank ? 0 : 1));
  const std::size_t each =
      std::min(whole.longest, round_up(ceil_div(whole.longest, holders), kShareElements));
  const Parts shares{.total = whole.longest, .each = each, .without = sole_giver};

  Move spread = whole;
  spread.takers = {.except = sole_giver};
  spread.scatters = true;
  spread.source_parts = shares;
  spread.result = whole.takers.has(whole.rank)
                      ? whole.result + shares.of(whole.rank).begin * whole.element
                      : nullptr;
  spread.longest = each;

  Move collect = whole;
  collect.givers = spread.takers;
  collect.takers.except = sole_giver;
  collect.gathers = true;
  collect.reduces = false;
  collect.source = spread.result;
  collect.result_parts = shares;
  collect.longest = each;
  return {spread, collect};
}

}  // namespace sw
