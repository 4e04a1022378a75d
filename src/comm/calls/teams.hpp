#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

namespace sw {

// A division of a communicator's ranks into teams of one size. A rank's *place* is its position in
// its team.
class Teams {
 public:
  // `ranks` has each rank once: those of the first team, then those of the second, and so on.
  Teams(std::vector<int> ranks, int size);

  // The division in which the ranks of each place form a team.
  [[nodiscard]] Teams crosswise() const;

  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int count() const { return static_cast<int>(ranks_.size()) / size_; }
  [[nodiscard]] int team_of(int rank) const { return positions_[rank] / size_; }
  [[nodiscard]] int place_of(int rank) const { return positions_[rank] % size_; }
  [[nodiscard]] std::span<const int> ranks_of(int team) const {
    return std::span(ranks_).subspan(static_cast<std::size_t>(team) * size_, size_);
  }
  [[nodiscard]] std::uint64_t digest() const { return digest_; }

 private:
  std::vector<int> ranks_;
  std::vector<int> positions_;  // Of each rank in `ranks_`.
  int size_;
  std::uint64_t digest_;
};

// Null stands for the one team of all ranks.
using TeamsPtr = std::shared_ptr<const Teams>;

}  // namespace sw
