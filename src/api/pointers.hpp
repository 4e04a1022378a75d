#pragma once

#include <cstddef>
#include <cstdint>

namespace sw::api {

// Two arrays of equal size overlap if this is less than their bytes.
inline std::size_t distance(const void* a, const void* b) {
  const auto x = reinterpret_cast<std::uintptr_t>(a);
  const auto y = reinterpret_cast<std::uintptr_t>(b);
  return x < y ? y - x : x - y;
}

}  // namespace sw::api
