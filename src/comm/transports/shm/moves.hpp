// Every collective as one or two moves, in which each rank only reads what its peers offer.
#pragma once

#include <span>
#include <vector>

#include "comm/calls/collective.hpp"

namespace sw::shm {

// Up to this size, a copy into the window is quicker than the extra round that zero-copy needs.
inline constexpr std::size_t kOneRoundBytes = 1024;

struct Move {
  enum class Kind {
    gather,      // Each rank offers its part, and copies every part.
    scatter,     // Each rank offers all parts, and reduces its own.
    everywhere,  // Each rank offers one part, and reduces all of it.
  };

  Kind kind;
  const Collective* collective;
  const std::byte* offer;
  std::byte* result;
  std::size_t element;  // An element's bytes. The fields below count elements.
  std::size_t longest;  // The length of the longest part.
  std::size_t own_offset;
  std::size_t offered;

  [[nodiscard]] std::size_t part(int rank) const;
};

// The moves of `late` need the results of `early`. The vectors are reused, to spare allocations.
struct Plan {
  std::vector<Move> early;
  std::vector<Move> late;

  void make(std::span<const Collective> group, int rank, int size);

  // Whether no all-reduce in `late` has send == recv.
  [[nodiscard]] bool out_of_place() const;
  // Makes each rank reduce all of every all-reduce, which needs out_of_place() on all ranks. Two
  // ranks then read no more of each other than before, and nothing that the other has just written.
  void reduce_everywhere();
};

}  // namespace sw::shm
