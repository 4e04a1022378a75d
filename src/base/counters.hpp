#pragma once

#include <cstdint>
#include <vector>

namespace sw {

struct Counter {
  const char* key;  // A literal: the C API hands it out.
  std::int64_t value;
};

template <class T>
Counter counter(const char* key, T value) {
  return {key, static_cast<std::int64_t>(value)};
}

using Counters = std::vector<Counter>;

}  // namespace sw
