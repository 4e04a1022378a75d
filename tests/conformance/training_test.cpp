#include <unistd.h>

#include <cmath>
#include <limits>
#include <random>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// Runs `body` at each stage, with and without offload.
void for_each_setup(int world_size,
                    const std::function<void(const Rank&, sw_optimizer_config)>& body) {
  run_ranks(world_size, [&](const Rank& rank) {
    for (const int stage : {1, 2, 3}) {
      for (const double ratio : {0.0, 0.5, 1.0}) {
        SCOPED_TRACE(testing::Message() << "stage " << stage << ", ratio " << ratio);
        body(rank, config_for(stage, ratio));
      }
    }
  });
}

sw_optimizer_config with_sgd(sw_optimizer_config config) {
  config.algorithm = SW_SGD;
  return config;
}

// NCCL orders a sum by the size of its call, which changes the bits once there are three terms.
bool sums_have_one_order(const Rank& rank) {
  return test_device() == SW_DEVICE_HOST || rank.size <= 2;
}

Net mixed_net() {
  return {{{0, 301},
           {1, 1000, SW_BFLOAT16},
           {1, 7},
           {1, 33, SW_BFLOAT16, SW_FROZEN},
           {2, 129, SW_FLOAT32, 1},
           {2, 1},
           {3, 515, SW_BFLOAT16, 1},
           {4, 70, SW_FLOAT32, SW_FROZEN}},
          true};
}

class TrainingAtSize : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, TrainingAtSize, testing::Values(1, 2, 3, 4, 7),
                         testing::PrintToStringParamName());

TEST_P(TrainingAtSize, EveryStageMatchesTheReferenceAndTheOtherStagesBitForBit) {
  run_ranks(GetParam(), [](const Rank& rank) {
    for (const int passes : {1, 3}) {
      std::vector<std::string> bits;
      for (const int stage : {1, 2, 3}) {
        sw_optimizer_config config = config_for(stage);
        config.clip_norm = 20;
        Trainer trainer(rank, mixed_net(), config);
        trainer.set_group(1, settings_for(0.003));
        trainer.train(3, passes);
        trainer.expect_reference();
        bits.push_back(trainer.bits());
      }
      if (!sums_have_one_order(rank)) continue;
      EXPECT_EQ(bits[1], bits[2]);
      EXPECT_TRUE(passes > 1 || bits[0] == bits[1]);
    }
  });
}

TEST(Training, EachAlgorithmFollowsItsFormula) {
  struct Variant {
    sw_algorithm algorithm;
    double momentum, dampening;
    int32_t nesterov, maximize;
  };
  run_ranks(3, [](const Rank& rank) {
    for (const Variant& v :
         {Variant{SW_ADAM, 0, 0, 0, 0}, Variant{SW_ADAMW, 0, 0, 0, 1}, Variant{SW_SGD, 0, 0, 0, 0},
          Variant{SW_SGD_MOMENTUM, 0.9, 0.3, 0, 0}, Variant{SW_SGD_MOMENTUM, 0.8, 0, 1, 1},
          Variant{SW_SGD_MOMENTUM, 0, 0.5, 0, 0}}) {
      sw_optimizer_config config = config_for(3, 0.5);
      config.algorithm = v.algorithm;
      Trainer trainer(rank, chain({200, 77, 500}), config);
      for (const double lr : {0.01, 0.02, 0.005}) {
        sw_group_settings s = settings_for(lr, 0.2);
        s = {s.size, s.lr,       s.weight_decay, 0.8,        0.95,
             1e-3,   v.momentum, v.dampening,    v.nesterov, v.maximize};
        trainer.set_group(0, s);
        trainer.train(1, 2);
      }
      trainer.expect_reference();
    }
  });
}

TEST(Training, BitsDependOnNeitherThreadsNorRunsNorBudgets) {
  const auto run = [](int threads, int64_t budget) {
    return collect_ranks(
        2,
        [&](const Rank& rank) {
          sw_optimizer_config config = config_for(3);
          config.clip_norm = 1;
          config.bucket_bytes = config.prefetch_bytes = budget;
          config.keep_bytes = budget / 4000;
          Trainer trainer(rank, chain({150001, 3, 70000}, SW_BFLOAT16), config);
          trainer.train(2);
          return trainer.bits();
        },
        [&](sw_comm_config& config) { config.threads = threads; });
  };
  EXPECT_EQ(run(1, 0), run(3, 1 << 22));
}

