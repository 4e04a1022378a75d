#include <linux/filter.h>
#include <linux/seccomp.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <deque>
#include <fstream>
#include <numeric>
#include <thread>

#include "comm/transports/shm/arena.hpp"
#include "device/limits.hpp"
#include "support/property.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

RC_GTEST_PROP(Heap, KeepsBuffersApartVisibleToPeersAndReturnsEveryPage, ()) {
  const auto arena = std::make_shared<const shm::Arena>(shm::Arena::make_file(2, 0), 2, 0);
  const auto heap = std::make_shared<shm::Heap>(arena, 1);
  shm::PeerView views(arena, 1);
  std::vector<Buffer> live;
  const auto tag = [](const Buffer& buffer) { return static_cast<int>(buffer.size() % 255 + 1); };
  for (int step = 0; step < 20; ++step) {
    if (!live.empty() && pick(0, 2) == 0) live.erase(live.begin() + pick<int>(0, live.size() - 1));
    const size_t bytes = pick<size_t>(1, pick(0, 60) == 0 ? 3 << 20 : 9000);
    const Buffer& buffer = live.emplace_back(heap->allocate(bytes));
    RC_ASSERT(reinterpret_cast<uintptr_t>(buffer.data()) % kBufferAlignment == 0U);
    std::memset(buffer.data(), tag(buffer), bytes);
  }
  for (const Buffer& buffer : live) {
    const std::byte* seen =
        views.find(heap->locate(buffer.data(), buffer.size()).value(), buffer.size());
    const std::string expected(buffer.size(), static_cast<char>(tag(buffer)));
    RC_ASSERT(std::memcmp(seen, expected.data(), expected.size()) == 0);
  }
  RC_ASSERT(!heap->locate(&views, 1));
  live.clear();
  struct stat status {};
  fstat(arena->file().get(), &status);
  RC_ASSERT(status.st_blocks == 0);
}

TEST(SharedBuffers, AreReadInPlaceNeedNoDescriptorsAndMayLieFarApart) {
  for (Process& rank : Job(2).start([](const Rank& self) {
         const int descriptors = descriptor_count();
         std::deque<DeviceArray<int32_t>> arrays;
         for (int i = 0; i < 3000; ++i) arrays.emplace_back(self.comm, std::vector<int32_t>(1));
         std::vector<int32_t> all(20000);
         // The second lies beyond what the peer has mapped for the first.
         for (const int32_t count : {10000, 18 << 20}) {
           sw_buffer* buffer = nullptr;
           void* data = nullptr;
           ASSERT_OK(sw_buffer_create(self.comm, int64_t{4} * count, &buffer));
           ASSERT_OK(sw_buffer_data(buffer, &data));
           int32_t* send = static_cast<int32_t*>(data) + count - 10000;
           std::fill_n(send, 10000, count);
           ASSERT_OK(sw_all_gather(send, all.data(), 10000, SW_INT32, self.comm, nullptr));
           EXPECT_TRUE(all == std::vector<int32_t>(20000, count));
           sw_buffer_destroy(buffer);
         }
         EXPECT_EQ(counter_of(self.comm, "shm_bytes_staged"), 0);
         EXPECT_EQ(descriptor_count(), descriptors);
       })) {
    rank.finish();
  }
}

TEST(SharedBuffers, OutliveTheirCommunicator) {
  run_ranks(2, [](const Rank& self) {
    sw_comm* child = nullptr;
    ASSERT_OK(sw_comm_split(self.comm, 0, 0, &child));
    const DeviceArray<int> values(child, std::vector<int>(5000, self.rank));
    ASSERT_OK(sw_comm_destroy(child));
    ASSERT_OK(sw_barrier(self.comm, nullptr));
    EXPECT_EQ(std::count(values.data(), values.data() + 5000, self.rank), 5000);
  });
}

