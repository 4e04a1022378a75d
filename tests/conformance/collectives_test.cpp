#include <atomic>
#include <deque>

#include "collective_trial.hpp"

namespace sw::test::collectives {
namespace {

constexpr std::array kKinds{Kind::all_gather, Kind::reduce_scatter, Kind::all_reduce,
                            Kind::broadcast};

void check(const Rank& self, const Shape& shape) {
  Trial trial(self, shape);
  ok(trial.run());
  trial.verify();
}

int64_t counter_of(sw_comm* comm, const char* key) {
  int64_t value = 0;
  ok(sw_comm_counter(comm, key, &value));
  return value;
}

class Collectives : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 3, 4, 7),
                         testing::PrintToStringParamName());

TEST_P(Collectives, MatchTheReferenceForEveryTypeAndReduction) {
  run_ranks(GetParam(), [](const Rank& self) {
    for (const Kind kind : kKinds) {
      const bool reduces = kind == Kind::reduce_scatter || kind == Kind::all_reduce;
      for (sw_dtype dtype = SW_FLOAT32; dtype <= SW_UINT8; ++dtype) {
        const sw_op last = is_float(dtype) ? SW_AVG : SW_MAX;
        for (sw_op op = SW_SUM; op <= (reduces ? last : SW_SUM); ++op) {
          check(self, {kind, 67, dtype, op, dtype % self.size, (dtype + op) % 2 == 0});
        }
      }
    }
  });
}

TEST_P(Collectives, WorkAtAwkwardSizesInPlaceAndWithAnyMixOfMemory) {
  run_ranks(GetParam(), [](const Rank& self) {
    for (const Kind kind : kKinds) {
      for (const int64_t count : {0, 1, 4099, 70001}) {
        for (const unsigned own_memory : {0U, 0b0101010U, ~0U}) {
          if (own_memory != 0 && test_device() != SW_DEVICE_HOST) continue;
          for (const bool in_place : {false, true}) {
            check(self, {kind, count, SW_FLOAT32, SW_SUM, self.size - 1, in_place, {}, own_memory});
          }
        }
      }
    }
  });
}

TEST_P(Collectives, TakeACountForEachRankWithZerosAmongThem) {
  run_ranks(GetParam(), [](const Rank& self) {
    for (std::vector<int64_t> counts : {std::vector<int64_t>{3, 1, 0, 0, 5, 0, 2},
                                        {0, 0, 0, 0, 0, 0, 0},
                                        {0, 150001, 7, 70000, 0, 1, 0}}) {
      counts.resize(self.size);
      for (const Kind kind : {Kind::all_gather, Kind::reduce_scatter}) {
        check(self, {kind, 0, SW_FLOAT32, SW_AVG, 0, false, counts, 0b01});
        check(self, {kind, 0, SW_INT64, SW_SUM, 0, true, counts, 0b10});
      }
    }
  });
}

TEST_P(Collectives, SumInRankOrderInFloat32AndRoundOnce) {
  if (test_device() != SW_DEVICE_HOST) GTEST_SKIP() << "NCCL chooses its own order";
  run_ranks(GetParam(), [](const Rank& self) {
    for (const Kind kind : {Kind::reduce_scatter, Kind::all_reduce}) {
      for (const sw_dtype dtype : {SW_FLOAT32, SW_FLOAT16, SW_BFLOAT16, SW_FLOAT64}) {
        check(self, {kind, 300, dtype, SW_SUM, 0, false, {}, 0, true});
        check(self, {kind, 9001, dtype, SW_SUM, 0, self.rank == 1, {}, 0, true});
        check(self, {kind, 40001, dtype, SW_AVG, 0, true, {}, 0b10, true});
      }
    }
  });
}

TEST_P(Collectives, PairUpInTheOrderOfTheCallsWhateverTheirStreams) {
  run_ranks(GetParam(), [](const Rank& self) {
    std::array<sw_stream*, 3> streams{};
    ASSERT_OK(sw_stream_create(self.comm, &streams[1]));
    ASSERT_OK(sw_stream_create(self.comm, &streams[2]));
    std::mt19937 random(self.size);
    std::mt19937 own_random(self.rank);
    std::deque<Trial> trials;
    for (int i = 0; i < 60; ++i)
      trials.emplace_back(self, random_shape(random, self.size, 1e5, true));
    for (Trial& trial : trials) EXPECT_OK(trial.run(streams.at(own_random() % streams.size())));
    for (sw_stream* stream : {streams[1], streams[2]}) {
      EXPECT_OK(sw_stream_synchronize(stream));
      EXPECT_OK(sw_stream_destroy(stream));
    }
    for (const Trial& trial : trials) trial.verify();
  });
}

