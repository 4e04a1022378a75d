#pragma once

#include "api/training.hpp"

namespace sw::api {

// Checks a config, which may be null, and settles what it leaves to the library.
OptimizerOptions to_options(const sw_optimizer_config* given, const Model& model);

double to_loss_scale(double value, const char* name);

struct SliceChoice {
  std::shared_ptr<Communicator> all;  // Null for a whole model.
  std::int64_t index = 0;
};
// It also reads a config that to_options refuses, since the other slices must hear of that.
SliceChoice to_slice_choice(const sw_optimizer_config* given);

void write_plan(const MemoryPlan& plan, sw_memory_plan* out, std::size_t size);

}  // namespace sw::api
