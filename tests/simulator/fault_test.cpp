// Each simulated fault must end in a clear error on every rank, and leave nothing behind.
#include <atomic>
#include <csignal>
#include <set>
#include <thread>

#include "cuda/callers_nccl.hpp"
#include "simulator/leaks.hpp"
#include "simulator/sum.hpp"

namespace sw::test {
namespace {

// Creation fails on both ranks after the rank `faulty` alone has done `fault`.
void expect_creation_fails(int faulty, const std::function<void()>& fault, const std::string& text,
                           const Configure& configure = {}) {
  const Job job(2);
  const auto join = [&](int rank) {
    if (rank == faulty) fault();
    sw_comm_config config = job.config(rank);
    if (configure) configure(config);
    sw_comm* comm = nullptr;
    EXPECT_NE(sw_comm_create(&config, &comm), SW_OK);
    EXPECT_CONTAINS(sw_last_error(), text);
  };
  for (Process& rank : start_ranks(2, join)) rank.finish();
}

// Keeps a quick rank's fault from failing a slow rank's preparations.
class Meeting {
 public:
  void attend(const Rank& self) const {
    ++*arrived_;
    EXPECT_TRUE(eventually([&] { return *arrived_ == self.size; }));
  }

 private:
  Shared<std::atomic<int>> arrived_;
};

// Rank 1 does `fault` between two calls. It must get `status`, and every rank must see `text`.
void expect_all_fail(const std::function<void()>& fault, sw_status status,
                     const std::string& text) {
  const Meeting ready;
  run_without_leaks(3, [&](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8, 1));
    ASSERT_OK(sum(self, x, 8));
    ready.attend(self);
    if (self.rank == 1) fault();
    sw_status got = sum(self, x, 8);
    if (got == SW_OK) got = sum(self, x, 8);
    EXPECT_NE(got, SW_OK);
    EXPECT_EQ(got == status, self.rank == 1) << sw_last_error();
    EXPECT_CONTAINS(sw_last_error(), text);
    if (self.rank != 1) {
      EXPECT_CONTAINS(sw_last_error(), "rank 1");
    }
    EXPECT_TRUE(eventually([&] { return sw_comm_check(self.comm) != SW_OK; }));
  });
}

TEST(CudaFaults, WhatIsMissingAtCreationIsNamedOnEveryRank) {
  expect_creation_fails(
      1, [] { sim::set_driver_version(0); }, "no NVIDIA driver");
  expect_creation_fails(
      1, [] { sim::set_driver_version(11080); }, "supports CUDA 11.8 but");
  const auto r525 = [] {
    sim::set_runtime_major(12);
    sim::set_driver_version(12000);
  };
  expect_creation_fails(1, r525, "supports CUDA 12.0 but the kernels need 12.1");
  expect_creation_fails(
      1, [] { sim::set_nccl_version(2708); }, "NCCL 2.7.8 is too old");
  expect_creation_fails(
      1, [] { sim::set_device_bytes(1000); }, "GPU 1 is out of memory");
  expect_creation_fails(
      1, [] { setenv("SHARDWIRE_NCCL_REGISTER", "1", 1); }, "set SHARDWIRE_NCCL_REGISTER alike");
  expect_creation_fails(
      0, [] {}, "Duplicate GPU", [](sw_comm_config& config) { config.device_index = 0; });
}

TEST(CudaFaults, TheDescriptionSaysWhenNcclIsWhatIsMissing) {
  for (const bool too_old : {false, true}) {
    Process([=] {
      if (too_old) sim::set_nccl_version(21700);
      const char* json = nullptr;
      ASSERT_OK(sw_describe(&json));
      EXPECT_EQ(std::string(json).find("NCCL 2.17.0 is too old") != std::string::npos, too_old);
    }).finish();
  }
}