TEST(Training, RanksThatOwnNothingTakePart) {
  for_each_setup(4, [](const Rank& rank, sw_optimizer_config config) {
    Net net = chain({3, 1, 0});
    net.alignment = 1;
    Trainer trainer(rank, net, config);
    trainer.train(2);
    trainer.expect_reference();
  });
}

TEST(Training, WhatFreshMemoryHeldReachesNoNorm) {
  for_each_setup(3, [](const Rank& rank, sw_optimizer_config config) {
    config.clip_norm = 1;
    config.bucket_bytes = 0;
    // The gradients of the large tensors pass through the memory that the small ones then pad.
    const Net net = chain({7, 10, 192, 192, 192});
    { const DeviceArray<float> dirt(rank.comm, Floats(1 << 14, kNan)); }
    Trainer trainer(rank, net, config);
    ok(sw_optimizer_begin_pass(trainer.get(), SW_PASS_BACKWARD, SW_SYNC_NOW, nullptr));
    const DeviceArray<float> nans(rank.comm, Floats(192, kNan));
    for (const int tensor : {4, 3, 2}) {
      ok(sw_optimizer_add_gradient(trainer.get(), tensor, nans.data(), SW_FLOAT32, nullptr));
    }
    ok(sw_optimizer_end_pass(trainer.get(), nullptr));
    ok(sw_reducer_clear(trainer.reducer(), nullptr));
    trainer.train(2);
    trainer.expect_reference();
  });
}

TEST(Training, GradientsMayComeInOppositeOrdersOnTwoRanks) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    if (config.stage == 3) config.keep_bytes = 1 << 20;
    config.bucket_bytes = 0;
    Trainer trainer(rank, chain({5, 64, 7}), with_sgd(config));
    trainer.set_group(0, settings_for(1));
    const DeviceArray<float> mine(rank.comm, Floats(64, rank.rank == 0 ? 1 : 3));
    ok(sw_optimizer_begin_pass(trainer.get(), SW_PASS_BACKWARD, SW_SYNC_NOW, nullptr));
    for (int i = 0; i < 3; ++i) {
      const int unit = rank.rank == 0 ? 2 - i : i;
      ok(sw_optimizer_enter(trainer.get(), unit, nullptr));
      ok(sw_optimizer_add_gradient(trainer.get(), unit, mine.data(), SW_FLOAT32, nullptr));
      ok(sw_optimizer_leave(trainer.get(), unit, nullptr));
    }
    ok(sw_optimizer_end_pass(trainer.get(), nullptr));
    ok(sw_optimizer_step(trainer.get(), nullptr, 0, nullptr));
    for (const int tensor : {0, 1, 2}) {
      EXPECT_NEAR(trainer.weights(tensor)[4], initial_weights(tensor, 5)[4] - 2, 1e-6);
    }
  });
}

TEST(Training, AnExpertIdleOnOneRankCountsAsZeroAndOneIdleOnAllIsUntouched) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, {{{0, 90}, {0, 90}, {0, 90}, {0, 90}}}, config);
    trainer.train(2, 1,
                  {.gives = [](int r, int expert) { return expert == r || expert == r + 1; }});
    trainer.expect_reference();
    EXPECT_EQ(trainer.weights(3), initial_weights(3, 90));
  });
}

TEST(Training, AStepThatDoesNotUseATensorLeavesItsValueMomentsAndCount) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, {{{0, 70, SW_BFLOAT16}, {0, 130, SW_BFLOAT16}, {0, 9, SW_BFLOAT16}}},
                    config);
    const auto snapshot = [&] {
      return std::vector{trainer.weights(1), trainer.state(1, SW_STATE_MOMENT1),
                         trainer.state(1, SW_STATE_MOMENT2)};
    };
    trainer.train(1);
    const auto before = snapshot();
    trainer.train(1, 1, {.gives = [](int, int tensor) { return tensor != 1; }});
    EXPECT_EQ(snapshot(), before);
    EXPECT_EQ(trainer.steps_of(1), 1);
    trainer.train(1);
    trainer.expect_reference();
  });
}

