#pragma once

#include "simulator/simulator.hpp"
#include "support/ranks.hpp"

namespace sw::test {

inline constexpr int kSanitizerThreads = 1;  // TSan starts one with the first of ours.

// Runs `body` as each rank of a job that it joins itself, and checks what is held afterwards.
inline std::vector<Process> start_ranks(int size, const std::function<void(int)>& body) {
  std::vector<Process> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back(
        [&] {
          const int threads = thread_count();
          const int descriptors = descriptor_count();
          body(rank);
          const sim::Holdings held = sim::holdings();
          EXPECT_TRUE(held == sim::Holdings{})
              << held.allocations << " allocations, " << held.pinned << " pinned, " << held.streams
              << " streams, " << held.events << " events, " << held.communicators << " of NCCL's";
          EXPECT_TRUE(eventually([&] { return thread_count() <= threads + kSanitizerThreads; }));
          EXPECT_EQ(descriptor_count(), descriptors);
        },
        "rank " + std::to_string(rank));
  }
  return ranks;
}

inline void run_without_leaks(int size, const std::function<void(const Rank&)>& body,
                              const Configure& configure = {}) {
  const Job job(size);
  for (Process& rank : start_ranks(size, [&](int r) { job.run(r, body, configure); })) {
    rank.finish();
  }
}

}  // namespace sw::test
