// Gradient sync, with no optimizer.
#include "conformance/trainer.hpp"

namespace sw::test {
namespace {

constexpr int64_t kCount = 256;

// A reducer that sums over ranks, for a chain of units of kCount elements.
class Summer {
 public:
  Summer(const Rank& rank, int units, int64_t bucket_bytes = 0, int32_t defer = 0)
      : rank_(rank), one_(rank.comm, Floats(kCount, 1)) {
    sw_reducer_config config;
    ok(sw_reducer_config_init(&config, sizeof config));
    config = {config.size, bucket_bytes, SW_FLOAT32, SW_SUM, defer, 1};
    sw_reducer* reducer = nullptr;
    ok(sw_reducer_create(rank.comm, describe(chain(std::vector(units, kCount), SW_BFLOAT16)).get(),
                         &config, &reducer));
    reducer_.reset(reducer);
  }

  [[nodiscard]] sw_reducer* get() const { return reducer_.get(); }
  void begin(sw_pass pass) const {
    ok(sw_reducer_begin_pass(get(), pass, SW_SYNC_DEFAULT, nullptr));
  }
  void end() const { ok(sw_reducer_end_pass(get(), nullptr)); }
  void forward(const std::vector<int>& units) const {
    begin(SW_PASS_FORWARD);
    for (const int unit : units) {
      ok(sw_reducer_enter(get(), unit));
      ok(sw_reducer_leave(get(), unit, nullptr));
    }
    end();
  }
  // Gives the unit a gradient of ones, and returns how many buckets have been launched.
  int64_t visit(int unit) {
    ok(sw_reducer_enter(get(), unit));
    ok(sw_reducer_add_gradient(get(), unit, one_.data(), SW_FLOAT32, nullptr));
    ok(sw_reducer_leave(get(), unit, nullptr));
    return counter("buckets");
  }
  void add_bfloat16(std::uint16_t bits, int times) const {
    const DeviceArray<std::uint16_t> gradient(rank_.comm, std::vector(kCount, bits));
    for (int i = 0; i < times; ++i)
      ok(sw_reducer_add_gradient(get(), 0, gradient.data(), SW_BFLOAT16, nullptr));
  }
  [[nodiscard]] int64_t counter(const char* key) const { return counter_of(get(), key); }
  void expect_sums(const Floats& sums) const {
    ok(sw_reducer_finish(get(), nullptr));
    for (int tensor = 0; tensor < static_cast<int>(sums.size()); ++tensor) {
      sw_shard shard{};
      int32_t used = 0;
      ok(sw_reducer_shard(get(), tensor, SW_TIER_DEVICE, &shard, &used));
      EXPECT_EQ(shard.begin, kCount / rank_.size * rank_.rank);
      EXPECT_EQ(read_floats(rank_.comm, shard.data, shard.count),
                Floats(kCount / rank_.size, sums[tensor]));
      EXPECT_EQ(used != 0, sums[tensor] != 0);
    }
  }

 private:
  Rank rank_;
  DeviceArray<float> one_;
  Owned<sw_reducer> reducer_{nullptr, sw_reducer_destroy};
};

TEST(Reducer, SixteenBitGradientsAddUpInFloat32) {
  run_ranks(4, [](const Rank& rank) {
    Summer summer(rank, 1);
    summer.begin(SW_PASS_BACKWARD);
    summer.add_bfloat16(0x3F80, rank.rank == 0 ? 1 : 0);
    summer.add_bfloat16(0x3B00, rank.rank == 0 ? 256 : 0);
    summer.end();
    summer.expect_sums({1.5});

    ok(sw_reducer_clear(summer.get(), nullptr));
    summer.begin(SW_PASS_BACKWARD);
    summer.add_bfloat16(rank.rank == 0 ? 0x4380 : 0x3F80, 1);
    summer.end();
    summer.expect_sums({259});
  });
}

TEST(Reducer, BucketsOfWholeUnitsLaunchDuringThePassInRankZerosOrder) {
  run_ranks(2, [](const Rank& rank) {
    Summer summer(rank, 5, 2 * kCount * 4);
    summer.forward(rank.rank == 0 ? std::vector{2, 0, 4, 1, 3} : std::vector{0, 1, 2, 3, 4});
    summer.begin(SW_PASS_BACKWARD);
    std::vector<int64_t> launched;
    for (const int unit : {3, 1, 4, 0, 2}) launched.push_back(summer.visit(unit));
    summer.end();
    EXPECT_EQ(launched, (std::vector<int64_t>{0, 1, 1, 2, 3}));
    summer.expect_sums({2, 2, 2, 2, 2});
  });
}

TEST(Reducer, AUnitClosesAfterAsManyExitsAsUsesAndClosesSkippedOnes) {
  run_ranks(2, [](const Rank& rank) {
    Summer summer(rank, 3);
    summer.forward({0, 1, 1, 2});
    summer.begin(SW_PASS_BACKWARD);
    EXPECT_EQ(summer.visit(1), 0);
    EXPECT_EQ(summer.visit(1), 2);
    EXPECT_EQ(summer.visit(0), 3);
    summer.end();
    summer.expect_sums({2, 4, 0});
    EXPECT_EQ(summer.counter("spilled_units"), 0);
  });
}

TEST(Reducer, DeferringRanksMayMakeDifferentNumbersOfPasses) {
  run_ranks(2, [](const Rank& rank) {
    Summer summer(rank, 2, SW_AUTO, 1);
    for (const float sum : {3.0F, 6.0F}) {
      for (int pass = 0; pass < 3 * rank.rank; ++pass) {
        summer.begin(SW_PASS_BACKWARD);
        summer.visit(1);
        summer.end();
      }
      summer.expect_sums({0, sum});
    }
    EXPECT_EQ(summer.counter("gradient_bytes_sent"), 2 * kCount * 4);
  });
}

TEST(Reducer, ClearingDiscardsReducedAndDeferredGradients) {
  run_ranks(2, [](const Rank& rank) {
    Summer summer(rank, 2);
    for (const sw_sync sync : {SW_SYNC_NOW, SW_SYNC_DEFER}) {
      ok(sw_reducer_begin_pass(summer.get(), SW_PASS_BACKWARD, sync, nullptr));
      summer.visit(1);
      summer.end();
    }
    sw_shard shard{};
    EXPECT_FAILS(sw_reducer_shard(summer.get(), 0, SW_TIER_DEVICE, &shard, nullptr), SW_ERROR_STATE,
                 "finished");
    ok(sw_reducer_clear(summer.get(), nullptr));
    summer.expect_sums({0, 0});
  });
}

}  // namespace
}  // namespace sw::test