TEST(Training, AWindowOfPassesAddsUpOnEveryStep) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, chain({200, 200}), with_sgd(config));
    trainer.set_group(0, settings_for(1));
    for (int step = 1; step <= 3; ++step) {
      for (const float g : {1.0F, 2.0F, 4.0F, 8.0F})
        trainer.give({{0, Floats(200, g)}, {1, Floats(200, g)}});
      EXPECT_DOUBLE_EQ(trainer.step().grad_norm, 15 * 20);
      EXPECT_NEAR(trainer.weights(1)[199], initial_weights(1, 200)[199] - 15.0 * step, 1e-5);
    }
  });
}

TEST(Training, EveryPassCountsWhateverWasAnnounced) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, transformer(4, 300), with_sgd(config));
    for (const int passes : {3, 1, 5}) {
      trainer.accumulate({.sync = SW_SYNC_NOW});
      for (int i = 1; i < passes; ++i)
        trainer.accumulate({.sync = i % 2 == 0 ? SW_SYNC_DEFER : SW_SYNC_DEFAULT});
      trainer.step();
    }
    trainer.expect_reference();
  });
}

TEST(Training, AGradientAfterItsUnitClosedIsReducedAgainAtAnyBucketSize) {
  run_ranks(3, [](const Rank& rank) {
    std::vector<std::string> bits;
    for (const int64_t bucket : {0, 5000, 1 << 20}) {
      sw_optimizer_config config = config_for(bucket == 0 ? 2 : 3, bucket == 5000 ? 0.5 : 0);
      config.bucket_bytes = bucket;
      Trainer trainer(rank, transformer(4, 300), with_sgd(config));
      trainer.train(2, 2, {.late = [](int r, int tensor) { return r == 1 && tensor % 4 == 1; }});
      trainer.expect_reference();
      EXPECT_EQ(trainer.counter("spilled_units"), 2 * 4);
      EXPECT_GE(trainer.counter("spill_bytes"), 300 * 4);
      bits.push_back(trainer.bits());
    }
    if (!sums_have_one_order(rank)) return;
    EXPECT_EQ(bits, std::vector(3, bits[0]));
  });
}

TEST(Training, ANonFiniteGradientOnOneRankSkipsTheStepOnAll) {
  for_each_setup(3, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, chain({300, 300}), config);
    Trainer clean(rank, chain({300, 300}), config);
    for (const float poison : {kInfinity, kNan}) {
      Floats gradient(300, 1);
      if (rank.rank == 0) gradient[299] = poison;
      trainer.give({{0, Floats(300, 1)}, {1, gradient}});
      const sw_step_result result = trainer.step();
      EXPECT_TRUE(result.skipped != 0 && !std::isfinite(result.grad_norm));
    }
    EXPECT_EQ(trainer.counter("skipped_steps"), 2);
    trainer.train(1);
    clean.train(1);
    EXPECT_EQ(trainer.bits(), clean.bits());
  });
}

TEST(Training, ClippingSeesTheNormOfAllShards) {
  for (const int world_size : {2, 3, 4}) {
    for_each_setup(world_size, [](const Rank& rank, sw_optimizer_config config) {
      config.clip_norm = 1;
      Trainer trainer(rank, {{{0, 60}, {1, 40}}, false, 1}, with_sgd(config));
      trainer.set_group(0, settings_for(1));
      trainer.give({{0, Floats(60, 0.5)}, {1, Floats(40, 0.5)}});
      EXPECT_DOUBLE_EQ(trainer.step().grad_norm, 5);
      EXPECT_NEAR(initial_weights(1, 40)[39] - trainer.weights(1)[39], 0.1, 1e-6);
    });
  }
}

