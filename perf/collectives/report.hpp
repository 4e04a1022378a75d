// nccl-tests' header, table and footer on standard output, and its JSON file.
#pragma once

#include <array>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <vector>

#include "perf/collectives/options.hpp"

namespace sw::perf {

// Where a rank runs. It travels between ranks as bytes.
struct Place {
  int group;
  int pid;
  int device_index;
  std::array<char, 256> host;
  DeviceName device;
};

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
  // `places` has every rank of the job.
  Report(const Options& options, const sw_comm_info& info, const std::vector<Place>& places);

  // `nccl` is the same case on plain NCCL, if that was timed.
  void add(const Row& row, const std::optional<Row>& nccl);
  // Tells whether the bandwidth was enough.
  bool finish(std::int64_t wrong);

 private:
  void write_json(const Row& row, const char* backend);

  const Options& options_;
  std::unique_ptr<std::FILE, int (*)(std::FILE*)> json_{nullptr, std::fclose};
  const char* separator_ = "";
  double bus_bandwidth_sum_ = 0;
  std::int64_t measurements_ = 0;
};

}  // namespace sw::perf
