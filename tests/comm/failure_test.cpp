// Ranks that die, stall, leave, abort and fork.
#include <sys/wait.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <thread>

#include "support/ranks.hpp"

namespace sw::test {
namespace {

constexpr double kDeathIsNamedWithin = 2;

struct Progress {
  std::atomic<int> ready;
  std::atomic<double> killed_at;
};

std::string name_of(int rank) { return "rank " + std::to_string(rank) + " (pid "; }

void expect_death_is_named(int victim, bool on_stream) {
  const Shared<Progress> progress;
  std::vector<Process> ranks = Job(3).start([&](const Rank& self) {
    std::vector<float> own(100000);
    const DeviceArray<float> shared(self.comm, own);
    float* values = self.rank == 1 ? shared.data() : own.data();
    sw_stream* stream = nullptr;
    if (on_stream) ok(sw_stream_create(self.comm, &stream));
    ++progress->ready;
    sw_status status = SW_OK;
    while (status == SW_OK) {
      status = sw_all_reduce(values, values, 100000, SW_FLOAT32, SW_SUM, self.comm, stream);
      if (status == SW_OK && on_stream) status = sw_stream_synchronize(stream);
    }
    EXPECT_LT(now() - progress->killed_at, kDeathIsNamedWithin);
    EXPECT_FAILS(status, SW_ERROR_PEER, name_of(victim));
    EXPECT_FAILS(status, SW_ERROR_PEER, ") exited during call ");
    EXPECT_FAILS(sw_comm_check(self.comm), SW_ERROR_PEER, "all_reduce(100000 x float32, sum)");
    EXPECT_OK(sw_stream_destroy(stream));
  });
  ASSERT_TRUE(eventually([&] { return progress->ready == 3; }));
  progress->killed_at = now();
  ranks[victim].signal(SIGKILL);
  for (int rank = 0; rank < 3; ++rank) {
    if (rank != victim) ranks[rank].finish();
  }
}

TEST(KilledRank, IsNamedOnEverySurvivor) { expect_death_is_named(2, false); }
TEST(KilledRank, IsNamedWhenItIsRankZeroAndCallsAreQueued) { expect_death_is_named(0, true); }

TEST(KilledRank, IsFoundByACheckThoughItsForkedChildLivesOn) {
  const Shared<std::atomic<bool>> over;
  std::vector<Process> ranks = Job(2).start([&](const Rank& self) {
    if (self.rank == 1) {
      if (fork() == 0) _exit(eventually([&] { return over->load(); }) ? 0 : 1);
      raise(SIGKILL);
    }
    EXPECT_TRUE(eventually([&] { return sw_comm_check(self.comm) != SW_OK; }));
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_PEER, name_of(1));
  });
  ranks[0].finish();
  *over = true;
}

TEST(SuspendedRank, IsNamedAtTheTimeoutAndLearnsOfItWhenResumed) {
  std::vector<Process> ranks = Job(3).start(
      [](const Rank& self) {
        if (self.rank == 1) raise(SIGSTOP);
        const sw_status status = sw_barrier(self.comm, nullptr);
        EXPECT_FAILS(status, SW_ERROR_TIMEOUT, name_of(1));
        EXPECT_FAILS(status, SW_ERROR_TIMEOUT, "has not arrived at call 1, barrier after 2 s");
      },
      [](sw_comm_config& config) { config.timeout = 2; });
  ranks[0].finish();
  ranks[2].finish();
  ranks[1].signal(SIGCONT);
  ranks[1].finish();
}

TEST(RankThatLeft, FailsOnlyCallsThatItNeverMade) {
  run_ranks(3, [](const Rank& self) {
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    if (self.rank == 2) return;
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_PEER, "left the job during call 2");
  });
}

TEST(RankThatExitsWithoutDestroying, DoesNotFailItsLastCall) {
  std::vector<Process> ranks = Job(3).start([](const Rank& self) {
    std::vector<int32_t> values(1000000, self.rank);
    ASSERT_OK(sw_broadcast(values.data(), values.data(), 1000000, SW_INT32, 1, self.comm, nullptr));
    if (self.rank == 1) _exit(0);
    EXPECT_TRUE(values == std::vector<int32_t>(1000000, 1));
  });
  ranks[0].finish();
  ranks[2].finish();
}

TEST(Abort, FromAnotherThreadEndsBlockedCallsOnEveryRank) {
  run_ranks(3, [](const Rank& self) {
    if (self.rank == 2) {
      EXPECT_TRUE(eventually([&] { return sw_comm_check(self.comm) != SW_OK; }));
    }
    const std::jthread aborter([&] {
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      if (self.rank == 0) sw_comm_abort(self.comm, "bad batch");
    });
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_ABORTED,
                 self.rank == 0 ? "aborted: bad batch" : name_of(0));
    EXPECT_FAILS(sw_comm_check(self.comm), SW_ERROR_ABORTED, "bad batch");
  });
}

std::jthread cancel_soon(int32_t& word) {
  return std::jthread([&word] {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::atomic_ref<int32_t>(word).store(1);
  });
}

TEST(CancelWord, EndsAWaitAndReachesThePeers) {
  std::array<int32_t, 2> words{};
  run_ranks(
      2,
      [&](const Rank& self) {
        if (self.rank == 0) {
          const std::jthread canceller = cancel_soon(words[0]);
          EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_ABORTED, "cancelled");
        }
        EXPECT_TRUE(eventually([&] { return sw_comm_check(self.comm) == SW_ERROR_ABORTED; }));
      },
      [&](sw_comm_config& config) { config.cancel = &words.at(config.rank); });
}

TEST(CancelWord, EndsCreation) {
  const Job job(2);
  for (const int rank : {0, 1}) {
    int32_t word = 0;
    sw_comm_config config = job.config(rank);
    config.cancel = &word;
    const std::jthread canceller = cancel_soon(word);
    sw_comm* comm = nullptr;
    EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_ABORTED, "cancelled");
  }
}

TEST(ForkedChild, IsRefusedAndLeavesItsParentUnharmed) {
  for (Process& rank : Job(2).start([](const Rank& self) {
         auto values =
             std::make_unique<DeviceArray<float>>(self.comm, std::vector<float>(50000, 1));
         const pid_t child = fork();
         if (child == 0) {
           const bool refused = sw_barrier(self.comm, nullptr) == SW_ERROR_FORKED &&
                                sw_comm_abort(self.comm, nullptr) == SW_ERROR_FORKED;
           values.reset();
           _exit(refused && sw_comm_destroy(self.comm) == SW_OK ? 0 : 1);
         }
         int status = -1;
         waitpid(child, &status, 0);
         EXPECT_EQ(status, 0);
         EXPECT_OK(sw_all_reduce(values->data(), values->data(), 50000, SW_FLOAT32, SW_SUM,
                                 self.comm, nullptr));
         EXPECT_TRUE(values->read() == std::vector<float>(50000, 2));
       })) {
    rank.finish();
  }
}

}  // namespace
}  // namespace sw::test
