// Launches of the CUDA kernels, on the current device. None blocks. Pointers need only the
// alignment of their element; those aligned to 16 bytes get 16-byte accesses.
#pragma once

#include <cuda_runtime_api.h>

#include <span>

#include "kernels/work.hpp"

namespace sw::cuda {

// A kernel's first launch may synchronize the device, which must not happen beside a collective.
// Fails if the library has no code for this GPU.
cudaError_t load_kernels();

cudaError_t convert(const Conversion& work, cudaStream_t stream);
cudaError_t divide(double* values, std::size_t count, double divisor, cudaStream_t stream);

inline constexpr std::size_t kMaxPartialSums = std::size_t{1} << 18;

// Leaves the fp64 sum of squares in the first of kMaxPartialSums doubles. It is finite if and only
// if every element is, and its bits depend only on the spans, not on timing or on the GPU.
cudaError_t sum_squares(std::span<const FloatSpan> values, double* partial_sums,
                        cudaStream_t stream);

// As sum_squares, for Device::fingerprint.
cudaError_t fingerprint(std::span<const ByteSpan> spans, std::uint64_t* partial_sums,
                        cudaStream_t stream);

inline constexpr std::size_t kSegmentsPerLaunch = 256;

cudaError_t update(std::span<const UpdateSegment> segments, cudaStream_t stream);

}  // namespace sw::cuda
