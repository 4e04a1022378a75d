// Hybrid sharding: groups of ranks that each hold a copy of the state.
#include <limits>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

Net hybrid_net() {
  return {{{0, 301},
           {1, 1000, SW_BFLOAT16},
           {1, 33, SW_BFLOAT16, SW_FROZEN},
           {2, 20001, SW_FLOAT32, 1},
           {2, 1},
           {3, 515, SW_BFLOAT16, 1}},
          true};
}

sw_optimizer_config in_groups(int64_t shard_size, int stage = 3, double ratio = 0) {
  sw_optimizer_config config = config_for(stage, ratio);
  config.shard_size = shard_size;
  return config;
}

sw_memory_plan plan_made_by(const Trainer& trainer) {
  sw_memory_plan plan{};
  ok(sw_optimizer_get_plan(trainer.get(), &plan, sizeof plan));
  return plan;
}

struct Grid {
  int replicas;
  int shard_size;
};

class HybridGrid : public testing::TestWithParam<Grid> {
 protected:
  static void run(const std::function<void(const Rank&)>& body) {
    run_ranks(GetParam().replicas * GetParam().shard_size, body);
  }
};
INSTANTIATE_TEST_SUITE_P(Grids, HybridGrid, testing::Values(Grid{2, 2}, Grid{3, 2}, Grid{2, 1}),
                         [](const auto& grid) {
                           return std::to_string(grid.param.replicas) + "x" +
                                  std::to_string(grid.param.shard_size);
                         });

// From the fourth step on, the average overlaps the last pass.
TEST_P(HybridGrid, EveryStageAndOffloadMatchesTheReferenceAndAveragesOnceInAStep) {
  run([](const Rank& rank) {
    std::vector<std::string> bits;
    for (const auto& [stage, ratio] : {std::pair(1, 0.5), {2, 0.0}, {3, 0.5}, {3, 1.0}}) {
      sw_optimizer_config config = in_groups(GetParam().shard_size, stage, ratio);
      config.clip_norm = 20;
      config.offload_params = ratio == 1 ? 1 : 0;
      Trainer trainer(rank, hybrid_net(), config);
      trainer.train(4, 2);
      trainer.expect_reference();
      EXPECT_EQ(trainer.counter("replica_bytes_sent"),
                4 * plan_made_by(trainer).replica_bytes_sent);
      bits.push_back(trainer.bits());
    }
    if (test_device() != SW_DEVICE_HOST) return;
    EXPECT_EQ(bits[1], bits[2]);
    EXPECT_EQ(bits[1], bits[3]);
  });
}

TEST_P(HybridGrid, ATensorThatOneReplicaUsesIsUpdatedInAll) {
  run([](const Rank& rank) {
    Trainer trainer(rank, chain({200, 77, 500}), in_groups(GetParam().shard_size));
    const auto gives = [&](int giver, int tensor) {
      return tensor == 0 || (tensor == 1 && giver == rank.size - 1);
    };
    trainer.train(2, 1, {.gives = gives});
    trainer.expect_reference();
    EXPECT_EQ(trainer.steps_of(1), 2);
    EXPECT_EQ(trainer.steps_of(2), 0);
  });
}

TEST_P(HybridGrid, AnOverflowInOneReplicaSkipsTheStepInAll) {
  run([](const Rank& rank) {
    for (const double ratio : {0.0, 1.0}) {
      Trainer trainer(rank, chain({200, 77}), in_groups(GetParam().shard_size, 3, ratio));
      const std::string before = trainer.bits();
      Floats gradient(77, 1);
      if (rank.rank == rank.size - 1) gradient[76] = std::numeric_limits<float>::infinity();
      trainer.give({{1, gradient}});
      EXPECT_EQ(trainer.step().skipped, 1);
      EXPECT_EQ(trainer.bits(), before);
    }
  });
}

TEST(Hybrid, TheAverageOverlapsTheLastPassOnceStepsAreAlike) {
  run_ranks(4, [](const Rank& rank) {
    for (const double ratio : {0.0, 0.5}) {
      Trainer trainer(rank, chain({200, 9000, 500}), in_groups(2, 3, ratio));
      const auto averages = [&] {
        return trainer.counter("replica_bytes_sent") / plan_made_by(trainer).replica_bytes_sent;
      };
      trainer.train(3, 2);
      trainer.accumulate();
      EXPECT_EQ(averages(), 3);
      trainer.accumulate();
      EXPECT_EQ(averages(), 4);
      // The step is longer than was guessed, and the next one shorter.
      trainer.train(1, 1);
      EXPECT_EQ(averages(), 5);
      trainer.train(1, 1);
      EXPECT_EQ(averages(), 6);
      trainer.expect_reference();
    }
  });
}

TEST(Hybrid, LateDeferredAndFinishedGradientsAllCount) {
  run_ranks(4, [](const Rank& rank) {
    for (const double ratio : {0.0, 1.0}) {
      Trainer trainer(rank, chain({200, 77, 500}), in_groups(2, 2, ratio));
      trainer.train(3);
      trainer.train(2, 1, {.late = [](int giver, int tensor) { return giver == 2 && tensor > 0; }});
      trainer.accumulate();
      ok(sw_reducer_finish(trainer.reducer(), trainer.stream()));
      trainer.accumulate();
      trainer.accumulate({.sync = SW_SYNC_DEFER});
      trainer.step();
      trainer.expect_reference();
    }
  });
}