TEST(Training, DelayedCommunicationGivesTheBitsOfNoOverlap) {
  run_ranks(2, [](const Rank& rank) {
    const Net net = chain({5, 64, 7, 200, 3});
    sw_optimizer_config config = config_for(3);
    config.overlap = 0;
    Trainer plain(rank, net, config);
    plain.train(2, 2);

    // Calls run in the order in which they were made, so a barrier behind a copy holds up the rest.
    const DeviceArray<char> ballast(rank.comm, std::vector<char>(1 << 19));
    const Owned<sw_stream> side = make_stream(rank.comm);
    std::mt19937 random(rank.rank);
    const auto delay = [&] {
      usleep(random() % 200);
      ok(sw_copy(rank.comm, ballast.data(), ballast.data() + (1 << 18), random() % (1 << 18),
                 side.get()));
      ok(sw_barrier(rank.comm, side.get()));
    };
    config.overlap = 1;
    for (const int64_t bucket : {0, 1024, 1600, 1 << 20}) {
      config.bucket_bytes = bucket;
      for (config.stage = 1; config.stage <= 3; ++config.stage) {
        Trainer delayed(rank, net, config);
        delayed.train(2, 2, {.sync = SW_SYNC_NOW, .between_calls = delay});
        EXPECT_EQ(delayed.bits(), plain.bits());
      }
    }
  });
}

TEST(Training, SixteenBitWiresHalveTheBytesAndStayClose) {
  run_ranks(3, [](const Rank& rank) {
    std::vector<int64_t> sent;
    for (const sw_dtype wire : {SW_FLOAT32, SW_BFLOAT16, SW_FLOAT16}) {
      sw_optimizer_config config = config_for(2, wire == SW_FLOAT16 ? 0.5 : 0);
      config.reduce_dtype = wire;
      config.bucket_bytes = 4000;
      Trainer trainer(rank, transformer(3, 400), config);
      trainer.train(2, 2);
      trainer.expect_reference();
      sent.push_back(trainer.counter("gradient_bytes_sent"));
    }
    EXPECT_EQ(sent, (std::vector{sent[0], sent[0] / 2, sent[0] / 2}));
  });
}

TEST(Training, HalfPrecisionScalesTheLossAndBacksOff) {
  run_ranks(2, [](const Rank& rank) {
    sw_optimizer_config config = with_sgd(config_for(3));
    config.hysteresis = config.loss_scale_window = 2;
    config.min_loss_scale = 16384;
    Trainer trainer(rank, chain({100, 9}, SW_FLOAT16), config);
    trainer.set_group(0, settings_for(1000));
    const auto scale = [&] {
      double value = 0;
      ok(sw_optimizer_loss_scale(trainer.get(), &value));
      return value;
    };
    trainer.train(2);
    trainer.expect_reference();
    for (const double next : {131072, 65536, 32768, 16384}) {
      trainer.give({{1, Floats(9, kInfinity)}});
      EXPECT_TRUE(trainer.step().skipped);
      EXPECT_EQ(scale(), next);
    }
    trainer.give({{1, Floats(9, kInfinity)}});
    EXPECT_FAILS(sw_optimizer_step(trainer.get(), nullptr, 0, nullptr), SW_ERROR_NUMERIC, "16384");
    trainer.give({{1, Floats(9, 16384)}});
    EXPECT_DOUBLE_EQ(trainer.step().grad_norm, 3);
  });
}

TEST(Training, AStepInThreePartsAppliesTheCallersScale) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, chain({128, 128}), with_sgd(config));
    trainer.set_group(0, settings_for(1));
    sw_step_result result{};
    for (const double scale : {rank.rank == 0 ? 1.0 : kNan, 0.25}) {
      trainer.give({{0, Floats(128, 2)}, {1, Floats(128, 2)}});
      double squares = 0;
      EXPECT_FAILS(sw_optimizer_local_norm(trainer.get(), &squares, nullptr), SW_ERROR_STATE,
                   "finished");
      ok(sw_reducer_finish(trainer.reducer(), trainer.stream()));
      ok(sw_optimizer_local_norm(trainer.get(), &squares, trainer.stream()));
      EXPECT_EQ(squares, 4 * 128);
      ok(sw_optimizer_apply(trainer.get(), scale, &result, sizeof result, trainer.stream()));
      EXPECT_EQ(result.skipped, scale == 0.25 ? 0 : 1);
    }
    EXPECT_EQ(result.grad_norm, 32);
    EXPECT_NEAR(trainer.weights(1)[127], initial_weights(1, 128)[127] - 0.5, 1e-6);
  });
}