TEST(CudaFaults, ACallThatFailsDuringCreationFailsEveryRank) {
  const auto with = [](int rank, const char* function, int code, const char* text) {
    SCOPED_TRACE(function);
    expect_creation_fails(
        rank, [&] { sim::fail_call(function, code); }, text);
  };
  with(1, "cudaGetDeviceCount", cudaErrorNoDevice, "sees no GPU");
  with(1, "cudaGetDeviceCount", cudaErrorInitializationError, "was forked");
  with(1, "cudaGetDeviceCount", cudaErrorSystemDriverMismatch, "driver does not start");
  with(1, "cudaGetDriverEntryPointByVersion", cudaErrorInvalidValue, "cuCtxGetCurrent");
  with(1, "cudaSetDevice", cudaErrorMemoryAllocation, "cudaSetDevice failed on GPU 1");
  with(1, "cudaFuncGetAttributes", cudaErrorNoKernelImageForDevice, "CMAKE_CUDA_ARCHITECTURES");
  with(0, "ncclGetUniqueId", ncclSystemError, "NCCL_SOCKET_IFNAME");
  with(1, "ncclReduceScatter", ncclSystemError, "failed to launch a collective on GPU 1");
  const ScopedVariable polled("NCCL_COMM_BLOCKING", "0");
  with(1, "ncclCommInitRankConfig", ncclSystemError, "failed to start on GPU 1");
  with(1, "ncclCommGetAsyncError", ncclInternalError, "internal error");
}

TEST(CudaFaults, AStickyErrorReachesEveryRank) {
  expect_all_fail(sim::break_context, SW_ERROR_DEVICE, "illegal memory access");
}

TEST(CudaFaults, AnNcclErrorReachesEveryRank) {
  expect_all_fail(sim::break_nccl, SW_ERROR_DEVICE, "a simulated network failure");
  for (const char* function : {"ncclGroupStart", "ncclAllReduce", "ncclGroupEnd"}) {
    expect_all_fail([&] { sim::fail_call(function, ncclInternalError); }, SW_ERROR_DEVICE,
                    "on GPU 1: internal error: a simulated fault");
  }
}

// Rank 1 does `fault` while a collective of its own is queued.
void expect_watchdog_finds(const std::function<void()>& fault, const std::string& text) {
  const Meeting ready;
  run_without_leaks(2, [&](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8, 1));
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    ready.attend(self);
    if (self.rank == 1) {
      ASSERT_OK(sum(self, x, 8, stream));
      fault();
    }
    // Rank 1 makes no further call: its watchdog has to notice.
    ASSERT_TRUE(eventually([&] { return sw_comm_check(self.comm) != SW_OK; }));
    EXPECT_CONTAINS(sw_last_error(), text);
    sw_stream_destroy(stream);
  });
}

TEST(CudaFaults, AnErrorInQueuedWorkReachesEveryRankWithNoFurtherCall) {
  expect_watchdog_finds(sim::break_context, "failed on GPU 1: an illegal memory access");
  expect_watchdog_finds(sim::break_nccl, "failed in a collective on GPU 1");
}

TEST(CudaFaults, AMismatchThatHangsNcclIsNamedAndAborted) {
  const Meeting ready;
  run_without_leaks(3, [&](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(1024, 1));
    ready.attend(self);
    EXPECT_FAILS(sum(self, x, self.rank == 2 ? 1000 : 1024), SW_ERROR_MISMATCH, "1000 x float32");
    EXPECT_CONTAINS(sw_last_error(), "1024 x float32");
  });
}

TEST(CudaFaults, ACollectiveThatAllRanksCalledButThatNeverEndsTimesOut) {
  run_without_leaks(
      2,
      [](const Rank& self) {
        const DeviceArray<float> x(self.comm, Floats(8, 1));
        if (self.rank == 1) sim::stall_nccl();
        EXPECT_NE(sum(self, x, 8), SW_OK);
        EXPECT_CONTAINS(sw_last_error(), "all_reduce(8 x float32, sum), has not ended on GPU");
      },
      [](sw_comm_config& config) { config.timeout = 2; });
}

