#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>

namespace sw::shm {

// Copies bytes to where a peer will read them. Between cores that share a cache, ordinary stores
// are quickest. Otherwise each store has to fetch its line back from the peer, and streaming stores
// through memory are several times quicker. Threads move, and a virtual machine hides its layout,
// so the stager times both kinds now and then. Any thread may use it.
class Stager {
 public:
  void stage(const std::byte* source, std::byte* destination, std::size_t bytes);
  [[nodiscard]] std::uint64_t staged_bytes() const { return staged_; }

 private:
  // Copies the first bytes, half in each way, and returns how many.
  std::size_t probe(const std::byte* source, std::byte* destination, std::size_t bytes);

  std::atomic<std::uint64_t> staged_{0};
  std::atomic<int> score_{0};  // Rises with each probe that streaming wins, and falls otherwise.
};

}  // namespace sw::shm
