#include "base/dtype.hpp"

#include <array>

#include "base/error.hpp"

namespace sw {

const char* name_of(DType type) {
  static constexpr std::array kNames{
      "float32", "float16", "bfloat16",      "float64",     "int32",  "int64", "uint8",
      "int8",    "bool",    "float8_e4m3fn", "float8_e5m2", "uint32", "uint64"};
  static_assert(kNames.size() == static_cast<std::size_t>(kLastDType) + 1);
  return kNames.at(static_cast<std::size_t>(type));
}

const char* name_of(ReduceOp op) {
  static constexpr std::array kNames{"sum", "min", "max", "avg", "prod"};
  return kNames.at(static_cast<std::size_t>(op));
}

DType to_dtype(std::int32_t value) {
  require(value >= SW_FLOAT32 && value <= static_cast<std::int32_t>(kLastDType), value,
          " is not an sw_dtype");
  return static_cast<DType>(value);
}

ReduceOp to_op(std::int32_t value) {
  require(value >= SW_SUM && value <= static_cast<std::int32_t>(kLastOp), value,
          " is not an sw_op");
  return static_cast<ReduceOp>(value);
}

Tier to_tier(std::int32_t value) {
  require(value == SW_TIER_DEVICE || value == SW_TIER_HOST, value, " is not an sw_tier");
  return static_cast<Tier>(value);
}

}  // namespace sw
