#pragma once

#include <deque>

#include "checkpoint/rank_file.hpp"
#include "optimizer/optimizer.hpp"

namespace sw::checkpoint {

// A copy of what a save writes, so that training may go on meanwhile. The memory for the shards
// stays for the next save.
class Snapshot {
 public:
  [[nodiscard]] std::size_t bytes() const { return shards_.size(); }

  // Collective over the slices. Makes room for the shards among `sources`, or fails on every rank.
  void reserve(Optimizer& optimizer, std::span<const Source> sources, const Label& label);
  // Copies the sources that are not on disk, and points them at the copies.
  void take(std::span<Source> sources);
  // Frees the copies of what belongs to the caller.
  void drop_extras() { extras_.clear(); }

 private:
  Buffer shards_;
  std::deque<std::vector<std::byte>> extras_;
};

}  // namespace sw::checkpoint
