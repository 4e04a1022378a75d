// Starting NCCL, launching on it and leaving it, in the modes and versions that behave differently.
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <thread>

#include "cuda/callers_nccl.hpp"
#include "simulator/halving.hpp"
#include "simulator/leaks.hpp"
#include "simulator/sum.hpp"

namespace sw::test {
namespace {

// Large enough for an algorithm that creating the communicator has not connected.
constexpr int64_t kUnconnected = 1 << 14;
constexpr int kWithRevoke = 22807;
constexpr int kWithoutRevoke = 22803;

void short_timeout(sw_comm_config& config) { config.timeout = 2; }

// For ranks that leave a thread in NCCL, or exit with the communicator open.
void run_with_leftovers(int size, const std::function<void(int)>& body) {
  std::vector<Process> ranks;
  ranks.reserve(size);
  for (int rank = 0; rank < size; ++rank) ranks.emplace_back([&] { body(rank); });
  for (Process& rank : ranks) rank.finish();
}

void train(const Rank& self) {
  Halving job(self, {});
  job.train(2);
  job.expect_halved();
}

TEST(CudaLaunch, ALaunchStartsNoThreadAndAvoidsTheHangOfNonblockingMode) {
  for (const int version : {21803, 22605, kWithRevoke}) {
    const Job job(2);
    const auto run = [&](int rank) {
      sim::set_nccl_version(version);
      job.run(rank, train);
      EXPECT_EQ(sim::calls_of("launch thread"), 0);
    };
    for (Process& rank : start_ranks(2, run)) rank.finish();
  }
}

TEST(CudaLaunch, TrainingIsExactWhenTheEnvironmentForcesNonblockingMode) {
  const ScopedVariable mode("NCCL_COMM_BLOCKING", "0");
  run_without_leaks(2, [](const Rank& self) {
    train(self);
    EXPECT_GT(sim::calls_of("launch thread"), 0);
  });
}

TEST(CudaLaunch, TrainingConnectsNothingThatCreatingTheOptimizerHasNot) {
  for (const Plan& plan : kPlans) {
    run_without_leaks(3, [&](const Rank& self) {
      const std::size_t at_first = sim::calls_of("connect");
      Halving job(self, plan);
      const std::size_t at_creation = sim::calls_of("connect");
      EXPECT_GT(at_creation, at_first);
      job.train(2);
      job.expect_halved();
      EXPECT_EQ(sim::calls_of("connect"), at_creation);
    });
  }
}

TEST(CudaLaunch, ThePlanIsHeldAgainstWhatNcclsConnectionsLeaveFree) {
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> keeps_a_slab(self.comm, Floats(Halving::kElements));
    std::size_t free = 0;
    std::size_t total = 0;
    cudaSetDevice(self.rank);
    cudaMemGetInfo(&free, &total);
    sim::set_device_bytes(total - free + sim::kConnectionBytes + (400 << 10));
    EXPECT_CONTAINS(error_of([&] { Halving(self, {}); }), "400.0 KiB");
  });
}

// Rank 1 dies while rank 0 is inside NCCL, which waits there to connect an algorithm.
void die_during_a_launch(const Rank& self, std::atomic<double>& death) {
  const DeviceArray<float> x(self.comm, Floats(kUnconnected));
  ASSERT_OK(sw_barrier(self.comm, nullptr));
  if (self.rank == 1) {
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    death = now();
    raise(SIGKILL);
  }
  EXPECT_FAILS(sum(self, x, kUnconnected), SW_ERROR_PEER, "rank 1 (pid");
  EXPECT_LT(now() - death, 2);
}

TEST(CudaFaults, ADeathEndsALaunchThatWaitsInsideNccl) {
  for (const int version : {kWithRevoke, kWithoutRevoke}) {
    const Shared<std::atomic<double>> death;
    const Job job(2);
    const auto run = [&](int rank) {
      sim::set_nccl_version(version);
      job.run(rank, [&](const Rank& self) { die_during_a_launch(self, *death); });
      EXPECT_EQ(sim::calls_of("ncclCommRevoke"), version == kWithRevoke ? 1 : 0);
    };
    start_ranks(2, run).front().finish();
  }
}

