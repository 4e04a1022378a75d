#pragma once

#include "api/training.hpp"

namespace sw::api {

// Checks a config, which may be null, and settles what it leaves to the library.
OptimizerOptions to_options(const sw_optimizer_config* given, const Model& model);

double to_loss_scale(double value, const char* name);
void write_plan(const MemoryPlan& plan, sw_memory_plan* out, std::size_t size);

}  // namespace sw::api
