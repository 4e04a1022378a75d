#include "kernels/cpu/kernels.hpp"

#include <algorithm>
#include <array>
#include <cstring>

#include "kernels/element.hpp"

// These loops wait for memory, so finer steps between instruction sets would gain nothing.
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/kernels.cpp"
#include <hwy/foreach_target.h>
// Highway's other headers must follow that one.
#include <hwy/cache_control.h>
#include <hwy/highway.h>

HWY_BEFORE_NAMESPACE();
namespace sw::cpu::HWY_NAMESPACE {
namespace {

#include "kernels/cpu/lanes.inc"

constexpr std::size_t kLine = 64;

// How many elements lie between `pointer` and the next cache line.
template <class T>
std::size_t until_line(const T* pointer) {
  return (kLine - reinterpret_cast<std::uintptr_t>(pointer) % kLine) % kLine / sizeof(T);
}

// Calls loop.at<Lanes>(i) for all of [0, count), with vectors from `head` on.
template <class Loop>
SW_ELEMENT void sweep(const Loop& loop, std::size_t count, std::size_t head) {
  std::size_t i = 0;
  for (std::size_t stop = std::min(head, count);; stop = count) {
    for (; i < stop; ++i) loop.template at<Narrow>(i);
    if (i == count) return;
    for (; i + Wide::kLanes <= count; i += Wide::kLanes) loop.template at<Wide>(i);
  }
}

// A lambda would not be compiled for this target.
#define SW_EACH_VECTOR _Pragma("GCC unroll 4") for (std::size_t v = 0; v < kVectors; ++v)

// Reductions and conversions of fp32, fp16 and bf16.
template <DType kFrom, DType kTo>
struct CombineLoop {
  Reduction work;
  float divisor;
  bool streaming;

  template <class Lanes>
  SW_ELEMENT auto source(std::size_t index, std::size_t i) const {
    return Lanes::template load<kFrom>(static_cast<const Stored<kFrom>*>(work.sources[index]) + i);
  }

  // Takes kVectors vectors at a time: in cache, the branches of one take longer than its loads.
  template <class Lanes, std::size_t kVectors = 1>
  SW_ELEMENT void at(std::size_t i) const {
    constexpr std::size_t kLanes = Lanes::kLanes;
    typename Lanes::Value values[kVectors];  // std::array is not compiled for this target.
    SW_EACH_VECTOR values[v] = source<Lanes>(0, i + v * kLanes);
    for (std::size_t s = 1; s < work.sources.size(); ++s) {
      if (work.op == ReduceOp::sum) {
        SW_EACH_VECTOR values[v] = Lanes::add(values[v], source<Lanes>(s, i + v * kLanes));
      } else if (work.op == ReduceOp::prod) {
        SW_EACH_VECTOR values[v] = Lanes::mul(values[v], source<Lanes>(s, i + v * kLanes));
      } else {
        const bool least = work.op == ReduceOp::min;
        SW_EACH_VECTOR values[v] =
            Lanes::extreme(least, values[v], source<Lanes>(s, i + v * kLanes));
      }
    }
    if (divisor != 1) {
      SW_EACH_VECTOR values[v] = Lanes::div(values[v], Lanes::splat(divisor));
    }
    auto* to = static_cast<Stored<kTo>*>(work.destination) + i;
    if (kTo == DType::float32 && work.add) {
      SW_EACH_VECTOR values[v] = Lanes::add(Lanes::template load<kTo>(to + v * kLanes), values[v]);
    }
    SW_EACH_VECTOR Lanes::template store<kTo>(values[v], to + v * kLanes, streaming);
  }
};

// The plain sum of two ranks. In cache, it is still a third quicker than the general loop.
template <DType kType>
struct PairSumLoop {
  const Stored<kType>* first;
  const Stored<kType>* second;
  Stored<kType>* to;

