// What a benchmark times: Shardwire, or a peer that runs the same calls on the same buffers.
#pragma once

#include <shardwire/shardwire.h>

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "perf/collectives/case.hpp"

namespace sw::perf {

// Failures are exceptions.
class Backend {
 public:
  virtual ~Backend() = default;

  // Sets what each launch runs: one call, or several as a fused group.
  virtual void prepare(const std::vector<Call>& calls) = 0;
  // May return before the work has ended.
  virtual void launch() = 0;
  virtual void synchronize() {}
};

using Memory = std::shared_ptr<void>;

// Throws the library's message.
void check(sw_status status);

sw_comm_info info_of(sw_comm* comm);

// Device memory from the library, or as a caller would allocate it.
Memory library_memory(sw_comm* comm, std::int64_t bytes);
Memory own_memory(sw_comm* comm, std::int64_t bytes);

// Without a stream, each launch blocks.
std::unique_ptr<Backend> make_shardwire(sw_comm* comm, bool with_stream);

struct DeviceName {
  std::array<char, 16> bus{"0000:00:00"};
  std::array<char, 256> model{"host"};
};

// These come from perf/cuda, or throw in a build without CUDA. They use the device of `comm`.
DeviceName cuda_device_name(sw_comm* comm);
Memory cuda_memory(sw_comm* comm, std::int64_t bytes);
std::unique_ptr<Backend> make_plain_nccl(sw_comm* comm);

}  // namespace sw::perf
