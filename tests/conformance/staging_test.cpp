#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <numeric>

#include "support/ranks.hpp"

namespace sw::test {
namespace {

constexpr int64_t kMiB = 1 << 20;

class Pool {
 public:
  explicit Pool(sw_comm* comm, int64_t limit = SW_AUTO) {
    ok(sw_pinned_pool_create(comm, limit, &pool_));
  }
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  ~Pool() { sw_pinned_pool_destroy(pool_); }

  [[nodiscard]] sw_pinned_pool* get() const { return pool_; }
  void* acquire(int64_t bytes) {
    void* data = nullptr;
    ok(sw_pinned_pool_acquire(pool_, bytes, &data));
    return data;
  }
  void release(void* data, sw_stream* stream = nullptr) {
    ok(sw_pinned_pool_release(pool_, data, stream));
  }
  int64_t operator[](const char* key) const {
    int64_t value = 0;
    ok(sw_pinned_pool_counter(pool_, key, &value));
    return value;
  }
  [[nodiscard]] int64_t mapped() const {
    return (*this)["pinned_bytes"] + (*this)["pageable_bytes"];
  }

 private:
  sw_pinned_pool* pool_ = nullptr;
};

TEST(PinnedPool, TakesWholePagesAndNoMoreAndReturnsThemAll) {
  run_ranks(1, [](const Rank& self) {
    Pool pool(self.comm);
    const int64_t before = pool.mapped();
    void* first = pool.acquire(33 * kMiB);
    void* second = pool.acquire(65 * kMiB + 1);
    static_cast<char*>(second)[65 * kMiB] = 1;
    EXPECT_EQ(pool["bytes_in_use"], 98 * kMiB + getpagesize());
    EXPECT_EQ(pool.mapped() - before, 98 * kMiB + getpagesize());
    pool.release(first);
    pool.release(second);
    EXPECT_EQ(pool["bytes_in_use"], 0);
    ASSERT_OK(sw_pinned_pool_trim(pool.get()));
    EXPECT_EQ(pool["bytes_held"], 0);
    EXPECT_EQ(pool.mapped(), before);
    unsigned char resident = 0;
    EXPECT_NE(mincore(second, 1, &resident), 0) << "the block is still mapped";
  });
}

TEST(PinnedPool, ReusesCloseFitsAndStaysBoundedWhenSizesNeverRepeat) {
  run_ranks(1, [](const Rank& self) {
    Pool pool(self.comm);
    EXPECT_EQ(pool.acquire(0), nullptr);
    for (const int64_t bytes : {kMiB, kMiB, kMiB - kMiB / 10, kMiB / 2}) {
      pool.release(pool.acquire(bytes));
      // On a GPU, the block is idle once the stream gets there.
      ok(sw_barrier(self.comm, nullptr));
    }
    EXPECT_EQ(pool["allocations"], 2);
    EXPECT_EQ(pool["reuses"], 2);
    for (int64_t bytes = kMiB; bytes <= 2 * kMiB; bytes += kMiB / 16)
      pool.release(pool.acquire(bytes));
    EXPECT_LE(pool["bytes_held"], 8 * kMiB);
  });
}

TEST(PinnedPool, EvictsToKeepItsLimitAndRefusesWithNeedAndLimit) {
  run_ranks(1, [](const Rank& self) {
    Pool pool(self.comm, 3 * kMiB);
    pool.release(pool.acquire(2 * kMiB));
    void* held = pool.acquire(3 * kMiB / 2);
    EXPECT_EQ(pool["bytes_held"], 3 * kMiB / 2);
    void* data = nullptr;
    EXPECT_FAILS(sw_pinned_pool_acquire(pool.get(), 2 * kMiB, &data), SW_ERROR_MEMORY,
                 "needs 3.5 MiB with this block of 2.0 MiB, but its limit is 3.0 MiB");
    pool.release(held);
    EXPECT_FAILS(sw_pinned_pool_release(pool.get(), held, nullptr), SW_ERROR_ARGUMENT,
                 "not an acquired");
    EXPECT_FAILS(sw_pinned_pool_acquire(pool.get(), -1, &data), SW_ERROR_ARGUMENT, "negative");
    EXPECT_FAILS(sw_pinned_pool_acquire(nullptr, 1, &data), SW_ERROR_ARGUMENT, "pool is null");
    EXPECT_FAILS(sw_pinned_pool_acquire(Pool(self.comm).get(), kMiB << 30, &data), SW_ERROR_MEMORY,
                 "1.0 PiB of pinned memory is needed but");
    const char* key = nullptr;
    ASSERT_OK(sw_pinned_pool_counter_key(pool.get(), 0, &key));
    EXPECT_EQ(pool[key], 0);
  });
}

TEST(PinnedPool, NeitherReusesNorFreesABlockBeforeItsCopyHasEnded) {
  run_ranks(1, [](const Rank& self) {
    constexpr int64_t kBlock = kMiB / 4;
    constexpr int kBlocks = 12;
    std::vector<char> wanted;
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    const DeviceArray<char> array(self.comm, std::vector<char>(kBlocks * kBlock));
    {
      Pool pool(self.comm, 2 * kBlock);
      for (char i = 0; i < kBlocks; ++i) {
        wanted.insert(wanted.end(), kBlock, static_cast<char>(i + 1));
        void* block = pool.acquire(kBlock);
        std::memset(block, i + 1, kBlock);
        ASSERT_OK(sw_copy(self.comm, block, array.data() + i * kBlock, kBlock, stream));
        pool.release(block, stream);
        if (i == 5) ok(sw_pinned_pool_trim(pool.get()));
      }
    }
    ASSERT_OK(sw_stream_destroy(stream));
    EXPECT_TRUE(array.read() == wanted);
  });
}

TEST(PinnedPool, CarriesOnWithPageableMemoryAndSaysSoWhenOneRankCannotPin) {
  if (test_device() != SW_DEVICE_HOST || ranks_are_threads()) {
    GTEST_SKIP() << "ulimit -l binds only the host device, and only whole processes";
  }
  run_ranks(2, [](const Rank& self) {
    const rlimit none{0, 0};
    if (self.rank == 1) ok(setrlimit(RLIMIT_MEMLOCK, &none));
    Pool pool(self.comm);
    auto* value = static_cast<int32_t*>(pool.acquire(4));
    *value = self.rank + 1;
    ASSERT_OK(sw_all_reduce(value, value, 1, SW_INT32, SW_SUM, self.comm, nullptr));
    EXPECT_EQ(*value, 3);
    // A privileged process may pin past its limit, so the kernel's own count is the reference.
    const std::string status = read_file("/proc/self/status");
    const int64_t locked = std::stoll(status.substr(status.find("VmLck:") + 6)) * 1024;
    EXPECT_EQ(pool["pinned_bytes"], locked);
    EXPECT_EQ(pool["pageable_bytes"], getpagesize() - locked);
  });
}

using Work = std::function<int32_t(int* values, int64_t first, int64_t count)>;

sw_status run(sw_pipeline* pipeline, const int* source, int* destination, int64_t count, Work work,
              sw_stream* stream) {
  const sw_chunk_fn call = [](void* user, void* chunk, int64_t offset, int64_t bytes) {
    return (*static_cast<Work*>(user))(static_cast<int*>(chunk), offset / 4, bytes / 4);
  };
  return sw_pipeline_run(pipeline, source, destination, count * 4, call, &work, stream);
}

int32_t add_index(int* values, int64_t first, int64_t count) {
  for (int64_t i = 0; i < count; ++i) values[i] += static_cast<int>(first + i);
  return 0;
}

TEST(Pipeline, FillsTransformsAndReadsInStreamOrderAtAnyDepth) {
  run_ranks(1, [](const Rank& self) {
    sw_stream* own = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &own));
    for (const int32_t depth : {1, 2, 3, 5}) {
      sw_stream* stream = depth == 2 ? nullptr : own;
      sw_pipeline* pipeline = nullptr;
      ASSERT_OK(sw_pipeline_create(self.comm, 1024, depth, &pipeline));
      for (const int64_t count : {0, 1, 256, 257, 2999}) {
        const std::vector<int> zeros(count + 1);
        const DeviceArray<int> a(self.comm, zeros), b(self.comm, zeros), c(self.comm, zeros);
        std::vector<int> seen;
        const Work fill = [](int* values, int64_t first, int64_t length) {
          std::iota(values, values + length, static_cast<int>(first) + 1);
          return 0;
        };
        const Work collect = [&](int* values, int64_t, int64_t length) {
          seen.insert(seen.end(), values, values + length);
          return 0;
        };
        ASSERT_OK(sw_copy(self.comm, c.data(), a.data(), count * 4, stream));
        ASSERT_OK(run(pipeline, nullptr, a.data(), count, fill, stream));
        ASSERT_OK(sw_copy(self.comm, a.data(), b.data(), count * 4, stream));
        ASSERT_OK(run(pipeline, b.data(), b.data(), count, add_index, stream));
        ASSERT_OK(
            sw_pipeline_run(pipeline, b.data(), c.data(), count * 4, nullptr, nullptr, stream));
        ASSERT_OK(run(pipeline, c.data(), nullptr, count + 1, collect, stream));
        ASSERT_OK(sw_stream_synchronize(own));
        std::vector<int> wanted = zeros;
        for (int i = 0; i < count; ++i) wanted[i] = 2 * i + 1;
        EXPECT_TRUE(seen == wanted) << count << " values at depth " << depth;
      }
      ASSERT_OK(sw_pipeline_destroy(pipeline));
    }
    ASSERT_OK(sw_stream_destroy(own));
  });
}

