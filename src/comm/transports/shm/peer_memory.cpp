#include "comm/transports/shm/peer_memory.hpp"

#include <algorithm>

#include "device/topology.hpp"

namespace sw::shm {
namespace {

constexpr std::size_t kFetchGrain = std::size_t{1} << 20U;
// About this many cores share a last-level cache.
constexpr int kRanksPerCache = 8;

}  // namespace

PeerMemory::PeerMemory(std::shared_ptr<const Arena> arena, Heap& heap, ProcessReader reader,
                       const Waiter& waiter, Workers& workers, int ranks)
    : arena_(std::move(arena)),
      heap_(heap),
      reader_(reader),
      waiter_(waiter),
      workers_(workers),
      cache_share_(cache_bytes() / static_cast<std::size_t>(std::min(ranks, kRanksPerCache))) {}

SourceLocation PeerMemory::locate(const void* data, std::size_t bytes) const {
  const auto offset = heap_.locate(data, bytes);
  return offset ? SourceLocation::in_heap(*offset) : SourceLocation();
}

void PeerMemory::stage(const std::byte* source, std::byte* destination, std::size_t bytes) {
  staged_.fetch_add(bytes, std::memory_order_relaxed);
  const std::size_t probed = chooser_.bytes_to_probe(bytes);
  if (probed > 0) chooser_.probe(source, destination, probed);
  cpu::copy(source + probed, destination + probed, bytes - probed, chooser_.stores());
}

void PeerMemory::fetch(int rank, SourceLocation source, std::byte* destination, std::size_t bytes,
                       const Signature& during) const {
  std::atomic<int> failure{0};
  const auto fetch_range = [&](std::size_t begin, std::size_t end) {
    const int code =
        reader_.read(rank, source.position() + begin, destination + begin, end - begin);
    if (code != 0) failure = code;
  };
  workers_.for_ranges(bytes, kFetchGrain, std::cref(fetch_range));
  if (failure != 0) waiter_.explain_failed_read(during, rank, failure);
}

}  // namespace sw::shm
