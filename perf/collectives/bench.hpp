// Times and checks cases on one back end and one pair of buffers.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "perf/collectives/backend.hpp"

namespace sw::perf {

// Room for `slots` fused calls of up to `bytes` each.
struct Buffers {
  Buffers(const std::function<Memory(std::int64_t)>& allocate, std::int64_t bytes, int slots = 1);

  int slots;
  std::int64_t stride;
  Memory send;
  Memory recv;
};

// What follows each iteration. The values are those of -z.
enum class Blocking { none, wait_for_all_ranks, wait };

struct Timing {
  int warmups;
  int iterations;
  Blocking blocking = Blocking::none;
  // Writes the input again before each call, within the time. Needs blocking calls on the host.
  bool fresh = false;
};

// Each rank's `value`, in rank order. Collective.
template <class T>
std::vector<T> from_all_ranks(sw_comm* comm, const T& value) {
  const sw_comm_info info = info_of(comm);
  std::vector<T> values(info.world_size);
  constexpr std::int64_t kBytes = sizeof value;
  const Memory memory = library_memory(comm, kBytes * info.world_size);
  T* all = static_cast<T*>(memory.get());
  check(sw_copy(comm, &value, all + info.rank, kBytes, nullptr));
  check(sw_all_gather(all + info.rank, all, kBytes, SW_UINT8, comm, nullptr));
  check(sw_copy(comm, all, values.data(), kBytes * info.world_size, nullptr));
  return values;
}

// Cases run on `comm`, which is `job` or one of the groups that it was split into. Every call is
// collective over the job, and its result covers the job.
class Bench {
 public:
  Bench(sw_comm* job, sw_comm* comm, Backend& backend, const Buffers& buffers);

  // Runs the case once on new values, and counts the wrong elements of all ranks.
  std::int64_t count_wrong(const Case& c, int seed);
  // Writes the inputs, so that timing sees ordinary values in pages that are already mapped.
  void fill(const Case& c, int seed);
  // Each rank's seconds per call.
  std::vector<double> time(const Case& c, const Timing& timing);

 private:
  [[nodiscard]] std::vector<Call> calls(const Case& c) const;
  void repeat(const std::vector<std::byte>& pattern, const void* to, std::int64_t bytes) const;

  sw_comm* job_;
  sw_comm* comm_;
  int rank_;
  Backend& backend_;
  const Buffers& buffers_;
};

}  // namespace sw::perf
