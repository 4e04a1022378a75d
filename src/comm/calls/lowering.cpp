#include "comm/calls/lowering.hpp"

namespace sw {
namespace {

// The shares of a relay start on cache lines of their own.
constexpr std::size_t kShareElements = 64;

}  // namespace

std::size_t longest_part(const std::vector<std::size_t>& starts) {
  std::size_t longest = 0;
  for (std::size_t i = 1; i < starts.size(); ++i)
    longest = std::max(longest, starts[i] - starts[i - 1]);
  return longest;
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
