#pragma once

#include "partition/read_ahead.hpp"
#include "shard/store.hpp"

namespace sw {

// Whole copies of the units that are in use, gathered from the weights' shards.
// include/shardwire/partition.h gives the contract of the calls that it shares.
class Partition {
 public:
  // Adds the weights to the store. Local: the caller checks that ranks agree on the model and the
  // options.
  Partition(ShardStore& store, const PartitionOptions& options);
  Partition(const Partition&) = delete;
  Partition& operator=(const Partition&) = delete;
  ~Partition();

  [[nodiscard]] Communicator& comm() const { return comm_; }
  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] const PartitionPlan& plan() const { return plan_; }
  [[nodiscard]] ShardStore& store() const { return store_; }
  [[nodiscard]] const Slot& weights() const { return weights_; }

  [[nodiscard]] Window shard(Id tensor);
  [[nodiscard]] std::size_t part_bytes(Id part) const;
  [[nodiscard]] std::byte* data(Id tensor) const;
  [[nodiscard]] ByteSpan whole(Id part) const { return {wholes_[part], part_bytes(part)}; }

  void write(Id tensor, Range elements, const void* values, DType type, Stream& stream);
  void read(Id tensor, void* values, Stream& stream);

  enum class Scope { all, trained };
  [[nodiscard]] std::vector<Id> resident_parts(Scope scope) const;
  // With a rule, only the parts that it trains, and it doesn't trim: a step may have several.
  void publish(Stream& stream, std::optional<Id> rule = {});
  // Frees the spill that nothing has taken since the last trim.
  void trim() { pool_.trim(); }

  // A unit is held from the caller's own gather until its release.
  void gather(std::span<const Id> units, Stream& stream);
  void release(std::span<const Id> units, Stream& stream);
  [[nodiscard]] bool all_held() const { return units_held_ == units_transient_; }
  [[nodiscard]] bool any_held() const { return units_held_ > 0; }
  // Those that are not resident.
  [[nodiscard]] std::vector<Id> held_units() const;

  // The two ways in which edits to whole copies reach the shards.
  void commit(std::span<const Id> units, int root, Stream& stream);
  void write_back(std::span<const Id> units, Stream& stream);

  // Fingerprints of the whole copies that were written back since a unit's last commit.
  struct WrittenBack {
    std::uint64_t last = 0;
    std::uint64_t all = 0;  // It leaves out a copy that equals the one before.
  };
  [[nodiscard]] std::span<const WrittenBack> written_back() const { return written_back_; }
  void forget_written_back() { std::ranges::fill(written_back_, WrittenBack{}); }

  // The steps of a gather. Ranks fetch and drop alike. `to_hold` is for the caller's own gather.
  void fetch(std::span<const Id> units, Stream& stream, bool to_hold = false);
  // Says which units will be entered next, so that their shards can be read from disk. Local.
  void expect(std::span<const Id> units);
  void await(Id unit, Stream& stream);
  void drop(Id unit, Stream& stream);
  // A pin is this rank's alone. It awaits a unit that is present, and keeps it past its last drop.
  void pin(Id unit, Stream& stream);
  void unpin(Id unit, Stream& stream);
  void unpin_all(Stream& stream);
  [[nodiscard]] bool present(Id unit) const {
    return resident(unit) || units_[unit].fetches + units_[unit].pins > 0;
  }
  [[nodiscard]] bool resident(Id unit) const { return plan_.units[unit].resident; }
  [[nodiscard]] bool arrived(Id unit) const;

  // registered.cpp has these three. The first two are collective, and the first ends creation.
  void make_windows(const Label& label);
  const Buffer& callers_pool();
  void move_gathered(Id part, void* data);

  [[nodiscard]] Footprint footprint() const;
  [[nodiscard]] Counters counters() const;

 private:
  struct Unit {
    std::size_t fetches = 0;
    std::size_t holds = 0;  // The fetches that are the caller's gathers.
    std::size_t pins = 0;
    bool awaited = false;
    EventPtr arrival;
  };

  [[nodiscard]] const ShardMap& map() const { return store_.map(); }
  // Where this rank's shard lies in the part's whole copy.
  [[nodiscard]] std::byte* own_stretch(Id part) const;
  [[nodiscard]] bool readable(Id unit) const { return resident(unit) || units_[unit].awaited; }
  // The units' parts that are not empty, each once. Refuses a unit that is not readable.
  [[nodiscard]] std::vector<Id> readable_parts(std::span<const Id> units) const;
  void acquire(Id part, Stream& stream);
  void free_if_unused(Id unit, Stream& stream);
  void let_go(Id part, const EventPtr& done);
  // Fills the parts' whole copies, and returns the bytes that this rank sends.
  std::size_t all_gather(std::span<const Id> parts, const Label& label, Stream& copies,
                         Stream& gathers);

  ShardStore& store_;
  Communicator& comm_;
  const Model& model_;
  sw_gather_memory memory_;
  PartitionPlan plan_;
  const Slot& weights_;
  std::optional<ReadAhead> read_ahead_;
  Pool pool_;
  Buffer callers_pool_;
  std::vector<std::byte*> wholes_;  // For each part; null while its unit is not present.
  std::vector<Buffer> acquired_;    // Those that the caller supplies.
  std::vector<Unit> units_;
  std::vector<WrittenBack> written_back_;
  std::size_t units_transient_ = 0;  // Those that are not resident.
  std::size_t units_held_ = 0;       // Of those.
  Gauge gathered_;
  std::size_t gathers_ = 0;
  std::size_t gather_bytes_sent_ = 0;
  std::size_t publish_bytes_sent_ = 0;
  SideStream copy_stream_;
  SideStream gather_stream_;
};

}  // namespace sw
