// A slot is one value for each element that a rank holds, such as its weight or a moment.
#pragma once

#include <optional>

#include "comm/communicator.hpp"
#include "shard/footprint.hpp"
#include "shard/map.hpp"

namespace sw {

enum class SlotKind {
  weights,   // Of every tensor, in its own type. The other kinds are for trained tensors.
  gradient,  // It starts undefined, and no checkpoint holds it.
  master,    // The weights, with the precision that a 16-bit type lacks.
  state,     // What an update rule keeps.
};

// Where a slot lies, worked out without allocating.
struct SlotPlan {
  // A slot with no places yet.
  SlotPlan(SlotKind slot_kind, std::string slot_name, const ShardMap& map);
  // For the tensors of one rule, in the tiers and on the ranks that the map says.
  static SlotPlan state(const ShardMap& map, Id rule, const StateSpec& spec);
  // Split between the tiers, but fp32 weights in the right tier serve as their own master weights.
  static SlotPlan master(const ShardMap& map, const SlotPlan& weights);
  // Split between the tiers. With `attached`, shards that are wholly on the device have no place.
  static SlotPlan gradient(const ShardMap& map, bool attached);

  // What one tier has of a part's shard.
  struct Place {
    Range range;
    // In `storage`. Where it is absent, the weights serve as master weights, and any other slot has
    // memory only while some is attached.
    std::optional<std::size_t> offset;
  };

  // For the weights, whose shards are never split.
  [[nodiscard]] Tier tier_of(Id part) const {
    return parts[part].host.range.empty() ? Tier::device : Tier::host;
  }
  [[nodiscard]] Footprint footprint() const {
    return {{storage.device.bytes(), storage.host.bytes()},
            storage.device.bytes() + storage.host.bytes()};
  }

  SlotKind kind;
  std::string name;
  DType type = DType::float32;  // But for the weights.
  Id rule = kBuiltIn;           // Whose state it is.
  std::vector<PerTier<Place>> parts;
  // In place of `parts`: the offsets of the whole tensors that this rank owns.
  std::unordered_map<Id, std::size_t> wholes;
  PerTier<Extent> storage;
};

// Memory that holds `elements` of one tensor.
struct Window {
  Range elements;
  std::byte* data = nullptr;
  Tier tier = Tier::device;
};

class Slot {
 public:
  // Allocates the plan's memory. `weights` serves the places that have none.
  Slot(Communicator& comm, const ShardMap& map, SlotPlan plan, const Slot* weights);

  [[nodiscard]] const SlotPlan& plan() const { return plan_; }
  [[nodiscard]] SlotKind kind() const { return plan_.kind; }
  [[nodiscard]] const std::string& name() const { return plan_.name; }
  [[nodiscard]] const Buffer& storage(Tier tier) const { return storage_[tier]; }
  [[nodiscard]] DType type(Id part) const;
  [[nodiscard]] bool covers(Id tensor) const;
  // The elements of a tensor that this rank has in the slot.
  [[nodiscard]] Range held(Id tensor) const;

  // Gives memory to a part's place on the device, which has none in the plan, or takes it away.
  void attach(Id part, Buffer memory) { attached_[part] = std::move(memory); }
  [[nodiscard]] std::size_t attached_bytes() const;
  // Whether the slot has memory of its own there.
  [[nodiscard]] bool stores(Id part, Tier tier) const;

  // The address of an element of the part's shard. Those after it in the same tier follow it.
  [[nodiscard]] std::byte* at(Id part, std::size_t index) const;
  [[nodiscard]] float* floats(Id part, std::size_t index) const {
    return reinterpret_cast<float*>(at(part, index));
  }

  // What `tier` has of the tensor.
  [[nodiscard]] Window window(Id tensor, Tier tier) const;
  // The slot's own memory for some of a tensor's elements. Refuses those of other ranks.
  [[nodiscard]] std::vector<Window> windows(Id tensor, Range elements) const;

 private:
  const ShardMap& map_;
  SlotPlan plan_;
  const Slot* weights_;
  PerTier<Buffer> storage_;
  std::vector<Buffer> attached_;
};

}  // namespace sw
