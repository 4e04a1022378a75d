#pragma once

#include <deque>

#include "shard/slot.hpp"

namespace sw {

// All that a rank keeps for its elements of a model: named slots over one map.
//
// The weights are the truth. A master weight only adds precision, and counts for as long as it
// rounds to its weight. So an edit changes the weights alone, and one that is undone before the
// next update costs nothing.
class ShardStore {
 public:
  ShardStore(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
             double offload_ratio = 0);
  ShardStore(const ShardStore&) = delete;
  ShardStore& operator=(const ShardStore&) = delete;

  [[nodiscard]] Communicator& comm() const { return *comm_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const ShardMap& map() const { return map_; }

  // Allocates a slot, which lasts as long as the store. Master weights come after the weights.
  const Slot& add(SlotPlan plan);
  [[nodiscard]] const std::deque<Slot>& slots() const { return slots_; }
  // Null if there is no such slot.
  [[nodiscard]] const Slot* find(std::string_view name) const;

  // These copy some of this rank's elements of a tensor. They wait for `stream`, and block.
  // `read` gives the slot's type, in host memory, and gives master weights as the next update will
  // see them.
  void read(const Slot& slot, Id tensor, Range elements, void* values, Stream& stream) const;
  void write(const Slot& slot, Id tensor, Range elements, const void* values, DType type,
             Stream& stream);

  // Counts the times that something other than an update has set master weights.
  [[nodiscard]] std::size_t overwrites() const { return overwrites_; }
  void count_overwrite() { ++overwrites_; }

  // Says that the part's weights may have changed without their master weights.
  void mark_edited(Id part) { edited_[part] = true; }
  // Returns the marked parts, for an update to bring their master weights in line, and unmarks
  // them.
  std::vector<Id> take_edited();

 private:
  void copy_out(const Slot& slot, Id tensor, Range elements, void* values, Stream& stream) const;

  std::shared_ptr<Communicator> comm_;
  std::shared_ptr<const Model> model_;
  ShardMap map_;
  std::deque<Slot> slots_;
  std::vector<bool> edited_;
  std::size_t overwrites_ = 0;
};

}  // namespace sw
