#pragma once

#include <cstddef>
#include <cstdint>
#include <string_view>
#include <type_traits>

namespace sw {

// XXH3, 64 bits: the same on every machine. It guards against accidents, not against forgery. A
// hash given as the seed of the next one chains them.
std::uint64_t hash_bytes(const void* data, std::size_t bytes, std::uint64_t seed = 0);

inline std::uint64_t hash_text(std::string_view text, std::uint64_t seed = 0) {
  return hash_bytes(text.data(), text.size(), seed);
}

// For a value with no padding and no pointers.
template <class T>
requires std::is_trivially_copyable_v<T> std::uint64_t hash_value(const T& value,
                                                                  std::uint64_t seed = 0) {
  return hash_bytes(&value, sizeof value, seed);
}

// Only for a CPU that has AVX2.
std::uint64_t hash_bytes_avx2(const void* data, std::size_t bytes, std::uint64_t seed);

}  // namespace sw
