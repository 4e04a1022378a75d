#include <vector>

#include "kernels/cuda/kernels.hpp"
#include "kernels/cuda/tiles.cuh"
#include "kernels/element.hpp"

namespace sw::cuda {
namespace {

// A span, and the number of bytes in the spans before it.
struct PlacedSpan : ByteSpan {
  std::size_t position = 0;
};

using Math = element::ScalarMath;
using FloatTable = Table<FloatSpan, 1024>;
using ByteTable = Table<PlacedSpan, 512>;
using SegmentTable = Table<UpdateSegment, kSegmentsPerLaunch>;
using ConversionTable = Table<Conversion, kConversionsPerLaunch>;
using SumTable = Table<PieceSum, kSumsPerLaunch>;

constexpr unsigned kFoldFanIn = 64;
constexpr std::size_t kMaxPartialSums = std::extent_v<decltype(Workspace::partial_sums)>;
static_assert(std::extent_v<decltype(Workspace::arrivals)> >= 2 * kMaxPartialSums / kFoldFanIn);

template <DType kFrom, DType kTo>
__device__ __forceinline__ void convert_tile(const Conversion& work, std::size_t tile) {
  using From = element::Format<kFrom>;
  using To = element::Format<kTo>;
  constexpr int kPack = kFrom == DType::float32 || kTo == DType::float32 ? 4 : 8;
  const auto* source = static_cast<const typename From::Stored*>(work.source);
  auto* destination = static_cast<typename To::Stored*>(work.destination);
  const bool add = kTo == DType::float32 && work.add;
  const bool refine = kTo == DType::float32 && work.refine;
  const auto finish = [&](const auto in, std::size_t i) {
    constexpr int kWidth = sizeof in / sizeof in.lane[0];
    if (kFrom == kTo && !add && work.divisor == 1) {
      return store(reinterpret_cast<typename From::Stored*>(destination + i), in);
    }
    Pack<typename To::Stored, kWidth> out{};
    if (add || refine) out = load<kWidth>(destination + i);
    for (int k = 0; k < kWidth; ++k) {
      if (refine && From::round(To::widen(out.lane[k])) == in.lane[k]) continue;
      float value = From::widen(in.lane[k]);
      if (work.divisor != 1) value = Math::div(value, work.divisor);
      out.lane[k] = To::round(add ? Math::add(To::widen(out.lane[k]), value) : value);
    }
    store(destination + i, out);
  };
  const bool packs = packable<kPack>(source, destination);
  if (!packs || (tile + 1) * kTile > work.count) {
    return walk_tile<kPack>(tile, work.count, packs, [&](auto width, std::size_t i) {
      finish(load<decltype(width)::value>(source + i), i);
    });
  }
  // No load may pass a store that could alias it, so a whole tile has all its loads first.
  constexpr int kSteps = kTile / kThreads / kPack;
  const auto at = [&](int step) { return tile * kTile + (step * kThreads + threadIdx.x) * kPack; };
  Pack<typename From::Stored, kPack> in[kSteps];
  SW_UNROLL(4) for (int step = 0; step < kSteps; ++step) in[step] = load<kPack>(source + at(step));
  SW_UNROLL(4) for (int step = 0; step < kSteps; ++step) finish(in[step], at(step));
}

template <DType kFrom>
__device__ __forceinline__ void convert_tile_from(const Conversion& work, std::size_t tile) {
  const DType to = work.destination_type;
  if (to == DType::float16) return convert_tile<kFrom, DType::float16>(work, tile);
  if (to == DType::bfloat16) return convert_tile<kFrom, DType::bfloat16>(work, tile);
  convert_tile<kFrom, DType::float32>(work, tile);
}

__global__ void __launch_bounds__(kThreads)
    convert_kernel(const ConversionTable __grid_constant__ table) {
  table.walk([](const Conversion& work, std::size_t tile) {
    if (work.source_type == DType::float16) return convert_tile_from<DType::float16>(work, tile);
    if (work.source_type == DType::bfloat16) return convert_tile_from<DType::bfloat16>(work, tile);
    convert_tile_from<DType::float32>(work, tile);
  });
}

template <DType kType, int kWidth>
__device__ __forceinline__ void sum_pack(const PieceSum& work, int rank, int size, std::size_t i) {
  constexpr int kBatch = 4;  // Loads in flight. One at a time would leave the memory idle.
  Pack<float, kWidth> before{};
  if (work.add) before = load<kWidth>(work.destination + i);
  Pack<float, kWidth> sum;
  for (float& value : sum.lane) value = -0.0F;  // Unlike 0, it keeps the sign of a zero.
  for (int first = 0; first < size; first += kBatch) {
    Pack<std::uint16_t, kWidth> pieces[kBatch] = {};
    for (int j = 0; j < kBatch; ++j) {
      const int giver = first + j;
      if (giver >= size) continue;
      const std::size_t place = giver < rank ? giver : giver - 1;
      pieces[j] = load<kWidth>((giver == rank ? work.own : work.peers + place * work.stride) + i);
    }
    for (int j = 0; j < kBatch; ++j) {
      if (first + j >= size) continue;
      for (int k = 0; k < kWidth; ++k) {
        sum.lane[k] = Math::add(sum.lane[k], element::Format<kType>::widen(pieces[j].lane[k]));
      }
    }
  }
  for (int k = 0; k < kWidth; ++k) {
    if (work.divisor != 1) sum.lane[k] = Math::div(sum.lane[k], work.divisor);
    if (work.add) sum.lane[k] = Math::add(before.lane[k], sum.lane[k]);
  }
  store(work.destination + i, sum);
}

__global__ void __launch_bounds__(kThreads)
    sum_kernel(const SumTable __grid_constant__ table, int rank, int size) {
  table.walk([&](const PieceSum& work, std::size_t tile) {
    const bool packs = packable<4>(work.own, work.peers, work.destination) && work.stride % 4 == 0;
    walk_tile<4>(tile, work.count, packs, [&](auto width, std::size_t i) {
      constexpr int kWidth = decltype(width)::value;
      if (work.type == DType::float16) return sum_pack<DType::float16, kWidth>(work, rank, size, i);
      sum_pack<DType::bfloat16, kWidth>(work, rank, size, i);
    });
  });
}

__global__ void __launch_bounds__(kThreads)
    divide_kernel(double* values, std::size_t count, double divisor) {
  for (std::size_t tile = blockIdx.x; tile * kTile < count; tile += gridDim.x) {
    walk_tile<2>(tile, count, packable<2>(values), [&](auto width, std::size_t i) {
      auto pack = load<decltype(width)::value>(values + i);
      for (double& value : pack.lane) value /= divisor;
      store(values + i, pack);
    });
  }
}

// One thread's part in a sum that may take several launches. Each thread has a partial sum of its
// own: atomic additions would make the bits depend on timing.
template <class Sum>
struct GridSum {
  Sum* sums;
  unsigned* arrivals;
  bool first;
  bool last;

