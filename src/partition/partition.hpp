#pragma once

#include "partition/partition_plan.hpp"

namespace sw {

// Memory that holds `elements` of one tensor.
struct ShardView {
  Range elements;
  std::byte* data = nullptr;
  Tier tier = Tier::device;
};

// Keeps a copy of the shards, such as master weights, in step with changes from outside.
class ShardFollower {
 public:
  virtual ~ShardFollower() = default;
  // These elements of the tensor, all in this rank's shard, were set from `values`.
  virtual void written(Id tensor, Range elements, const void* values, DType type,
                       Stream& stream) = 0;
  // Any element of the part's shard may have changed.
  virtual void edited(Id part, Stream& stream) = 0;
};

// A model's parameters: this rank's shards, and whole copies of the units that are in use.
// include/shardwire/partition.h gives the contract of the calls that it shares.
class Partition {
 public:
  // Local. The caller checks that ranks agree on the model and the options.
  Partition(std::shared_ptr<Communicator> comm, std::shared_ptr<const Model> model,
            const PartitionOptions& options);
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;
  ~Partition();

  [[nodiscard]] Communicator& comm() const { return *comm_; }
  [[nodiscard]] const Model& model() const { return *model_; }
  [[nodiscard]] const PartitionPlan& plan() const { return plan_; }
  void set_follower(ShardFollower* follower) { follower_ = follower; }

  [[nodiscard]] ShardView shard(Id tensor) const;
  [[nodiscard]] std::byte* part_shard(Id part) const { return parts_[part].shard; }
  [[nodiscard]] std::size_t part_bytes(Id part) const;
  [[nodiscard]] std::byte* data(Id tensor) const;

  void write(Id tensor, Range elements, const void* values, DType type, Stream& stream);
  void read(Id tensor, void* values, Stream& stream);
  // Copies elements that this rank owns, in the tensor's type, to `values`. Local; blocks.
  void read_shard(Id tensor, Range elements, void* values, Stream& stream);

  enum class Scope { all, trained };
  void publish(Stream& stream, Scope scope = Scope::all);
  // Tells the follower that the caller may have edited any shard in place.
  void adopt_edits(Stream& stream);
  // Frees the spill that nothing has taken since the last trim or publish.
  void trim() { pool_.trim(); }

  // The caller's own gathers.
  void gather(std::span<const Id> units, Stream& stream);
  void commit(std::span<const Id> units, int root, Stream& stream);
  void release(std::span<const Id> units, Stream& stream);
  [[nodiscard]] bool all_held() const { return units_unheld_ == 0; }

  // The steps of a gather. A unit is present from its first fetch to its last drop. `purpose`
  // follows the units' names in the call's label.
  void fetch(std::span<const Id> units, Stream& stream, std::string_view purpose = "");
  void await(Id unit, Stream& stream);
  void drop(Id unit, Stream& stream);
  [[nodiscard]] bool present(Id unit) const { return resident(unit) || units_[unit].fetches > 0; }
  [[nodiscard]] bool resident(Id unit) const { return plan_.units[unit].resident; }
  [[nodiscard]] bool arrived(Id unit) const;

  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] Counters counters() const;

 private:
  struct Part {
    std::byte* shard = nullptr;
    std::byte* whole = nullptr;
  };
  struct Unit {
    std::size_t fetches = 0;
    std::size_t holds = 0;  // The fetches that are the caller's gathers.
    bool awaited = false;
    EventPtr arrival;
  };

  [[nodiscard]] Layout layout(Id part) const { return model_->layout(part, comm_->size()); }
  [[nodiscard]] std::byte* own_stretch(Id part) const;
  [[nodiscard]] bool readable(Id unit) const { return resident(unit) || units_[unit].awaited; }
  void acquire(Id part, Stream& stream);
  void let_go(Id part, const EventPtr& done);
  // Fills the parts' whole copies, and returns the bytes that this rank sends.
  std::size_t all_gather(std::span<const Id> parts, const Label& label, Stream& copies,
                         Stream& gathers);

  std::shared_ptr<Communicator> comm_;
  std::shared_ptr<const Model> model_;
  sw_gather_memory memory_;
  PartitionPlan plan_;
  PerTier<Buffer> storage_;
  Pool pool_;
  std::vector<Part> parts_;
  std::vector<Unit> units_;
  std::size_t units_unheld_ = 0;
  ShardFollower* follower_ = nullptr;
  Gauge gathered_;
  std::size_t gathers_ = 0;
  std::size_t gather_bytes_sent_ = 0;
  std::size_t publish_bytes_sent_ = 0;
  SideStream copy_stream_;
  SideStream gather_stream_;
};

}  // namespace sw
