#include "checkpoint/converter.hpp"

#include <algorithm>

#include "kernels/cpu/kernels.hpp"

namespace sw::checkpoint {

const void* Converter::convert(const void* source, const ElementType& from, const ElementType& to,
                               std::size_t count) {
  if (from == to) return source;
  const DType source_type = from.dtype.value();
  const DType result_type = to.dtype.value();
  // The kernels have no fp64, so everything passes through fp32, as it does in PyTorch.
  const void* floats = source;
  if (source_type != DType::float32) {
    floats_.resize(count);
    floats = floats_.data();
    if (source_type == DType::float64) {
      const auto* doubles = static_cast<const double*>(source);
      std::transform(doubles, doubles + count, floats_.begin(),
                     [](double value) { return static_cast<float>(value); });
    } else {
      cpu::convert({source, source_type, floats_.data(), DType::float32, count});
    }
  }
  if (result_type == DType::float32) return floats;
  result_.resize(ceil_div(count * to.bytes, sizeof(double)));
  if (result_type == DType::float64) {
    std::copy_n(static_cast<const float*>(floats), count, result_.begin());
  } else {
    cpu::convert({floats, DType::float32, result_.data(), result_type, count});
  }
  return result_.data();
}

}  // namespace sw::checkpoint
