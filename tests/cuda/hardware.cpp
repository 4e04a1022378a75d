// Points the tests at this machine's GPUs.
#include <cuda_runtime_api.h>

#include <cstdio>
#include <cstdlib>

#include "support/ranks.hpp"

namespace sw::test {
namespace {

class Gpus : public testing::Environment {
  void SetUp() override {
    setenv("SHARDWIRE_TEST_DEVICE", "cuda", 0);
    if (test_device() == SW_DEVICE_HOST) return;  // As in a rehearsal of scripts/gpu-check.
    const auto count_them = [] {
      int count = 0;
      if (cudaGetDeviceCount(&count) == cudaSuccess) Process::reply(std::to_string(count));
    };
    setenv("SHARDWIRE_TEST_GPUS", Process(count_them).finish().c_str(), 1);
  }
};

const auto* const gpus = testing::AddGlobalTestEnvironment(new Gpus);

// scripts/gpu-check starts with this, and reads what it prints.
TEST(Hardware, HasAGpuThatStarts) {
  run_ranks(1, [](const Rank& self) {
    const bool on_gpu = test_device() == SW_DEVICE_CUDA;
    int64_t version = 0;
    if (on_gpu) {
      ASSERT_OK(sw_comm_counter(self.comm, "nccl_version", &version));
    }
    std::printf("GPUs: %s\nNCCL: %d\n", on_gpu ? std::getenv("SHARDWIRE_TEST_GPUS") : "0",
                static_cast<int>(version));
  });
}

}  // namespace
}  // namespace sw::test
