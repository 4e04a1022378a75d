#pragma once

#include "reduce/reducer_plan.hpp"

namespace sw {

// Takes the reduced shards of offloaded parts to the host, on a stream of its own. The device adds
// them to earlier sums and takes their norm on the way, so no CPU thread has to follow the stream.
class Landing {
 public:
  Landing(Communicator& comm, const ShardMap& map, const Slot& shards, const LandingPlan& plan,
          bool overlap);

  [[nodiscard]] bool serves(Id part) const { return !map_.split(part).host.empty(); }

  // Device memory for the shards of those `parts` that it serves, end to end. Later work on
  // `reductions` may fill it.
  float* take(std::span<const Id> parts, Stream& reductions);
  // What becomes of the values that the shards have. With `only`, nothing has filled the memory.
  enum class Earlier { drop, add, only };
  // Works on a shard's new values in device memory.
  using Amend = std::function<void(std::span<float>, Stream&)>;
  // Once the work on `reductions` has filled that memory, makes it the shards.
  void deliver(std::span<const Id> parts, float* landed, Earlier earlier, const Amend& amend,
               Stream& reductions);
  // Later work on `stream` sees all that was delivered.
  void await(Stream& stream);

  // The caller has the address of the part's shard, and may edit it at any time.
  void expose(Id part) { exposed_[part] = true; }
  // Adds the squares of each part that it serves to `sum`, in their order. `stream` has awaited
  // them, and is synchronized.
  double add_squares(double sum, Stream& stream);

  [[nodiscard]] std::size_t spill_bytes() const { return pool_.spill_bytes(); }

 private:
  void fetch_earlier(Id part, float* landed, bool add, Stream& copies);
  [[nodiscard]] double* norm_of(Id part) const {
    return reinterpret_cast<double*>(norms_.data()) + part;
  }

  Communicator& comm_;
  const ShardMap& map_;
  const Slot& shards_;
  Pool pool_;
  Pool::End end_ = Pool::End::low;
  Buffer chunk_;
  Buffer norms_;
  std::vector<bool> exposed_;
  SideStream copies_;
};

}  // namespace sw
