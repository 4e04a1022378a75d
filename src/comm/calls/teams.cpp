#include "comm/calls/teams.hpp"

#include "base/hash.hpp"

namespace sw {

Teams::Teams(std::vector<int> ranks, int size)
    : ranks_(std::move(ranks)),
      positions_(ranks_.size()),
      size_(size),
      digest_(hash_bytes(ranks_.data(), ranks_.size() * sizeof(int), size)) {
  for (std::size_t i = 0; i < ranks_.size(); ++i) positions_[ranks_[i]] = static_cast<int>(i);
}

Teams Teams::crosswise() const {
  std::vector<int> ranks(ranks_.size());
  for (const int rank : ranks_) ranks[place_of(rank) * count() + team_of(rank)] = rank;
  return {std::move(ranks), count()};
}

}  // namespace sw
