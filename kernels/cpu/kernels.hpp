// Single-threaded vector loops, for the best target that the CPU supports. An element's result does
// not depend on where it lies in a call, or on the target, so any split of the work gives the same
// bits.
#pragma once

#include <span>
#include <vector>

#include "kernels/work.hpp"

namespace sw::cpu {

// destination = (add ? destination : 0) + op(sources), combined in the order given. 16-bit and fp32
// values are summed in fp32 and rounded once; avg divides the sum by the number of terms. The
// destination has the sources' type, or one of the two is fp32 and the other a 16-bit float; `add`
// needs it to be fp32. It may be one of the sources.
struct Reduction {
  std::span<const void* const> sources;
  DType source_type = DType::float32;
  void* destination = nullptr;
  DType destination_type = DType::float32;
  std::size_t count = 0;
  ReduceOp op = ReduceOp::sum;
  bool add = false;
  int terms = 0;  // Unless 0, the sources are partial sums of this many terms in all.
};

// How output that a loop does not also read is written. Streaming stores skip the caches, and with
// them the read of each line that they overwrite: they pay when the whole job exceeds the cache.
enum class Stores { cached, streaming };
// Below this many elements, the unaligned ends and the fence cost more than streaming saves.
inline constexpr std::size_t kLeastStreamed = 2048;

// min and max keep a NaN. Integer sums and products wrap.
void reduce(const Reduction& work, Stores stores = Stores::cached);
void convert(const Conversion& work, Stores stores = Stores::cached);
void copy(const void* source, void* destination, std::size_t bytes, Stores stores);

// Writes the fp64 sum of squares of each kNormBlock elements. A non-finite element makes its
// block's sum non-finite, and nothing else does.
void sum_squares(FloatSpan values, double* block_sums);

void update(const UpdateSegment& segment, Stores stores = Stores::cached);

// The vector target in use, such as "AVX3".
const char* target_name();

// The targets of this build that the CPU supports, best first, as Highway's bits.
std::vector<std::int64_t> supported_targets();

}  // namespace sw::cpu
