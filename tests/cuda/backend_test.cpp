// What only the CUDA back end has: the caller's streams, memory and ncclComm_t.
#include <cuda_runtime_api.h>

#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

#include "cuda/callers_nccl.hpp"

namespace sw::test {
namespace {

using Floats = std::vector<float>;

void expect_sum_works(const Rank& self) {
  const DeviceArray<float> x(self.comm, Floats(5, static_cast<float>(self.rank + 1)));
  ASSERT_OK(sw_all_reduce(x.data(), x.data(), 5, SW_FLOAT32, SW_SUM, self.comm, nullptr));
  EXPECT_EQ(x.read(), Floats(5, static_cast<float>(self.size * (self.size + 1)) / 2));
}

TEST(CudaBackend, CollectivesRunInOrderOnTheCallersOwnStreamAndMemory) {
  run_ranks(2, [](const Rank& self) {
    EXPECT_STREQ(info_of(self.comm).transport, "nccl");
    EXPECT_GE(counter_of(self.comm, "nccl_version"), 21800);
    ASSERT_EQ(cudaSetDevice(info_of(self.comm).device_index), cudaSuccess);
    cudaStream_t own = nullptr;
    void* memory = nullptr;
    ASSERT_EQ(cudaStreamCreateWithFlags(&own, cudaStreamNonBlocking), cudaSuccess);
    ASSERT_EQ(cudaMalloc(&memory, 1000), cudaSuccess);
    for (cudaStream_t native : {own, cudaStream_t{nullptr}}) {
      sw_stream* stream = nullptr;
      ASSERT_OK(sw_stream_wrap(self.comm, native, &stream));
      std::vector<std::uint8_t> result(1000);
      cudaMemsetAsync(memory, self.rank + 3, 1000, native);
      ASSERT_OK(sw_all_reduce(memory, memory, 1000, SW_UINT8, SW_SUM, self.comm, stream));
      cudaMemcpyAsync(result.data(), memory, 1000, cudaMemcpyDefault, native);
      ASSERT_OK(sw_stream_destroy(stream));
      ASSERT_EQ(cudaStreamSynchronize(native), cudaSuccess);
      EXPECT_EQ(result, std::vector<std::uint8_t>(1000, 7));
    }
    cudaFree(memory);
    cudaStreamDestroy(own);
  });
}

TEST(CudaBackend, CallsOnDifferentStreamsRunInTheOrderOfTheCalls) {
  run_ranks(2, [](const Rank& self) {
    const DeviceArray<float> x(self.comm, Floats(9, self.rank == 0 ? 1 : 5));
    std::array<sw_stream*, 2> streams{};
    for (sw_stream*& stream : streams) ok(sw_stream_create(self.comm, &stream));
    ASSERT_OK(sw_all_reduce(x.data(), x.data(), 9, SW_FLOAT32, SW_AVG, self.comm, streams[0]));
    ASSERT_OK(sw_all_reduce(x.data(), x.data(), 9, SW_FLOAT32, SW_SUM, self.comm, streams[1]));
    ASSERT_OK(sw_stream_synchronize(streams[1]));
    EXPECT_EQ(x.read(), Floats(9, 6));
    for (sw_stream* stream : streams) sw_stream_destroy(stream);
  });
}

TEST(CudaBackend, AnyThreadMayCallAndKeepsItsCurrentDevice) {
  run_ranks(2, [](const Rank& self) {
    std::thread([&] { expect_sum_works(self); }).join();
    ASSERT_EQ(cudaSetDevice(0), cudaSuccess);
    expect_sum_works(self);
    int current = -1;
    ASSERT_EQ(cudaGetDevice(&current), cudaSuccess);
    EXPECT_EQ(current, 0);
  });
}

TEST(CudaBackend, MemoryAndStreamsThatTheGpuCannotUseAreRefused) {
  run_ranks(1, [](const Rank& self) {
    Floats host(4);
    EXPECT_FAILS(sw_all_reduce(host.data(), host.data(), 4, SW_FLOAT32, SW_SUM, self.comm, nullptr),
                 SW_ERROR_ARGUMENT, "is host memory, but this communicator works on GPU 0");
    sw_stream* stream = nullptr;
    EXPECT_FAILS(sw_stream_wrap(self.comm, cudaStreamPerThread, &stream), SW_ERROR_ARGUMENT,
                 "cudaStreamPerThread");
    if (cudaSetDevice(1) == cudaSuccess) {
      void* far = nullptr;
      cudaStream_t foreign = nullptr;
      ASSERT_EQ(cudaMalloc(&far, 16), cudaSuccess);
      ASSERT_EQ(cudaStreamCreateWithFlags(&foreign, cudaStreamNonBlocking), cudaSuccess);
      EXPECT_FAILS(sw_all_reduce(far, far, 4, SW_FLOAT32, SW_SUM, self.comm, nullptr),
                   SW_ERROR_ARGUMENT, "is on GPU 1, but this communicator works on GPU 0");
      EXPECT_FAILS(sw_stream_wrap(self.comm, foreign, &stream), SW_ERROR_ARGUMENT,
                   "not one of GPU 0");
      cudaStreamDestroy(foreign);
      cudaFree(far);
    }
    expect_sum_works(self);

    const Job job(1);
    sw_comm_config config = job.config(0);
    config.device_index = 99;
    sw_comm* comm = nullptr;
    EXPECT_FAILS(sw_comm_create(&config, &comm), SW_ERROR_ARGUMENT, "no CUDA device 99");
  });
}

TEST(CudaBackend, FreeingDoesNotWaitForACollectiveInFlight) {
  const Shared<std::atomic<bool>> freed;
  run_ranks(2, [&](const Rank& self) {
    sw_buffer* large = nullptr;
    sw_stream* stream = nullptr;
    ASSERT_OK(sw_buffer_create(self.comm, 3 << 20, &large));
    ASSERT_OK(sw_stream_create(self.comm, &stream));
    if (self.rank == 1) {
      ASSERT_TRUE(eventually([&] { return freed->load(); }));
    }
    ASSERT_OK(sw_barrier(self.comm, stream));
    ASSERT_OK(sw_buffer_destroy(large));
    *freed = true;
    EXPECT_OK(sw_stream_synchronize(stream));
    sw_stream_destroy(stream);
  });
}

TEST(CudaBackend, ABorrowedCommunicatorIsCheckedUsedAndLeftAlive) {
  const Job first(2);
  const Job second(2);
  const Job swapped(2);
  run_ranks(2, [&](const Rank& self) {
    ncclComm_t borrowed = make_callers_nccl(self);
    const auto lend = [&](sw_comm_config& config) { config.nccl_comm = borrowed; };
    first.run(self.rank, expect_sum_works, lend);
    second.run(self.rank, expect_sum_works, lend);

    sw_comm* comm = nullptr;
    sw_comm_config config = swapped.config(1 - self.rank);
    lend(config);
    EXPECT_NE(sw_comm_create(&config, &comm), SW_OK);
    EXPECT_CONTAINS(sw_last_error(), "nccl_comm is rank 1 of 2");
    EXPECT_EQ(nccl::Library::open().destroy(borrowed), ncclSuccess);
  });
}

TEST(CudaBackend, RegisteredBuffersCarryCollectivesAndMayOutliveTheirCommunicator) {
  const ScopedVariable setting("SHARDWIRE_NCCL_REGISTER", "1");
  const Job job(2);
  run_ranks(2, [&](const Rank& outer) {
    if (counter_of(outer.comm, "nccl_version") < 21900) GTEST_SKIP() << "it needs NCCL 2.19";
    sw_buffer* buffer = nullptr;
    job.run(outer.rank, [&](const Rank& self) {
      expect_sum_works(self);
      ASSERT_OK(sw_buffer_create(self.comm, 1000, &buffer));
      EXPECT_EQ(counter_of(self.comm, "registered_buffers"), 2);
      int64_t in_use = 0;
      ASSERT_OK(sw_memory_usage(self.comm, SW_TIER_DEVICE, &in_use, nullptr));
      EXPECT_EQ(in_use, 1000);
    });
    EXPECT_OK(sw_buffer_destroy(buffer));
  });
}

TEST(CudaBackend, TheTraceHasEachCollectiveAtTheTimeWhenTheGpuRanIt) {
  const TemporaryFolder folder;
  const ScopedVariable setting("SHARDWIRE_TRACE", (folder / "").c_str());
  const auto microseconds = [] {
    const auto time = std::chrono::system_clock::now().time_since_epoch();
    return std::chrono::duration<double, std::micro>(time).count();
  };
  const double begin = microseconds();
  run_ranks(1, [](const Rank& self) {
    expect_sum_works(self);
    std::this_thread::sleep_for(std::chrono::milliseconds(1100));  // The clock is anchored anew.
    expect_sum_works(self);
    expect_sum_works(self);
  });
  std::vector<double> starts;
  for (const auto& event : nlohmann::json::parse(read_file(folder / "rank0.json"))) {
    if (event["ph"] != "X") continue;
    EXPECT_CONTAINS(event["name"].get<std::string>(), "all_reduce(5 x float32");
    starts.push_back(event["ts"]);
  }
  ASSERT_EQ(starts.size(), 3);
  EXPECT_GT(starts[0], begin);
  EXPECT_GT(starts[1], starts[0] + 1.09e6);
  EXPECT_GE(starts[2], starts[1]);
  EXPECT_LT(starts[2], microseconds() + 1e6);
}

}  // namespace
}  // namespace sw::test
