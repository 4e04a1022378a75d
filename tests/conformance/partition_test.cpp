// Partitioned buffers and the prefetcher, with no optimizer.
#include <atomic>
#include <map>

#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

sw_partition_config released() {
  sw_partition_config config;
  ok(sw_partition_config_init(&config, sizeof config));
  config.keep_bytes = 0;
  return config;
}

Owned<sw_partition> make(const Rank& rank, const Net& net,
                         const sw_partition_config& config = released()) {
  sw_partition* partition = nullptr;
  ok(sw_partition_create(rank.comm, describe(net).get(), &config, &partition));
  write_initial_weights(partition, net);
  return {partition, sw_partition_destroy};
}

// Runs a pass over a chain, and checks what each use saw. Returns the pass's misses.
int64_t run_pass(const Rank& rank, const Owned<sw_partition>& partition, int64_t count,
                 const std::vector<int>& units) {
  const int64_t misses = counter_of(partition.get(), "prefetch_misses");
  const DeviceArray<float> seen(rank.comm, Floats(count * units.size()));
  const Owned<sw_stream> stream = make_stream(rank.comm);
  Floats expected;
  ok(sw_prefetch_begin_pass(partition.get(), SW_PASS_EVALUATE, stream.get()));
  for (const int unit : units) {
    void* whole = nullptr;
    ok(sw_prefetch_enter(partition.get(), unit, stream.get()));
    ok(sw_partition_data(partition.get(), unit, &whole));
    ok(sw_copy(rank.comm, whole, seen.data() + expected.size(), count * 4, stream.get()));
    ok(sw_prefetch_leave(partition.get(), unit, stream.get()));
    for (const float value : initial_weights(unit, count)) expected.push_back(value);
  }
  ok(sw_prefetch_end_pass(partition.get(), stream.get()));
  ok(sw_stream_synchronize(stream.get()));
  EXPECT_TRUE(seen.read() == expected);
  return counter_of(partition.get(), "prefetch_misses") - misses;
}

TEST(Partition, FiveElementsOnFourRanksLeaveTwoTwoOneAndNone) {
  run_ranks(4, [](const Rank& rank) {
    const auto partition = make(rank, {{{0, 5}}, false, 1});
    sw_shard shard{};
    ok(sw_partition_shard(partition.get(), 0, &shard));
    EXPECT_EQ(shard.count, (std::vector{2, 2, 1, 0}[rank.rank]));
    const int32_t unit = 0;
    void* whole = nullptr;
    ok(sw_partition_gather(partition.get(), &unit, 1, nullptr));
    ok(sw_partition_data(partition.get(), 0, &whole));
    Floats padded = initial_weights(0, 5);
    padded.resize(8);
    EXPECT_EQ(read_floats(rank.comm, whole, 8), padded);
    EXPECT_EQ(counter_of(partition.get(), "gather_bytes_sent"), 3 * 2 * 4);
  });
}

TEST(Partition, SizesThatPadAlikeStillHaveToAgree) {
  run_ranks(2, [](const Rank& rank) {
    sw_partition* partition = nullptr;
    EXPECT_FAILS(sw_partition_create(rank.comm, describe({{{0, 13 + rank.rank}}, false, 1}).get(),
                                     nullptr, &partition),
                 SW_ERROR_MISMATCH, "rank 0 has tensor \"t0\" (13 x float32");
    EXPECT_CONTAINS(sw_last_error(), "rank 1 has tensor \"t0\" (14 x float32");
  });
}

TEST(Partition, RanksMayWriteOnlyTheirShardsAndPublish) {
  run_ranks(3, [](const Rank& rank) {
    const Net net{{{0, 700, SW_FLOAT16}, {0, 5}, {1, 100000, SW_BFLOAT16}}};
    for (const int32_t offload : {0, 1}) {
      sw_partition_config config = released();
      config.keep_bytes = 10000;
      config.offload = offload;
      const auto partition = make(rank, net, config);
      for (int tensor = 0; tensor < net.size(); ++tensor) {
        sw_shard shard{};
        ok(sw_partition_shard(partition.get(), tensor, &shard));
        EXPECT_EQ(shard.tier, tensor == 2 ? offload : SW_TIER_DEVICE);
        const Floats fresh = initial_weights(9, net.at(tensor).count);
        ok(sw_partition_write(partition.get(), tensor, shard.begin, shard.count,
                              fresh.data() + shard.begin, SW_FLOAT32, nullptr));
      }
      ok(sw_partition_publish(partition.get(), nullptr));
      for (int tensor = 0; tensor < net.size(); ++tensor) {
        Floats expected = initial_weights(9, net.at(tensor).count);
        for (float& value : expected) value = round_to(net.at(tensor).dtype, value);
        EXPECT_TRUE(read_tensor(partition.get(), net, tensor) == expected);
      }
    }
  });
}

