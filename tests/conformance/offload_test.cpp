#include <cmath>
#include <random>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

sw_memory_plan plan_of(const Net& net, const sw_optimizer_config& config, int world_size) {
  sw_memory_plan plan{};
  ok(sw_plan_memory(describe(net).get(), &config, world_size, &plan, sizeof plan));
  return plan;
}

TEST(Offload, EveryRatioGivesTheSameWeights) {
  run_ranks(2, [](const Rank& rank) {
    for (const sw_dtype dtype : {SW_FLOAT32, SW_BFLOAT16}) {
      const Net net{{{0, 900, dtype},
                     {1, 9000, dtype},
                     {1, 8500, dtype},
                     {2, 30, dtype, SW_FROZEN},
                     {3, 17000, dtype}},
                    true};
      std::vector<std::string> bits;
      // Stage 4 stands for stage 3 with the parameters on the host too.
      for (const auto& [stage, ratio] : std::vector<std::pair<int, double>>{
               {2, 0}, {2, 0.2}, {3, 0.7}, {3, 1}, {4, 0}, {4, 0.6}, {4, 1}}) {
        sw_optimizer_config config = config_for(std::min(stage, 3), ratio);
        config.offload_params = stage == 4 ? 1 : 0;
        config.clip_norm = 3;
        Trainer trainer(rank, net, config);
        trainer.train(2, 2);
        if (ratio == 0.6) trainer.expect_reference();
        bits.push_back(trainer.bits());
      }
      EXPECT_EQ(bits, std::vector(bits.size(), bits[0]));
    }
  });
}

