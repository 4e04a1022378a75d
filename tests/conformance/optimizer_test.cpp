// What the optimizer sends and holds, and how it refuses.
#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

sw_status try_create(const Rank& rank, const Net& net, const sw_optimizer_config& config) {
  sw_optimizer* optimizer = nullptr;
  const sw_status status = sw_optimizer_create(rank.comm, describe(net).get(), &config, &optimizer);
  EXPECT_EQ(optimizer == nullptr, status != SW_OK);
  sw_optimizer_destroy(optimizer);
  return status;
}

TEST(Optimizer, StageOneSendsNothingBeforeTheBoundaryAndAQuarterOfStageTwo) {
  run_ranks(4, [](const Rank& rank) {
    const Net net = chain({1024, 2048, 1024});
    constexpr int64_t kModel = 4096 * 4 * 3 / 4;
    for (const int stage : {1, 2, 3}) {
      Trainer trainer(rank, net, config_for(stage));
      trainer.train(1);
      const int64_t calls = counter_of(rank.comm, "calls");
      const int64_t before = counter_of(rank.comm, "bytes_sent");
      for (int pass = 0; pass < 4; ++pass) trainer.accumulate();
      EXPECT_EQ(counter_of(rank.comm, "calls") == calls, stage == 1);
      trainer.step();
      EXPECT_EQ(trainer.counter("gradient_bytes_sent") - kModel, (stage == 1 ? 1 : 4) * kModel);
      const int64_t sent = counter_of(rank.comm, "bytes_sent") - before;
      if (stage < 3) {
        EXPECT_EQ(sent, (stage == 1 ? 2 : 5) * kModel);
      } else {
        EXPECT_LT(sent, 12 * kModel);
      }
    }
  });
}

TEST(Optimizer, CountsTheBytesThatLeaveEachMachine) {
  if (test_device() != SW_DEVICE_HOST || ranks_are_threads())
    GTEST_SKIP() << "needs host processes";
  const ScopedVariable machines("SHARDWIRE_TEST_MACHINES", "abc");
  const ScopedVariable transport("SHARDWIRE_TRANSPORT", "tcp");
  for (const std::string order : {"rank", "machine"}) {
    const ScopedVariable sums("SHARDWIRE_SUM_ORDER", order.c_str());
    run_ranks(6, [&](const Rank& rank) {
      constexpr int64_t kParameters = 240'000;
      Trainer trainer(rank, chain({kParameters}), config_for(2));
      const int64_t before = trainer.counter("bytes_between_machines");
      trainer.train(1, 2);
      ok(sw_barrier(rank.comm, nullptr));  // The step's gather may still be under way.
      // Two passes and a gather. Each of a machine's two ranks sends half.
      const int copies = 2 * (order == "rank" ? 2 : 1) + 1;
      const double expected = copies * (4.0 * kParameters) * 2 / 3 / 2;
      EXPECT_NEAR(trainer.counter("bytes_between_machines") - before, expected, 0.03 * expected);
    });
  }
}

TEST(Optimizer, EveryGatherIsPrefetchedFromTheSecondPassOn) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, transformer(6, 500), config_for(3));
    trainer.train(1);
    EXPECT_EQ(trainer.counter("prefetch_misses"), 14);
    trainer.train(3, 2);
    EXPECT_EQ(trainer.counter("prefetch_misses"), 14);
    EXPECT_EQ(trainer.counter("prefetch_hits"), 6 * 14);
    // The outer unit and the last two blocks stay gathered between forward and backward.
    EXPECT_EQ(trainer.counter("gathers"), 14 + 6 * 11);
    EXPECT_EQ(trainer.counter("spill_bytes"), 0);
  });
}