TEST(Partition, SeveralUnitsGatherInOneCallAndGathersNest) {
  run_ranks(2, [](const Rank& rank) {
    const auto partition = make(rank, chain({100, 200, 300, 400}));
    const std::vector<int32_t> units{3, 0, 2, 3};
    const int64_t before = counter_of(rank.comm, "calls");
    ok(sw_partition_gather(partition.get(), units.data(), 4, nullptr));
    EXPECT_EQ(counter_of(rank.comm, "calls") - before, 1);
    ok(sw_partition_release(partition.get(), units.data(), 3, nullptr));
    void* whole = nullptr;
    EXPECT_FAILS(sw_partition_data(partition.get(), 2, &whole), SW_ERROR_STATE, "neither gathered");
    EXPECT_FAILS(sw_partition_release(partition.get(), units.data(), 2, nullptr), SW_ERROR_STATE,
                 "more often");
    ok(sw_partition_data(partition.get(), 3, &whole));
    EXPECT_EQ(read_floats(rank.comm, whole, 400), initial_weights(3, 400));
    ok(sw_partition_release(partition.get(), units.data(), 1, nullptr));
    EXPECT_EQ(counter_of(partition.get(), "gathered_bytes"), 0);
  });
}

TEST(Partition, TheCallersMemoryIsAcquiredAndReleasedInPairs) {
  struct Ledger {
    DeviceArray<float> memory;
    std::map<int32_t, void*> lent;
    bool empty = false;
  };
  const Shared<std::atomic<int>> gathered;
  run_ranks(2, [&](const Rank& rank) {
    Ledger lender{{rank.comm, Floats(512)}, {}};
    sw_partition_config config = released();
    config.memory = {[](void* user, int32_t buffer, int64_t bytes) -> void* {
                       auto& self = *static_cast<Ledger*>(user);
                       EXPECT_EQ(bytes, 512);
                       EXPECT_EQ(self.lent.count(buffer), 0U);
                       if (self.empty) return nullptr;
                       return self.lent[buffer] = self.memory.data() + int64_t{128} * buffer;
                     },
                     [](void* user, int32_t buffer, void* data) {
                       EXPECT_EQ(static_cast<Ledger*>(user)->lent.extract(buffer).mapped(), data);
                     },
                     &lender};
    auto partition = make(rank, chain({100, 100, 100, 100}), config);
    for (int pass = 0; pass < 3; ++pass) run_pass(rank, partition, 100, {0, 1, 2, 3});
    EXPECT_TRUE(lender.lent.empty());

    const std::vector<int32_t> units{0, 1};
    ok(sw_partition_gather(partition.get(), units.data(), 1, nullptr));
    // Not a barrier: on CUDA, one that has ended may still report a peer's next failure.
    ++*gathered;
    ASSERT_TRUE(eventually([&] { return *gathered == rank.size; }));
    lender.empty = true;
    EXPECT_NE(sw_partition_gather(partition.get(), units.data(), 2, nullptr), SW_OK);
    EXPECT_CONTAINS(sw_last_error(), "the acquire callback gave no memory");
    partition.reset();
    EXPECT_TRUE(lender.lent.empty());
  });
}

TEST(Prefetch, ADepartureIsServedOnDemandAndRelearned) {
  run_ranks(3, [](const Rank& rank) {
    for (const int32_t offload : {0, 1}) {
      sw_partition_config config = released();
      config.offload = offload;
      const auto partition = make(rank, chain(std::vector<int64_t>(6, 500)), config);
      EXPECT_EQ(run_pass(rank, partition, 500, {0, 1, 2, 3, 4, 5}), 6);
      EXPECT_EQ(run_pass(rank, partition, 500, {0, 1, 2, 3, 4, 5}), 0);
      EXPECT_EQ(run_pass(rank, partition, 500, {0, 1, 5, 5, 4, 0}), 4);
      const int64_t gathers = counter_of(partition.get(), "gathers");
      EXPECT_EQ(run_pass(rank, partition, 500, {0, 1, 5, 5, 4, 0}), 0);
      EXPECT_EQ(counter_of(partition.get(), "gathers") - gathers, 5);
      EXPECT_EQ(counter_of(partition.get(), "gathered_bytes_peak"), 2 * 576 * 4);
      EXPECT_EQ(counter_of(partition.get(), "spill_bytes"), 0);
    }
  });
}

TEST(Prefetch, RanksMayRunDifferentPassesWhileEverythingIsHeld) {
  run_ranks(2, [](const Rank& rank) {
    const auto partition = make(rank, chain({90, 90, 90}));
    run_pass(rank, partition, 90, {0, 1, 2});
    const std::vector<int32_t> all{0, 1, 2};
    ok(sw_partition_gather(partition.get(), all.data(), 3, nullptr));
    for (int token = 0; token < 2 + 3 * rank.rank; ++token)
      run_pass(rank, partition, 90, {2, rank.rank});
    ok(sw_partition_release(partition.get(), all.data(), 3, nullptr));
    EXPECT_EQ(run_pass(rank, partition, 90, {0, 1, 2}), 0);
  });
}

