// The command line of the perf binaries, which is that of nccl-tests.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "perf/collectives/bench.hpp"
#include "perf/collectives/environment.hpp"

namespace sw::perf {

// How the ranks' times become one. The values are those of -a.
enum class Average { rank_0, mean, min, max };

struct Options {
  Collective collective;
  std::vector<std::int64_t> sizes;
  std::vector<sw_dtype> types;
  std::vector<sw_op> ops;
  std::optional<int> root;  // None: each rank in turn.
  Timing timing{.warmups = 5, .iterations = 20};
  int fused = 1;
  int cycles = 1;  // 0: for ever.
  int checks = 1;
  Average average = Average::mean;
  bool library_buffers = false;
  bool with_stream = false;
  double timeout = SW_AUTO;
  std::string json_path;
  int ranks = 0;
  sw_device_kind device = SW_DEVICE_HOST;
  bool plain_nccl = false;
  Environment environment;

  // These are only reported.
  std::vector<std::string> arguments;
  std::int64_t max_bytes = 0;
  std::int64_t step = 0;
  bool step_multiplies = false;
  int parallel_init = 0;
};

// Exits after printing the help, or what is wrong.
Options parse_options(Collective collective, int argc, char** argv);

}  // namespace sw::perf
