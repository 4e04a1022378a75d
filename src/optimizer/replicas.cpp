#include "optimizer/replicas.hpp"

#include "base/hash.hpp"

namespace sw {
namespace {

// Collective. Gives a rank whose value is not that of its place in the first replica, and the rank
// there.
std::optional<std::pair<int, int>> find_odd_rank(const ShardStore& store, std::uint64_t mine) {
  Communicator& comm = store.comm();
  std::vector<std::uint64_t> all(static_cast<std::size_t>(comm.size()));
  comm.host_all_gather(&mine, all.data(), sizeof mine, {"comparing the replicas"});
  for (int rank = 0; rank < comm.size(); ++rank) {
    const int first = store.sharding().rank_at(0, store.sharding().within->place_of(rank));
    if (all[rank] != all[first]) return std::pair(rank, first);
  }
  return std::nullopt;
}

// Collective. `what` is the end of a sentence that starts with "its".
void require_same_parts(const ShardStore& store,
                        const std::function<std::uint64_t(Id)>& fingerprint, const char* what,
                        const char* outcome, const char* advice) {
  const Model& model = store.model();
  std::vector<std::uint64_t> parts(model.parts().size());
  store.comm().agree({"comparing the replicas"}, [&] {
    for (Id part = 0; part < parts.size(); ++part) parts[part] = fingerprint(part);
  });
  if (!find_odd_rank(store, hash_bytes(parts.data(), parts.size() * sizeof parts[0], 0))) return;
  for (Id part = 0; part < parts.size(); ++part) {
    const auto odd = find_odd_rank(store, parts[part]);
    if (!odd) continue;
    fail(SW_ERROR_MISMATCH, "rank ", odd->second, " and rank ", odd->first,
         " hold the same shard of unit \"", model.units()[model.parts()[part].unit].name,
         "\", but its ", what, ", so ", outcome, ". With shard_size, all groups need ", advice);
  }
}

}  // namespace

void require_same_replicas(ShardStore& store, const char* outcome, Stream& stream) {
  if (!store.sharding().across) return;
  require_same_parts(
      store, [&](Id part) { return store.fingerprint(part, stream); }, "weights differ", outcome,
      "the same first weights, the same edits, and an optimizer that gives the same result on "
      "each, as one with unlike random seeds does not");
  std::uint8_t was_set = store.state_was_set() ? 1 : 0;
  store.comm().host_all_reduce(&was_set, 1, DType::uint8, ReduceOp::max,
                               {"comparing the replicas"});
  if (was_set == 0) return;
  require_same_parts(
      store, [&](Id part) { return store.fingerprint_state(part, stream); },
      "optimizer state differs", outcome,
      "the same state; set it on every rank, or load a checkpoint");
  store.state_was_set() = false;
}

}  // namespace sw