TEST(Training, MasterWeightsFollowEditsAndKeepTheirPrecisionElsewhere) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, {{{0, 128, SW_BFLOAT16}, {0, 128, SW_BFLOAT16}, {1, 128}}}, config);
    trainer.train(1);
    ok(sw_stream_synchronize(trainer.stream()));
    const Floats precise = trainer.state(0, SW_STATE_MASTER);
    const std::vector<int32_t> units{0, 1};
    ok(sw_partition_gather(trainer.partition(), units.data(), 2, nullptr));
    const std::vector<std::uint16_t> twos(256, 0x4000);
    for (const int tensor : {1, 2}) {
      void* whole = nullptr;
      ok(sw_partition_data(trainer.partition(), tensor, &whole));
      if (rank.rank == 1)
        ok(sw_copy(rank.comm, twos.data(), whole, int64_t{256} * tensor, nullptr));
    }
    ok(sw_partition_commit(trainer.partition(), units.data(), 2, 1, nullptr));
    ok(sw_partition_release(trainer.partition(), units.data(), 2, nullptr));
    EXPECT_EQ(trainer.state(0, SW_STATE_MASTER), precise);
    trainer.set_group(0, settings_for(0));
    trainer.give({{0, Floats(128, 1)}, {1, Floats(128, 1)}, {2, Floats(128, 1)}});
    trainer.step();
    EXPECT_EQ(trainer.weights(1), Floats(128, 2));
    EXPECT_EQ(trainer.weights(2), Floats(128, 2 + 0x1p-8));
  });
}

TEST(Training, MasterWeightsFollowAPublishedEditOfTheShards) {
  for_each_setup(2, [](const Rank& rank, sw_optimizer_config config) {
    Trainer trainer(rank, {{{0, 128, SW_BFLOAT16}, {1, 128}}}, config);
    const std::vector<std::uint16_t> twos(128, 0x4000);
    for (const int tensor : {0, 1}) {
      sw_shard shard{};
      ok(sw_partition_shard(trainer.partition(), tensor, &shard));
      ok(sw_copy(rank.comm, twos.data(), shard.data, shard.count * (2 + 2 * tensor), nullptr));
    }
    ok(sw_partition_publish(trainer.partition(), nullptr));
    trainer.set_group(0, settings_for(0));
    trainer.give({{0, Floats(128, 1)}, {1, Floats(128, 1)}});
    trainer.step();
    EXPECT_EQ(trainer.weights(0), Floats(128, 2));
    EXPECT_EQ(trainer.weights(1), Floats(128, 2 + 0x1p-8));
  });
}

TEST(Training, StateThatTheCallerKeptResumesBitForBit) {
  for_each_setup(3, [](const Rank& rank, sw_optimizer_config config) {
    const Net net{{{0, 300, SW_BFLOAT16}, {0, 5}, {1, 200}}};
    Trainer first(rank, net, config);
    Trainer second(rank, net, config_for(config.stage % 3 + 1, 1 - config.offload_ratio));
    first.train(2);
    for (int tensor = 0; tensor < net.size(); ++tensor) {
      const int64_t steps = first.steps_of(tensor);
      for (const sw_state kind : {SW_STATE_MASTER, SW_STATE_MOMENT1, SW_STATE_MOMENT2}) {
        ok(sw_optimizer_write_state(second.get(), tensor, kind, first.state(tensor, kind).data(),
                                    &steps, nullptr));
      }
    }
    ok(sw_partition_publish(second.partition(), nullptr));
    ok(sw_optimizer_set_loss_scale(second.get(), 4));
    first.give({{0, Floats(300, 1)}, {2, Floats(200, -1)}});
    second.give({{0, Floats(300, 4)}, {2, Floats(200, -4)}});
    EXPECT_EQ(first.step().grad_norm, second.step().grad_norm);
    EXPECT_EQ(first.bits(), second.bits());
  });
}

}  // namespace
}  // namespace sw::test
