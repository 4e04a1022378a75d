#include <array>
#include <cmath>
#include <numeric>

#include "support/ranks.hpp"

namespace sw::test {
namespace {

#define EXPECT_REFUSED(call, text) EXPECT_FAILS(call, SW_ERROR_ARGUMENT, text)

TEST(CollectiveArguments, AreRefusedByNameAndChangeNothing) {
  run_ranks(2, [](const Rank& self) {
    sw_comm* comm = self.comm;
    std::array<float, 16> data{};
    std::iota(data.begin(), data.end(), 0.0F);
    const auto before = data;
    float* a = data.data();
    float* b = a + 8;
    const std::array<int64_t, 2> negative{1, -1};
    const std::array<int64_t, 2> huge{int64_t{1} << 56, int64_t{1} << 56};

    EXPECT_REFUSED(sw_barrier(nullptr, nullptr), "comm is null");
    EXPECT_REFUSED(sw_all_gather(a, nullptr, 2, SW_FLOAT32, comm, nullptr), "recv is null");
    EXPECT_REFUSED(sw_all_gather(a, b, -1, SW_FLOAT32, comm, nullptr), "count is negative");
    EXPECT_REFUSED(sw_all_gather(a, b, INT64_MAX, SW_FLOAT32, comm, nullptr), "limit");
    EXPECT_REFUSED(sw_all_gather(a, b, huge[0], SW_FLOAT64, comm, nullptr), "overflows");
    EXPECT_REFUSED(sw_all_gather(a, b, 2, 13, comm, nullptr), "13 is not an sw_dtype");
    EXPECT_REFUSED(sw_all_gather(a + 1, a, 2, SW_FLOAT32, comm, nullptr), "overlap");
    EXPECT_REFUSED(sw_all_gather_v(a, b, nullptr, SW_FLOAT32, comm, nullptr), "counts is null");
    EXPECT_REFUSED(sw_all_gather_v(a, b, negative.data(), SW_FLOAT32, comm, nullptr), "negative");
    EXPECT_REFUSED(sw_all_gather_v(a, b, huge.data(), SW_UINT8, comm, nullptr), "overflows");
    // The part of the other rank.
    EXPECT_REFUSED(
        sw_reduce_scatter(a, self.rank == 0 ? a + 2 : a, 2, SW_FLOAT32, SW_SUM, comm, nullptr),
        "in place only when recv is this rank's part");
    EXPECT_REFUSED(sw_all_reduce(a, a + 1, 2, SW_FLOAT32, SW_SUM, comm, nullptr), "overlap");
    EXPECT_REFUSED(sw_all_reduce(a, b, 2, SW_FLOAT32, -1, comm, nullptr), "not an sw_op");
    EXPECT_REFUSED(sw_all_reduce(a, b, 2, SW_INT32, SW_AVG, comm, nullptr), "not int32");
    EXPECT_REFUSED(
        sw_all_reduce(reinterpret_cast<char*>(a) + 1, b, 2, SW_FLOAT32, SW_SUM, comm, nullptr),
        "not aligned");
    EXPECT_REFUSED(sw_broadcast(a, b, 2, SW_FLOAT32, 2, comm, nullptr), "root 2 is outside");
    EXPECT_REFUSED(sw_reduce(a, b, 2, SW_FLOAT32, SW_SUM, -1, comm, nullptr), "root -1 is outside");
    EXPECT_REFUSED(sw_gather(a, nullptr, 2, SW_FLOAT32, self.rank, comm, nullptr), "recv is null");
    EXPECT_REFUSED(sw_scatter(a, a + 1, 2, SW_FLOAT32, self.rank, comm, nullptr), "overlap");
    EXPECT_REFUSED(sw_all_to_all(a, a, 2, SW_FLOAT32, comm, nullptr), "never in place");
    const std::array<int64_t, 2> ones{1, 1};
    const std::array<int64_t, 2> twos{2, 2};
    EXPECT_REFUSED(sw_all_to_all_v(a, ones.data(), b, nullptr, SW_FLOAT32, comm, nullptr),
                   "recv_counts is null");
    EXPECT_REFUSED(sw_all_to_all_v(a, ones.data(), b, twos.data(), SW_FLOAT32, comm, nullptr),
                   "sends itself 1 elements, but expects 2");
    EXPECT_REFUSED(sw_send(a, 2, SW_FLOAT32, 2, comm, nullptr), "peer 2 is outside");
    EXPECT_REFUSED(sw_recv(a, 2, SW_FLOAT32, self.rank, comm, nullptr), "needs a group");
    EXPECT_REFUSED(sw_refuse_message("", 5, 6, comm), "neither sender 5 nor receiver 6");
    EXPECT_REFUSED(sw_comm_split(comm, 0, 0, nullptr), "child is null");

    EXPECT_EQ(data, before);
    EXPECT_OK(sw_all_gather(nullptr, nullptr, 0, SW_FLOAT32, comm, nullptr));
  });
}

TEST(GroupArguments, MayShareWhatTheyReadButNotWhatOneWrites) {
  run_ranks(1, [](const Rank& self) {
    std::array<float, 16> data{};
    // Two copies of four elements, each given by where it reads and where it writes.
    const auto launch = [&](int send0, int recv0, int send1, int recv1) {
      sw_group* group = nullptr;
      ok(sw_group_create(self.comm, &group));
      ok(sw_group_all_gather(&data.at(send0), &data.at(recv0), 4, SW_FLOAT32, group));
      ok(sw_group_broadcast(&data.at(send1), &data.at(recv1), 4, SW_FLOAT32, 0, group));
      const sw_status status = sw_group_launch(group, nullptr);
      sw_group_destroy(group);
      return status;
    };
    EXPECT_OK(launch(0, 8, 2, 12));
    EXPECT_OK(launch(0, 0, 4, 4));
    EXPECT_REFUSED(launch(0, 8, 4, 11), "collectives 0 and 1 of the group overlap");
    EXPECT_REFUSED(launch(0, 4, 7, 12), "overlap");
    EXPECT_REFUSED(launch(4, 12, 8, 1), "overlap");
    EXPECT_REFUSED(launch(0, 0, 0, 0), "overlap");
    EXPECT_REFUSED(sw_group_launch(nullptr, nullptr), "group is null");
    EXPECT_REFUSED(sw_group_create(self.comm, nullptr), "group is null");
    EXPECT_OK(sw_group_destroy(nullptr));
  });
}

TEST(CommArguments, BadConfigsAreRefusedBeforeAnyWait) {
  const Job job(2);
  const auto create = [&](const Configure& change) {
    sw_comm_config config = job.config(0);
    change(config);
    sw_comm* comm = nullptr;
    return sw_comm_create(&config, &comm);
  };
  EXPECT_REFUSED(create([](auto& config) { config.rank = 2; }), "rank 2 is outside a world of 2");
  EXPECT_REFUSED(create([](auto& config) { config.rank = SW_AUTO; }), "both");
  EXPECT_REFUSED(create([](auto& config) { config.world_size = 0; }), "world_size is 0");
  EXPECT_REFUSED(create([](auto& config) { config.world_size = 1 << 20; }), "1 to 16384");
  EXPECT_REFUSED(create([](auto& config) { config.timeout = NAN; }), "timeout");
  EXPECT_REFUSED(create([](auto& config) { config.timeout = 0; }), "timeout");
  for (const int threads : {-2, 0, 1025, 5000}) {
    EXPECT_REFUSED(create([&](auto& config) { config.threads = threads; }),
                   "threads is " + std::to_string(threads) + "; it must be from 1 to 1024");
  }
  EXPECT_REFUSED(create([](auto& config) { config.device = 2; }), "sw_device_kind");
  EXPECT_REFUSED(create([](auto& config) { config.size = 8; }), "size 8");
  EXPECT_REFUSED(sw_comm_create(nullptr, nullptr), "comm is null");
  EXPECT_OK(sw_comm_destroy(nullptr));
}

TEST(CommCounters, CanBeListedAndRead) {
  run_ranks(1, [](const Rank& self) {
    int64_t value = 0;
    const char* key = nullptr;
    int count = 0;
    for (; sw_comm_counter_key(self.comm, count, &key) == SW_OK && key != nullptr; ++count) {
      EXPECT_OK(sw_comm_counter(self.comm, key, &value));
    }
    EXPECT_GT(count, 5);
    EXPECT_REFUSED(sw_comm_counter(self.comm, "bytes", &value), "bytes_sent");
  });
}

}  // namespace
}  // namespace sw::test
