#include <numeric>

#include "support/ranks.hpp"

namespace sw::test {
namespace {

TEST(Memory, BuffersAreAlignedCountedAndOutliveTheirCommunicator) {
  run_ranks(1, [](const Rank& self) {
    int64_t before = 0;
    ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_DEVICE, &before, nullptr));
    for (const int64_t bytes : {0, 1, 257, 3 << 20}) {
      sw_buffer* buffer = nullptr;
      void* data = nullptr;
      int64_t in_use = 0;
      int64_t peak = 0;
      ASSERT_OK(sw_buffer_create(self.comm, bytes, &buffer));
      ASSERT_OK(sw_buffer_data(buffer, &data));
      EXPECT_EQ(reinterpret_cast<uintptr_t>(data) % 256, 0U);
      ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_DEVICE, &in_use, nullptr));
      EXPECT_EQ(in_use, before + bytes);
      ASSERT_OK(sw_buffer_destroy(buffer));
      ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_DEVICE, &in_use, &peak));
      EXPECT_EQ(in_use, before);
      EXPECT_GE(peak, before + bytes);
    }

    sw_comm* child = nullptr;
    sw_buffer* survivor = nullptr;
    void* data = nullptr;
    const int written = 42;
    int read = 0;
    ASSERT_OK(sw_comm_split(self.comm, 0, 0, &child));
    ASSERT_OK(sw_buffer_create(child, sizeof written, &survivor));
    ASSERT_OK(sw_buffer_data(survivor, &data));
    ASSERT_OK(sw_copy(child, &written, data, sizeof written, nullptr));
    ASSERT_OK(sw_comm_destroy(child));
    ASSERT_OK(sw_copy(self.comm, data, &read, sizeof read, nullptr));
    EXPECT_EQ(read, written);
    ASSERT_OK(sw_buffer_destroy(survivor));
  });
}

TEST(Memory, EventsOrderCopiesAcrossStreams) {
  run_ranks(1, [](const Rank& self) {
    constexpr int64_t kCount = 300001;
    std::vector<int> values(kCount);
    std::iota(values.begin(), values.end(), 1);
    std::vector<std::unique_ptr<DeviceArray<int>>> arrays;
    for (int i = 0; i < 7; ++i) {
      arrays.push_back(std::make_unique<DeviceArray<int>>(
          self.comm, i == 0 ? values : std::vector<int>(kCount)));
    }
    std::array<sw_stream*, 3> streams{};
    for (sw_stream*& stream : streams) ASSERT_OK(sw_stream_create(self.comm, &stream));
    sw_event* event = nullptr;
    int32_t done = 0;
    ASSERT_OK(sw_event_create(self.comm, &event));
    ASSERT_OK(sw_event_query(event, &done));
    EXPECT_EQ(done, 1);

    for (std::size_t i = 1; i < arrays.size(); ++i) {
      sw_stream* stream = streams.at(i % 3);
      ASSERT_OK(sw_stream_wait(stream, event));
      ASSERT_OK(sw_copy(self.comm, arrays[i - 1]->data(), arrays[i]->data(), kCount * 4, stream));
      ASSERT_OK(sw_event_record(event, stream));
    }
    ASSERT_OK(sw_event_synchronize(event));
    EXPECT_TRUE(arrays.back()->read() == values);

    arrays[1]->write(std::vector<int>(kCount));
    ASSERT_OK(sw_copy(self.comm, arrays[0]->data(), arrays[1]->data(), kCount * 4, streams[0]));
    ASSERT_OK(sw_event_record(event, streams[0]));
    EXPECT_TRUE(eventually([&] { return sw_event_query(event, &done) == SW_OK && done == 1; }));
    EXPECT_TRUE(arrays[1]->read() == values);

    arrays[2]->write(std::vector<int>(kCount));
    ASSERT_OK(sw_copy(self.comm, arrays[0]->data(), arrays[2]->data(), kCount * 4, streams[1]));
    ASSERT_OK(sw_stream_synchronize(streams[2]));
    for (sw_stream* stream : streams) ASSERT_OK(sw_stream_destroy(stream));
    EXPECT_TRUE(arrays[2]->read() == values);
    ASSERT_OK(sw_event_destroy(event));
  });
}