TEST(CudaFaults, ADeathEndsALaunchThatWaitsOnABorrowedCommunicator) {
  const Shared<std::atomic<double>> death;
  const Job outer(2);
  const Job inner(2);
  const auto lend = [&](const Rank& lender) {
    ncclComm_t borrowed = make_callers_nccl(lender);
    inner.run(
        lender.rank, [&](const Rank& self) { die_during_a_launch(self, *death); },
        [&](sw_comm_config& config) { config.nccl_comm = borrowed; });
    EXPECT_EQ(ncclCommAbort(borrowed), ncclSuccess);
  };
  start_ranks(2, [&](int rank) { outer.run(rank, lend); }).front().finish();
}

TEST(CudaFaults, DestroySaysWhenAStalledRankKeepsTheBorrowedCommunicatorInUse) {
  const Job outer(2);
  const Job inner(2);
  const auto lend = [&](const Rank& lender) {
    sw_comm_config config = inner.config(lender.rank);
    config.nccl_comm = make_callers_nccl(lender);
    short_timeout(config);
    sw_comm* comm = nullptr;
    ASSERT_OK(sw_comm_create(&config, &comm));
    ASSERT_OK(sw_barrier(comm, nullptr));
    if (lender.rank == 1) raise(SIGSTOP);
    EXPECT_FAILS(sw_barrier(comm, nullptr), SW_ERROR_TIMEOUT, "rank 1");
    EXPECT_FAILS(sw_comm_destroy(comm), SW_ERROR_TIMEOUT, "still revoking the borrowed");
  };
  const Process stalled([&] { outer.run(1, lend, short_timeout); });
  Process([&] { outer.run(0, lend, short_timeout); }).finish();
}

TEST(CudaFaults, RanksThatWaitToConnectDifferentAlgorithmsGetBothCalls) {
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(kUnconnected));
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    EXPECT_FAILS(sum(self, x, self.rank == 0 ? kUnconnected : 8), SW_ERROR_MISMATCH,
                 "16384 x float32");
  });
}

TEST(CudaFaults, CreationFailsWhileNcclStillWaitsForARankWhoseStartFailed) {
  const Job job(2);
  run_with_leftovers(2, [&](int rank) {
    if (rank == 1) sim::fail_call("ncclCommInitRankConfig", ncclSystemError);
    const sw_comm_config config = job.config(rank);
    sw_comm* comm = nullptr;
    EXPECT_NE(sw_comm_create(&config, &comm), SW_OK);
    EXPECT_CONTAINS(sw_last_error(), "failed to start on GPU 1");
    // Only the start that can never end is left.
    EXPECT_TRUE(sim::holdings() == sim::Holdings{.communicators = rank == 0 ? 1U : 0U});
  });
}

TEST(CudaFaults, DestroyReturnsWhenNcclsDestroyOrAbortNeverDoes) {
  for (const bool aborts : {false, true}) {
    const Job job(1);
    const auto body = [&](const Rank& self) {
      if (aborts) sw_comm_abort(self.comm, "to test");
      if (!aborts) sim::stall_nccl();
    };
    run_with_leftovers(1, [&](int rank) {
      sim::set_nccl_version(22501);
      job.run(rank, body, short_timeout);
      EXPECT_EQ(sim::calls_of(aborts ? "ncclCommAbort" : "ncclCommDestroy"), 1);
    });
  }
}

TEST(CudaLaunch, ARankThatExitsWithWorkQueuedStillGivesItsPeersTheirData) {
  const Shared<std::atomic<bool>> exiting;
  const Job job(2);
  auto ranks = job.start([&](const Rank& self) {
    sim::set_seed(0);
    const DeviceArray<float> x(self.comm, Floats(8, 1));
    if (self.rank == 1) {
      sw_stream* stream = nullptr;
      ok(sw_stream_create(self.comm, &stream));
      ok(sum(self, x, 8, stream));
      *exiting = true;
      std::exit(0);
    }
    ASSERT_TRUE(eventually([&] { return exiting->load(); }));
    std::this_thread::sleep_for(std::chrono::milliseconds(200));
    ASSERT_OK(sum(self, x, 8));
    EXPECT_EQ(x.read(), Floats(8, 2));
  });
  ranks[0].finish();
  const Process::Exit exit = ranks[1].wait();
  EXPECT_TRUE(exit.code == 0 && exit.signal == 0 && !exit.timed_out);
}

}  // namespace
}  // namespace sw::test
