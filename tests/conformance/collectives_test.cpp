#include <atomic>

#include "collective_trial.hpp"

namespace sw::test::collectives {
namespace {

class Collectives : public testing::TestWithParam<int> {};
INSTANTIATE_TEST_SUITE_P(Ranks, Collectives, testing::Values(1, 2, 3, 4, 7),
                         testing::PrintToStringParamName());

TEST_P(Collectives, MatchTheReferenceForEveryTypeAndReduction) {
  run_ranks(GetParam(), [](const Rank& self) {
    for (const Kind kind : kCollectives) {
      for (sw_dtype dtype = 0; dtype < kDtypes; ++dtype) {
        for (const sw_op op : ops_of(kind, dtype)) {
          check(self, {kind, 67, dtype, op, dtype % self.size, (dtype + op) % 2 == 0});
        }
      }
    }
  });
}

TEST_P(Collectives, WorkAtAwkwardSizesInPlaceAndWithAnyMixOfMemory) {
  run_ranks(GetParam(), [](const Rank& self) {
    for (const Kind kind : kCollectives) {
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

TEST_P(Collectives, CarryMoreThanTwoMebibytesForARank) {
  run_ranks(GetParam(), [](const Rank& self) {
    // With more ranks only whole buffers are that large, to spare the time.
    const int64_t piece = self.size <= 2 ? 270'001 : 270'011 / self.size;
    const int root = self.size / 2;
    for (const unsigned own_memory : {0U, 0b1010101U}) {
      if (own_memory != 0 && test_device() != SW_DEVICE_HOST) continue;
      const bool in_place = own_memory != 0;
      check(self, {Kind::reduce, 270'001, SW_FLOAT64, SW_AVG, root, in_place, {}, own_memory});
      for (const Kind kind : {Kind::gather, Kind::scatter, Kind::all_to_all}) {
        check(self, {kind, piece, SW_UINT64, SW_SUM, root, in_place, {}, own_memory});
      }
    }
  });
}

TEST_P(Collectives, TakeACountForEachPairWithZerosAmongThem) {
  run_ranks(GetParam(), [](const Rank& self) {
    using Count = int64_t (*)(int, int);
    const std::array<Count, 5> patterns{
        [](int, int) -> int64_t { return 0; },
        [](int from, int to) -> int64_t { return (3 * from + 5 * to + 1) % 4; },
        [](int from, int to) -> int64_t { return from == to ? 9 : 0; },
        // One rank only receives, and one pair has far more than any other rank knows of.
        [](int from, int to) -> int64_t { return to == 0 ? 10007 * from : 0; },
        [](int from, int to) -> int64_t { return from == 1 && to == 0 ? 600'011 : from + to; }};
    for (const Count count : patterns) {
      std::vector<int64_t> counts(static_cast<size_t>(self.size) * self.size);
      for (int i = 0; i < self.size * self.size; ++i) {
        counts[i] = count(i / self.size, i % self.size);
      }
      check(self, {Kind::all_to_all, 0, SW_FLOAT32, SW_SUM, 0, false, counts, 0b0110});
      check(self, {Kind::all_to_all, 0, SW_INT8, SW_SUM, 0, false, counts, 0, false, 1});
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
    for (const Kind kind : kReductions) {
      for (const sw_dtype dtype : {SW_FLOAT32, SW_FLOAT16, SW_BFLOAT16, SW_FLOAT64}) {
        check(self, {kind, 300, dtype, SW_SUM, self.size - 1, false, {}, 0, true});
        check(self, {kind, 9001, dtype, SW_SUM, 0, self.rank == 1, {}, 0, true});
        check(self, {kind, 40001, dtype, SW_AVG, self.size / 2, true, {}, 0b10, true});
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
    for (int i = 0; i < 60; ++i) trials.emplace_back(self, random_shape(random, self.size, 1e5));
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
        GroupTrial group(self);
        for (int i = 0; i < members; ++i) {
          Shape shape = random_shape(random, self.size, most);
          shape.own_memory &= memory_mask;
          group.add(shape);
        }
        const int64_t calls = counter_of(self.comm, "calls");
        EXPECT_OK(group.run());
        EXPECT_EQ(counter_of(self.comm, "calls"), calls + 1);
        group.verify();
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
    for (const Kind kind :
         {Kind::all_gather, Kind::reduce_scatter, Kind::all_reduce, Kind::broadcast}) {
      check(self, {kind, 100});
    }
    EXPECT_EQ(counter_of(self.comm, "calls"), 4);
    EXPECT_EQ(counter_of(self.comm, "all_gather_bytes_sent"), 1200);
    EXPECT_EQ(counter_of(self.comm, "reduce_scatter_bytes_sent"), 1200);
    EXPECT_EQ(counter_of(self.comm, "all_reduce_bytes_sent"), 600);
    EXPECT_EQ(counter_of(self.comm, "bytes_sent"), self.rank == 0 ? 4200 : 3000);
  });
}

TEST(Counters, CountWhatRootedCollectivesAndAllToAllSend) {
  run_ranks(4, [](const Rank& self) {
    const bool root = self.rank == 0;
    for (const Kind kind : {Kind::reduce, Kind::gather, Kind::scatter, Kind::all_to_all}) {
      check(self, {kind, 100});
    }
    std::vector<int64_t> counts(16, 1);
    counts[1] = 11;
    check(self, {Kind::all_to_all, 0, SW_FLOAT32, SW_SUM, 0, false, counts});
    // What the root of a reduction sends depends on how the ranks share the additions.
    const int64_t reduced = counter_of(self.comm, "reduce_bytes_sent");
    EXPECT_TRUE(root ? reduced <= 300 : reduced == 400) << reduced;
    EXPECT_EQ(counter_of(self.comm, "gather_bytes_sent"), root ? 0 : 400);
    EXPECT_EQ(counter_of(self.comm, "scatter_bytes_sent"), root ? 1200 : 0);
    EXPECT_EQ(counter_of(self.comm, "all_to_all_bytes_sent"), root ? 1252 : 1212);
    EXPECT_EQ(counter_of(self.comm, "bytes_sent"), reduced + (root ? 2452 : 1612));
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
