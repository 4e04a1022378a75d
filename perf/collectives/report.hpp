// nccl-tests' table on standard output, and the same results as JSON.
#pragma once

#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>

#include "perf/collectives/options.hpp"

namespace sw::perf {

struct Result {
  double seconds;
  std::optional<std::int64_t> wrong;
};

struct Row {
  Case shape;
  Result out_of_place;
  Result in_place;
};

class Report {
 public:
  Report(const Options& options, const sw_comm_info& info);

  // `nccl` is the same case on plain NCCL, if that was timed.
  void add(const Row& row, const std::optional<Row>& nccl);
  void finish(std::int64_t wrong);

 private:
  void write_json(const Row& row, const char* backend);

  std::unique_ptr<std::FILE, int (*)(std::FILE*)> json_{nullptr, std::fclose};
  const char* separator_ = "";
  double bus_bandwidth_sum_ = 0;
  std::int64_t measurements_ = 0;
};

}  // namespace sw::perf