TEST(Offload, HostBytesFollowTheRatioWithinOneTensor) {
  run_ranks(2, [](const Rank& rank) {
    constexpr int64_t kCount = 1000000;
    const Owned<sw_model> model = describe(chain({kCount}, SW_BFLOAT16));
    const DeviceArray<float> gradient(rank.comm, initial_weights(rank.rank, kCount));
    std::vector<std::uint16_t> first;
    for (int tenths = 0; tenths <= 10; ++tenths) {
      const sw_optimizer_config config = config_for(1 + tenths % 3, tenths / 10.0);
      sw_optimizer* raw = nullptr;
      ok(sw_optimizer_create(rank.comm, model.get(), &config, &raw));
      const Owned<sw_optimizer> optimizer(raw, sw_optimizer_destroy);
      ok(sw_optimizer_begin_pass(raw, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
      ok(sw_optimizer_add_gradient(raw, 0, gradient.data(), SW_FLOAT32, nullptr));
      ok(sw_optimizer_end_pass(raw, nullptr));
      ok(sw_optimizer_step(raw, nullptr, 0, nullptr));

      // 16 bytes of state an element, and up to three chunks of 16-bit weights on their way back.
      constexpr int64_t kBytes = 16 + 3 * 2;
      const int64_t host = counter_of(raw, "host_bytes");
      EXPECT_GE(host, kCount / 20 * tenths * 16);
      EXPECT_LE(host, tenths == 0 ? 0 : (kCount / 20 * tenths + 4200) * kBytes);
      std::vector<std::uint16_t> weights(kCount);
      ok(sw_partition_read(partition_of(raw), 0, weights.data(), nullptr));
      if (tenths == 0) first = weights;
      EXPECT_TRUE(weights == first && weights.back() != 0) << "at ratio " << tenths / 10.0;
    }
  });
}

TEST(Offload, AtRateZeroNothingMovesInEitherTier) {
  run_ranks(2, [](const Rank& rank) {
    for (const int stage : {1, 2, 3}) {
      Trainer trainer(rank, chain({500, 500, 500, 500}, SW_BFLOAT16), config_for(stage, 0.5));
      for (const double lr : {0.0, 1e-2, 0.0}) {
        const std::string before = trainer.bits();
        trainer.set_group(0, settings_for(lr, 0.1));
        trainer.train(1);
        EXPECT_EQ(trainer.bits() == before, lr == 0);
      }
      trainer.expect_reference();
    }
  });
}

TEST(Offload, TheAutomaticRatioIsTheSmallestThatFitsTheTightestRank) {
  run_ranks(2, [](const Rank& rank) {
    const Net net = transformer(6, 9000);
    const int64_t limit = plan_of(net, config_for(3, 0.4), 2).device_bytes;
    sw_optimizer_config config = config_for(3, SW_AUTO);
    config.device_limit_bytes = limit * (1 + rank.rank);
    Trainer trainer(rank, net, config);
    sw_memory_plan plan{};
    ok(sw_optimizer_get_plan(trainer.get(), &plan, sizeof plan));
    EXPECT_LE(plan.offload_ratio, 0.4);
    EXPECT_GT(plan_of(net, config_for(3, plan.offload_ratio - 1e-5), 2).device_bytes, limit);
    trainer.train(1);
    trainer.expect_reference();
    EXPECT_LE(trainer.counter("device_bytes"), limit);
  });
}

TEST(Offload, AJobThatDoesNotFitOneRankIsRefusedOnAllWithNeedAndLimit) {
  run_ranks(2, [](const Rank& rank) {
    const Net net = transformer(2, 9000);
    for (const bool host : {false, true}) {
      sw_optimizer_config config = config_for(3, 0.5);
      const sw_memory_plan plan = plan_of(net, config, 2);
      const int64_t need = host ? plan.host_bytes : plan.device_bytes;
      if (rank.rank == 1) (host ? config.host_limit_bytes : config.device_limit_bytes) = need - 1;
      EXPECT_EQ(plan_of(net, config, 2).fits, 1 - rank.rank);
      sw_optimizer* optimizer = nullptr;
      EXPECT_FAILS(sw_optimizer_create(rank.comm, describe(net).get(), &config, &optimizer),
                   SW_ERROR_MEMORY, std::to_string(need) + " bytes) but the limit is");
      EXPECT_CONTAINS(sw_last_error(), std::to_string(need - 1));
    }
    sw_optimizer* optimizer = nullptr;
    EXPECT_FAILS(sw_optimizer_create(rank.comm, describe(chain({int64_t{1} << 44})).get(), nullptr,
                                     &optimizer),
                 SW_ERROR_MEMORY, "TiB");
    Trainer(rank, net, config_for(3)).train(1);
  });
}

// Each case has a communicator of its own, so that the ledger's peak is that case's.
void check_plan(const Rank& world, const Net& net, const sw_optimizer_config& config,
                bool regular) {
  sw_comm* child = nullptr;
  ok(sw_comm_split(world.comm, 0, 0, &child));
  const Owned<sw_comm> comm(child, sw_comm_destroy);
  const sw_memory_plan plan = plan_of(net, config, world.size);
  int64_t tests_own = 0;
  for (const TensorDef& tensor : net.tensors) tests_own += tensor.count * 4 * 5;

  Trainer trainer({child, world.rank, world.size}, net, config);
  int64_t spill = 0;
  trainer.train(
      2, 2, {.between_calls = [&] { spill = std::max(spill, trainer.counter("spill_bytes")); }});
  int64_t device = 0;
  int64_t host = 0;
  ok(sw_memory_usage(child, SW_TIER_DEVICE, nullptr, &device));
  ok(sw_memory_usage(child, SW_TIER_HOST, nullptr, &host));
  EXPECT_LE(device - tests_own - spill, plan.device_bytes);
  EXPECT_LE(host, plan.host_bytes);
  EXPECT_LE(trainer.counter("device_bytes"), plan.device_bytes);
  EXPECT_LE(trainer.counter("host_bytes"), plan.host_bytes);
  EXPECT_EQ(trainer.counter("state_bytes"), plan.state_bytes);
  EXPECT_EQ(trainer.counter("disk_bytes"), plan.disk_bytes);
  EXPECT_EQ(trainer.counter("gradient_bytes_sent"),
            plan.gradient_bytes_sent * (config.stage == 1 ? 2 : 4));
  EXPECT_LE(trainer.counter("gather_bytes_sent"), plan.gather_bytes_sent * 8);
  EXPECT_EQ(trainer.counter("publish_bytes_sent"), plan.publish_bytes_sent * 2);
  if (regular) {
    EXPECT_EQ(spill, 0);
    EXPECT_LE(plan.device_bytes * 10, (device - tests_own) * 11);
    EXPECT_LE(plan.host_bytes * 10, host * 11);
  }
  trainer.expect_reference();
}

TEST(Offload, ThePlanBoundsTheCountersForRandomJobs) {
  const TemporaryFolder folder;
  for (int world_size = 1; world_size <= 4; ++world_size) {
    run_ranks(world_size, [&](const Rank& rank) {
      std::mt19937 random(rank.size);
      const auto below = [&](int bound) { return static_cast<int>(random() % bound); };
      for (int round = 0; round < 10; ++round) {
        SCOPED_TRACE(testing::Message() << "W = " << rank.size << ", round " << round);
        const bool regular = round % 2 == 0;
        Net net =
            transformer(2 + below(6), 1 + below(3000), below(2) == 0 ? SW_FLOAT32 : SW_BFLOAT16);
        for (TensorDef& tensor : net.tensors) {
          if (!regular) tensor = {tensor.unit, below(1 << below(14)), below(3), below(4) - 1};
        }
        if (!regular) net.alignment = 1 << below(8);
        sw_optimizer_config config = config_for(1 + below(3), below(5) / 4.0);
        config.offload_params = config.stage == 3 ? below(2) : 0;
        config.loss_scale = 1;
        config.bucket_bytes = below(2) == 0 ? SW_AUTO : below(30000);
        config.prefetch_bytes = below(2) == 0 ? SW_AUTO : below(30000);
        config.keep_bytes = int64_t{below(2)} * below(4000);
        if (below(2) == 0 && config.offload_ratio > 0) {
          config.disk_path = folder.path().c_str();
          config.disk_ratio = below(5) / 4.0;
        }
        check_plan(rank, net, config, regular);
      }
    });
  }
}

}  // namespace
}  // namespace sw::test
