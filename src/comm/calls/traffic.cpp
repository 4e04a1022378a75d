#include "comm/calls/traffic.hpp"

#include "comm/calls/lowering.hpp"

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

}  // namespace

void TrafficCounters::count(std::span<const Collective> group, int rank, int size, bool control) {
  if (!control) bump(collectives_, group.size());
  for (const Collective& collective : group) {
    bump(control ? control_sent_ : sent_[static_cast<std::size_t>(collective.kind)],
         bytes_sent(lower(collective, rank, size)));
  }
}

void TrafficCounters::count(const Message& message) {
  bump(messages_);
  if (message.sends) bump(messages_sent_, message.bytes());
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