TEST(Optimizer, EvaluationCostsTrainingNeitherBitsNorHits) {
  run_ranks(2, [](const Rank& rank) {
    Trainer plain(rank, transformer(4, 300), config_for(3));
    Trainer trainer(rank, transformer(4, 300), config_for(3));
    plain.train(4);
    trainer.train(2);
    for (int pass = 0; pass < 5; ++pass) trainer.evaluate({0, 1, 3, 4});
    const int64_t misses = trainer.counter("prefetch_misses");
    trainer.train(2);
    EXPECT_EQ(trainer.counter("prefetch_misses"), misses);
    EXPECT_EQ(trainer.bits(), plain.bits());
  });
}

TEST(Optimizer, StageThreeHoldsSixteenBytesAParameterOverW) {
  run_ranks(4, [](const Rank& rank) {
    constexpr int64_t kUnit = 4096;
    for (const sw_dtype dtype : {SW_FLOAT32, SW_BFLOAT16}) {
      sw_optimizer_config config = config_for(3);
      config.bucket_bytes = config.prefetch_bytes = kUnit * 4;
      Trainer trainer(rank, chain(std::vector<int64_t>(12, kUnit), dtype), config);
      trainer.train(3);
      const int64_t state = trainer.counter("state_bytes");
      EXPECT_EQ(state, 12 * kUnit * 16 / 4);
      EXPECT_LE(trainer.counter("device_bytes") - state,
                2 * config.bucket_bytes + config.prefetch_bytes + kUnit * 4);
      EXPECT_EQ(trainer.counter("spill_bytes"), 0);
    }
  });
}

TEST(Optimizer, FrozenTensorsTakeNoStateAndStayWithinTheBudget) {
  run_ranks(2, [](const Rank& rank) {
    Net net = chain(std::vector<int64_t>(17, 1024));
    for (int tensor = 1; tensor < 17; ++tensor) net.tensors[tensor].group = SW_FROZEN;
    sw_optimizer_config config = config_for(3);
    config.prefetch_bytes = 8192;
    Trainer trainer(rank, net, config);
    trainer.train(3);
    EXPECT_EQ(trainer.counter("state_bytes"), 512 * (16 + 16 * 4));
    EXPECT_EQ(trainer.counter("gathered_bytes_peak"), 8192 + 4096);
    trainer.expect_reference();
  });
}

TEST(Optimizer, DeferringSpillsOnceAndGivesTheMemoryBack) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, transformer(8, 500), config_for(3));
    trainer.train(1, 2, {.sync = SW_SYNC_DEFER});
    const int64_t spill = trainer.counter("spill_bytes");
    EXPECT_GT(spill, 0);
    trainer.train(2, 2, {.sync = SW_SYNC_DEFER});
    EXPECT_EQ(trainer.counter("spill_bytes"), spill);
    trainer.train(2);
    EXPECT_EQ(trainer.counter("spill_bytes"), 0);
    trainer.expect_reference();
  });
}

TEST(Optimizer, FiftyLivesLeaveNoBytesThreadsOrDescriptors) {
  if (ranks_are_threads()) GTEST_SKIP() << "threads and descriptors are counted for each process";
  run_ranks(2, [](const Rank& rank) {
    const auto live = [&](int i) {
      Trainer(rank, transformer(2, 100, SW_BFLOAT16), config_for(1 + i % 3, i % 2 * 0.5)).train(1);
    };
    for (int i = 0; i < 6; ++i) live(i);
    const auto threads = thread_count();
    const auto descriptors = descriptor_count();
    for (int i = 0; i < 50; ++i) live(i);
    for (const sw_tier tier : {SW_TIER_DEVICE, SW_TIER_HOST}) {
      int64_t bytes = -1;
      ok(sw_memory_usage(rank.comm, tier, &bytes, nullptr));
      EXPECT_EQ(bytes, 0);
    }
    EXPECT_TRUE(eventually([&] { return thread_count() <= threads; }));
    EXPECT_EQ(descriptor_count(), descriptors);
    // A rank that leaves closes sockets in its peer, which may still be counting.
    ok(sw_barrier(rank.comm, nullptr));
  });
}

