// What the kernels are asked to do, as plain values that the CPU and CUDA loops share.
#pragma once

#include <cstddef>
#include <cstdint>

#include "base/dtype.hpp"

namespace sw {

// destination = (add ? destination : 0) + source / divisor, computed in fp32 and rounded once.
// The types are fp32, fp16 or bf16. With `add`, the destination is fp32. The two may be the same.
struct Conversion {
  const void* source = nullptr;
  DType source_type = DType::float32;
  void* destination = nullptr;
  DType destination_type = DType::float32;
  std::size_t count = 0;
  bool add = false;
  float divisor = 1;
  bool refine = false;  // See `refinement`.
};

// Sets the fp32 master weights that don't round to their 16-bit weights to those weights.
inline Conversion refinement(const void* weights, DType type, float* master, std::size_t count) {
  return {.source = weights,
          .source_type = type,
          .destination = master,
          .count = count,
          .refine = true};
}

struct ByteSpan {
  const std::byte* data = nullptr;
  std::size_t count = 0;
};

struct FloatSpan {
  const float* data = nullptr;
  std::size_t count = 0;
};

// The CPU sums squares in blocks of this many elements, counted from the start of each span.
// Cutting a span at a multiple of it, or changing the number of threads, changes no bit.
inline constexpr std::size_t kNormBlock = 4096;

enum class UpdateRule : std::int32_t { adam, sgd };

// One tensor's update, with everything that depends on its group and step count folded in.
//   g = gradient * gradient_scale + coupled_decay * w
//   adam: m += (g - m) * one_minus_beta1;  v = v * beta2 + g * g * one_minus_beta2
//         w = w * decay_factor - step_size * m / (sqrt(v) * inverse_sqrt_bias2 + eps)
//   sgd:  with a moment1: m = m * momentum + g * one_minus_dampening
//                         g = nesterov ? g + momentum * m : m
//         w -= step_size * g
// Moments start at zero, so SGD's first update is one with one_minus_dampening = 1.
struct UpdateCoefficients {
  UpdateRule rule = UpdateRule::adam;
  float gradient_scale = 1;
  float coupled_decay = 0;
  float step_size = 0;
  float decay_factor = 1;
  float one_minus_beta1 = 0;
  float beta2 = 0;
  float one_minus_beta2 = 0;
  float inverse_sqrt_bias2 = 1;
  float eps = 0;
  float momentum = 0;
  float one_minus_dampening = 1;
  bool nesterov = false;
};

// A run of elements that share coefficients. Pointers are aligned only to their element.
struct UpdateSegment {
  float* weight = nullptr;
  const float* gradient = nullptr;
  float* moment1 = nullptr;  // Null for SGD without momentum.
  float* moment2 = nullptr;  // Null for SGD.
  void* rounded = nullptr;   // If set, gets the new weights in `rounded_type`, fp16 or bf16.
  DType rounded_type = DType::bfloat16;
  std::size_t count = 0;
  UpdateCoefficients coefficients;
};

}  // namespace sw