TEST_P(Collectives, RunAsOneCallInAGroup) {
  run_ranks(GetParam(), [](const Rank& self) {
    std::mt19937 random(self.size);
    const int many = self.size == 2 ? 2500 : 100;
    for (const auto& [members, most] : {std::pair{0, 1.0}, {25, 2e5}, {many, 40.0}}) {
      for (const unsigned memory_mask : {0U, ~0U}) {
        sw_group* group = nullptr;
        ASSERT_OK(sw_group_create(self.comm, &group));
        std::deque<Trial> trials;
        for (int i = 0; i < members; ++i) {
          Shape shape = random_shape(random, self.size, most, false);
          shape.own_memory &= memory_mask;
          ASSERT_OK(trials.emplace_back(self, shape).add_to(group));
        }
        const int64_t calls = counter_of(self.comm, "calls");
        EXPECT_OK(sw_group_launch(group, nullptr));
        EXPECT_EQ(counter_of(self.comm, "calls"), calls + 1);
        EXPECT_OK(sw_group_destroy(group));
        for (const Trial& trial : trials) trial.verify();
      }
    }
  });
}

TEST(Group, MayBeLaunchedAgainAndDestroyedWhileItIsQueued) {
  run_ranks(2, [](const Rank& self) {
    const DeviceArray<int32_t> values(self.comm, {1, 10});
    sw_group* group = nullptr;
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    ASSERT_OK(sw_group_create(self.comm, &group));
    for (int32_t* value : {values.data(), values.data() + 1}) {
      ASSERT_OK(sw_group_all_reduce(value, value, 1, SW_INT32, SW_SUM, group));
    }
    for (int i = 0; i < 3; ++i) EXPECT_OK(sw_group_launch(group, stream));
    EXPECT_OK(sw_group_destroy(group));
    EXPECT_OK(sw_stream_synchronize(stream));
    EXPECT_OK(sw_stream_destroy(stream));
    EXPECT_EQ(values.read(), (std::vector<int32_t>{8, 80}));
  });
}

TEST(ReduceScatter, AveragesOneTwoAndThreeToExactlyTwo) {
  run_ranks(3, [](const Rank& self) {
    const DeviceArray<float> send(self.comm, std::vector<float>(15, self.rank + 1.0F));
    const DeviceArray<float> recv(self.comm, std::vector<float>(5));
    ASSERT_OK(
        sw_reduce_scatter(send.data(), recv.data(), 5, SW_FLOAT32, SW_AVG, self.comm, nullptr));
    EXPECT_EQ(recv.read(), std::vector<float>(5, 2));
  });
}

TEST(Barrier, HoldsEveryRankUntilTheLastArrives) {
  const Shared<std::atomic<int>> arrivals;
  run_ranks(4, [&](const Rank& self) {
    for (int round = 1; round <= 20; ++round) {
      ++*arrivals;
      ASSERT_OK(sw_barrier(self.comm, nullptr));
      EXPECT_GE(*arrivals, round * self.size);
    }
  });
}

TEST(Counters, CountWhatEachCollectiveSends) {
  run_ranks(4, [](const Rank& self) {
    for (const Kind kind : kKinds) check(self, {kind, 100});
    EXPECT_EQ(counter_of(self.comm, "calls"), 4);
    EXPECT_EQ(counter_of(self.comm, "all_gather_bytes_sent"), 1200);
    EXPECT_EQ(counter_of(self.comm, "reduce_scatter_bytes_sent"), 1200);
    EXPECT_EQ(counter_of(self.comm, "all_reduce_bytes_sent"), 600);
    EXPECT_EQ(counter_of(self.comm, "bytes_sent"), self.rank == 0 ? 4200 : 3000);
  });
}

TEST(Split, OrdersEachColorByKeyAndLeavesOutNegativeColors) {
  run_ranks(4, [](const Rank& self) {
    constexpr std::array kColors{7, -1, 7, 0};
    constexpr std::array kRanks{1, 0, 0, 0};
    sw_comm* child = nullptr;
    ASSERT_OK(sw_comm_split(self.comm, kColors.at(self.rank), -self.rank, &child));
    ASSERT_EQ(child == nullptr, self.rank == 1);
    if (child != nullptr) {
      sw_comm_info info;
      ASSERT_OK(sw_comm_get_info(child, &info, sizeof info));
      EXPECT_EQ(info.rank, kRanks.at(self.rank));
      EXPECT_EQ(info.world_size, self.rank == 3 ? 1 : 2);
      check({child, info.rank, info.world_size}, {Kind::all_gather, 5000});
    }
    check(self, {Kind::all_reduce, 10});
    EXPECT_OK(sw_comm_destroy(child));
  });
}

