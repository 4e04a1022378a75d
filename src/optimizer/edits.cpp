#include "optimizer/edits.hpp"

#include "base/hash.hpp"
#include "staging/transfer.hpp"

namespace sw {

EditWatch::EditWatch(Partition& partition, bool enabled)
    : partition_(partition),
      store_(partition.store()),
      enabled_(enabled),
      memory_(store_.comm().device().allocate(enabled ? kHostBytes : 0, Tier::host)),
      uses_(store_.comm(), "fingerprints", false) {
  if (!enabled) return;
  fingerprints() = {};
  const Slot* master = store_.find(kMaster);
  if (master == nullptr) return;
  for (const Id part : partition.resident_parts(Partition::Scope::trained)) {
    const PerTier<SlotPlan::Place>& places = master->plan().parts[part];
    if (!places.device.offset && !places.host.offset) continue;
    copied_.push_back(part);
    shards_.push_back({partition.weights().at(part, 0),
                       store_.map().shard_size(part) * size_of(partition.weights().type(part))});
  }
}

void EditWatch::inspect(Partition::Scope scope, Stream& stream) {
  scope_ = scope;
  if (!enabled_) return;
  partition_.write_back(partition_.held_units(), stream);
  Device& device = store_.comm().device();
  std::vector<ByteSpan> wholes;
  if (!store_.map().group().alone()) {
    for (const Id part : partition_.resident_parts(scope)) wholes.push_back(partition_.whole(part));
  }
  uses_.await_use(stream);
  if (wholes.empty()) {
    fingerprints().wholes = 0;
  } else {
    device.fingerprint(wholes, &fingerprints().wholes, stream);
  }
  if (!shards_.empty()) device.fingerprint(shards_, &fingerprints().shards, stream);
  uses_.track_use(stream);
}

std::uint64_t EditWatch::digest() const {
  const auto copies = partition_.written_back();
  return hash_bytes(copies.data(), copies.size_bytes(), enabled_ ? fingerprints().wholes : 0);
}

void EditWatch::refuse(const char* outcome, Stream& stream) {
  Communicator& comm = store_.comm();
  const Model& model = store_.model();
  std::vector<std::uint64_t> mine;
  for (const Partition::WrittenBack& copies : partition_.written_back()) mine.push_back(copies.all);
  std::vector<std::string> names;
  for (const UnitSpec& unit : model.units()) {
    names.push_back(cat("the weights of unit \"", unit.name, "\""));
  }
  for (const Id part : enabled_ ? partition_.resident_parts(scope_) : std::vector<Id>()) {
    for (const Id tensor : model.parts()[part].tensors) {
      const TensorSpec& spec = model.tensors()[tensor];
      const ByteSpan values{partition_.data(tensor), spec.count() * size_of(spec.type)};
      mine.push_back(fingerprint_now(comm, {&values, 1}, stream));
      names.push_back(cat("tensor \"", spec.name, "\""));
    }
  }
  std::vector<std::uint64_t> all(mine.size() * static_cast<std::size_t>(comm.size()));
  comm.host_all_gather(mine.data(), all.data(), mine.size() * sizeof mine[0], {"edited weights"});
  std::size_t odd = 0;
  while (odd < all.size() && all[odd] == all[odd % mine.size()]) ++odd;
  fail(
      SW_ERROR_MISMATCH,
      odd < all.size() ? cat("rank 0 and rank ", odd / mine.size(), " edited ",
                             names[odd % mine.size()], " differently")
                       : "ranks wrote differently to the padding between tensors",
      ", so ", outcome,
      ". Make the same edits on every rank, or commit one rank's copy, as "
      "shardwire.torch.gathered(model, write=True) does",
      store_.sharding().across
          ? ". With shard_size, an optimizer that gives replicas unlike results has the same effect"
          : "");
}

void EditWatch::mark_edits() {
  if (shards_.empty()) return;
  const Fingerprints& found = fingerprints();
  if (overwrites_ == store_.overwrites() && found.shards == found.shards_after_update) return;
  for (const Id part : copied_) store_.mark_edited(part);
}

void EditWatch::updated(Stream& stream) {
  if (shards_.empty()) return;
  store_.comm().device().fingerprint(shards_, &fingerprints().shards_after_update, stream);
  uses_.track_use(stream);
  overwrites_ = store_.overwrites();
}

}  // namespace sw
