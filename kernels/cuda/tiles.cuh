// How the kernels walk memory. A block takes a tile of one array at a time, and no thread ever
// waits for another, so the simulator can run a kernel's threads one after the other.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <span>
#include <type_traits>

#include "base/dtype.hpp"

#ifdef __CUDA_ARCH__
#define SW_PRAGMA(text) _Pragma(#text)
#define SW_UNROLL(times) SW_PRAGMA(unroll times)
#else
#define SW_UNROLL(times)
#endif

namespace sw::cuda {

constexpr unsigned kThreads = 256;
constexpr std::size_t kTile = 4096;
constexpr std::size_t kMaxBlocks = 0x7FFFFFFF;
constexpr std::size_t kMaxParameterBytes = 32764;

// Neighbouring elements that move in one access.
template <class T, int kWidth>
struct Pack {
  static constexpr std::size_t kBytes = sizeof(T) * kWidth;
  using Word = std::conditional_t<
      kBytes == 16, uint4,
      std::conditional_t<
          kBytes == 8, uint2,
          std::conditional_t<kBytes == 4, unsigned,
                             std::conditional_t<kBytes == 2, unsigned short, unsigned char>>>>;
  T lane[kWidth];
};

// A pass touches each element once, so its lines are the first that the cache should drop.
template <int kWidth, class T>
__device__ __forceinline__ Pack<T, kWidth> load(const T* address) {
  Pack<T, kWidth> pack;
  const auto word = __ldcs(reinterpret_cast<const typename Pack<T, kWidth>::Word*>(address));
  memcpy(&pack, &word, sizeof word);
  return pack;
}

template <int kWidth, class T>
__device__ __forceinline__ void store(T* address, const Pack<T, kWidth>& pack) {
  typename Pack<T, kWidth>::Word word;
  memcpy(&word, &pack, sizeof word);
  __stcs(reinterpret_cast<decltype(word)*>(address), word);
}

template <int kWidth, class... T>
__device__ __forceinline__ bool packable(const T*... arrays) {
  return ((reinterpret_cast<std::uintptr_t>(arrays) % (sizeof(T) * kWidth) == 0) && ...);
}

template <int kWidth>
struct Width {
  static constexpr int value = kWidth;
};

// Calls body(width, index) for this thread's share of a tile: whole packs if the arrays allow it,
// and single elements for the rest. Either way a warp's accesses are adjacent.
template <int kWidth, class Body>
__device__ __forceinline__ void walk_tile(std::size_t tile, std::size_t count, bool packs,
                                          const Body& body) {
  const std::size_t begin = tile * kTile;
  const auto size = static_cast<unsigned>(count - begin < kTile ? count - begin : kTile);
  const unsigned packed = packs ? size - size % kWidth : 0;
  for (unsigned i = threadIdx.x * kWidth; i < packed; i += kThreads * kWidth) {
    body(Width<kWidth>{}, begin + i);
  }
  for (unsigned i = packed + threadIdx.x; i < size; i += kThreads) body(Width<1>{}, begin + i);
}

// Many arrays for one launch. It travels as the kernel's parameter, which CUDA copies during the
// call, so there is no staging buffer to guard and nothing to wait for.
template <class Item, std::size_t kCapacity>
struct Table {
  Item items[kCapacity];
  std::size_t first_tile[kCapacity];
  std::size_t tiles = 0;
  unsigned size = 0;

  // Takes as many items as fit off the front of `rest`. Empty ones get no entry.
  explicit Table(std::span<const Item>& rest) {
    static_assert(sizeof(Table) + 64 <= kMaxParameterBytes);
    for (; !rest.empty() && size < kCapacity; rest = rest.subspan(1)) {
      if (rest.front().count == 0) continue;
      items[size] = rest.front();
      first_tile[size++] = tiles;
      tiles += ceil_div(rest.front().count, kTile);
    }
  }

  // Calls body(item, tile of that item) for this block's tiles.
  template <class Body>
  __device__ __forceinline__ void walk(const Body& body) const {
    unsigned low = 0;
    for (std::size_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
      for (unsigned high = size; high - low > 1;) {
        const unsigned middle = (low + high) / 2;
        if (first_tile[middle] <= tile) {
          low = middle;
        } else {
          high = middle;
        }
      }
      const Item item = items[low];
      body(item, tile - first_tile[low]);
    }
  }
};

template <class... Parameters, class... Arguments>
cudaError_t launch(void (*kernel)(Parameters...), std::size_t blocks, cudaStream_t stream,
                   const Arguments&... arguments) {
  if (blocks == 0) return cudaSuccess;
  cudaLaunchConfig_t config{};
  config.gridDim = dim3(static_cast<unsigned>(std::min(blocks, kMaxBlocks)));
  config.blockDim = dim3(kThreads);
  config.stream = stream;
  return cudaLaunchKernelEx(&config, kernel, arguments...);
}

}  // namespace sw::cuda
