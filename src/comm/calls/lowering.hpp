// What a collective means for one rank: the piece that it gives to each rank, and the piece that it
// takes from each. Host transports move those pieces, and know no kinds of collective.
#pragma once

#include <algorithm>
#include <span>

#include "comm/calls/collective.hpp"
#include "kernels/cpu/kernels.hpp"

namespace sw {

inline constexpr int kNoRank = -1;

// A stretch of a buffer, in elements.
struct Piece {
  std::size_t begin = 0;
  std::size_t count = 0;

  // At most `length` of its elements, after the first `skipped`.
  [[nodiscard]] Piece slice(std::size_t skipped, std::size_t length) const {
    const std::size_t before = std::min(skipped, count);
    return {begin + before, std::min(length, count - before)};
  }
};

// How a buffer of `total` elements is divided among the ranks.
struct Parts {
  std::size_t total = 0;
  std::size_t each = 0;                 // The last parts may be shorter, or empty.
  const std::size_t* starts = nullptr;  // In place of `each`.
  int without = kNoRank;                // This rank has no part.

  [[nodiscard]] Piece of(int rank) const {
    if (starts != nullptr) return {starts[rank], starts[rank + 1] - starts[rank]};
    if (rank == without) return {};
    const int place = without != kNoRank && rank > without ? rank - 1 : rank;
    return Piece{0, total}.slice(each * static_cast<std::size_t>(place), each);
  }
};

// Every rank, only one, or all but one.
struct Ranks {
  int only = kNoRank;
  int except = kNoRank;

  [[nodiscard]] bool has(int rank) const { return only == kNoRank ? rank != except : rank == only; }
};

// One exchange of pieces, as `rank` sees it. It points into its collective. Its ranks are places in
// a team, if the collective has teams.
struct Move {
  const Collective* collective = nullptr;
  int rank = 0;
  int size = 1;
  Ranks givers{};
  Ranks takers{};
  bool scatters = false;  // Each taker gets its own part of `source`. Otherwise all get the same.
  bool gathers = false;   // Each giver fills its own part of `result`.
  bool reduces = false;   // The givers' pieces are combined into `result`, in rank order.
  const std::byte* source = nullptr;
  std::byte* result = nullptr;
  Parts source_parts{};
  Parts result_parts{};
  std::size_t element = 1;  // In bytes.
  std::size_t longest = 0;  // The longest piece between any two ranks. It is the same on all.
  const int* team = nullptr;

  // The communicator's rank at a place.
  [[nodiscard]] int rank_of(int place) const { return team == nullptr ? place : team[place]; }

  // These are empty where nothing moves, and hold for this rank's piece for itself too.
  [[nodiscard]] Piece gives(int taker) const {
    if (!givers.has(rank) || !takers.has(taker)) return {};
    if (scatters) return source_parts.of(taker);
    return {0, gathers ? result_parts.of(rank).count : longest};
  }
  [[nodiscard]] Piece takes(int giver) const {
    if (!givers.has(giver) || !takers.has(rank)) return {};
    if (gathers) return result_parts.of(giver);
    return {0, scatters ? source_parts.of(rank).count : longest};
  }
  // Where takes(giver) begins in that rank's source.
  [[nodiscard]] std::size_t origin(int giver) const {
    if (!scatters) return 0;
    return collective->origins.empty() ? source_parts.of(rank).begin : collective->origins[giver];
  }

  // How many elements of each buffer this rank uses.
  [[nodiscard]] std::size_t source_count() const {
    if (!givers.has(rank)) return 0;
    if (scatters) return source_parts.total;
    return gathers ? result_parts.of(rank).count : longest;
  }
  [[nodiscard]] std::size_t result_count() const {
    if (!takers.has(rank)) return 0;
    if (gathers) return result_parts.total;
    return scatters ? source_parts.of(rank).count : longest;
  }
  // Whether this rank's piece for itself already lies where it belongs.
  [[nodiscard]] bool in_place() const {
    const auto address = [this](const std::byte* buffer, Piece piece) {
      return reinterpret_cast<std::uintptr_t>(buffer) + piece.begin * element;
    };
    return givers.has(rank) && takers.has(rank) &&
           address(source, gives(rank)) == address(result, takes(rank));
  }

  // Whether every piece is a whole buffer, so that relay() can share the work out.
  [[nodiscard]] bool whole() const { return !scatters && !gathers; }
  [[nodiscard]] std::size_t result_element() const {
    return collective->widen ? sizeof(float) : element;
  }
  [[nodiscard]] cpu::Reduction reduction(std::span<const void* const> sources, void* destination,
                                         std::size_t count) const;
};

std::size_t longest_part(const std::vector<std::size_t>& starts);

// The collective as one move, in which each piece goes straight to the rank that takes it.
// It is inline because a small call lowers three times, for a few fields each.
[[gnu::always_inline]] inline Move lower(const Collective& collective, int rank, int size) {
  const Pattern& pattern = collective.pattern();
  const int* team = nullptr;
  if (const Teams* teams = collective.teams.get()) {
    team = teams->ranks_of(teams->team_of(rank)).data();
    rank = teams->place_of(rank);
    size = teams->size();
  }
  std::size_t longest = collective.count;
  const auto divide = [&](const std::vector<std::size_t>& starts) -> Parts {
    if (starts.empty())
      return {collective.count * static_cast<std::size_t>(size), collective.count};
    longest = std::max(longest, longest_part(starts));
    return {.total = starts.back(), .starts = starts.data()};
  };
  return {.collective = &collective,
          .rank = rank,
          .size = size,
          .givers = {pattern.has(Pattern::kFromRoot) ? collective.root : kNoRank},
          .takers = {pattern.has(Pattern::kToRoot) ? collective.root : kNoRank},
          .scatters = pattern.has(Pattern::kScatters),
          .gathers = pattern.has(Pattern::kGathers),
          .reduces = pattern.has(Pattern::kReduces),
          .source = static_cast<const std::byte*>(collective.send),
          .result = static_cast<std::byte*>(collective.recv),
          .source_parts = divide(collective.send_starts),
          .result_parts = divide(collective.recv_starts),
          .element = size_of(collective.type),
          .longest = longest,
          .team = team};
}

// A whole move as two, in which no rank takes or gives much more than one buffer. Each rank gets a
// share of the result in `spread`, and passes it on in `collect`, so a slice of `collect` needs the
// same slice of `spread`.
struct Relay {
  Move spread;   // Its result is null on a rank that is no taker, where the transport holds it.
  Move collect;  // Its source is that result.
};

// A sole giver's copy for itself is left out, and is the caller's to make. Needs two ranks or more.
Relay relay(const Move& whole);

}  // namespace sw