TEST(Optimizer, MayBeDestroyedWithWorkInFlight) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, transformer(4, 3000), config_for(3, 0.5));
    trainer.train(1);
    ok(sw_optimizer_begin_pass(trainer.get(), SW_PASS_FORWARD, SW_SYNC_DEFAULT, trainer.stream()));
    ok(sw_optimizer_enter(trainer.get(), 0, trainer.stream()));
    EXPECT_GT(trainer.counter("gathered_bytes"), 3000 * 4);
  });
}

TEST(Optimizer, EmptyGroupsAreKeptInOrder) {
  run_ranks(2, [](const Rank& rank) {
    sw_optimizer_config config = config_for(2);
    config.groups = 3;
    Trainer trainer(rank, {{{0, 50, SW_FLOAT32, 1}}}, config);
    for (const int group : {0, 1, 2}) trainer.set_group(group, settings_for(0.01 * (group + 1)));
    trainer.train(1);
    trainer.expect_reference();
    sw_group_settings settings{};
    ok(sw_optimizer_get_group(trainer.get(), 2, &settings, sizeof settings));
    EXPECT_EQ(settings.lr, 0.03);
  });
}

TEST(Optimizer, RanksThatDifferAreAllToldHow) {
  run_ranks(2, [](const Rank& rank) {
    const Net net = chain({64});
    EXPECT_FAILS(try_create(rank, net, config_for(2 + rank.rank)), SW_ERROR_MISMATCH,
                 "rank 0 has stage 2, rank 1 has stage 3");
    EXPECT_FAILS(try_create(rank, net, config_for(3 + rank.rank)), SW_ERROR_ARGUMENT, "stage is 4");
    Trainer trainer(rank, net, config_for(3));
    trainer.set_group(0, settings_for(0.01 + rank.rank));
    trainer.accumulate();
    EXPECT_FAILS(sw_optimizer_step(trainer.get(), nullptr, 0, nullptr), SW_ERROR_MISMATCH,
                 "such as lr");
    trainer.set_group(0, settings_for(0.01));
    trainer.step();
    trainer.expect_reference();
  });
}

TEST(Optimizer, RefusesBadSettingsByName) {
  run_ranks(1, [](const Rank& rank) {
    const auto refused = [&](auto field, auto value, const char* text) {
      sw_optimizer_config config = config_for(2);
      config.*field = value;
      EXPECT_FAILS(try_create(rank, {{{0, 8, SW_FLOAT32, 1}}}, config), SW_ERROR_ARGUMENT, text);
    };
    using C = sw_optimizer_config;
    refused(&C::size, 3U, "size 3");
    refused(&C::algorithm, 9, "sw_algorithm");
    refused(&C::groups, 1, "needs 2");
    refused(&C::clip_norm, -1.0, "clip_norm");
    refused(&C::bucket_bytes, -2, "bucket_bytes");
    refused(&C::prefetch_bytes, INT64_MAX, "prefetch_bytes");
    refused(&C::reduce_dtype, SW_INT32, "reduce_dtype");
    refused(&C::offload_ratio, 1.5, "offload_ratio");
    refused(&C::offload_params, 1, "needs stage 3");
    refused(&C::loss_scale, 0.0, "loss_scale");
    refused(&C::hysteresis, 0, "hysteresis");
  });
}

