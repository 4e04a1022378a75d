#pragma once

#include <algorithm>
#include <cstddef>

namespace sw {

struct Range {
  std::size_t begin = 0;
  std::size_t end = 0;

  [[nodiscard]] std::size_t size() const { return end - begin; }
  [[nodiscard]] bool empty() const { return begin == end; }
  // What lies in `other` too. An empty result still lies within this range.
  [[nodiscard]] Range within(Range other) const {
    const std::size_t first = std::clamp(other.begin, begin, end);
    return {first, std::clamp(other.end, first, end)};
  }
  bool operator==(const Range&) const = default;
};

}  // namespace sw