TEST(Prefetch, RanksMayEnterDifferentUnitsInDifferentNumbersOfPasses) {
  run_ranks(3, [](const Rank& rank) {
    const auto partition = make(rank, chain({90, 90, 90}));
    for (int pass = 0; pass < 2 * rank.rank; ++pass) run_pass(rank, partition, 90, {rank.rank, 0});
    ok(sw_prefetch_join(partition.get(), SW_JOIN_ALL, nullptr));
    ok(sw_barrier(rank.comm, nullptr));
  });
}

TEST(Prefetch, AUnitThatOneRankEntersAndAnotherGathersIsAnErrorOnBoth) {
  run_ranks(2, [](const Rank& rank) {
    const auto partition = make(rank, chain({90}));
    const int32_t unit = 0;
    ok(sw_prefetch_begin_pass(partition.get(), SW_PASS_FORWARD, nullptr));
    EXPECT_FAILS(rank.rank == 0 ? sw_prefetch_enter(partition.get(), unit, nullptr)
                                : sw_partition_gather(partition.get(), &unit, 1, nullptr),
                 SW_ERROR_MISMATCH, "u0 (to hold)");
  });
}

TEST(Prefetch, UnitsOfOneNameAreToldApart) {
  run_ranks(2, [](const Rank& rank) {
    const Owned<sw_model> model = describe({});
    const int64_t count = 90;
    for (int32_t unit = 0, id = 0; unit < 2; ++unit) {
      ok(sw_model_add_unit(model.get(), "block", 0, &id));
      ok(sw_model_add_tensor(model.get(), unit, std::to_string(unit).c_str(), SW_FLOAT32, &count, 1,
                             0, &id));
    }
    const sw_partition_config config = released();
    sw_partition* raw = nullptr;
    ok(sw_partition_create(rank.comm, model.get(), &config, &raw));
    const Owned<sw_partition> partition(raw, sw_partition_destroy);
    EXPECT_FAILS(sw_partition_gather(raw, &rank.rank, 1, nullptr), SW_ERROR_MISMATCH, "block #1");
  });
}

TEST(Prefetch, EvaluationFreesWhatAnEarlierGatherSpilled) {
  run_ranks(2, [](const Rank& rank) {
    const auto partition = make(rank, chain({90, 90, 90, 90}));
    const std::vector<int32_t> all{0, 1, 2, 3};
    ok(sw_partition_gather(partition.get(), all.data(), 4, nullptr));
    ok(sw_partition_release(partition.get(), all.data(), 4, nullptr));
    EXPECT_GT(counter_of(partition.get(), "spill_bytes"), 0);
    for (int pass = 0; pass < 2; ++pass) run_pass(rank, partition, 90, all);
    EXPECT_EQ(counter_of(partition.get(), "spill_bytes"), 0);
  });
}

TEST(Partition, RefusesBadArguments) {
  run_ranks(1, [](const Rank& rank) {
    const auto partition = make(rank, chain({10}));
    sw_partition* p = partition.get();
    const Floats values(10);
    const int32_t unit = 0;
    EXPECT_FAILS(sw_partition_write(p, 0, 5, 6, values.data(), 0, nullptr), SW_ERROR_ARGUMENT,
                 "outside");
    EXPECT_FAILS(sw_partition_write(p, 0, 1, INT64_MAX, values.data(), 0, nullptr),
                 SW_ERROR_ARGUMENT, "limit");
    EXPECT_FAILS(sw_partition_write(p, 0, 0, 5, nullptr, 0, nullptr), SW_ERROR_ARGUMENT, "null");
    EXPECT_FAILS(sw_partition_write(p, 0, 0, 5, values.data(), SW_INT32, nullptr),
                 SW_ERROR_ARGUMENT, "int32");
    EXPECT_FAILS(sw_partition_gather(p, nullptr, 1, nullptr), SW_ERROR_ARGUMENT, "null");
    EXPECT_FAILS(sw_partition_commit(p, &unit, 1, 0, nullptr), SW_ERROR_STATE, "not gathered");
    EXPECT_FAILS(sw_partition_commit(p, &unit, 1, 1, nullptr), SW_ERROR_ARGUMENT, "root");
    EXPECT_FAILS(sw_partition_read(p, 1, nullptr, nullptr), SW_ERROR_ARGUMENT, "no tensor 1");
    EXPECT_FAILS(sw_partition_publish(nullptr, nullptr), SW_ERROR_ARGUMENT, "null");
    EXPECT_EQ(read_tensor(p, chain({10}), 0), initial_weights(0, 10));
  });
}

}  // namespace
}  // namespace sw::test
