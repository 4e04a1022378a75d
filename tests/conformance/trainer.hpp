// A stand-in for a framework, which is held against the unsharded reference.
//
// Nothing in a pass waits on the host, so a missing stream wait shows. A tensor's gradient is its
// weights as forward saw them, plus its weights as backward sees them, plus noise that depends on
// rank and pass. So a stale or torn gather changes the result.
#pragma once

#include "conformance/reference.hpp"

namespace sw::test {

// How one rank makes a forward and a backward pass.
struct Habits {
  std::function<bool(int rank, int tensor)> gives{};  // Every trained tensor, if empty.
  std::function<bool(int rank, int tensor)> late{};   // Gives the noise after leaving the unit.
  sw_sync sync = SW_SYNC_DEFAULT;
  std::function<void()> between_calls{};
};

class Trainer {
 public:
  Trainer(const Rank& rank, Net net, const sw_optimizer_config& config);

  [[nodiscard]] sw_optimizer* get() const { return optimizer_.get(); }
  [[nodiscard]] sw_stream* stream() const { return stream_.get(); }
  [[nodiscard]] sw_partition* partition() const { return partition_of(get()); }
  [[nodiscard]] sw_reducer* reducer() const { return reducer_of(get()); }
  [[nodiscard]] int64_t counter(const char* key) const { return counter_of(get(), key); }

  void set_group(int group, const sw_group_settings& settings);
  // A forward and a backward pass, here and in the reference.
  void accumulate(const Habits& habits = {});
  // A pass of this kind that no backward pass follows.
  void evaluate(const std::vector<int>& units, sw_pass pass = SW_PASS_EVALUATE);
  // A backward pass with just these gradients, which the reference doesn't follow.
  void give(const std::vector<std::pair<int, Floats>>& gradients, sw_sync sync = SW_SYNC_DEFAULT);
  sw_step_result step();
  void train(int steps, int passes = 1, const Habits& habits = {});

  [[nodiscard]] Floats weights(int tensor) const;
  [[nodiscard]] Floats state(int tensor, sw_state kind) const;  // Of this rank's shard.
  [[nodiscard]] int64_t steps_of(int tensor) const;
  // Every weight and this rank's master weights, for comparisons bit for bit.
  [[nodiscard]] std::string bits() const;
  void expect_reference() const;

 private:
  void forward(sw_pass pass, const std::vector<int>& units, const Habits& habits);
  void backward_unit(int unit, const Habits& habits);

  Rank rank_;
  Net net_;
  sw_optimizer_config config_;
  std::vector<int64_t> offsets_;
  Reference reference_;
  int passes_ = 0;
  bool followed_ = true;
  DeviceArray<float> seen_;
  DeviceArray<float> noise_;
  Owned<sw_stream> stream_;
  Owned<sw_optimizer> optimizer_{nullptr, sw_optimizer_destroy};
};

}  // namespace sw::test
