#pragma once

#include <optional>

#include "partition/partition.hpp"

namespace sw {

// Finds the edits that a caller makes to whole weights without telling the library, by their
// fingerprints. An edit to this rank's shard has to reach its master weights. An edit that ranks
// made differently has to be refused, since each keeps only its shard of it.
class EditWatch {
 public:
  // The pinned memory that it takes when `enabled`.
  static constexpr std::size_t kHostBytes = 3 * sizeof(std::uint64_t);

  // Unless `enabled`, it knows only of the edits that were written back.
  EditWatch(Partition& partition, bool enabled);

  [[nodiscard]] bool enabled() const { return enabled_; }

  // Writes held units back, and starts to take fingerprints of the resident ones. The next
  // three calls need `stream` to be synchronized after it.
  void inspect(Partition::Scope scope, Stream& stream);
  // Equal on ranks whose whole weights are equal.
  [[nodiscard]] std::uint64_t digest() const;
  // Collective, once digests have differed: fails, naming the tensor or unit and the outcome.
  [[noreturn]] void refuse(const char* outcome, Stream& stream);
  // Marks the resident parts in the store if this rank's shards have changed since the last update.
  void mark_edits();

  // Starts to take the fingerprint of the shards that an update has just written.
  void updated(Stream& stream);

 private:
  struct Fingerprints {
    std::uint64_t wholes;
    std::uint64_t shards;
    std::uint64_t shards_after_update;
  };
  static_assert(sizeof(Fingerprints) == kHostBytes);

  [[nodiscard]] Fingerprints& fingerprints() const {
    return *reinterpret_cast<Fingerprints*>(memory_.data());
  }

  Partition& partition_;
  ShardStore& store_;
  bool enabled_;
  Partition::Scope scope_ = Partition::Scope::trained;  // Of the last inspection.
  // The resident parts whose master weights are a copy, and this rank's shards of them.
  std::vector<Id> copied_;
  std::vector<ByteSpan> shards_;
  // The store's count at the last update. A later overwrite outdates that update's fingerprint.
  std::optional<std::size_t> overwrites_;
  Buffer memory_;
  SideStream uses_;
};

}  // namespace sw
