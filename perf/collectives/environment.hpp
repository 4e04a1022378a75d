// The variables that nccl-tests reads.
#pragma once

#include <shardwire/types.h>

#include <optional>

namespace sw::perf {

// Puts ranks into groups, which run side by side. By default all are in group 0.
struct Split {
  [[nodiscard]] int group_of(int rank) const;

  char operation = '&';  // One of & | % /
  int operand = 0;
};

struct Environment {
  Split split;                          // NCCL_TESTS_SPLIT_MASK, or else NCCL_TESTS_SPLIT
  std::optional<double> min_bandwidth;  // NCCL_TESTS_MIN_BW
  int device_index = SW_AUTO;           // NCCL_TESTS_DEVICE
};

// Throws std::invalid_argument, naming the variable.
Environment read_environment();

}  // namespace sw::perf
