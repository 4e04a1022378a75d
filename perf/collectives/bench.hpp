// Times and checks cases on one back end and one pair of buffers.
#pragma once

#include <cstdint>
#include <functional>
#include <vector>

#include "perf/collectives/backend.hpp"
#include "perf/collectives/case.hpp"

namespace sw::perf {

// Room for `slots` fused calls of up to `bytes` each.
struct Buffers {
  Buffers(const std::function<Memory(std::int64_t)>& allocate, std::int64_t bytes, int slots = 1);

  int slots;
  std::int64_t stride;
  Memory send;
  Memory recv;
};

struct Timing {
  int warmups;
  int iterations;
  bool blocking = false;  // All ranks end each iteration before any starts the next.
};

// Every call is collective.
class Bench {
 public:
  Bench(sw_comm* comm, Backend& backend, const Buffers& buffers);

  // Runs the case once on fresh values, and counts the wrong elements of all ranks.
  std::int64_t count_wrong(const Case& c, int seed);
  // Writes the inputs, so that timing sees ordinary values in pages that are already mapped.
  void fill(const Case& c, int seed);
  // Each rank's seconds per call.
  std::vector<double> time(const Case& c, const Timing& timing);

 private:
  [[nodiscard]] std::vector<Call> calls(const Case& c) const;
  template <class T>
  std::vector<T> from_all_ranks(T value);

  sw_comm* comm_;
  sw_comm_info info_;
  Backend& backend_;
  const Buffers& buffers_;
};

}  // namespace sw::perf
