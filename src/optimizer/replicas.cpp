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

}  // namespace

void require_same_replicas(const ShardStore& store, const char* outcome, Stream& stream) {
  if (!store.sharding().across) return;
  const Model& model = store.model();
  std::vector<std::uint64_t> parts(model.parts().size());
  store.comm().agree({"comparing the replicas"}, [&] {
    for (Id part = 0; part < parts.size(); ++part) parts[part] = store.fingerprint(part, stream);
  });
  if (!find_odd_rank(store, hash_bytes(parts.data(), parts.size() * sizeof parts[0], 0))) return;
  for (Id part = 0; part < parts.size(); ++part) {
    const auto odd = find_odd_rank(store, parts[part]);
    if (!odd) continue;
    fail(SW_ERROR_MISMATCH, "rank ", odd->second, " and rank ", odd->first,
         " hold the same shard of unit \"", model.units()[model.parts()[part].unit].name,
         "\", but its weights differ, so ", outcome,
         ". With shard_size, all groups need the same first weights, the same edits, and an "
         "optimizer that gives the same result on each, as one with unlike random seeds does not");
  }
}

}  // namespace sw
