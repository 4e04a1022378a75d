#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/kernels.hpp"

namespace sw::shm {

inline constexpr std::size_t kLine = 64;

// Chooses the stores for bytes that a peer will read. Between cores that share a cache, ordinary
// ones are quickest. Otherwise each has to fetch its line back from the peer, and streaming stores
// through memory are several times quicker. Threads move, and a virtual machine hides its layout,
// so both kinds are timed now and then. Any thread may use it.
class StoreChooser {
 public:
  // For a caller that is about to write that many bytes: how many of the first it should probe().
  std::size_t bytes_to_probe(std::size_t bytes);
  // Copies half of the bytes in each way.
  void probe(const std::byte* source, std::byte* destination, std::size_t bytes);
  [[nodiscard]] cpu::Stores stores() const;

 private:
  std::atomic<std::uint64_t> written_{0};
  std::atomic<int> score_{0};  // Rises with each probe that streaming wins, and falls otherwise.
};

}  // namespace sw::shm