// The host channel has seen the call, so only the watchdog can notice the death. The survivors are
// in the caller's own cudaFree meanwhile, which blocks every CUDA call until the abort.
TEST(CudaFaults, ARankThatDiesInACollectiveIsNamedEvenWhileTheDriverIsBlocked) {
  const Shared<std::atomic<int>> launched;
  const Job job(3);
  const auto body = [&](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(8, 1));
    sw_stream* stream = nullptr;
    void* own = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    cudaSetDevice(self.rank);
    cudaMalloc(&own, 1);
    if (self.rank == 2) sim::stall_nccl();
    ASSERT_OK(sum(self, x, 8, stream));
    ++*launched;
    cudaFree(own);
    EXPECT_FAILS(sw_stream_synchronize(stream), SW_ERROR_PEER, "rank 2 (pid");
    sw_stream_destroy(stream);
  };
  auto ranks = start_ranks(3, [&](int rank) { job.run(rank, body); });
  ASSERT_TRUE(eventually([&] { return *launched == 3; }));
  std::this_thread::sleep_for(std::chrono::milliseconds(100));
  ranks[2].signal(SIGKILL);
  const double death = now();
  ranks[0].finish();
  ranks[1].finish();
  EXPECT_LT(now() - death, 2);
}

// NCCL's destroy and abort wait for the peers in each of the next three.
TEST(CudaFaults, ARankThatLeavesEarlyIsNamedAtOnce) {
  run_without_leaks(2, [](const Rank& self) {
    if (self.rank == 1) return;
    const double start = now();
    EXPECT_FAILS(sw_barrier(self.comm, nullptr), SW_ERROR_PEER, "left the job");
    EXPECT_LT(now() - start, 5);
  });
}

TEST(CudaFaults, DestroyReturnsWhileAPeerIsStopped) {
  const Shared<std::atomic<bool>> gone;
  const Job job(2);
  const auto stall = [](const Rank& self) {
    if (self.rank == 0) raise(SIGSTOP);
    EXPECT_NE(sw_barrier(self.comm, nullptr), SW_OK);
    EXPECT_CONTAINS(sw_last_error(), "rank 0");
  };
  auto ranks = start_ranks(2, [&](int rank) {
    job.run(rank, stall, [](sw_comm_config& config) { config.timeout = 2; });
    *gone = true;
  });
  EXPECT_TRUE(eventually([&] { return gone->load(); }));
  ranks[0].signal(SIGCONT);
  for (Process& rank : ranks) rank.finish();
}

TEST(CudaFaults, RanksMayDestroyTwoCommunicatorsInOppositeOrders) {
  const auto body = [](const Rank& self) {
    std::array<sw_comm*, 2> children{};
    for (sw_comm*& child : children) ASSERT_OK(sw_comm_split(self.comm, 0, 0, &child));
    EXPECT_OK(sw_comm_destroy(children.at(self.rank)));
    EXPECT_OK(sw_comm_destroy(children.at(1 - self.rank)));
    EXPECT_OK(sw_barrier(self.comm, nullptr));
  };
  run_without_leaks(2, body, [](sw_comm_config& config) { config.timeout = 4; });
}

