#include "comm/calls/traffic.hpp"

#include "comm/calls/call.hpp"

namespace sw {
namespace {

std::size_t bytes_sent(const Collective& collective, int rank, int size) {
  const auto peers = static_cast<std::size_t>(size - 1);
  const std::size_t own = count_of(collective, rank) * size_of(collective.type);
  switch (collective.kind) {
    case CollectiveKind::all_gather:
      return own * peers;
    case CollectiveKind::reduce_scatter:
      return offset_of(collective, size) * size_of(collective.type) - own;
    case CollectiveKind::all_reduce:
      return 2 * (own - own / (peers + 1));
    default:
      return collective.root == rank ? own * peers : 0;
  }
}

}  // namespace

void TrafficCounters::count(std::span<const Collective> group, int rank, int size, bool control) {
  if (!control) bump(collectives_, group.size());
  for (const Collective& collective : group) {
    if (collective.kind == CollectiveKind::barrier) continue;
    bump(control ? control_sent_ : sent_[static_cast<std::size_t>(collective.kind)],
         bytes_sent(collective, rank, size));
  }
}

Counters TrafficCounters::counters() const {
  const std::array<std::uint64_t, 4> sent{sent_[0], sent_[1], sent_[2], sent_[3]};
  return {counter("collectives", collectives_.load()),
          counter("bytes_sent", sent[0] + sent[1] + sent[2] + sent[3]),
          counter("all_gather_bytes_sent", sent[0]),
          counter("reduce_scatter_bytes_sent", sent[1]),
          counter("all_reduce_bytes_sent", sent[2]),
          counter("broadcast_bytes_sent", sent[3]),
          counter("control_bytes_sent", control_sent_.load())};
}

}  // namespace sw
