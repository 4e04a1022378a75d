// Jobs that run out of descriptors, or lose a rank, while their connections are being made.
#include <sys/resource.h>
#include <sys/time.h>

#include <csignal>
#include <random>

#include "base/config.hpp"
#include "base/error.hpp"
#include "net/fixtures.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

sw_status large_sum(sw_comm* comm) {
  std::vector<float> values(60'000, 1);
  return sw_all_reduce(values.data(), values.data(), std::ssize(values), SW_FLOAT32, SW_AVG, comm,
                       nullptr);
}

class Connecting : public OverTransport {};
using LargeConnecting = Connecting;

#ifdef SHARDWIRE_WITH_UCX
const auto kHostTransports = testing::Values("shm", "tcp", "ucx");
#else
const auto kHostTransports = testing::Values("shm", "tcp");
#endif
const auto kAsNamed = [](const auto& transport) { return transport.param; };
INSTANTIATE_TEST_SUITE_P(, Connecting, kHostTransports, kAsNamed);
INSTANTIATE_TEST_SUITE_P(, LargeConnecting, kHostTransports, kAsNamed);

// Gives `short_rank` room for that many more descriptors, and returns whether they were enough.
bool runs_with(int size, int short_rank, int room) {
  const Job job(size);
  std::vector<Process> ranks;
  for (int rank = 0; rank < size; ++rank) {
    ranks.emplace_back([&] {
      rlimit limit{};
      getrlimit(RLIMIT_NOFILE, &limit);
      const rlimit few{static_cast<rlim_t>(descriptor_count() + room), limit.rlim_max};
      if (rank == short_rank) setrlimit(RLIMIT_NOFILE, &few);
      sw_comm_config config = job.config(rank);
      config.timeout = 20;
      sw_comm* comm = nullptr;
      const bool fine = sw_comm_create(&config, &comm) == SW_OK && large_sum(comm) == SW_OK &&
                        sw_barrier(comm, nullptr) == SW_OK;
      if (!fine) Process::reply(sw_last_error());
      setrlimit(RLIMIT_NOFILE, &limit);
      sw_comm_destroy(comm);
    });
  }
  bool enough = true;
  for (Process& rank : ranks) {
    const std::string error = rank.finish();
    if (error.empty()) continue;
    enough = false;
    EXPECT_CONTAINS(cat("rank ", short_rank, " with ", room, ": ", error), "raise `ulimit -n`");
  }
  return enough;
}

void run_short_of_descriptors(int size, int stride) {
#ifdef __SANITIZE_ADDRESS__
  GTEST_SKIP() << "the sanitizer's check of a virtual call needs descriptors of its own";
#endif
  for (const int short_rank : {0, size - 1}) {
    int room = 3;
    while (!runs_with(size, short_rank, room) && !testing::Test::HasFailure()) room += stride;
    EXPECT_LT(room, 16 + 4 * size);
  }
}

TEST_P(Connecting, EveryRankLearnsThatOneHasTooFewDescriptors) { run_short_of_descriptors(5, 4); }

TEST_P(LargeConnecting, EveryRankLearnsThatOneHasTooFewDescriptorsWhateverTheirNumber) {
  run_short_of_descriptors(16, 1);
}

// Survivors wait a second before they report, so several jobs run at once.
TEST_P(LargeConnecting, NoSurvivorCrashesWhenARankDiesInTheFirstLargeCall) {
  std::minstd_rand random(1);
  for (int round = 0; round < 25 && !HasFailure(); ++round) {
    std::vector<std::vector<Process>> jobs;
    std::vector<int> victims;
    while (jobs.size() < 6) {
      const int victim = victims.emplace_back(static_cast<int>(random() % 4));
      const itimerval delay{{}, {0, static_cast<suseconds_t>(50 + random() % 3000)}};
      jobs.push_back(Job(4).start([&](const Rank& self) {
        sw_status status = sw_barrier(self.comm, nullptr);
        if (self.rank == victim) setitimer(ITIMER_REAL, &delay, nullptr);
        while (status == SW_OK) status = large_sum(self.comm);
        EXPECT_FAILS(status, SW_ERROR_PEER, cat("rank ", victim, " (pid"));
      }));
      jobs.back()[victim].wait();
    }
    for (std::size_t job = 0; job < jobs.size(); ++job) {
      for (int rank = 0; rank < 4; ++rank) {
        if (rank != victims[job]) jobs[job][rank].finish();
      }
    }
  }
}

}  // namespace
}  // namespace sw::test
