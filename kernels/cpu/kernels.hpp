// Single-threaded vector loops, for the best target that the CPU supports. An element's result does
// not depend on where it lies in a call, so any split of the work gives the same bits.
#pragma once

#include <span>

#include "kernels/work.hpp"

namespace sw::cpu {

// destination = (add ? destination : 0) + op(sources), combined in the order given. 16-bit and fp32
// values are summed in fp32 and rounded once; avg divides the sum by the number of sources. The
// destination has the sources' type, or is fp32 for 16-bit sources; `add` needs it to be fp32. It
// may be one of the sources.
struct Reduction {
  std::span<const void* const> sources;
  DType source_type = DType::float32;
  void* destination = nullptr;
  DType destination_type = DType::float32;
  std::size_t count = 0;
  ReduceOp op = ReduceOp::sum;
  bool add = false;
};

void reduce(const Reduction& work);
void convert(const Conversion& work);

// Writes the fp64 sum of squares of each kNormBlock elements. A non-finite element makes its
// block's sum non-finite, and nothing else does.
void sum_squares(FloatSpan values, double* block_sums);

void update(const UpdateSegment& segment);

// The vector target in use, such as "AVX3".
const char* target_name();

}  // namespace sw::cpu
