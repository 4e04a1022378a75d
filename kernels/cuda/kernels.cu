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

constexpr std::size_t kFoldFanIn = 64;

template <DType kFrom, DType kTo>
__global__ void __launch_bounds__(kThreads) convert_kernel(const Conversion work) {
  using From = element::Format<kFrom>;
  using To = element::Format<kTo>;
  constexpr int kPack = kFrom == DType::float32 || kTo == DType::float32 ? 4 : 8;
  const auto* source = static_cast<const typename From::Stored*>(work.source);
  auto* destination = static_cast<typename To::Stored*>(work.destination);
  const bool add = kTo == DType::float32 && work.add;
  const auto body = [&](auto width, std::size_t i) {
    constexpr int kWidth = decltype(width)::value;
    const auto in = load<kWidth>(source + i);
    Pack<typename To::Stored, kWidth> out{};
    if (add || work.refine) out = load<kWidth>(destination + i);
    for (int k = 0; k < kWidth; ++k) {
      if (work.refine && From::round(To::widen(out.lane[k])) == in.lane[k]) continue;
      float value = From::widen(in.lane[k]);
      if (work.divisor != 1) value = Math::div(value, work.divisor);
      out.lane[k] = To::round(add ? Math::add(To::widen(out.lane[k]), value) : value);
    }
    store(destination + i, out);
  };
  for (std::size_t tile = blockIdx.x; tile * kTile < work.count; tile += gridDim.x) {
    walk_tile<kPack>(tile, work.count, packable<kPack>(source, destination), body);
  }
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

// Each thread has a partial sum of its own: atomics would make the bits depend on timing.
__global__ void __launch_bounds__(kThreads)
    squares_kernel(const FloatTable __grid_constant__ table, double* partial_sums, bool first) {
  double* mine = partial_sums + std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  Pack<double, 1> sum{};
  if (!first) sum = load<1>(mine);
  table.walk([&](const FloatSpan& span, std::size_t tile) {
    walk_tile<4>(tile, span.count, packable<4>(span.data), [&](auto width, std::size_t i) {
      const auto pack = load<decltype(width)::value>(span.data + i);
      // The square of a float is exact in fp64, so contraction changes nothing.
      for (const double value : pack.lane) sum.lane[0] += value * value;
    });
  });
  store(mine, sum);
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
    fingerprint_kernel(const ByteTable __grid_constant__ table, std::uint64_t* partial_sums,
                       bool first) {
  std::uint64_t* mine = partial_sums + std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  Pack<std::uint64_t, 1> sum{};
  if (!first) sum = load<1>(mine);
  table.walk([&](const PlacedSpan& span, std::size_t tile) {
    walk_tile<16>(tile, span.count, packable<16>(span.data), [&](auto width, std::size_t i) {
      const auto pack = load<decltype(width)::value>(span.data + i);
      std::uint64_t words[(sizeof pack + 7) / 8] = {};
      memcpy(words, &pack, sizeof pack);
      for (const std::uint64_t word : words) sum.lane[0] += scramble(word, span.position + i++);
    });
  });
  store(mine, sum);
}

// Folds `count` sums into the first `kept`, in place: a thread touches only its own column.
template <class Sum>
__global__ void __launch_bounds__(kThreads)
    fold_kernel(Sum* sums, std::size_t count, std::size_t kept) {
  const std::size_t column = std::size_t{blockIdx.x} * kThreads + threadIdx.x;
  if (column >= kept) return;
  Pack<Sum, 1> sum{};
  for (std::size_t i = column; i < count; i += kept) sum.lane[0] += load<1>(sums + i).lane[0];
  store(sums + column, sum);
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

using ConvertKernel = void (*)(Conversion);

template <DType kFrom>
ConvertKernel converter_from(DType to) {
  if (to == DType::float16) return convert_kernel<kFrom, DType::float16>;
  if (to == DType::bfloat16) return convert_kernel<kFrom, DType::bfloat16>;
  return convert_kernel<kFrom, DType::float32>;
}

ConvertKernel converter(DType from, DType to) {
  if (from == DType::float16) return converter_from<DType::float16>(to);
  if (from == DType::bfloat16) return converter_from<DType::bfloat16>(to);
  return converter_from<DType::float32>(to);
}

// Runs a kernel that leaves a partial sum for each thread, and folds those into the first.
template <class SpanTable, class Kernel, class Span, class Sum>
cudaError_t sum_over(Kernel kernel, std::span<const Span> spans, Sum* partial_sums,
                     cudaStream_t stream) {
  std::size_t tiles = 0;
  for (const Span& span : spans) tiles += ceil_div(span.count, kTile);
  const std::size_t blocks = std::clamp<std::size_t>(tiles, 1, kMaxPartialSums / kThreads);

  cudaError_t status = cudaSuccess;
  for (bool first = true; status == cudaSuccess && (first || !spans.empty()); first = false) {
    status = launch(kernel, blocks, stream, SpanTable(spans), partial_sums, first);
  }
  for (std::size_t count = blocks * kThreads; status == cudaSuccess && count > 1;) {
    const std::size_t kept = ceil_div(count, kFoldFanIn);
    status = launch(fold_kernel<Sum>, ceil_div(kept, kThreads), stream, partial_sums, count, kept);
    count = kept;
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
  for (const DType from : {DType::float32, DType::float16, DType::bfloat16}) {
    for (const DType to : {DType::float32, DType::float16, DType::bfloat16}) {
      load_one(converter(from, to));
    }
  }
  load_one(divide_kernel);
  load_one(squares_kernel);
  load_one(fingerprint_kernel);
  load_one(fold_kernel<double>);
  load_one(fold_kernel<std::uint64_t>);
  load_one(update_kernel);
  return status;
}

cudaError_t convert(const Conversion& work, cudaStream_t stream) {
  return launch(converter(work.source_type, work.destination_type), ceil_div(work.count, kTile),
                stream, work);
}

cudaError_t divide(double* values, std::size_t count, double divisor, cudaStream_t stream) {
  return launch(divide_kernel, ceil_div(count, kTile), stream, values, count, divisor);
}

cudaError_t sum_squares(std::span<const FloatSpan> values, double* partial_sums,
                        cudaStream_t stream) {
  return sum_over<FloatTable>(squares_kernel, values, partial_sums, stream);
}

cudaError_t fingerprint(std::span<const ByteSpan> spans, std::uint64_t* partial_sums,
                        cudaStream_t stream) {
  std::vector<PlacedSpan> placed;
  std::size_t position = 0;
  for (const ByteSpan& span : spans) {
    placed.push_back({span, position});
    position += span.count;
  }
  return sum_over<ByteTable>(fingerprint_kernel, std::span<const PlacedSpan>(placed), partial_sums,
                             stream);
}

cudaError_t update(std::span<const UpdateSegment> segments, cudaStream_t stream) {
  cudaError_t status = cudaSuccess;
  while (status == cudaSuccess && !segments.empty()) {
    const SegmentTable table(segments);
    status = launch(update_kernel, table.tiles, stream, table);
  }
  return status;
}

}  // namespace sw::cuda
