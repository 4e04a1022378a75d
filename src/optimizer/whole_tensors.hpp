#pragma once

#include "shard/store.hpp"
#include "staging/side_stream.hpp"

namespace sw {

// Brings master weights and gradients to the owners of whole tensors, a round at a time, and takes
// the new weights back. The shards travel from where they lie, unless they are offloaded.
class WholeTensors {
 public:
  // In elements. A rank has device memory for each of the two, once for weights and once for
  // gradients.
  struct Plan {
    explicit Plan(const ShardMap& map);
    [[nodiscard]] std::size_t bytes() const { return 2 * (wholes + staged) * sizeof(float); }

    std::size_t wholes = 0;
    std::size_t staged = 0;
  };

  explicit WholeTensors(const ShardStore& store);

  struct Trip {
    Assignment::Task task;
    bool with_gradient = false;
  };
  // Both are collective, and ranks give them the same trips of one round.
  void fetch(std::span<const Trip> trips, const Label& label, Stream& stream);
  void give_back(std::span<const Trip> trips, const Label& label, Stream& stream);

  // Where a task's owner has them.
  [[nodiscard]] float* weights(const Assignment::Task& task) const {
    return reinterpret_cast<float*>(wholes_.data()) + task.offset;
  }
  [[nodiscard]] float* gradient(const Assignment::Task& task) const {
    return weights(task) + plan_.wholes;
  }

 private:
  // This rank's elements of a tensor, in one stretch of device memory. If they are offloaded, that
  // is the memory at `staged`, which moves past them.
  float* stretch_of(const Slot& slot, Id tensor, float*& staged) const;
  [[nodiscard]] std::vector<std::size_t> starts_of(Id tensor) const;

  const ShardStore& store_;
  Communicator& comm_;
  Plan plan_;
  Buffer wholes_;
  Buffer staged_;
  SideStream uses_;
};

// Collective. As warm_up_gathers, for the messages between a tensor's owner and the other ranks.
void warm_up_whole_tensors(Communicator& comm, const Model& model, const Sharding& sharding,
                           const Label& label);

}  // namespace sw