  __device__ __forceinline__ Sum begin() const {
    return first ? Sum{} : __ldcg(sums + blockIdx.x * kThreads + threadIdx.x);
  }

  // The last launch folds the partial sums into the first, as a tree. Whichever thread arrives last
  // at a node adds up that node's children, in their order, and goes on to its parent.
  __device__ __forceinline__ void end(Sum sum) const {
    unsigned* level = arrivals;
    unsigned index = blockIdx.x * kThreads + threadIdx.x;
    for (unsigned count = gridDim.x * kThreads;;) {
      __stcg(sums + index, sum);
      if (!last || count == 1) return;
      const unsigned nodes = (count + kFoldFanIn - 1) / kFoldFanIn;
      index %= nodes;
      const unsigned siblings = (count - 1 - index) / nodes;
      __threadfence();
      if (atomicInc(level + index, siblings) != siblings) return;  // The last one resets it.
      __threadfence();
      sum = Sum{};
      SW_UNROLL(4) for (unsigned child = 0; child <= siblings; ++child) {
        sum += __ldcg(sums + index + child * nodes);
      }
      level += nodes;
      count = nodes;
    }
  }
};

__global__ void __launch_bounds__(kThreads)
    squares_kernel(const FloatTable __grid_constant__ table, const GridSum<double> total) {
  double sum = total.begin();
  table.walk([&](const FloatSpan& span, std::size_t tile) {
    walk_tile<4>(tile, span.count, packable<4>(span.data), [&](auto width, std::size_t i) {
      const auto pack = load<decltype(width)::value>(span.data + i);
      // The square of a float is exact in fp64, so contraction changes nothing.
      for (const double value : pack.lane) sum += value * value;
    });
  });
  total.end(sum);
}

// SplitMix64's output function, of a word that is offset by its position. xxHash is sequential, but
// a sum of these can be taken in any order.
__device__ __forceinline__ std::uint64_t scramble(std::uint64_t word, std::size_t position) {
  word += (position + 1) * 0x9E3779B97F4A7C15;
  word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9;
  word = (word ^ (word >> 27)) * 0x94D049BB133111EB;
  return word ^ (word >> 31);
}

__global__ void __launch_bounds__(kThreads)
    fingerprint_kernel(const ByteTable __grid_constant__ table,
                       const GridSum<std::uint64_t> total) {
  std::uint64_t sum = total.begin();
  table.walk([&](const PlacedSpan& span, std::size_t tile) {
    walk_tile<16>(tile, span.count, packable<16>(span.data), [&](auto width, std::size_t i) {
      const auto pack = load<decltype(width)::value>(span.data + i);
      std::uint64_t words[(sizeof pack + 7) / 8] = {};
      memcpy(words, &pack, sizeof pack);
      for (const std::uint64_t word : words) sum += scramble(word, span.position + i++);
    });
  });
  total.end(sum);
}

template <int kWidth>
__device__ __forceinline__ void update_pack(const UpdateSegment& segment, std::size_t i) {
  const UpdateCoefficients& c = segment.coefficients;
  const auto gradient = load<kWidth>(segment.gradient + i);
  auto weight = load<kWidth>(segment.weight + i);
  if (c.rule == UpdateRule::adam) {
    auto moment1 = load<kWidth>(segment.moment1 + i);
    auto moment2 = load<kWidth>(segment.moment2 + i);
    for (int k = 0; k < kWidth; ++k) {
      element::adam<Math>(c, gradient.lane[k], weight.lane[k], moment1.lane[k], moment2.lane[k]);
    }
    store(segment.moment1 + i, moment1);
    store(segment.moment2 + i, moment2);
  } else if (segment.moment1 != nullptr) {
    auto moment1 = load<kWidth>(segment.moment1 + i);
    for (int k = 0; k < kWidth; ++k) {
      element::sgd_momentum<Math>(c, gradient.lane[k], weight.lane[k], moment1.lane[k]);
    }
    store(segment.moment1 + i, moment1);
  } else {
    for (int k = 0; k < kWidth; ++k) element::sgd<Math>(c, gradient.lane[k], weight.lane[k]);
  }
  store(segment.weight + i, weight);

  if (segment.rounded == nullptr) return;
  Pack<std::uint16_t, kWidth> rounded;
  for (int k = 0; k < kWidth; ++k) {
    rounded.lane[k] = segment.rounded_type == DType::float16 ? element::to_float16(weight.lane[k])
                                                             : element::to_bfloat16(weight.lane[k]);
  }
  store(static_cast<std::uint16_t*>(segment.rounded) + i, rounded);
}

__global__ void __launch_bounds__(kThreads)
    update_kernel(const SegmentTable __grid_constant__ table) {
  table.walk([](const UpdateSegment& segment, std::size_t tile) {
    const bool packs = packable<4>(segment.weight, segment.gradient, segment.moment1,
                                   segment.moment2, static_cast<std::uint16_t*>(segment.rounded));
    walk_tile<4>(tile, segment.count, packs, [&](auto width, std::size_t i) {
      update_pack<decltype(width)::value>(segment, i);
    });
  });
}

// Launches a kernel for each tableful of items, with a block for each tile.
template <class ItemTable, class Kernel, class Item, class... Arguments>
cudaError_t launch_over(Kernel kernel, std::span<const Item> items, cudaStream_t stream,
                        Arguments... arguments) {
  cudaError_t status = cudaSuccess;
  while (status == cudaSuccess && !items.empty()) {
    const ItemTable table(items);
    status = launch(kernel, table.tiles, stream, table, arguments...);
  }
  return status;
}

template <class SpanTable, class Sum, class Kernel, class Span>
cudaError_t sum_over(Kernel kernel, std::span<const Span> spans, Workspace* workspace,
                     cudaStream_t stream) {
  std::size_t tiles = 0;
  for (const Span& span : spans) tiles += ceil_div(span.count, kTile);
  const std::size_t blocks = std::clamp<std::size_t>(tiles, 1, kMaxPartialSums / kThreads);

  cudaError_t status = cudaSuccess;
  for (bool first = true; status == cudaSuccess && (first || !spans.empty()); first = false) {
    const SpanTable table(spans);
    const GridSum<Sum> total{reinterpret_cast<Sum*>(workspace->partial_sums), workspace->arrivals,
                             first, spans.empty()};
    status = launch(kernel, blocks, stream, table, total);
  }
  return status;
}

}  // namespace

cudaError_t load_kernels() {
  cudaError_t status = cudaSuccess;
  const auto load_one = [&](auto* kernel) {
    cudaFuncAttributes attributes;
    if (status != cudaSuccess) return;
    status = cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel));
  };
  load_one(convert_kernel);
  load_one(sum_kernel);
  load_one(divide_kernel);
  load_one(squares_kernel);
  load_one(fingerprint_kernel);
  load_one(update_kernel);
  return status;
}

