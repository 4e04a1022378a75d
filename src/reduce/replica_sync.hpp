#pragma once

#include "shard/store.hpp"

namespace sw {

// Averages reduced gradient shards over the replicas, once in a step.
//
// Nobody says which pass is a step's last. Once several steps have had equally many reductions, the
// next one averages during the last of those, beside backward. Any other averages when its
// gradients are finished. A wrong guess costs only bytes: what all replicas hold alike passes
// through a second average unchanged.
//
// It counts nothing that one rank can change alone, so all ranks decide alike.
class ReplicaSync {
 public:
  explicit ReplicaSync(const ShardStore& store) : store_(store) {}

  void begin_pass();
  // Gradients have come after their unit's reduction.
  void note_late() { irregular_ = true; }
  // The gradients are being finished, with one more reduction if some were `deferred`. Returns
  // whether the passes have left shards that are not averaged.
  bool finish(bool deferred);

  // Collective. Averages shards in device memory, unless more reductions are expected.
  void average(std::span<const std::span<float>> shards, const Label& label, Stream& stream);

  [[nodiscard]] std::size_t bytes_sent() const { return bytes_sent_; }

 private:
  const ShardStore& store_;
  std::size_t passes_ = 0;  // Those that reduce, since the gradients were finished.
  bool irregular_ = false;
  std::size_t usual_passes_ = 0;
  std::size_t usual_steps_ = 0;  // How many in a row have had that many.
  bool due_ = false;
  std::size_t bytes_sent_ = 0;
};

}  // namespace sw
