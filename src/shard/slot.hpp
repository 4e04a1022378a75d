// A slot is one value for each element that a rank holds, such as its weight or a moment.
#pragma once

#include <map>
#include <optional>

#include "comm/communicator.hpp"
#include "shard/footprint.hpp"
#include "shard/map.hpp"
#include "staging/disk_file.hpp"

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
  // That of a rule of whole tensors on each rank that owns any. These have no `parts`.
  static std::map<int, SlotPlan> wholes_by_owner(const ShardMap& map, Id rule,
                                                 const StateSpec& spec);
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
    // The end of a range in the host tier may live in the slot's file instead.
    Range on_disk{};
    std::size_t disk_offset = 0;
  };
  // Gives a place its memory, and `on_disk` its stretch of the file.
  void store(Id part, Tier tier, std::size_t width, Range on_disk = {});

  // For the weights, whose shards are never split.
  [[nodiscard]] Tier tier_of(Id part) const {
    return parts[part].host.range.empty() ? Tier::device : Tier::host;
  }
  [[nodiscard]] Footprint footprint() const;

  SlotKind kind;
  std::string name;
  DType type = DType::float32;  // But for the weights.
  Id rule = kBuiltIn;           // Whose state it is.
  std::vector<PerTier<Place>> parts;
  // In place of `parts`: the offsets of the whole tensors that this rank owns, in memory or on
  // disk.
  std::unordered_map<Id, std::size_t> wholes;
  PerTier<Extent> storage;
  Extent disk;
};

struct DiskPlace {
  DiskFile* file = nullptr;
  std::size_t offset = 0;
};

// What holds `elements` of one tensor: memory, or a file behind the host tier.
struct Window {
  Range elements;
  std::byte* data = nullptr;
  Tier tier = Tier::device;
  DiskPlace disk{};

  // What holds those of the elements that are in `wanted`, at `width` bytes each.
  [[nodiscard]] Window within(Range wanted, std::size_t width) const;
  // As transfer(), for elements that are kept as `stored`.
  void read(Communicator& comm, DType stored, void* values, Stream& stream) const;
  void write(Communicator& comm, DType stored, const void* values, DType type,
             Stream& stream) const;
};

class Slot {
 public:
  // Allocates the plan's memory, and its file in `folder`. `weights` serves the places that have
  // none.
  Slot(Communicator& comm, const ShardMap& map, SlotPlan plan, const Slot* weights,
       const std::string& folder);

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

  // Null if the slot has nothing on disk.
  [[nodiscard]] DiskFile* file() const { return file_.get(); }
  [[nodiscard]] Range on_disk(Id part) const;
  [[nodiscard]] DiskPlace disk_place(Id part, std::size_t index) const;

  // The address of an element of the part's shard that is not on disk. Those after it in the same
  // tier's memory follow it.
  [[nodiscard]] std::byte* at(Id part, std::size_t index) const;
  [[nodiscard]] float* floats(Id part, std::size_t index) const {
    return reinterpret_cast<float*>(at(part, index));
  }

  // What `tier` has of the tensor in memory, and what the disk has.
  [[nodiscard]] Window window(Id tensor, Tier tier) const;
  [[nodiscard]] Window disk_window(Id tensor) const;
  // As window(), for a caller that takes the tiers to have all. Refuses a tensor that is on disk.
  [[nodiscard]] Window lend(Id tensor, Tier tier) const;
  // The slot's own places for some of a tensor's elements. Refuses those of other ranks.
  [[nodiscard]] std::vector<Window> windows(Id tensor, Range elements) const;

 private:
  // The slot that keeps the part's elements in the host tier.
  [[nodiscard]] const Slot& keeper(Id part) const;

  const ShardMap& map_;
  SlotPlan plan_;
  const Slot* weights_;
  PerTier<Buffer> storage_;
  std::unique_ptr<DiskFile> file_;
  std::vector<Buffer> attached_;
};

}  // namespace sw
