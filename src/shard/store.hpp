#pragma once

#include <deque>
#include <set>

#include "shard/sharding.hpp"
#include "shard/slices.hpp"
#include "shard/slot.hpp"

namespace sw {

// The shares of the state that leave the device, and the memory. See ShardMap.
struct Offload {
  double ratio = 0;
  double disk_ratio = 0;
  std::string disk_path{};
};

// All that a rank keeps for its elements of a model: named slots over one map.
//
// The weights are the truth. A master weight only adds precision, and counts for as long as it
// rounds to its weight. So an edit changes the weights alone, and one that is undone before the
// next update costs nothing.
//
// A shard that the plan leaves out is *derived*: it is rounded from its master weights whenever it
// is needed. It is stored only from an edit until the next update, or once a caller has its
// address.
class ShardStore {
 public:
  ShardStore(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
             Sharding sharding, const Offload& offload);
  ShardStore(const std::shared_ptr<Communicator>& comm, std::shared_ptr<const Model> model)
      : ShardStore(comm, std::move(model), Sharding(*comm), {}) {}
  ShardStore(const ShardStore&) = delete;
  ShardStore& operator=(const ShardStore&) = delete;

  [[nodiscard]] Communicator& comm() const { return *comm_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const ShardMap& map() const { return map_; }
  [[nodiscard]] const Sharding& sharding() const { return sharding_; }
  [[nodiscard]] const Slices& slices() const { return slices_; }
  Slices& slices() { return slices_; }
  // The same on every rank, and no other store's on this communicator. Stores are made together.
  [[nodiscard]] std::uint32_t number() const { return number_; }

  // Allocates a slot, which lasts as long as the store. Master weights come after the weights.
  Slot& add(SlotPlan plan);
  [[nodiscard]] const std::deque<Slot>& slots() const { return slots_; }
  // Null if there is no such slot. `rule` tells the rules' state apart.
  [[nodiscard]] const Slot* find(std::string_view name, Id rule = kBuiltIn) const;

  // These copy some of this rank's elements of a tensor. They wait for `stream`, and block.
  // `read` gives the slot's type, in host memory, and gives master weights as the next update will
  // see them.
  void read(const Slot& slot, Id tensor, Range elements, void* values, Stream& stream) const;
  void write(const Slot& slot, Id tensor, Range elements, const void* values, DType type,
             Stream& stream);

  // Whether reading some of them takes the disk.
  [[nodiscard]] bool on_disk(const Slot& slot, Id tensor) const;
  // As transfer(), between a run that lies in one place of a slot and any memory.
  void get(const Slot& slot, Run run, void* values, Stream& stream) const;
  void put(const Slot& slot, Run run, const void* values, Stream& stream) const;
  // Whether any rank may have something on disk.
  [[nodiscard]] bool uses_disk() const { return map_.disk_ratio() > 0; }
  // See DiskFile::flush.
  void flush_disk() const;
  [[nodiscard]] Counters disk_counters() const;

  // Of the part's shard of the weights. Waits for `stream`, and blocks.
  [[nodiscard]] std::uint64_t fingerprint(Id part, Stream& stream) const;

  // The same for the rules' state.
  [[nodiscard]] std::uint64_t fingerprint_state(Id part, Stream& stream) const;
  // Whether a caller has written some of that state since the replicas last compared theirs.
  bool& state_was_set() { return state_was_set_; }

  [[nodiscard]] bool derived(Id part) const;
  // Writes a derived shard to device memory.
  void derive(Id part, void* shard, Stream& stream) const;
  // Stores the part's shard from now on. Blocks.
  void keep_stored(Id part, Stream& stream);
  // Sets the part's shard from device memory, as an edit. Blocks.
  void edit(Id part, const void* shard, Stream& stream);

  // Counts the times that something other than an update has set master weights.
  [[nodiscard]] std::size_t overwrites() const { return overwrites_; }
  void count_overwrite() { ++overwrites_; }

  // Says that the part's weights may have changed without their master weights.
  void mark_edited(Id part) { edited_[part] = true; }
  // Returns the marked parts, for an update to bring their master weights in line, and unmarks
  // them.
  std::vector<Id> take_edited();
  // Frees the shards that edits have stored, once the work on `stream` has brought their master
  // weights in line. It blocks only if there are any.
  void derive_again(Stream& stream);

 private:
  [[nodiscard]] static Window window_of(const Slot& slot, Run run);
  [[nodiscard]] Buffer derived_copy(Id part, Stream& stream) const;
  void copy_out(const Slot& slot, Id tensor, Range elements, void* values, Stream& stream) const;

  std::shared_ptr<Communicator> comm_;
  std::shared_ptr<const Model> model_;
  std::uint32_t number_;
  Sharding sharding_;
  ShardMap map_;
  std::string disk_path_;
  Slices slices_{*comm_};
  std::deque<Slot> slots_;
  Slot* weights_ = nullptr;
  std::vector<bool> edited_;
  std::set<Id> stored_for_edits_;
  std::size_t overwrites_ = 0;
  bool state_was_set_ = false;
};

}  // namespace sw
