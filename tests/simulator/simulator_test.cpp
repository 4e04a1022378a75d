// The simulator's verdicts are worth something only if it objects to what hardware objects to.
#include "simulator/simulator.hpp"

#include <fcntl.h>
#include <nccl.h>
#include <sys/resource.h>
#include <unistd.h>

#include <atomic>
#include <bit>
#include <csignal>
#include <cstdlib>

#include "kernels/cuda/kernels.hpp"
#include "support/ranks.hpp"

namespace sw::test {
namespace {

const bool simulated = [] {
  setenv("SHARDWIRE_TEST_DEVICE", "cuda", 1);
  // Every rank would read the machine's PCI tree, which has no simulated GPU.
  setenv("HWLOC_COMPONENTS", "-pci,-linux:pci", 0);
  return setenv("SHARDWIRE_TEST_REQUIRE_DEVICE", "1", 1) == 0;
}();

struct Rig {
  explicit Rig(std::uint64_t seed = 0) {
    sim::set_seed(seed);
    cuda::load_kernels();
    cudaMalloc(reinterpret_cast<void**>(&data), 64 * sizeof(float));
    cudaHostRegister(pinned.data(), sizeof pinned, 0);
    for (cudaStream_t* stream : {&a, &b}) cudaStreamCreateWithFlags(stream, cudaStreamNonBlocking);
    cudaEventCreateWithFlags(&event, cudaEventDisableTiming);
  }

  static void convert(const void* from, void* to, std::size_t count, cudaStream_t stream) {
    const Conversion work{.source = from, .destination = to, .count = count};
    cuda::convert({&work, 1}, stream);
  }

