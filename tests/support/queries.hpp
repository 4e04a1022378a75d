// Calls of the C API that give one value, as expressions. Each throws if its call fails.
#pragma once

#include <shardwire/shardwire.h>

#include <string>

#include "support/status.hpp"

namespace sw::test {

inline int64_t counter_of(sw_comm* comm, const std::string& key) {
  int64_t value = 0;
  ok(sw_comm_counter(comm, key.c_str(), &value));
  return value;
}

inline int64_t counter_of(sw_partition* partition, const std::string& key) {
  int64_t value = 0;
  ok(sw_partition_counter(partition, key.c_str(), &value));
  return value;
}

inline int64_t counter_of(sw_reducer* reducer, const std::string& key) {
  int64_t value = 0;
  ok(sw_reducer_counter(reducer, key.c_str(), &value));
  return value;
}

inline int64_t counter_of(sw_optimizer* optimizer, const std::string& key) {
  int64_t value = 0;
  ok(sw_optimizer_counter(optimizer, key.c_str(), &value));
  return value;
}

inline sw_partition* partition_of(sw_optimizer* optimizer) {
  sw_partition* partition = nullptr;
  ok(sw_optimizer_partition(optimizer, &partition));
  return partition;
}

inline sw_reducer* reducer_of(sw_optimizer* optimizer) {
  sw_reducer* reducer = nullptr;
  ok(sw_optimizer_reducer(optimizer, &reducer));
  return reducer;
}

inline double loss_scale_of(sw_optimizer* optimizer) {
  double scale = 0;
  ok(sw_optimizer_loss_scale(optimizer, &scale));
  return scale;
}

}  // namespace sw::test