TEST(Optimizer, RefusesBadCallsAndCarriesOn) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, {{{0, 70}, {1, 5, SW_FLOAT32, SW_FROZEN}}}, config_for(3));
    sw_optimizer* o = trainer.get();
    const DeviceArray<float> g(rank.comm, Floats(70));
    EXPECT_FAILS(sw_optimizer_step(nullptr, nullptr, 0, nullptr), SW_ERROR_ARGUMENT,
                 "optimizer is null");
    EXPECT_FAILS(sw_optimizer_enter(o, 0, nullptr), SW_ERROR_STATE, "outside a pass");
    EXPECT_FAILS(sw_optimizer_end_pass(o, nullptr), SW_ERROR_STATE, "no pass");
    EXPECT_FAILS(sw_optimizer_begin_pass(o, 7, 0, nullptr), SW_ERROR_ARGUMENT, "sw_pass");
    EXPECT_FAILS(sw_optimizer_begin_pass(o, 0, -1, nullptr), SW_ERROR_ARGUMENT, "sw_sync");
    EXPECT_FAILS(sw_optimizer_add_gradient(o, 0, g.data(), SW_FLOAT32, nullptr), SW_ERROR_STATE,
                 "outside a backward pass");
    EXPECT_FAILS(sw_optimizer_apply(o, 1, nullptr, 0, nullptr), SW_ERROR_STATE, "finished");

    ok(sw_optimizer_begin_pass(o, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
    EXPECT_FAILS(sw_optimizer_begin_pass(o, 0, 0, nullptr), SW_ERROR_STATE, "ended first");
    EXPECT_FAILS(sw_optimizer_step(o, nullptr, 0, nullptr), SW_ERROR_STATE, "ended first");
    EXPECT_FAILS(sw_optimizer_enter(o, 2, nullptr), SW_ERROR_ARGUMENT, "no unit 2");
    EXPECT_FAILS(sw_optimizer_leave(o, 1, nullptr), SW_ERROR_STATE, "not entered");
    EXPECT_FAILS(sw_optimizer_add_gradient(o, 1, g.data(), SW_FLOAT32, nullptr), SW_ERROR_ARGUMENT,
                 "frozen");
    EXPECT_FAILS(sw_optimizer_add_gradient(o, 0, nullptr, SW_FLOAT32, nullptr), SW_ERROR_ARGUMENT,
                 "null");
    EXPECT_FAILS(sw_optimizer_add_gradient(o, 0, g.data(), SW_INT32, nullptr), SW_ERROR_ARGUMENT,
                 "int32");
    EXPECT_FAILS(sw_optimizer_add_gradient(o, 0, reinterpret_cast<const char*>(g.data()) + 2,
                                           SW_FLOAT32, nullptr),
                 SW_ERROR_ARGUMENT, "not aligned");
    EXPECT_FAILS(sw_optimizer_add_gradient(o, -1, g.data(), 0, nullptr), SW_ERROR_ARGUMENT,
                 "negative");
    ok(sw_optimizer_end_pass(o, nullptr));

    sw_group_settings settings = settings_for(-1);
    EXPECT_FAILS(sw_optimizer_set_group(o, 0, &settings), SW_ERROR_ARGUMENT, "lr is -1");
    EXPECT_FAILS(sw_optimizer_set_group(o, 1, &settings), SW_ERROR_ARGUMENT, "no group 1");
    EXPECT_FAILS(sw_partition_destroy(trainer.partition()), SW_ERROR_ARGUMENT,
                 "belongs to an optimizer");
    EXPECT_FAILS(sw_reducer_destroy(trainer.reducer()), SW_ERROR_ARGUMENT,
                 "belongs to an optimizer");
    int64_t value = 0;
    EXPECT_FAILS(sw_optimizer_counter(o, "hits", &value), SW_ERROR_ARGUMENT, "prefetch_hits");
    trainer.train(2);
    trainer.expect_reference();
  });
}

