// The arithmetic of sharding.
#pragma once

#include <algorithm>
#include <cstddef>

#include "base/dtype.hpp"

namespace sw {

struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return begin == end; }
  // The part that lies in `other`. An empty result still lies within this range.
  [[nodiscard]] Range within(Range other) const {
    const std::size_t first = std::clamp(other.begin, begin, end);
    return {first, std::clamp(other.end, first, end)};
  }
  bool operator==(const Range&) const = default;
};

// `count` elements, padded to equal, aligned shards.
class Layout {
 public:
  Layout(std::size_t count, int world_size, std::size_t alignment)
      : ranks_(static_cast<std::size_t>(world_size)),
        shard_(round_up(ceil_div(count, ranks_), alignment)) {}

  [[nodiscard]] std::size_t shard() const { return shard_; }
  [[nodiscard]] std::size_t padded() const { return shard_ * ranks_; }
  // What a rank sends in one gather or reduce-scatter.
  [[nodiscard]] std::size_t sent() const { return padded() - shard_; }
  [[nodiscard]] Range owned_by(int rank) const {
    const std::size_t begin = shard_ * static_cast<std::size_t>(rank);
    return {begin, begin + shard_};
  }

 private:
  std::size_t ranks_;
  std::size_t shard_;
};

// The elements of one tensor that lie in some stretch of a shard.
struct Slice {
  Range elements;          // In the tensor.
  std::size_t offset = 0;  // Of the first one, in the stretch.
};

// `tensor` and `stretch` are ranges of one partitioned buffer.
inline Slice slice_of(Range tensor, Range stretch) {
  const Range common = tensor.within(stretch);
  return {{common.begin - tensor.begin, common.end - tensor.begin},
          common.empty() ? 0 : common.begin - stretch.begin};
}

}  // namespace sw
