#pragma once

#include <cstddef>
#include <cstdint>

namespace sw {

// The values are those of the C API.
enum class DType : std::int32_t {
  float32,
  float16,
  bfloat16,
  float64,
  int32,
  int64,
  uint8,
  int8,
  boolean,
  float8_e4m3,
  float8_e5m2,
  uint32,
  uint64
};
enum class ReduceOp : std::int32_t { sum, min, max, avg, prod };
enum class Tier : std::int32_t { device, host };

inline constexpr DType kLastDType = DType::uint64;
inline constexpr ReduceOp kLastOp = ReduceOp::prod;

constexpr bool is_16_bit(DType type) { return type == DType::float16 || type == DType::bfloat16; }
constexpr bool is_trainable(DType type) { return type == DType::float32 || is_16_bit(type); }
// The 8-bit floats don't count, since no kernel computes with them.
constexpr bool is_float(DType type) { return is_trainable(type) || type == DType::float64; }

// These are only ever copied, as bytes.
constexpr bool is_8_bit_float(DType type) {
  return type == DType::float8_e4m3 || type == DType::float8_e5m2;
}

constexpr std::size_t size_of(DType type) {
  if (type == DType::float64 || type == DType::int64 || type == DType::uint64) return 8;
  if (type == DType::float32 || type == DType::int32 || type == DType::uint32) return 4;
  return is_16_bit(type) ? 2 : 1;
}

// Booleans are reduced as bytes: a sum is "or", and a product "and".
constexpr ReduceOp op_on_bytes(ReduceOp op) {
  return op == ReduceOp::sum || op == ReduceOp::max ? ReduceOp::max : ReduceOp::min;
}

const char* name_of(DType type);
const char* name_of(ReduceOp op);

// These refuse a value that the C API does not define.
DType to_dtype(std::int32_t value);
ReduceOp to_op(std::int32_t value);
Tier to_tier(std::int32_t value);

constexpr std::size_t ceil_div(std::size_t a, std::size_t b) { return (a + b - 1) / b; }
constexpr std::size_t round_up(std::size_t a, std::size_t b) { return ceil_div(a, b) * b; }

}  // namespace sw
