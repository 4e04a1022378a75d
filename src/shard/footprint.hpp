// Memory is planned as offsets into a few large allocations, and then allocated exactly as planned.
#pragma once

#include <algorithm>

#include "device/memory.hpp"

namespace sw {

// One allocation that is being planned.
class Extent {
 public:
  // Returns the offset of `bytes` more.
  std::size_t add(std::size_t bytes, std::size_t alignment = kBufferAlignment) {
    return std::exchange(bytes_, bytes_ + round_up(bytes, alignment));
  }
  [[nodiscard]] std::size_t bytes() const { return bytes_; }

 private:
  std::size_t bytes_ = 0;
};

struct Footprint {
  PerTier<std::size_t> bytes;
  std::size_t state = 0;  // Of `bytes`: parameters, gradients and optimizer state.
  std::size_t spill = 0;  // Device memory beyond `bytes`, taken by irregular passes.
  std::size_t disk = 0;   // State in files, beyond `bytes`.

  Footprint operator+(const Footprint& other) const {
    return {{bytes.device + other.bytes.device, bytes.host + other.bytes.host},
            state + other.state,
            spill + other.spill,
            disk + other.disk};
  }
};

// A default budget: large enough for efficient transfers, and a small share of a small model.
inline std::size_t default_budget(std::size_t total_bytes) {
  return std::min(total_bytes / 8, std::size_t{32} << 20);
}

}  // namespace sw
