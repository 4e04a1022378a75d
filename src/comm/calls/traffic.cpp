#include "comm/calls/traffic.hpp"

namespace sw {
namespace {

std::size_t bytes_sent(const Move& move) {
  const auto ranks = static_cast<std::size_t>(move.size);
  const std::size_t offered = move.source_count() * move.element;
  if (move.scatters) return offered - move.gives(move.rank).count * move.element;
  if (move.takers.only != kNoRank) return move.takers.has(move.rank) ? 0 : offered;
  // An all-reduce counts as a reduce-scatter and an all-gather.
  return move.reduces ? 2 * (offered - offered / ranks) : offered * (ranks - 1);
}

std::size_t bytes_leaving_in_ring(const Move& move, const MachineGroups& groups) {
  const int home = groups.machine_of(move.rank);
  const bool straight = move.reduces ? !move.collective->scratch.empty()
                                     : move.scatters || move.takers.only != kNoRank;
  if (straight || groups.count() == 1) {
    std::size_t count = 0;
    for (int taker = 0; taker < move.size; ++taker) {
      if (groups.machine_of(taker) != home) count += move.gives(taker).count;
    }
    return count * move.element;
  }
  const std::size_t whole = (move.gathers    ? move.result_parts.total
                             : move.scatters ? move.source_parts.total
                                             : move.longest) *
                            move.element;
  // Each piece passes all links of the ring but one. With a root, one machine's way out stays idle.
  const std::size_t leaving = move.collective->pattern().rooted()
                                  ? whole - whole / groups.count()
                                  : (move.whole() ? 2 : 1) * (whole - whole / move.size);
  return leaving / groups.ranks_on(home).size();
}

}  // namespace

void TrafficCounters::follow_rings(std::vector<int> machines, int rank) {
  machines_ = std::move(machines);
  home_ = machines_[rank];
}

void TrafficCounters::count(std::span<const Collective> group, int rank, int size, bool control) {
  if (!control) bump(collectives_, group.size());
  for (const Collective& collective : group) {
    const Move move = lower(collective, rank, size);
    bump(control ? control_sent_ : sent_[static_cast<std::size_t>(collective.kind)],
         bytes_sent(move));
    if (control || machines_.empty()) continue;
    const std::uint64_t teams = collective.teams ? collective.teams->digest() : 0;
    const MachineGroups& groups = groups_.try_emplace(teams, move, machines_).first->second;
    bump(ring_bytes_, bytes_leaving_in_ring(move, groups));
  }
}

void TrafficCounters::count(const Message& message) {
  bump(messages_);
  if (!message.sends) return;
  bump(messages_sent_, message.bytes());
  if (!machines_.empty() && machines_[message.peer] != home_) bump(ring_bytes_, message.bytes());
}

Counters TrafficCounters::counters() const {
  Counters all{counter("collectives", collectives_.load()), counter("bytes_sent", 0)};
  const auto add = [&all](const char* key, std::uint64_t bytes) {
    all.push_back(counter(key, bytes));
    all[1].value += all.back().value;
  };
  for (std::size_t kind = 0; kind < sent_.size(); ++kind) {
    if (const char* key = kPatterns.at(kind).counter) add(key, sent_.at(kind));
  }
  add("send_bytes_sent", messages_sent_);
  all.push_back(counter("control_bytes_sent", control_sent_.load()));
  all.push_back(counter("messages", messages_.load()));
  return all;
}

}  // namespace sw