  template <class Lanes>
  SW_ELEMENT void at(std::size_t i) const {
    const auto sum =
        Lanes::add(Lanes::template load<kType>(first + i), Lanes::template load<kType>(second + i));
    Lanes::template store<kType>(sum, to + i, false);
  }
};

template <DType kFrom, DType kTo>
void combine_as(const Reduction& work, float divisor, bool streaming) {
  if constexpr (kFrom == kTo) {
    if (work.sources.size() == 2 && work.op == ReduceOp::sum && divisor == 1 && !work.add &&
        !streaming) {
      const PairSumLoop<kTo> pair{static_cast<const Stored<kFrom>*>(work.sources[0]),
                                  static_cast<const Stored<kFrom>*>(work.sources[1]),
                                  static_cast<Stored<kTo>*>(work.destination)};
      return sweep(pair, work.count, 0);
    }
  }
  constexpr std::size_t kVectors = Wide::kLanes > 1 ? 4 : 1;
  constexpr std::size_t kBlock = kVectors * Wide::kLanes;
  const CombineLoop<kFrom, kTo> loop{work, divisor, streaming};
  const std::size_t head = streaming ? until_line(static_cast<Stored<kTo>*>(work.destination)) : 0;
  std::size_t i = 0;
  for (; i < std::min(head, work.count); ++i) loop.template at<Narrow>(i);
  for (; i + kBlock <= work.count; i += kBlock) loop.template at<Wide, kVectors>(i);
  for (; i + Wide::kLanes <= work.count; i += Wide::kLanes) loop.template at<Wide>(i);
  for (; i < work.count; ++i) loop.template at<Narrow>(i);
}

template <DType kFrom>
void combine_from(const Reduction& work, float divisor, bool streaming) {
  switch (work.destination_type) {
    case DType::float16:
      return combine_as<kFrom, DType::float16>(work, divisor, streaming);
    case DType::bfloat16:
      return combine_as<kFrom, DType::bfloat16>(work, divisor, streaming);
    default:
      return combine_as<kFrom, DType::float32>(work, divisor, streaming);
  }
}

// The other types are reduced in their own arithmetic.
template <class Tag>
std::size_t combine_native_from(Tag tag, const Reduction& work, float divisor, std::size_t i) {
  using T = hn::TFromD<Tag>;
  const Reduction local = work;
  for (; i + hn::Lanes(tag) <= local.count; i += hn::Lanes(tag)) {
    auto value = hn::LoadU(tag, static_cast<const T*>(local.sources[0]) + i);
    for (const void* source : local.sources.subspan(1)) {
      const auto next = hn::LoadU(tag, static_cast<const T*>(source) + i);
      value = local.op == ReduceOp::sum ? hn::Add(value, next)
                                        : extreme_of(local.op == ReduceOp::min, value, next);
    }
    if constexpr (std::is_same_v<T, double>) {
      if (divisor != 1) value = hn::Div(value, hn::Set(tag, divisor));
    }
    hn::StoreU(value, tag, static_cast<T*>(local.destination) + i);
  }
  return i;
}

// Highway has no product of 8-bit or 64-bit integers. Unsigned arithmetic wraps, with the same bits
// as signed arithmetic would have.
template <class T>
void multiply(const Reduction& work) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, std::uint64_t, T>;
  for (std::size_t i = 0; i < work.count; ++i) {
    Wrapping product = 1;
    for (const void* source : work.sources) {
      product *= static_cast<Wrapping>(static_cast<const T*>(source)[i]);
    }
    static_cast<T*>(work.destination)[i] = static_cast<T>(product);
  }
}

template <class T>
void combine_native(const Reduction& work, float divisor) {
  if (work.op == ReduceOp::prod) return multiply<T>(work);
  const std::size_t done = combine_native_from(hn::ScalableTag<T>(), work, divisor, 0);
  combine_native_from(hn::CappedTag<T, 1>(), work, divisor, done);
}

// `work.op` is not avg: the divisor stands for it.
void combine(const Reduction& work, float divisor, bool streaming) {
  switch (work.source_type) {
    case DType::float32:
      return combine_from<DType::float32>(work, divisor, streaming);
    case DType::float16:
      return combine_from<DType::float16>(work, divisor, streaming);
    case DType::bfloat16:
      return combine_from<DType::bfloat16>(work, divisor, streaming);
    case DType::float64:
      return combine_native<double>(work, divisor);
    case DType::int32:
      return combine_native<std::int32_t>(work, divisor);
    case DType::int64:
      return combine_native<std::int64_t>(work, divisor);
    case DType::uint32:
      return combine_native<std::uint32_t>(work, divisor);
    case DType::uint64:
      return combine_native<std::uint64_t>(work, divisor);
    case DType::int8:
      return combine_native<std::int8_t>(work, divisor);
    case DType::uint8:
    case DType::boolean:
      return combine_native<std::uint8_t>(work, divisor);
    case DType::float8_e4m3:
    case DType::float8_e5m2:
      return;  // check_collective refuses to reduce these.
  }
}

template <DType kType>
struct RefineLoop {
  const std::uint16_t* weights;
  float* master;