// The last rank makes the `odd` call. Every rank's message must hold both versions.
void expect_mismatch(const Shape& usual, const Shape& odd, const char* usual_text,
                     const char* odd_text) {
  run_ranks(3, [&](const Rank& self) {
    Trial trial(self, self.rank == 2 ? odd : usual);
    // The failure may reach a slow rank while it is still in the barrier.
    sw_status status = sw_barrier(self.comm, nullptr);
    if (status == SW_OK) status = trial.run();
    const std::string message = sw_last_error();
    EXPECT_FAILS(status, SW_ERROR_MISMATCH, "call 2 differs between ranks");
    EXPECT_CONTAINS(message, usual_text);
    EXPECT_CONTAINS(message, std::string("rank 2 ") + odd_text);
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_MISMATCH, message);
  });
}

TEST(Mismatch, OfCountsNamesTheCallAndBothVersionsOnEveryRank) {
  expect_mismatch({Kind::all_gather, 1024}, {Kind::all_gather, 1000}, "all_gather(1024 x float32)",
                  "all_gather(1000 x float32)");
  expect_mismatch({Kind::all_gather, 0, SW_FLOAT32, SW_SUM, 0, false, {1, 2, 3}},
                  {Kind::all_gather, 0, SW_FLOAT32, SW_SUM, 0, false, {2, 1, 3}},
                  "with counts 1, 2, 3", "all_gather_v(6 x float32) with counts 2, 1, 3");
}

TEST(Mismatch, OfOperationTypeReductionOrRootIsFound) {
  expect_mismatch({Kind::all_gather, 200000}, {Kind::all_reduce, 200000},
                  "all_gather(200000 x float32)", "all_reduce(200000 x float32, sum)");
  expect_mismatch({Kind::all_reduce, 8}, {Kind::all_reduce, 8, SW_INT32}, "8 x float32",
                  "all_reduce(8 x int32, sum)");
  expect_mismatch({Kind::reduce_scatter, 8}, {Kind::reduce_scatter, 8, SW_FLOAT32, SW_MAX},
                  "float32, sum)", "reduce_scatter(8 x float32, max)");
  expect_mismatch({Kind::broadcast, 8}, {Kind::broadcast, 8, SW_FLOAT32, SW_SUM, 2}, "root 0)",
                  "broadcast(8 x float32, root 2)");
}

TEST(Refusal, ByAllRanksLeavesTheCommunicatorUsable) {
  run_ranks(2, [](const Rank& self) {
    EXPECT_FAILS(sw_all_gather(nullptr, nullptr, 4, SW_FLOAT32, self.comm, nullptr),
                 SW_ERROR_ARGUMENT, "send is null");
    check(self, {Kind::all_gather, 4});
  });
}

TEST(Refusal, ByOneRankFailsItsPeerAtOnceAndNeverPairsWithItsNextCall) {
  const Shared<std::atomic<bool>> peer_failed;
  run_ranks(2, [&](const Rank& self) {
    Trial trial(self, {Kind::all_reduce, 4});
    if (self.rank == 0) {
      EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, "count is negative");
      *peer_failed = true;
      return;
    }
    EXPECT_EQ(sw_all_reduce(nullptr, nullptr, -4, SW_FLOAT32, SW_SUM, self.comm, nullptr),
              SW_ERROR_ARGUMENT);
    EXPECT_TRUE(eventually([&] { return peer_failed->load(); }));
    EXPECT_FAILS(trial.run(), SW_ERROR_MISMATCH, "call 1 differs");
  });
}

TEST(Destroy, LetsQueuedCallsEndAndDoesNotFailSlowerPeers) {
  run_ranks(3, [](const Rank& self) {
    sw_comm* child = nullptr;
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_comm_split(self.comm, 0, 0, &child));
    ASSERT_OK(sw_stream_create(child, &stream));
    // The memory is the parent's, so that it can still be read after the child is gone.
    const DeviceArray<float> values(self.comm, std::vector<float>(300000, 1));
    EXPECT_OK(
        sw_all_reduce(values.data(), values.data(), 300000, SW_FLOAT32, SW_SUM, child, stream));
    EXPECT_OK(sw_comm_destroy(child));
    EXPECT_OK(sw_stream_synchronize(stream));
    EXPECT_OK(sw_stream_destroy(stream));
    EXPECT_TRUE(values.read() == std::vector<float>(300000, 3));
  });
}

}  // namespace
}  // namespace sw::test::collectives