TEST(Pipeline, StopsAtAFailedChunkAndStaysUsable) {
  run_ranks(1, [](const Rank& self) {
    sw_pipeline* pipeline = nullptr;
    ASSERT_OK(sw_pipeline_create(self.comm, 256, SW_AUTO, &pipeline));
    std::vector<int> wanted(640);
    const DeviceArray<int> array(self.comm, wanted);
    const Work failing = [&](int* values, int64_t first, int64_t count) {
      EXPECT_FAILS(run(pipeline, nullptr, nullptr, 1, add_index, nullptr), SW_ERROR_STATE,
                   "running");
      return add_index(values, first, count) + (first == 256 ? 7 : 0);
    };
    EXPECT_FAILS(run(pipeline, array.data(), array.data(), 640, failing, nullptr),
                 SW_ERROR_CALLBACK, "returned 7 for the chunk at 1024");
    add_index(wanted.data(), 0, 256);
    EXPECT_EQ(array.read(), wanted);
    ASSERT_OK(run(pipeline, array.data(), array.data(), 640, add_index, nullptr));
    add_index(wanted.data(), 0, 640);
    EXPECT_EQ(array.read(), wanted);
    ASSERT_OK(sw_pipeline_destroy(pipeline));
  });
}

TEST(Pipeline, HoldsExactlyItsChunksAndNamesBadArguments) {
  run_ranks(1, [](const Rank& self) {
    constexpr sw_status kBad = SW_ERROR_ARGUMENT;
    sw_pipeline* pipeline = nullptr;
    EXPECT_FAILS(sw_pipeline_create(self.comm, 0, 2, &pipeline), kBad, "chunk_bytes is 0");
    EXPECT_FAILS(sw_pipeline_create(self.comm, 1000, 2, &pipeline), kBad, "multiple of 256");
    EXPECT_FAILS(sw_pipeline_create(self.comm, 256, 65, &pipeline), kBad, "depth is 65");
    EXPECT_FAILS(sw_pipeline_create(self.comm, kMiB << 36, 64, &pipeline), SW_ERROR_MEMORY,
                 "4.0 EiB");
    std::array<int64_t, 3> bytes{};
    ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_HOST, &bytes[0], nullptr));
    ASSERT_OK(sw_pipeline_create(self.comm, 768, 5, &pipeline));
    ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_HOST, &bytes[1], nullptr));
    const DeviceArray<int> array(self.comm, {1, 2, 3});
    int* data = array.data();
    EXPECT_FAILS(run(nullptr, data, data, 1, add_index, nullptr), kBad, "pipeline is null");
    EXPECT_FAILS(run(pipeline, data, data + 1, 2, add_index, nullptr), kBad, "overlap");
    EXPECT_FAILS(run(pipeline, data, data, kMiB << 20, add_index, nullptr), kBad, "2^24 chunks");
    EXPECT_FAILS(sw_pipeline_run(pipeline, nullptr, data, 4, nullptr, nullptr, nullptr), kBad,
                 "both null");
    ASSERT_OK(sw_pipeline_destroy(pipeline));
    ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_HOST, &bytes[2], nullptr));
    EXPECT_EQ(bytes, (std::array{bytes[0], bytes[0] + 5 * 768, bytes[0]}));
  });
}

}  // namespace
}  // namespace sw::test
