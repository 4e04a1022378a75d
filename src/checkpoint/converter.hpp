#pragma once

#include <vector>

#include "checkpoint/element.hpp"

namespace sw::checkpoint {

// Converts runs of elements between two types, of which the first converts_to the second.
class Converter {
 public:
  // The result is `source` itself if the types are equal, and otherwise lasts until the next call.
  const void* convert(const void* source, const ElementType& from, const ElementType& to,
                      std::size_t count);

 private:
  std::vector<float> floats_;
  std::vector<double> result_;
};

}  // namespace sw::checkpoint
