#include "comm/transports/shm/store_chooser.hpp"

#include <algorithm>

#include "base/trace.hpp"

namespace sw::shm {
namespace {

constexpr std::size_t kProbeEvery = std::size_t{1} << 20U;
// A probe times this many bytes in each way, or at least half as many: in fewer, the fences
// dominate.
constexpr std::size_t kProbeBytes = std::size_t{8} << 10U;
// Streaming leaves the reader more to do, so it has to win by this factor.
constexpr double kWinningFactor = 1.25;
// One disturbed probe does not change the choice.
constexpr int kTopScore = 3;

std::int64_t time_copy(const std::byte* source, std::byte* destination, std::size_t bytes,
                       cpu::Stores stores) {
  // Each increment waits for earlier stores. ThreadSanitizer refuses a fence.
  std::atomic<int> landed{0};
  ++landed;
  const std::int64_t start = trace::now();
  cpu::copy(source, destination, bytes, stores);
  ++landed;
  return trace::now() - start;
}

}  // namespace

std::size_t StoreChooser::bytes_to_probe(std::size_t bytes) {
  if (bytes < kProbeBytes) return 0;
  const std::uint64_t before = written_.fetch_add(bytes, std::memory_order_relaxed);
  if (before / kProbeEvery == (before + bytes) / kProbeEvery) return 0;
  return 2 * std::min(kProbeBytes, bytes / 2 / kLine * kLine);
}

cpu::Stores StoreChooser::stores() const {
  const bool streams = score_.load(std::memory_order_relaxed) > kTopScore / 2;
  return streams ? cpu::Stores::streaming : cpu::Stores::cached;
}

void StoreChooser::probe(const std::byte* source, std::byte* destination, std::size_t bytes) {
  const std::size_t half = bytes / 2;
  // A source that has to come from memory would hide the difference.
  for (std::size_t at = 0; at < bytes; at += kLine) {
    [[maybe_unused]] const std::byte warm = *static_cast<const volatile std::byte*>(source + at);
  }
  const auto cached = time_copy(source, destination, half, cpu::Stores::cached);
  const auto streamed = time_copy(source + half, destination + half, half, cpu::Stores::streaming);
  const bool wins = static_cast<double>(cached) > kWinningFactor * static_cast<double>(streamed);
  score_ = std::clamp(score_ + (wins ? 1 : -1), 0, kTopScore);
}

}  // namespace sw::shm
