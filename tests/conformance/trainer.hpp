// A stand-in for a framework, and the unsharded reference that it is held against.
//
// Nothing in a pass waits on the host, so a missing stream wait shows. A tensor's gradient is its
// weights as forward saw them, plus its weights as backward sees them, plus noise that depends on
// rank and pass. So a stale or torn gather changes the result.
#pragma once

#include <memory>

#include "support/ranks.hpp"

namespace sw::test {

using Floats = std::vector<float>;

struct TensorDef {
  int unit;
  int64_t count;
  sw_dtype dtype = SW_FLOAT32;
  int group = 0;
};

// Tensor i is named "t<i>" and unit i "u<i>". Units run in order, inside unit 0 if that is outer.
struct Net {
  std::vector<TensorDef> tensors;
  bool outer = false;
  int64_t alignment = SW_AUTO;

  [[nodiscard]] int units() const;
  [[nodiscard]] int size() const { return static_cast<int>(tensors.size()); }
  [[nodiscard]] const TensorDef& at(int tensor) const { return tensors.at(tensor); }
};

// A unit for each count.
Net chain(const std::vector<int64_t>& counts, sw_dtype dtype = SW_FLOAT32);
// An outer unit and `blocks` equal ones, each with a matrix of `count` elements and a small bias.
Net transformer(int blocks, int64_t count, sw_dtype dtype = SW_FLOAT32);

template <class T>
using Owned = std::unique_ptr<T, sw_status (*)(T*)>;

Owned<sw_model> describe(const Net& net);
Owned<sw_stream> make_stream(sw_comm* comm);

// The defaults, but with no unit resident at stage 3.
sw_optimizer_config config_for(int stage, double offload_ratio = 0);
sw_group_settings settings_for(double lr, double weight_decay = 0);

// These use none of the library's conversions.
float round_to(sw_dtype dtype, float value);
Floats to_floats(const std::vector<std::uint16_t>& bits, sw_dtype dtype);

Floats initial_weights(int tensor, int64_t count);
Floats read_floats(sw_comm* comm, const void* data, int64_t count, sw_dtype dtype = SW_FLOAT32);
Floats read_tensor(sw_partition* partition, const Net& net, int tensor);
void write_initial_weights(sw_partition* partition, const Net& net);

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
  [[nodiscard]] sw_partition* partition() const;
  [[nodiscard]] sw_reducer* reducer() const;
  [[nodiscard]] int64_t counter(const char* key) const;

  void set_group(int group, const sw_group_settings& settings);
  // A forward and a backward pass, here and in the reference.
  void accumulate(const Habits& habits = {});
  void evaluate(const std::vector<int>& units);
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
  struct Reference {
    std::vector<double> weight, gradient, moment1, moment2;
    int steps = 0;
    bool used = false;
  };

  void forward(sw_pass pass, const std::vector<int>& units, const Habits& habits);
  void backward_unit(int unit, const Habits& habits);
  double step_reference();

  Rank rank_;
  Net net_;
  sw_optimizer_config config_;
  std::vector<int64_t> offsets_;
  std::vector<Reference> reference_;
  std::vector<sw_group_settings> groups_;
  int passes_ = 0;
  bool followed_ = true;
  DeviceArray<float> seen_;
  DeviceArray<float> noise_;
  Owned<sw_stream> stream_;
  Owned<sw_optimizer> optimizer_{nullptr, sw_optimizer_destroy};
};

}  // namespace sw::test
