#include "base/hash.hpp"

#define XXH_INLINE_ALL
#include <xxhash.h>

namespace sw {

std::uint64_t hash_bytes(const void* data, std::size_t bytes, std::uint64_t seed) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2")) return hash_bytes_avx2(data, bytes, seed);
#endif
  return XXH3_64bits_withSeed(data, bytes, seed);
}

}  // namespace sw