  template <class Lanes>
  SW_ELEMENT void at(std::size_t i) const {
    std::uint16_t rounded[Lanes::kLanes];  // std::array is not compiled for this target.
    Lanes::template store<kType>(Lanes::template load<DType::float32>(master + i), rounded);
    if (std::memcmp(rounded, weights + i, sizeof rounded) == 0) return;
    for (const std::uint16_t shown : rounded) {
      if (shown != weights[i]) master[i] = Narrow::load<kType>(weights + i);
      ++i;
    }
  }
};

void refine(const Conversion& work) {
  const auto* weights = static_cast<const std::uint16_t*>(work.source);
  auto* master = static_cast<float*>(work.destination);
  if (work.source_type == DType::float16) {
    return sweep(RefineLoop<DType::float16>{weights, master}, work.count, 0);
  }
  sweep(RefineLoop<DType::bfloat16>{weights, master}, work.count, 0);
}

void stream_copy(const std::uint8_t* source, std::uint8_t* destination, std::size_t bytes) {
  constexpr std::size_t kPrefetchedBytes = 1024;
  const hn::CappedTag<std::uint8_t, kLine> tag;
  std::size_t i = std::min(until_line(destination), bytes);
  std::memcpy(destination, source, i);
  for (; i + kLine <= bytes; i += kLine) {
    // The processor's own prefetcher stops at the end of each page.
    hwy::Prefetch(source + std::min(i + kPrefetchedBytes, bytes));
#pragma GCC unroll 4
    for (std::size_t at = 0; at < kLine; at += hn::Lanes(tag)) {
      hn::Stream(hn::LoadU(tag, source + i + at), tag, destination + i + at);
    }
  }
  std::memcpy(destination + i, source + i, bytes - i);
}

// Element i goes to partial sum i % kPartials on every target. A float's square is exact in fp64,
// so fusing the addition changes nothing.
double block_sum(const float* values, std::size_t count) {
  constexpr std::size_t kPartials = 32;
  const hn::ScalableTag<double> doubles;
  const hn::Rebind<float, decltype(doubles)> floats;
  constexpr std::size_t kLanes = hn::MaxLanes(hn::ScalableTag<double>());
  constexpr std::size_t kVectors = kPartials / kLanes;

  hn::Vec<decltype(doubles)> sums[kVectors];  // std::array is not compiled for this target.
  for (auto& sum : sums) sum = hn::Zero(doubles);
  std::size_t i = 0;
  for (; i + kPartials <= count; i += kPartials) {
#pragma GCC unroll 8
    for (std::size_t v = 0; v < kVectors; ++v) {
      const auto x = hn::PromoteTo(doubles, hn::LoadU(floats, values + i + v * kLanes));
      sums[v] = hn::MulAdd(x, x, sums[v]);
    }
  }
  std::array<double, kPartials> partials;
#pragma GCC unroll 8
  for (std::size_t v = 0; v < kVectors; ++v) hn::StoreU(sums[v], doubles, &partials[v * kLanes]);
  for (; i < count; ++i) partials[i % kPartials] += double{values[i]} * values[i];
  for (std::size_t half = kPartials / 2; half > 0; half /= 2) {
    for (std::size_t p = 0; p < half; ++p) partials[p] += partials[p + half];
  }
  return partials[0];
}

void sum_blocks(FloatSpan values, double* block_sums) {
  for (std::size_t begin = 0; begin < values.count; begin += kNormBlock) {
    *block_sums++ = block_sum(values.data + begin, std::min(kNormBlock, values.count - begin));
  }
}

template <int kMoments>
struct UpdateLoop {
  UpdateSegment s;  // A copy, which the stores can't alias.
  bool streaming;

