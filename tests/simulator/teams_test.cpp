// Hybrid sharding has an NCCL communicator for a rank's group, and one for its replicas.
#include <atomic>
#include <csignal>
#include <thread>

#include "conformance/trainer.hpp"
#include "cuda/callers_nccl.hpp"
#include "simulator/leaks.hpp"
#include "simulator/traffic.hpp"

namespace sw::test {
namespace {

sw_optimizer_config in_pairs() {
  sw_optimizer_config config = config_for(3);
  config.shard_size = 2;
  config.bucket_bytes = 1;
  return config;
}

TEST(CudaTeams, OptimizersShareTheirCommunicatorsAndAStepConnectsNothing) {
  run_without_leaks(4, [](const Rank& self) {
    const Trainer other(self, chain({64}), in_pairs());
    Trainer trainer(self, chain({2048, 2048, 2048}), in_pairs());
    EXPECT_EQ(sim::holdings().communicators, 3);
    const std::size_t connections = sim::calls_of("connect");
    Counts counts = count([&] { trainer.train(1, 2); });
    EXPECT_EQ(counts.work["ncclReduceScatter"].launches, 2 * 3);
    EXPECT_EQ(counts.work["ncclAllReduce"].launches, 3);
    EXPECT_EQ(sim::calls_of("connect"), connections);
  });
}

TEST(CudaTeams, ATeamThatCannotStartFailsEveryRank) {
  const ScopedVariable polled("NCCL_COMM_BLOCKING", "0");
  run_without_leaks(4, [](const Rank& self) {
    if (self.rank == 3) sim::fail_call("ncclCommInitRankConfig", ncclSystemError, 1);
    EXPECT_CONTAINS(error_of([&] { const Trainer trainer(self, chain({64}), in_pairs()); }),
                    "failed to start on GPU 3");
  });
}

// Rank 2 waits for it in its group, rank 1 among its replicas, and rank 0 only for those two.
TEST(CudaTeams, ARankThatDiesInACollectiveIsNamedInEveryGroup) {
  const Shared<std::atomic<int>> ready;
  const Job job(4);
  const auto body = [&](const Rank& self) {
    Trainer trainer(self, chain({300, 200}), in_pairs());
    trainer.train(1);
    if (self.rank == 3) sim::stall_nccl();
    ++*ready;
    EXPECT_CONTAINS(error_of([&] { trainer.train(2); }), "rank 3 (pid");
  };
  auto ranks = start_ranks(4, [&](int rank) { job.run(rank, body); });
  ASSERT_TRUE(eventually([&] { return *ready == 4; }));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  ranks[3].signal(SIGKILL);
  const double death = now();
  for (int rank = 0; rank < 3; ++rank) ranks[rank].finish();
  EXPECT_LT(now() - death, 2);
}

}  // namespace
}  // namespace sw::test