TEST(Hybrid, SixteenBitGradientsTravelAsTheyArriveInsideAGroup) {
  run_ranks(4, [](const Rank& rank) {
    sw_optimizer_config config = in_groups(2);
    config.reduce_dtype = SW_AUTO;
    Trainer trainer(rank, hybrid_net(), config);
    trainer.train(2, 2);
    trainer.expect_reference();
  });
}

TEST(Hybrid, NormsCountEachElementOnce) {
  run_ranks(4, [](const Rank& rank) {
    Trainer trainer(rank, chain({400, 100}), in_groups(2, 3, 0.5));
    trainer.give({{0, Floats(400, static_cast<float>(rank.rank))}});
    ok(sw_reducer_finish(trainer.reducer(), trainer.stream()));
    std::vector<double> norms(2);
    ok(sw_reducer_norms(trainer.reducer(), norms.data(), trainer.stream()));
    EXPECT_EQ(norms, (std::vector<double>{30, 0}));

    std::vector<double> local(1);
    ok(sw_optimizer_local_norm(trainer.get(), local.data(), trainer.stream()));
    const DeviceArray<double> sum(rank.comm, local);
    ok(sw_all_reduce(sum.data(), sum.data(), 1, SW_FLOAT64, SW_SUM, rank.comm, nullptr));
    EXPECT_EQ(sum.read()[0], 900);
  });
}

TEST(Hybrid, ReplicasWithOtherWeightsAreRefusedBeforeTheyTrain) {
  run_ranks(4, [](const Rank& rank) {
    for (const int32_t offload_params : {0, 1}) {
      sw_optimizer_config config = in_groups(2);
      config.offload_params = offload_params;
      const Trainer trainer(rank, chain({200, 300}, SW_BFLOAT16), config);
      const float odd = rank.rank < 2 ? 1 : 2;
      ok(sw_partition_write(trainer.partition(), 1, 299, 1, &odd, SW_FLOAT32, nullptr));
      EXPECT_EQ(sw_optimizer_step(trainer.get(), nullptr, 0, nullptr), SW_ERROR_MISMATCH);
      EXPECT_CONTAINS(sw_last_error(), "rank 1 and rank 3 hold the same shard");
      EXPECT_EQ(sw_optimizer_compare_weights(trainer.get(), nullptr), SW_ERROR_MISMATCH);
    }
  });
}

TEST(Hybrid, OneRankThatClearsItsGradientsGetsAnErrorOnAllAndTrainingGoesOn) {
  run_ranks(4, [](const Rank& rank) {
    Trainer trainer(rank, chain({200, 77}), in_groups(2));
    trainer.train(3, 2);
    trainer.give({{1, Floats(77, 1)}});
    if (rank.rank == 3) ok(sw_reducer_clear(trainer.reducer(), trainer.stream()));
    trainer.give({{1, Floats(77, 1)}});
    EXPECT_EQ(sw_optimizer_step(trainer.get(), nullptr, 0, trainer.stream()), SW_ERROR_MISMATCH);
    EXPECT_CONTAINS(sw_last_error(), "some ranks cleared their gradients");
    trainer.train(1, 2);
    trainer.expect_reference();
  });
}

TEST(Hybrid, ThePlanIsThatOfOneGroupAndSizesMustDivide) {
  const auto model = describe(hybrid_net());
  const auto plan_for = [&](int64_t shard_size, int ranks, sw_status expected = SW_OK) {
    const sw_optimizer_config config = in_groups(shard_size);
    sw_memory_plan plan{};
    EXPECT_EQ(sw_plan_memory(model.get(), &config, ranks, &plan, sizeof plan), expected);
    return plan;
  };
  const sw_memory_plan group = plan_for(0, 2);
  const sw_memory_plan hybrid = plan_for(2, 4);
  EXPECT_EQ(hybrid.device_bytes, group.device_bytes);
  EXPECT_EQ(hybrid.gather_bytes_sent, group.gather_bytes_sent);
  EXPECT_EQ(group.replica_bytes_sent, 0);
  EXPECT_EQ(hybrid.replica_bytes_sent, group.gradient_bytes_sent);
  plan_for(3, 4, SW_ERROR_ARGUMENT);
  EXPECT_CONTAINS(sw_last_error(), "shard_size is 3, which does not divide the job's 4");
  plan_for(SW_SHARD_BY_MACHINE, 4, SW_ERROR_ARGUMENT);
  EXPECT_CONTAINS(sw_last_error(), "a plan knows no machines");
  plan_for(-1, 4, SW_ERROR_ARGUMENT);

  run_ranks(2, [&](const Rank& rank) {
    const sw_optimizer_config config = in_groups(rank.rank + 1);
    sw_optimizer* optimizer = nullptr;
    EXPECT_EQ(sw_optimizer_create(rank.comm, describe(hybrid_net()).get(), &config, &optimizer),
              SW_ERROR_MISMATCH);
    EXPECT_CONTAINS(sw_last_error(), "shard_size");
    const Trainer one_machine(rank, hybrid_net(), in_groups(SW_SHARD_BY_MACHINE));
    EXPECT_EQ(plan_made_by(one_machine).replica_bytes_sent, 0);
  });
}

}  // namespace
}  // namespace sw::test
