// xxHash picks its vector code as it is compiled. On x86-64 this file is compiled for AVX2, where
// it is more than twice as fast, so it must define nothing that another file might share.
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "base/hash.hpp"

std::uint64_t sw::hash_bytes_avx2(const void* data, std::size_t bytes, std::uint64_t seed) {
  return XXH3_64bits_withSeed(data, bytes, seed);
}
