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
          // A thread may still be waiting in NCCL for a slower rank.
          EXPECT_TRUE(eventually([&] {
            return sim::holdings().communicators == 0 && descriptor_count() == descriptors &&
                   thread_count() <= threads + kSanitizerThreads;
          })) << thread_count() - threads
              << " more threads, " << descriptor_count() - descriptors << " more descriptors";
          const sim::Holdings held = sim::holdings();
          EXPECT_TRUE(held == sim::Holdings{})
              << held.allocations << " allocations, " << held.pinned << " pinned, " << held.streams
              << " streams, " << held.events << " events, " << held.communicators << " of NCCL's";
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
