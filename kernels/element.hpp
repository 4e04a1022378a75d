// The math of one element, for plain C++ and for CUDA device code. Every operation is rounded as
// IEEE 754 says and every FMA is explicit, so all back ends compute the same bits.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#include "kernels/work.hpp"

#ifdef __CUDACC__
#define SW_ELEMENT __host__ __device__ __forceinline__
#else
#define SW_ELEMENT [[gnu::always_inline]] inline
#endif

namespace sw::element {

// What rules.inc computes with. Vector code has its own, over lanes.
struct ScalarMath {
  using Value = float;
  SW_ELEMENT static float splat(float x) { return x; }
#ifdef __CUDA_ARCH__
  // Unlike operators, these are never contracted or approximated, whatever nvcc's flags.
  SW_ELEMENT static float add(float a, float b) { return __fadd_rn(a, b); }
  SW_ELEMENT static float sub(float a, float b) { return __fsub_rn(a, b); }
  SW_ELEMENT static float mul(float a, float b) { return __fmul_rn(a, b); }
  SW_ELEMENT static float div(float a, float b) { return __fdiv_rn(a, b); }
  SW_ELEMENT static float sqrt(float a) { return __fsqrt_rn(a); }
  SW_ELEMENT static float fma(float a, float b, float c) { return __fmaf_rn(a, b, c); }
#else
  SW_ELEMENT static float add(float a, float b) { return a + b; }
  SW_ELEMENT static float sub(float a, float b) { return a - b; }
  SW_ELEMENT static float mul(float a, float b) { return a * b; }
  SW_ELEMENT static float div(float a, float b) { return a / b; }
  SW_ELEMENT static float sqrt(float a) { return std::sqrt(a); }
  SW_ELEMENT static float fma(float a, float b, float c) { return std::fma(a, b, c); }
#endif
};

#include "kernels/rules.inc"

SW_ELEMENT std::uint32_t bits_of(float value) {
  std::uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

SW_ELEMENT float float_of(std::uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline constexpr std::uint32_t kMagnitude = 0x7FFFFFFF;
inline constexpr std::uint32_t kInfinity = 0x7F800000;
inline constexpr std::uint32_t kQuietNan = 0x00400000;

SW_ELEMENT float from_bfloat16(std::uint16_t bits) { return float_of(std::uint32_t{bits} << 16); }

// To nearest, ties to even. A NaN is made quiet instead, lest it lose its payload or carry out.
SW_ELEMENT std::uint16_t to_bfloat16(float value) {
  const std::uint32_t bits = bits_of(value);
  const bool nan = (bits & kMagnitude) > kInfinity;
  const std::uint32_t rounded = nan ? bits | kQuietNan : bits + 0x7FFF + ((bits >> 16) & 1);
  return static_cast<std::uint16_t>(rounded >> 16);
}

SW_ELEMENT float from_float16(std::uint16_t bits) {
#ifdef __CUDA_ARCH__
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
#else
  const std::uint32_t sign = (bits & 0x8000U) << 16;
  const std::uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude > 0x7C00) return float_of(sign | kInfinity | kQuietNan | (magnitude << 13));
  if (magnitude == 0x7C00) return float_of(sign | kInfinity);
  if (magnitude < 0x0400) return float_of(sign | bits_of(static_cast<float>(magnitude) * 0x1p-24F));
  return float_of(sign | ((magnitude << 13) + ((127 - 15) << 23)));
#endif
}

// To nearest, ties to even.
SW_ELEMENT std::uint16_t to_float16(float value) {
#ifdef __CUDA_ARCH__
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
#else
  const std::uint32_t magnitude = bits_of(value) & kMagnitude;
  std::uint32_t result = 0;
  if (magnitude > kInfinity) {
    result = 0x7E00 | ((magnitude >> 13) & 0x03FF);
  } else if (magnitude >= bits_of(65536.0F)) {
    result = 0x7C00;
  } else if (magnitude < bits_of(0x1p-14F)) {
    // Floats near one half are 2^-24 apart, as fp16's subnormals are, so the addition rounds.
    result = bits_of(float_of(magnitude) + 0.5F) - bits_of(0.5F);
  } else {
    result = (magnitude - ((127 - 15) << 23) + 0x0FFF + ((magnitude >> 13) & 1)) >> 13;
  }
  return static_cast<std::uint16_t>(((bits_of(value) >> 16) & 0x8000) | result);
#endif
}

// How an element of fp32, fp16 or bf16 is stored, widened to fp32 and rounded back.
template <DType kType>
struct Format {
  using Stored = std::uint16_t;
  SW_ELEMENT static float widen(Stored bits) {
    return kType == DType::float16 ? from_float16(bits) : from_bfloat16(bits);
  }
  SW_ELEMENT static Stored round(float value) {
    return kType == DType::float16 ? to_float16(value) : to_bfloat16(value);
  }
};

template <>
struct Format<DType::float32> {
  using Stored = float;
  SW_ELEMENT static float widen(float value) { return value; }
  SW_ELEMENT static float round(float value) { return value; }
};

}  // namespace sw::element
