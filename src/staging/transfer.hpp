#pragma once

#include "comm/communicator.hpp"

namespace sw {

// Copies between any two places in host or device memory, after the work on `stream`, and blocks.
// Types that differ are among fp32, fp16 and bf16.
void transfer(Communicator& comm, const void* source, DType source_type, void* destination,
              DType destination_type, std::size_t count, Stream& stream);

// Element `index` of an array.
inline std::byte* element(void* array, DType type, std::size_t index) {
  return static_cast<std::byte*>(array) + index * size_of(type);
}
inline const std::byte* element(const void* array, DType type, std::size_t index) {
  return static_cast<const std::byte*>(array) + index * size_of(type);
}

// Device::fingerprint, after the work on `stream`. Blocks.
std::uint64_t fingerprint_now(Communicator& comm, std::span<const ByteSpan> spans, Stream& stream);

}  // namespace sw