TEST(Optimizer, RefusesBadStateAndALossScaleThatRanksDoNotShare) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, {{{0, 70}, {1, 5, SW_FLOAT32, SW_FROZEN}}}, config_for(3));
    sw_optimizer* o = trainer.get();
    const int64_t steps = -1;
    EXPECT_FAILS(sw_optimizer_write_state(o, 0, 0, nullptr, &steps, nullptr), SW_ERROR_ARGUMENT,
                 "steps is negative");
    EXPECT_FAILS(sw_optimizer_write_state(o, 1, 0, nullptr, nullptr, nullptr), SW_ERROR_ARGUMENT,
                 "frozen");
    EXPECT_FAILS(sw_optimizer_set_loss_scale(o, 0), SW_ERROR_ARGUMENT, "2^-64");
    ok(sw_optimizer_set_loss_scale(o, 1 + rank.rank));
    trainer.accumulate();
    EXPECT_FAILS(sw_optimizer_set_loss_scale(o, 1), SW_ERROR_STATE, "while there are gradients");
    EXPECT_FAILS(sw_optimizer_step(o, nullptr, 0, trainer.stream()), SW_ERROR_MISMATCH,
                 "1 on rank 0 but 2 on rank 1");
  });
}

TEST(Optimizer, ARefusalByThePrefetcherOrTheReducerLeavesTheOtherAsItWas) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, chain({70}), config_for(3));
    sw_optimizer* o = trainer.get();
    ok(sw_prefetch_begin_pass(trainer.partition(), SW_PASS_EVALUATE, nullptr));
    ok(sw_prefetch_enter(trainer.partition(), 0, nullptr));
    EXPECT_FAILS(sw_optimizer_begin_pass(o, 0, 0, nullptr), SW_ERROR_STATE, "ended first");
    EXPECT_FAILS(sw_optimizer_leave(o, 0, nullptr), SW_ERROR_STATE, "not entered");
    EXPECT_FAILS(sw_optimizer_end_pass(o, nullptr), SW_ERROR_STATE, "no pass");
    ok(sw_prefetch_leave(trainer.partition(), 0, nullptr));
    ok(sw_prefetch_end_pass(trainer.partition(), nullptr));

    ok(sw_reducer_begin_pass(trainer.reducer(), SW_PASS_EVALUATE, SW_SYNC_DEFAULT, nullptr));
    EXPECT_FAILS(sw_optimizer_enter(o, 0, nullptr), SW_ERROR_STATE, "outside a pass");
    EXPECT_FAILS(sw_reducer_leave(trainer.reducer(), 0, nullptr), SW_ERROR_STATE, "not entered");
    ok(sw_reducer_end_pass(trainer.reducer(), nullptr));
    trainer.train(1);
    trainer.expect_reference();
  });
}

TEST(Optimizer, ThePhaseFollowsPassesAndGradients) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, chain({70}), config_for(3));
    sw_optimizer* o = trainer.get();
    const auto phase = [&] {
      sw_phase found{};
      ok(sw_optimizer_get_phase(o, &found, sizeof found));
      return std::vector<int64_t>{found.pass, found.gradients, found.backward_passes};
    };
    using Phase = std::vector<int64_t>;
    EXPECT_EQ(phase(), (Phase{SW_PASS_NONE, SW_GRADIENTS_NONE, 0}));
    trainer.accumulate({.sync = SW_SYNC_DEFER});
    EXPECT_EQ(phase(), (Phase{SW_PASS_NONE, SW_GRADIENTS_LOCAL, 1}));
    ok(sw_optimizer_begin_pass(o, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
    EXPECT_EQ(phase(), (Phase{SW_PASS_BACKWARD, SW_GRADIENTS_REDUCING, 2}));
    ok(sw_optimizer_end_pass(o, nullptr));
    EXPECT_EQ(phase(), (Phase{SW_PASS_NONE, SW_GRADIENTS_REDUCED, 2}));
    ok(sw_reducer_finish(trainer.reducer(), nullptr));
    EXPECT_EQ(phase(), (Phase{SW_PASS_NONE, SW_GRADIENTS_FINISHED, 2}));
    trainer.step();
    EXPECT_EQ(phase(), (Phase{SW_PASS_NONE, SW_GRADIENTS_NONE, 0}));
  });
}

