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

inline constexpr std::size_t kConversionsPerLaunch = 128;

// The conversions touch different memory. One that changes nothing copies the bits, NaNs included.
cudaError_t convert(std::span<const Conversion> works, cudaStream_t stream);
cudaError_t divide(double* values, std::size_t count, double divisor, cudaStream_t stream);

// destination = (add ? destination : 0) + (the ranks' pieces, summed in fp32 in rank order) /
// divisor, with the bits of cpu::reduce.
struct PieceSum {
  const std::uint16_t* own = nullptr;
  const std::uint16_t* peers = nullptr;  // The other ranks' pieces in order, `stride` apart.
  std::size_t stride = 0;
  DType type = DType::bfloat16;  // Or fp16.
  float* destination = nullptr;
  std::size_t count = 0;
  bool add = false;
  float divisor = 1;
};

inline constexpr std::size_t kSumsPerLaunch = 48;

cudaError_t sum_pieces(std::span<const PieceSum> sums, int rank, int size, cudaStream_t stream);

// Device memory for a sum over a whole grid. `arrivals` must be zero before the first one, and each
// leaves it so. `partial_sums` means nothing between two.
struct Workspace {
  std::uint64_t partial_sums[1008 * 256];
  unsigned arrivals[8192];
};

// Leaves the fp64 sum of squares in the first partial sum. It is finite if and only if every
// element is, and its bits depend only on the spans, not on timing or on the GPU.
cudaError_t sum_squares(std::span<const FloatSpan> values, Workspace* workspace,
                        cudaStream_t stream);

// As sum_squares, for Device::fingerprint.
cudaError_t fingerprint(std::span<const ByteSpan> spans, Workspace* workspace, cudaStream_t stream);

inline constexpr std::size_t kSegmentsPerLaunch = 256;

cudaError_t update(std::span<const UpdateSegment> segments, cudaStream_t stream);

}  // namespace sw::cuda