cudaError_t convert(std::span<const Conversion> works, cudaStream_t stream) {
  return launch_over<ConversionTable>(convert_kernel, works, stream);
}

cudaError_t sum_pieces(std::span<const PieceSum> sums, int rank, int size, cudaStream_t stream) {
  return launch_over<SumTable>(sum_kernel, sums, stream, rank, size);
}

cudaError_t divide(double* values, std::size_t count, double divisor, cudaStream_t stream) {
  return launch(divide_kernel, ceil_div(count, kTile), stream, values, count, divisor);
}

cudaError_t sum_squares(std::span<const FloatSpan> values, Workspace* workspace,
                        cudaStream_t stream) {
  return sum_over<FloatTable, double>(squares_kernel, values, workspace, stream);
}

cudaError_t fingerprint(std::span<const ByteSpan> spans, Workspace* workspace,
                        cudaStream_t stream) {
  std::vector<PlacedSpan> placed;
  std::size_t position = 0;
  for (const ByteSpan& span : spans) {
    placed.push_back({span, position});
    position += span.count;
  }
  return sum_over<ByteTable, std::uint64_t>(fingerprint_kernel, std::span<const PlacedSpan>(placed),
                                            workspace, stream);
}

cudaError_t update(std::span<const UpdateSegment> segments, cudaStream_t stream) {
  return launch_over<SegmentTable>(update_kernel, segments, stream);
}

}  // namespace sw::cuda
