#include "comm/calls/counts.hpp"

namespace sw {
namespace {

void require_equal(const Call& call, DType type, int sender, std::size_t sent, int receiver,
                   std::size_t expected) {
  if (sent == expected) return;
  fail(SW_ERROR_MISMATCH, name_of(call.signature), " differs between ranks: in all_to_all_v, rank ",
       sender, " sends ", sent, " x ", name_of(type), " to rank ", receiver, ", which expects ",
       expected, " x ", name_of(type));
}

}  // namespace

std::span<const Collective> CountComparer::run(const Call& call, HostTransport& transport,
                                               const Roster& roster) {
  const int rank = roster.rank;
  const int size = roster.size();
  group_.assign(call.group.begin(), call.group.end());
  const auto listed =
      static_cast<std::size_t>(std::ranges::count_if(group_, &Collective::counts_by_pair));

  // Both halves have the terms for rank 0, then those for rank 1, and so on.
  terms_.resize(2 * listed * size);
  Terms* mine = terms_.data();
  const Terms* theirs = mine + listed * size;
  const Collective swap{.kind = CollectiveKind::all_to_all,
                        .send = mine,
                        .recv = mine + listed * size,
                        .count = listed * sizeof(Terms),
                        .type = DType::uint8};
  for (const Collective& collective : group_) {
    if (!collective.counts_by_pair()) continue;
    const Move move = lower(collective, rank, size);
    for (int peer = 0; peer < size; ++peer) {
      mine[peer * listed] = {move.gives(peer), move.takes(peer).count, move.longest};
    }
    ++mine;
  }
  transport.run({call.signature, {&swap, 1}, call.advice, call.background, false});

  mine = terms_.data();
  for (Collective& collective : group_) {
    if (!collective.counts_by_pair()) continue;
    collective.origins.resize(size);
    for (int peer = 0; peer < size; ++peer) {
      const Terms& own = mine[peer * listed];
      const Terms& other = theirs[peer * listed];
      require_equal(call, collective.type, rank, own.gives.count, peer, other.takes);
      require_equal(call, collective.type, peer, other.gives.count, rank, own.takes);
      collective.origins[peer] = other.gives.begin;
      collective.count = std::max(collective.count, other.longest);
    }
    ++mine;
    ++theirs;
  }
  return group_;
}

}  // namespace sw