  template <class Lanes>
  SW_ELEMENT void at(std::size_t i) const {
    constexpr DType kFloat = DType::float32;
    const auto gradient = Lanes::template load<kFloat>(s.gradient + i);
    auto weight = Lanes::template load<kFloat>(s.weight + i);
    if constexpr (kMoments == 0) {
      sgd<Lanes>(s.coefficients, gradient, weight);
    } else {
      auto moment1 = Lanes::template load<kFloat>(s.moment1 + i);
      if constexpr (kMoments == 1) {
        sgd_momentum<Lanes>(s.coefficients, gradient, weight, moment1);
      } else {
        auto moment2 = Lanes::template load<kFloat>(s.moment2 + i);
        adam<Lanes>(s.coefficients, gradient, weight, moment1, moment2);
        Lanes::template store<kFloat>(moment2, s.moment2 + i);
      }
      Lanes::template store<kFloat>(moment1, s.moment1 + i);
    }
    Lanes::template store<kFloat>(weight, s.weight + i);
    if (s.rounded == nullptr) return;
    std::uint16_t* rounded = static_cast<std::uint16_t*>(s.rounded) + i;
    if (s.rounded_type == DType::float16) {
      Lanes::template store<DType::float16>(weight, rounded, streaming);
    } else {
      Lanes::template store<DType::bfloat16>(weight, rounded, streaming);
    }
  }
};

template <int kMoments>
void update_with(const UpdateSegment& segment, bool streaming) {
  const UpdateLoop<kMoments> loop{segment, streaming};
  sweep(loop, segment.count,
        streaming ? until_line(static_cast<std::uint16_t*>(segment.rounded)) : 0);
}

void update_segment(const UpdateSegment& segment, bool streaming) {
  if (segment.coefficients.rule == UpdateRule::adam) return update_with<2>(segment, streaming);
  if (segment.moment1 != nullptr) return update_with<1>(segment, streaming);
  update_with<0>(segment, streaming);
}

const char* own_name() { return hwy::TargetName(HWY_TARGET); }

}  // namespace
}  // namespace sw::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace sw::cpu {
namespace {

HWY_EXPORT(combine);
HWY_EXPORT(refine);
HWY_EXPORT(stream_copy);
HWY_EXPORT(sum_blocks);
HWY_EXPORT(update_segment);
HWY_EXPORT(own_name);

bool worth_streaming(Stores stores, const void* destination, std::size_t count, DType type) {
  return stores == Stores::streaming && count >= kLeastStreamed && destination != nullptr &&
         reinterpret_cast<std::uintptr_t>(destination) % size_of(type) == 0;
}

void run_combine(const Reduction& work, float divisor, Stores stores) {
  const bool streaming =
      worth_streaming(stores, work.destination, work.count, work.destination_type) && !work.add &&
      std::find(work.sources.begin(), work.sources.end(), work.destination) == work.sources.end();
  HWY_DYNAMIC_DISPATCH(combine)(work, divisor, streaming);
  if (streaming) hwy::FlushStream();
}

}  // namespace

void reduce(const Reduction& work, Stores stores) {
  Reduction plain = work;
  if (work.op == ReduceOp::avg) plain.op = ReduceOp::sum;
  if (work.source_type == DType::boolean) plain.op = op_on_bytes(work.op);
  const auto terms = static_cast<float>(work.terms > 0 ? work.terms : std::ssize(work.sources));
  run_combine(plain, work.op == ReduceOp::avg ? terms : 1, stores);
}

void convert(const Conversion& work, Stores stores) {
  if (work.refine) return HWY_DYNAMIC_DISPATCH(refine)(work);
  if (work.source_type == work.destination_type && !work.add && work.divisor == 1) {
    return copy(work.source, work.destination, work.count * size_of(work.source_type), stores);
  }
  run_combine({{&work.source, 1},
               work.source_type,
               work.destination,
               work.destination_type,
               work.count,
               ReduceOp::sum,
               work.add},
              work.divisor, stores);
}

void copy(const void* source, void* destination, std::size_t bytes, Stores stores) {
  if (bytes == 0 || source == destination) return;
  if (worth_streaming(stores, destination, bytes, DType::uint8)) {
    const auto* from = static_cast<const std::uint8_t*>(source);
    auto* to = static_cast<std::uint8_t*>(destination);
    HWY_DYNAMIC_DISPATCH(stream_copy)(from, to, bytes);
    hwy::FlushStream();
  } else {
    std::memcpy(destination, source, bytes);
  }
}

void sum_squares(FloatSpan values, double* block_sums) {
  HWY_DYNAMIC_DISPATCH(sum_blocks)(values, block_sums);
}

void update(const UpdateSegment& segment, Stores stores) {
  const bool streaming =
      worth_streaming(stores, segment.rounded, segment.count, segment.rounded_type);
  HWY_DYNAMIC_DISPATCH(update_segment)(segment, streaming);
  if (streaming) hwy::FlushStream();
}

const char* target_name() { return HWY_DYNAMIC_DISPATCH(own_name)(); }

std::vector<std::int64_t> supported_targets() { return hwy::SupportedAndGeneratedTargets(); }

}  // namespace sw::cpu
#endif
