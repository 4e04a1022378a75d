#include <unistd.h>

#include "checkpoint/trainee.hpp"

namespace sw::test::checkpoints {
namespace {

int64_t snapshot_bytes(const Trainee& job) { return counter_of(job.optimizer(), "snapshot_bytes"); }

sw_memory_plan memory_plan(const Trainee& job) {
  sw_memory_plan plan{};
  ok(sw_optimizer_get_plan(job.optimizer(), &plan, sizeof plan));
  return plan;
}

TEST(Checkpoint, ABackgroundSaveHoldsTheMomentOfItsCall) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    for (const Recipe& recipe :
         {Recipe{.tensors = kLarge}, Recipe{.stage = 1, .offload_ratio = 0.4},
          Recipe{.offload_ratio = 1, .offload_params = true}, Recipe{.stage = 2, .shard_size = 1},
          Recipe{.rule_flags = SW_RULE_WHOLE}}) {
      Trainee job(rank, recipe, 1);
      if (!recipe.rule_flags) job.train(0, 2);
      const std::string saved = job.snapshot();
      EXPECT_EQ(snapshot_bytes(job), 0);
      const std::vector<float> statistics = noise(5, rank.rank);
      {
        const DeviceArray<float> buffer(rank.comm, statistics);
        Extras extras("rank " + std::to_string(rank.rank));
        extras.add("mean", "F32", 5, buffer.data());
        ASSERT_OK(job.save(folder.path(), SW_CHECKPOINT_BACKGROUND, extras.get()));
      }
      job.set_rate(0.5);
      if (!recipe.rule_flags) job.train(2, 4);
      while (!job.saved()) usleep(1000);
      const int64_t planned = memory_plan(job).snapshot_bytes;
      EXPECT_LE(snapshot_bytes(job), planned);
      if (recipe.tensors[0].count() == kLarge[0].count()) {
        EXPECT_GT(snapshot_bytes(job), planned * 9 / 10);
      }

      Trainee resumed(rank, recipe, 2);
      const DeviceArray<float> buffer(rank.comm, noise(5, 9));
      Extras extras;
      extras.add("mean", "F32", 5, buffer.data());
      ASSERT_OK(resumed.load(folder.path(), 0, extras.get()));
      EXPECT_EQ(resumed.snapshot(), saved);
      EXPECT_EQ(buffer.read(), statistics);
      EXPECT_EQ(extras.data(), "rank " + std::to_string(rank.rank));
    }
  });
}

TEST(Checkpoint, StepsAloneCommitABackgroundSave) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    Trainee job(rank, {}, 1);
    ASSERT_OK(job.save(folder.path(), SW_CHECKPOINT_BACKGROUND));
    const double end = now() + deadline();
    for (int32_t missing = 1; missing != 0;) {
      ASSERT_LT(now(), end);
      job.train(0, 1);
      const std::vector<std::string> names = listing(folder.path());
      const bool ended = names.size() == 3 && names[0] == "manifest.json";
      const DeviceArray<int32_t> flag(rank.comm, std::vector<int32_t>{ended ? 0 : 1});
      ok(sw_all_reduce(flag.data(), flag.data(), 1, SW_INT32, SW_SUM, rank.comm, nullptr));
      missing = flag.read()[0];
    }
  });
}

TEST(Checkpoint, ASnapshotWithNoRoomIsRefusedOnEveryRank) {
  const TemporaryFolder folder;
  run_ranks(2, [&](const Rank& rank) {
    const sw_memory_plan plan = memory_plan(Trainee(rank, {.tensors = kLarge}, 1));
    const int64_t room = rank.rank == 1 ? plan.snapshot_bytes / 2 : plan.snapshot_bytes;
    Trainee job(rank, {.tensors = kLarge, .host_limit = plan.host_bytes + room}, 1);
    const std::string path = folder / "new";
    EXPECT_FAILS(job.save(path, SW_CHECKPOINT_BACKGROUND), SW_ERROR_MEMORY, "blocking save");
    EXPECT_EQ(snapshot_bytes(job), 0);
    EXPECT_TRUE(listing(folder.path()).empty());
    EXPECT_FAILS(job.save(path, rank.rank * SW_CHECKPOINT_BACKGROUND), SW_ERROR_MISMATCH,
                 "background");
    EXPECT_OK(job.save(path));
    EXPECT_FAILS(job.load(path, SW_CHECKPOINT_BACKGROUND), SW_ERROR_ARGUMENT, "unknown bits");
    // Weights alone take a seventh of that.
    EXPECT_OK(job.save(path, SW_CHECKPOINT_BACKGROUND | SW_CHECKPOINT_WEIGHTS_ONLY));
    EXPECT_OK(job.wait());
  });
}

}  // namespace
}  // namespace sw::test::checkpoints