TEST(SharedBuffers, BeyondTheMachineOrTheFileSizeLimitAreRefused) {
  Process([] {
    const rlimit limit{64 << 20, 64 << 20};
    ASSERT_EQ(setrlimit(RLIMIT_FSIZE, &limit), 0);
    run_ranks(2, [](const Rank& self) {
      sw_buffer* buffer = nullptr;
      EXPECT_FAILS(sw_buffer_create(self.comm, int64_t{1} << 50, &buffer), SW_ERROR_MEMORY,
                   "is available");
      // More than a rank's share of the free memory gets as far as the file's limit.
      for (const auto bytes :
           {int64_t{40} << 20, static_cast<int64_t>(free_memory_bytes() / 5 * 3)}) {
        EXPECT_FAILS(sw_buffer_create(self.comm, bytes, &buffer), SW_ERROR_MEMORY, "ulimit -f");
      }
      EXPECT_EQ(DeviceArray<int>(self.comm, {3}).read().front(), 3);
    });
  }).finish();
}

// Makes a system call of this process fail with the errno `reason`.
void deny(uint32_t call, uint32_t reason) {
  std::array<sock_filter, 4> code{{BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(seccomp_data, nr)),
                                   BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 1),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | reason),
                                   BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW)}};
  const sock_fprog program{code.size(), code.data()};
  ASSERT_EQ(prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0), 0);
  ASSERT_EQ(prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &program), 0);
}

TEST(OwnMemory, IsFetchedFromTheRootOfAScatterUnlessARankMayNotReadTheOthers) {
  int yama = 0;
  std::ifstream("/proc/sys/kernel/yama/ptrace_scope") >> yama;
  if (yama != 0) GTEST_SKIP() << "Yama denies process_vm_readv between siblings";
  for (const std::string way : {"allowed", "denied", "off"}) {
    const ScopedVariable setting("SHARDWIRE_SINGLE_COPY", way == "off" ? "off" : "on");
    const auto scatter = [&](const Rank& self) {
      std::vector<int32_t> all(300000);
      std::iota(all.begin(), all.end(), 0);
      std::vector<int32_t> mine(100000);
      ASSERT_OK(sw_scatter(all.data(), mine.data(), 100000, SW_INT32, 2, self.comm, nullptr));
      EXPECT_TRUE(std::equal(mine.begin(), mine.end(), &all[self.rank * size_t{100000}]));
      EXPECT_EQ(counter_of(self.comm, "shm_bytes_staged"),
                self.rank == 2 && way != "allowed" ? 800000 : 0);
    };
    const auto restrict_one = [&](const sw_comm_config& config) {
      if (config.rank == 1 && way == "denied")
        deny(SYS_process_vm_readv, EPERM);  // As containers do.
    };
    for (Process& rank : Job(3).start(scatter, restrict_one)) rank.finish();
  }
}

TEST(ControlBlock, ThatOneRankHasNoMemoryForIsAnErrorOnAll) {
  const Job job(2);
  const auto join = [&](int rank) {
    if (rank == 1) deny(SYS_fallocate, ENOSPC);
    const sw_comm_config config = job.config(rank);
    sw_comm* comm = nullptr;
    EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_MEMORY, "rank 1: can't allocate");
  };
  std::array ranks{Process([&] { join(0); }), Process([&] { join(1); })};
  for (Process& rank : ranks) rank.finish();
}

TEST(Rounds, ASmallCallTakesOneAndALargeOneOnSharedBuffersTwo) {
  run_ranks(2, [](const Rank& self) {
    const DeviceArray<float> values(self.comm, std::vector<float>(1 << 20));
    float* data = values.data();
    ASSERT_OK(sw_all_reduce(data, data, 256, SW_FLOAT32, SW_SUM, self.comm, nullptr));
    EXPECT_EQ(counter_of(self.comm, "shm_rounds"), 1);
    ASSERT_OK(
        sw_all_gather(data + (self.rank << 19), data, 1 << 19, SW_FLOAT32, self.comm, nullptr));
    EXPECT_EQ(counter_of(self.comm, "shm_rounds"), 3);
  });
}

