// Small models for tests, with their configs and weights.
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
  // Where each tensor starts when all lie end to end, and then their total.
  [[nodiscard]] std::vector<int64_t> offsets() const;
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

inline int64_t width_of(sw_dtype dtype) { return dtype == SW_FLOAT32 ? 4 : 2; }
// These use none of the library's conversions.
float round_to(sw_dtype dtype, float value);
Floats to_floats(const std::vector<std::uint16_t>& bits, sw_dtype dtype);

// From 0 to 1, and a function of `key` alone.
float unit_noise(std::uint64_t key);
Floats initial_weights(int tensor, int64_t count);
Floats read_floats(sw_comm* comm, const void* data, int64_t count, sw_dtype dtype = SW_FLOAT32);
Floats read_tensor(sw_partition* partition, const Net& net, int tensor);
void write_initial_weights(sw_partition* partition, const Net& net);

}  // namespace sw::test