TEST(CudaFaults, AHangOnABorrowedCommunicatorEndsWithOrWithoutRevoke) {
  using Case = std::pair<int, bool>;
  for (const Case& with : {Case{22809, false}, Case{22809, true}, Case{22703, false}}) {
    const int version = with.first;
    const bool revoke_fails = with.second;
    const Job outer(2);
    const Job inner(2);
    const auto borrow_and_disagree = [&](const Rank& lender) {
      ncclComm_t borrowed = make_callers_nccl(lender);
      const auto disagree = [](const Rank& self) {
        const DeviceArray<float> x(self.comm, Floats(8, 1));
        sw_stream* stream = nullptr;
        ASSERT_OK(sw_stream_create(self.comm, &stream));
        sum(self, x, 7 + self.rank, stream);
        EXPECT_FAILS(sw_stream_synchronize(stream), SW_ERROR_MISMATCH, "differs between ranks");
        sw_stream_destroy(stream);
      };
      inner.run(lender.rank, disagree,
                [&](sw_comm_config& config) { config.nccl_comm = borrowed; });
      EXPECT_EQ(sim::calls_of("ncclCommRevoke"), version >= 22800 ? 1 : 0);
      EXPECT_EQ(ncclCommAbort(borrowed), ncclSuccess);
      cudaDeviceSynchronize();
    };
    const auto run = [&](int rank) {
      sim::set_nccl_version(version);
      if (revoke_fails) sim::fail_call("ncclCommRevoke", ncclInvalidArgument);
      outer.run(rank, borrow_and_disagree);
    };
    for (Process& rank : start_ranks(2, run)) rank.finish();
  }
}

TEST(CudaMemory, RunningOutGivesNeedAndLimitAndLeavesTheCommunicatorUsable) {
  for (const char* registered : {"0", "1"}) {
    const ScopedVariable setting("SHARDWIRE_NCCL_REGISTER", registered);
    run_without_leaks(1, [&](const Rank& self) {
      sim::set_device_bytes(20 << 20);
      sw_buffer* buffer = nullptr;
      EXPECT_FAILS(sw_buffer_create(self.comm, 30 << 20, &buffer), SW_ERROR_MEMORY,
                   "GPU 0 is out of memory: 30.0 MiB are needed but 16.0 MiB are free");
      if (*registered == '1') {
        sim::fail_call("ncclCommRegister", ncclSystemError);
        EXPECT_FAILS(sw_buffer_create(self.comm, 8, &buffer), SW_ERROR_DEVICE, "to register");
      }
      EXPECT_OK(sum(self, DeviceArray<float>(self.comm, Floats(8, 1)), 8));
    });
  }
}

TEST(CudaMemory, SmallBuffersShareSlabsThatGoBackWhenEmpty) {
  run_without_leaks(1, [](const Rank& self) {
    const std::size_t held = sim::holdings().allocations;
    const std::size_t calls = sim::calls_of("cudaMalloc");
    for (int i = 0; i < 100; ++i) DeviceArray<float>(self.comm, Floats(300));
    EXPECT_EQ(sim::calls_of("cudaMalloc"), calls + 1);

    std::vector<sw_buffer*> buffers(40);
    std::set<void*> addresses;
    for (sw_buffer*& buffer : buffers) {
      void* data = nullptr;
      ASSERT_OK(sw_buffer_create(self.comm, 200'000, &buffer));
      ASSERT_OK(sw_buffer_data(buffer, &data));
      EXPECT_EQ(reinterpret_cast<std::uintptr_t>(data) % 256, 0);
      addresses.insert(data);
    }
    EXPECT_EQ(addresses.size(), buffers.size());
    EXPECT_EQ(sim::holdings().allocations, held + 1 + 5);
    for (sw_buffer* buffer : buffers) sw_buffer_destroy(buffer);
    EXPECT_EQ(sim::holdings().allocations, held + 1 + 1);
  });
}

TEST(CudaMemory, WhatWasHeldBackForACollectiveIsFreedBeforeAnAllocationFails) {
  run_without_leaks(1, [](const Rank& self) {
    sim::set_seed(0);
    sim::set_device_bytes(20 << 20);
    sw_buffer* buffer = nullptr;
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    ASSERT_OK(sw_buffer_create(self.comm, 10 << 20, &buffer));
    ASSERT_OK(sw_barrier(self.comm, stream));
    ASSERT_OK(sw_buffer_destroy(buffer));
    ASSERT_OK(sw_buffer_create(self.comm, 10 << 20, &buffer));
    sw_buffer_destroy(buffer);
    sw_stream_destroy(stream);
  });
}

}  // namespace
}  // namespace sw::test