TEST(Memory, BadArgumentsAreNamedAndChangeNothing) {
  run_ranks(1, [](const Rank& self) {
    constexpr sw_status kBad = SW_ERROR_ARGUMENT;
    sw_buffer* buffer = nullptr;
    sw_stream* stream = nullptr;
    void* data = nullptr;
    int32_t done = 0;
    EXPECT_FAILS(sw_buffer_create(nullptr, 1, &buffer), kBad, "comm is null");
    EXPECT_FAILS(sw_buffer_create(self.comm, 1, nullptr), kBad, "buffer is null");
    EXPECT_FAILS(sw_buffer_create(self.comm, -1, &buffer), kBad, "negative");
    EXPECT_FAILS(sw_buffer_create(self.comm, INT64_MAX, &buffer), kBad, "limit");
    EXPECT_FAILS(sw_buffer_create(self.comm, int64_t{1} << 50, &buffer), SW_ERROR_MEMORY,
                 "1.0 PiB");
    EXPECT_EQ(buffer, nullptr);
    EXPECT_FAILS(sw_buffer_data(nullptr, &data), kBad, "buffer is null");
    EXPECT_FAILS(sw_memory_usage(self.comm, 2, nullptr, nullptr), kBad, "tier");
    EXPECT_FAILS(sw_stream_create(self.comm, nullptr), kBad, "stream is null");
    EXPECT_FAILS(sw_stream_synchronize(nullptr), kBad, "stream is null");
    EXPECT_FAILS(sw_event_record(nullptr, nullptr), kBad, "event is null");
    EXPECT_FAILS(sw_event_query(nullptr, &done), kBad, "event is null");
    EXPECT_FAILS(sw_event_synchronize(nullptr), kBad, "event is null");
    if (test_device() == SW_DEVICE_HOST) {
      EXPECT_FAILS(sw_stream_wrap(self.comm, nullptr, &stream), kBad, "CUDA");
    }
    EXPECT_OK(sw_buffer_destroy(nullptr));
    EXPECT_OK(sw_stream_destroy(nullptr));
    EXPECT_OK(sw_event_destroy(nullptr));

    const DeviceArray<int> array(self.comm, {1, 2, 3, 4});
    EXPECT_FAILS(sw_copy(self.comm, array.data(), array.data() + 1, 8, nullptr), kBad, "overlap");
    EXPECT_FAILS(sw_copy(self.comm, nullptr, array.data(), 4, nullptr), kBad, "source is null");
    EXPECT_FAILS(sw_copy(self.comm, array.data(), nullptr, 4, nullptr), kBad,
                 "destination is null");
    EXPECT_OK(sw_copy(self.comm, nullptr, nullptr, 0, nullptr));
    EXPECT_OK(sw_copy(self.comm, array.data(), array.data() + 2, 8, nullptr));
    EXPECT_EQ(array.read(), (std::vector{1, 2, 1, 2}));
  });
}

TEST(Describe, GivesTheHeadersVersionAndTheDeviceInUse) {
  run_ranks(1, [](const Rank&) {
    const char* version = nullptr;
    const char* json = nullptr;
    ASSERT_OK(sw_version(&version));
    ASSERT_OK(sw_describe(&json));
    EXPECT_EQ(version, std::to_string(SW_VERSION_MAJOR) + "." + std::to_string(SW_VERSION_MINOR) +
                           "." + std::to_string(SW_VERSION_PATCH));
    EXPECT_CONTAINS(json, std::string("\"version\":\"") + version);
    EXPECT_CONTAINS(json, std::string(test_device() == SW_DEVICE_HOST ? "shm" : "cuda") +
                              R"(":{"built":true,"available":true})");
    EXPECT_FAILS(sw_version(nullptr), SW_ERROR_ARGUMENT, "null");
    EXPECT_FAILS(sw_describe(nullptr), SW_ERROR_ARGUMENT, "null");
  });
}

}  // namespace
}  // namespace sw::test
