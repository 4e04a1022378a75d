// What a benchmark times: Shardwire, or a peer that runs the same calls on the same buffers.
#pragma once

#include <shardwire/shardwire.h>

#include <cstdint>
#include <memory>
#include <vector>

namespace sw::perf {

enum class Collective { all_gather, reduce_scatter, all_reduce, broadcast };

// The arguments of one collective, as NCCL and the C API take them.
struct Call {
  Collective collective;
  const void* send;
  void* recv;
  std::int64_t count;
  sw_dtype dtype;
  sw_op op;
  int root;
};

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

// These two come from perf/cuda, or throw in a build without CUDA. Both use the device of `comm`.
Memory cuda_memory(sw_comm* comm, std::int64_t bytes);
std::unique_ptr<Backend> make_plain_nccl(sw_comm* comm);

}  // namespace sw::perf