TEST(Rounds, AWaitingRankSleeps) {
  const Shared<std::atomic<bool>> asleep;
  run_ranks(2, [&](const Rank& self) {
    if (self.rank == 1) {
      EXPECT_TRUE(eventually([&] { return asleep->load(); }));
    }
    const std::jthread observer([&] {
      if (self.rank == 1) return;
      *asleep = eventually([&] { return counter_of(self.comm, "shm_sleeps") > 0; });
    });
    EXPECT_OK(sw_barrier(self.comm, nullptr));
  });
}

TEST(Rounds, ServeThirtyTwoRanks) {
  run_ranks(32, [](const Rank& self) {
    for (const int count : {1, 70001}) {
      std::vector<int32_t> values(count, self.rank);
      ASSERT_OK(
          sw_all_reduce(values.data(), values.data(), count, SW_INT32, SW_SUM, self.comm, nullptr));
      EXPECT_TRUE(values == std::vector<int32_t>(count, 31 * 32 / 2));
    }
  });
}

TEST(Communicators, LeaveNoThreadDescriptorMappingOrSocketBehind) {
  const Job job(2);
  const auto cycle = [&](int rank) {
    const auto once = [&] {
      job.run(rank, [](const Rank& self) {
        const DeviceArray<float> values(self.comm, std::vector<float>(50000));
        ASSERT_OK(sw_all_reduce(values.data(), values.data(), 50000, SW_FLOAT32, SW_SUM, self.comm,
                                nullptr));
        // Whatever has no name and no socket goes with its processes, however they end.
        EXPECT_CONTAINS(read_file("/proc/self/maps"), "/memfd:shardwire (deleted)");
      });
    };
    once();
    const int threads = thread_count();
    const int descriptors = descriptor_count();
    for (int i = 0; i < 20; ++i) once();
    EXPECT_TRUE(eventually([&] { return thread_count() <= threads; }));
    EXPECT_EQ(descriptor_count(), descriptors);
    EXPECT_EQ(read_file("/proc/self/maps").find("memfd:shardwire"), std::string::npos);
  };
  std::array ranks{Process([&] { cycle(0); }), Process([&] { cycle(1); })};
  for (Process& rank : ranks) rank.finish();
}

TEST(Communicators, HoldTheirMemoryFileAndNoSocket) {
  const Job job(3);
  const auto join = [&](int rank) {
    const int before = descriptor_count();
    job.run(rank, [&](const Rank&) { EXPECT_EQ(descriptor_count(), before + 1); });
  };
  std::array ranks{Process([&] { join(0); }), Process([&] { join(1); }), Process([&] { join(2); })};
  for (Process& rank : ranks) rank.finish();
}

TEST(LargeGather, IsRightOnBothSidesOfTwoToThe31) {
  constexpr int64_t kCount = (int64_t{1} << 31) + 8;
  run_ranks(2, [](const Rank& self) {
    sw_buffer* buffer = nullptr;
    void* data = nullptr;
    ASSERT_OK(sw_buffer_create(self.comm, 2 * kCount, &buffer));
    ASSERT_OK(sw_buffer_data(buffer, &data));
    auto* all = static_cast<unsigned char*>(data);
    unsigned char* mine = all + self.rank * kCount;
    const std::array<int64_t, 4> probes{0, kCount - 9, kCount - 8, kCount - 1};
    for (const int64_t i : probes) mine[i] = i % 251 + self.rank + 1;
    ASSERT_OK(sw_all_gather(mine, all, kCount, SW_UINT8, self.comm, nullptr));
    for (const int rank : {0, 1}) {
      for (const int64_t i : probes) EXPECT_EQ(all[rank * kCount + i], i % 251 + rank + 1);
    }
    sw_buffer_destroy(buffer);
  });
}

}  // namespace
}  // namespace sw::test