TEST(Optimizer, ARecomputedUnitIsWholeAndStaysOpenForItsGradients) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, chain({70}), config_for(3));
    sw_optimizer* o = trainer.get();
    EXPECT_FAILS(sw_optimizer_begin_recompute(o, 0, nullptr), SW_ERROR_STATE, "outside a pass");
    trainer.evaluate({0}, SW_PASS_FORWARD);
    void* whole = nullptr;
    ok(sw_optimizer_begin_pass(o, SW_PASS_BACKWARD, SW_SYNC_DEFAULT, nullptr));
    ok(sw_optimizer_begin_recompute(o, 0, nullptr));
    ok(sw_partition_data(trainer.partition(), 0, &whole));
    EXPECT_EQ(read_floats(rank.comm, whole, 70), initial_weights(0, 70));
    ok(sw_optimizer_end_recompute(o, 0, nullptr));
    EXPECT_EQ(trainer.counter("buckets"), 0);
    ok(sw_optimizer_enter(o, 0, nullptr));
    ok(sw_optimizer_leave(o, 0, nullptr));
    EXPECT_EQ(trainer.counter("buckets"), 1);
    ok(sw_optimizer_end_pass(o, nullptr));
  });
}

TEST(Optimizer, GradientsThatOneRankClearsAloneStopTheStepOnAll) {
  run_ranks(3, [](const Rank& rank) {
    for (const int stage : {1, 2, 3}) {
      Trainer trainer(rank, chain({70, 9}), config_for(stage));
      for (const int passes_after : {0, 1}) {
        trainer.give({{0, Floats(70, 1)}});
        if (rank.rank == 1) ok(sw_reducer_clear(trainer.reducer(), trainer.stream()));
        for (int i = 0; i < passes_after; ++i) trainer.give({{0, Floats(70, 1)}});
        EXPECT_FAILS(sw_optimizer_step(trainer.get(), nullptr, 0, trainer.stream()),
                     SW_ERROR_MISMATCH, "cleared their gradients");
      }
      // Neither a clear that loses nothing nor gradients that only one rank had make a difference.
      if (rank.rank == 1) ok(sw_reducer_clear(trainer.reducer(), trainer.stream()));
      trainer.train(1);
      // At stage 3 a pass gathers, so one rank can't make it alone.
      if (rank.rank == 2 && stage < 3) trainer.give({{0, Floats(70, 1)}}, SW_SYNC_DEFER);
      ok(sw_reducer_clear(trainer.reducer(), trainer.stream()));
      trainer.train(1);
      trainer.expect_reference();
    }
  });
}

TEST(Optimizer, AForwardPassOfOneRankOnHeldUnitsLeavesTheRanksInStep) {
  run_ranks(2, [](const Rank& rank) {
    Trainer trainer(rank, chain({90, 90, 90, 90, 90}), config_for(3));
    const std::vector<int32_t> all{0, 1, 2, 3, 4};
    trainer.train(1);
    ok(sw_partition_gather(trainer.partition(), all.data(), 5, trainer.stream()));
    if (rank.rank == 0) trainer.evaluate(all, SW_PASS_FORWARD);
    ok(sw_partition_release(trainer.partition(), all.data(), 5, trainer.stream()));
    trainer.train(1);
    trainer.expect_reference();
  });
}

TEST(Optimizer, AConfigFromANewerHeaderIsRefusedOnlyIfItSetsANewField) {
  run_ranks(1, [](const Rank& rank) {
    struct Newer {
      sw_optimizer_config known;
      int64_t added;
    } config{{}, 7};
    ok(sw_optimizer_config_init(&config.known, sizeof config));
    EXPECT_OK(try_create(rank, chain({8}), config.known));
    config.added = 7;
    EXPECT_FAILS(try_create(rank, chain({8}), config.known), SW_ERROR_ARGUMENT, "newer version");
  });
}

}  // namespace
}  // namespace sw::test