  float* data = nullptr;
  std::array<float, 4> pinned{1, 1, 1, 1};
  cudaStream_t a = nullptr;
  cudaStream_t b = nullptr;
  cudaEvent_t event = nullptr;
};

// What a process that does `mistake` says as it dies.
std::string last_words(const std::function<void(Rig&)>& mistake) {
  const TemporaryFolder folder;
  const Process::Exit exit = Process([&] {
                               const rlimit no_core{};
                               setrlimit(RLIMIT_CORE, &no_core);
                               dup2(creat((folder / "err").c_str(), 0600), STDERR_FILENO);
                               Rig rig;
                               mistake(rig);
                               cudaDeviceSynchronize();
                             }).wait();
  if (exit.signal == 0 && exit.code == 0) return "survived";
  return exit.signal == SIGSEGV ? "SEGV" : read_file(folder / "err");
}

TEST(Simulator, HostCodeFaultsOnDeviceMemory) {
  EXPECT_CONTAINS(last_words([](Rig& rig) { *static_cast<volatile float*>(rig.data) = 1; }),
                  "SEGV");
}

TEST(Simulator, StrayAndMisalignedAccessesEndTheProcess) {
  static std::array<float, 4> pageable;
  EXPECT_CONTAINS(last_words([](Rig& r) { Rig::convert(pageable.data(), r.data, 4, r.a); }),
                  "kernel reads pageable");
  EXPECT_CONTAINS(last_words([](Rig& r) { Rig::convert(r.data, r.data + 32, 33, r.a); }),
                  "kernel writes p");
  EXPECT_CONTAINS(
      last_words([](Rig& r) { Rig::convert(reinterpret_cast<char*>(r.data) + 2, r.data, 1, r.a); }),
      "misaligned");
  EXPECT_CONTAINS(last_words([](Rig& r) {
                    cudaSetDevice(1);
                    cuda::load_kernels();
                    Rig::convert(r.data, r.data, 1, nullptr);
                  }),
                  "another GPU");
}

TEST(Simulator, ARaceIsFoundWhateverOrderTheWorkRunsIn) {
  const auto write_then_read = [](bool record_first) {
    return last_words([=](Rig& rig) {
      cudaMemsetAsync(rig.data, 0, 16, rig.a);
      if (record_first) cudaEventRecord(rig.event, rig.a);
      cudaStreamWaitEvent(rig.b, rig.event, 0);  // It takes the record that exists now, if any.
      cudaEventRecord(rig.event, rig.a);
      Rig::convert(rig.data + 3, rig.data + 8, 4, rig.b);
    });
  };
  EXPECT_EQ(write_then_read(true), "survived");
  EXPECT_CONTAINS(write_then_read(false), "a race: nothing orders memset on stream 8 and kernel");
}

TEST(Simulator, WorkRunsLateWithSeedZeroAndAtDifferentTimesWithOthers) {
  std::string ended_early;
  for (std::uint64_t seed = 0; seed < 12; ++seed) {
    ended_early += Process([seed] {
                     Rig rig(seed);
                     cudaMemsetAsync(rig.data, 0, 16, rig.a);
                     cudaMemcpyAsync(rig.pinned.data(), rig.data, 16, cudaMemcpyDefault, rig.a);
                     for (int i = 0; i < 4; ++i) cudaEventRecord(rig.event, rig.b);
                     Process::reply(rig.pinned[3] == 0 ? "y" : "n");
                     cudaStreamSynchronize(rig.a);
                     EXPECT_EQ(rig.pinned[3], 0);
                   }).finish();
  }
  EXPECT_EQ(ended_early[0], 'n');
  EXPECT_CONTAINS(ended_early.substr(1), "y");
  EXPECT_CONTAINS(ended_early.substr(1), "n");
}

TEST(Simulator, ANonblockingGroupReachesItsStreamOnlyOncePolled) {
  Process([] {
    Rig rig;
    ncclUniqueId id;
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 0;
    ncclComm_t comm = nullptr;
    const auto wait_for_nccl = [&] {
      for (ncclResult_t state = ncclInProgress; state == ncclInProgress;) {
        ncclCommGetAsyncError(comm, &state);
      }
    };
    ncclGetUniqueId(&id);
    EXPECT_EQ(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInProgress);
    wait_for_nccl();
    sim::start_journal();
    ncclGroupStart();
    ncclAllReduce(rig.data, rig.data, 4, ncclFloat32, ncclSum, comm, rig.a);
    EXPECT_EQ(ncclGroupEnd(), ncclInProgress);
    EXPECT_EQ(sim::journal().size(), 0);
    wait_for_nccl();
    EXPECT_EQ(sim::journal().size(), 1);
    ncclCommDestroy(comm);
  }).finish();
}

// Three ranks with a bare NCCL communicator. Each has 64 floats, whose bytes are its rank plus one.
void run_on_nccl(const std::function<void(int, Rig&, ncclComm_t)>& body) {
  const Shared<ncclUniqueId> id;
  const Shared<std::atomic<bool>> made;
  const auto run = [&](int rank) {
    cudaSetDevice(rank);
    Rig rig;
    cudaMemsetAsync(rig.data, rank + 1, 64 * sizeof(float), rig.a);
    cudaStreamSynchronize(rig.a);
    if (rank == 0) *made = ncclGetUniqueId(&*id) == ncclSuccess;
    ASSERT_TRUE(eventually([&] { return made->load(); }));
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    ncclComm_t comm = nullptr;
    ASSERT_EQ(ncclCommInitRankConfig(&comm, 3, *id, rank, &config), ncclSuccess);
    body(rank, rig, comm);
    ncclCommAbort(comm);
    EXPECT_EQ(cudaStreamSynchronize(rig.a), cudaSuccess);
  };
  std::array ranks{Process([&] { run(0); }), Process([&] { run(1); }), Process([&] { run(2); })};
  for (Process& rank : ranks) rank.finish();
}

// Rank 2 makes no call. Ranks 0 and 1 swap four bytes.
void swap_in_a_group(int rank, Rig& rig, ncclComm_t comm) {
  ncclGroupStart();
  ncclSend(rig.data, 4, ncclUint8, 1 - rank, comm, rig.a);
  ncclRecv(rig.data + 1, 1, ncclFloat32, 1 - rank, comm, rig.a);
  ASSERT_EQ(ncclGroupEnd(), ncclSuccess);
  cudaMemcpyAsync(rig.pinned.data(), rig.data + 1, 4, cudaMemcpyDefault, rig.a);
  cudaStreamSynchronize(rig.a);
  EXPECT_EQ(std::bit_cast<std::uint32_t>(rig.pinned[0]), 0x01010101U * (2 - rank));
}

TEST(Simulator, AFirstMessageHoldsItsCallerUntilThePeerCalls) {
  const Shared<std::atomic<bool>> launched;
  run_on_nccl([&](int rank, Rig& rig, ncclComm_t comm) {
    if (rank == 0) *launched = ncclSend(rig.data, 1, ncclInt8, 1, comm, rig.a) == ncclSuccess;
    if (rank == 1) {
      EXPECT_FALSE(eventually([&] { return launched->load(); }, 0.1));
      EXPECT_EQ(ncclRecv(rig.data + 2, 1, ncclInt8, 0, comm, rig.a), ncclSuccess);
    }
    if (rank != 2) swap_in_a_group(rank, rig, comm);
    EXPECT_EQ(sim::calls_of("connect"), rank == 2 ? 0 : 2);
    EXPECT_EQ(ncclSend(rig.data, 1, ncclInt8, rank, comm, rig.a), ncclInvalidUsage);
  });
}

TEST(Simulator, MessagesThatCrossOutsideAGroupOrDifferInSizeHangUntilTheAbort) {
  for (const bool cross : {true, false}) {
    run_on_nccl([&](int rank, Rig& rig, ncclComm_t comm) {
      if (rank == 2) return;
      swap_in_a_group(rank, rig, comm);
      if (cross || rank == 0) ncclSend(rig.data, 4, ncclUint32, 1 - rank, comm, rig.a);
      if (cross || rank == 1)
        ncclRecv(rig.data + 8, cross ? 4 : 5, ncclUint32, 1 - rank, comm, rig.a);
      cudaEventRecord(rig.event, rig.a);
      EXPECT_FALSE(eventually([&] { return cudaEventQuery(rig.event) == cudaSuccess; }, 0.1));
    });
  }
}

TEST(Simulator, CudaDoesNotSurviveAFork) {
  Process([] {
    const Rig rig;
    Process([] {
      int count = 0;
      EXPECT_EQ(cudaGetDeviceCount(&count), cudaErrorInitializationError);
    }).finish();
  }).finish();
}

}  // namespace
}  // namespace sw::test
