// What a steady bf16 step at stage 3 has the GPU do. Each expected count follows from the design.
#include "simulator/leaks.hpp"
#include "simulator/traffic.hpp"

namespace sw::test {
namespace {

// No tensor needs padding at up to four ranks, and each unit is a bucket.
constexpr std::size_t kUnits = 5;
constexpr std::size_t kTensorsOfAUnit = 3;
constexpr int64_t kTensor = 2048;
constexpr std::size_t kParameters = kUnits * kTensorsOfAUnit * kTensor;

enum class Backward { hands_over, writes_in_place };

class Training {
 public:
  explicit Training(const Rank& self, double offload_ratio = 0, bool offload_params = false)
      : comm_(self.comm), gradients_(self.comm, std::vector<std::uint16_t>(kParameters, 0x3F80)) {
    EXPECT_EQ(cudaSetDevice(self.rank), cudaSuccess);
    sw_model* model = nullptr;
    ok(sw_model_create(SW_AUTO, &model));
    for (std::size_t i = 0; i < kUnits; ++i) {
      int32_t unit = 0;
      ok(sw_model_add_unit(model, std::to_string(i).c_str(), 0, &unit));
      for (int32_t& id : tensors_.at(unit)) {
        const std::string name = std::to_string(i) + "." + std::to_string(&id - tensors_[i].data());
        ok(sw_model_add_tensor(model, unit, name.c_str(), SW_BFLOAT16, &kTensor, 1, 0, &id));
      }
    }
    sw_optimizer_config config;
    ok(sw_optimizer_config_init(&config, sizeof config));
    config.reduce_dtype = SW_AUTO;
    config.keep_bytes = 0;
    config.bucket_bytes = 1;
    config.clip_norm = 1;
    config.offload_ratio = offload_ratio;
    config.offload_params = offload_params ? 1 : 0;
    ok(sw_optimizer_create(comm_, model, &config, &optimizer_));
    sw_model_destroy(model);
    ok(sw_optimizer_reducer(optimizer_, &reducer_));
    ok(sw_stream_create(comm_, &stream_));
    for (int i = 0; i < 2; ++i) {
      passes(Backward::hands_over);
      step();
    }
  }
  Training(const Training&) = delete;
  Training& operator=(const Training&) = delete;
  ~Training() {
    sw_optimizer_destroy(optimizer_);
    sw_stream_destroy(stream_);
  }

  void passes(Backward backward) {
    for (const sw_pass pass : {SW_PASS_FORWARD, SW_PASS_BACKWARD}) {
      ok(sw_optimizer_begin_pass(optimizer_, pass, SW_SYNC_DEFAULT, stream_));
      for (std::size_t i = 0; i < kUnits; ++i) {
        const auto unit = static_cast<int32_t>(pass == SW_PASS_FORWARD ? i : kUnits - 1 - i);
        ok(sw_optimizer_enter(optimizer_, unit, stream_));
        if (pass == SW_PASS_BACKWARD) give_gradients(unit, backward);
        ok(sw_optimizer_leave(optimizer_, unit, stream_));
      }
      ok(sw_optimizer_end_pass(optimizer_, stream_));
    }
  }

  void step() { ok(sw_optimizer_step(optimizer_, nullptr, 0, stream_)); }

 private:
  void give_gradients(int32_t unit, Backward backward) {
    std::vector<const void*> gradients;
    for (const int32_t tensor : tensors_.at(unit)) {
      void* const computed = gradients_.data() + tensor * kTensor;
      void* data = computed;
      if (backward == Backward::writes_in_place) {
        ok(sw_reducer_gradient_buffer(reducer_, tensor, SW_BFLOAT16, &data, stream_));
        ok(sw_copy(comm_, computed, data, 2 * kTensor, stream_));
      }
      gradients.push_back(data);
    }
    const std::vector<sw_dtype> types(kTensorsOfAUnit, SW_BFLOAT16);
    ok(sw_reducer_add_gradients(reducer_, tensors_.at(unit).data(), gradients.data(), types.data(),
                                kTensorsOfAUnit, stream_));
  }

  sw_comm* comm_;
  DeviceArray<std::uint16_t> gradients_;
  std::array<std::array<int32_t, kTensorsOfAUnit>, kUnits> tensors_{};
  sw_optimizer* optimizer_ = nullptr;
  sw_reducer* reducer_ = nullptr;
  sw_stream* stream_ = nullptr;
};

void expect_lean_passes(const Rank& self, Training& job, Backward backward) {
  const std::size_t ranks = self.size;
  const std::size_t shard = kParameters / ranks;
  // The last unit of forward and the one that is prefetched behind it stay for backward.
  constexpr std::size_t kGathers = 2 * kUnits - 2;
  const std::size_t gathered = kGathers * shard / kUnits;

  Work expected{{"ncclAllGather", {kGathers, 2 * gathered, 2 * ranks * gathered}}};
  Traffic& kernels = expected["kernel"];
  kernels += {kGathers, 4 * gathered, 2 * gathered};  // Master weights, rounded into the gather.
  if (backward == Backward::hands_over) {
    kernels += {kUnits, 2 * kParameters, 2 * kParameters};  // The only copy of a gradient.
  } else {
    // This is the test's own backward. The library copies nothing.
    expected["copy on the device"] = {kUnits * kTensorsOfAUnit, 2 * kParameters, 2 * kParameters};
  }
  const std::size_t sent = 2 * (kParameters - shard);
  if (ranks > 1) expected["ncclSendRecv"] = {kUnits, sent, sent};
  kernels += {kUnits, 2 * kParameters, 4 * shard};  // The ranks' pieces, summed into the shard.

  const Counts counts = count([&] { job.passes(backward); });
  EXPECT_EQ(counts.work, expected);
  EXPECT_EQ(counts.nccl_groups, kGathers + (ranks > 1 ? kUnits : 0));
  EXPECT_EQ(counts.host_waits, 0);
}

void expect_lean_step(const Rank& self, Training& job) {
  const std::size_t shard = kParameters / self.size;
  // Each thread of the norm has a sum of 8 bytes, and each 64 of those a counter of 4.
  const std::size_t threads = 256 * kUnits * ((shard / kUnits + 4095) / 4096);
  std::size_t workspace = 8 * threads;
  for (std::size_t nodes = threads; nodes > 1; workspace += 4 * nodes) nodes = (nodes + 63) / 64;

  Work expected{{"copy to host", {1, 8, 8}}};
  expected["kernel"] += {1, 4 * shard + workspace, workspace};  // The norm.
  expected["kernel"] += {1, 16 * shard, 12 * shard};  // AdamW, which writes no 16-bit weights.
  const Counts counts = count([&] { job.step(); });
  EXPECT_EQ(counts.work, expected);
  EXPECT_EQ(counts.nccl_groups, 0);
  EXPECT_EQ(counts.host_waits, 1);
}

TEST(CudaTraffic, ASteadyStepMovesOnlyWhatTheDesignNeeds) {
  for (const int size : {1, 2, 4}) {
    run_without_leaks(size, [](const Rank& self) {
      sim::set_seed(0);  // Work then ends only when something waits for it, so every wait counts.
      Training job(self);
      const std::size_t allocations = sim::calls_of("cudaMalloc");
      for (const Backward backward : {Backward::hands_over, Backward::writes_in_place}) {
        expect_lean_passes(self, job, backward);
        expect_lean_step(self, job);
      }
      EXPECT_EQ(sim::calls_of("cudaMalloc"), allocations);
    });
  }
}

TEST(CudaTraffic, OffloadCopiesKeepOffTheStreamsOfGathersAndReductions) {
  run_without_leaks(2, [](const Rank& self) {
    sim::set_seed(0);
    for (const auto& [ratio, params] : {std::pair{1.0, false}, {0.5, false}, {1.0, true}}) {
      Training job(self, ratio, params);
      Counts first = count([&] { job.passes(Backward::hands_over); });
      EXPECT_EQ(first.host_waits, 0);
      if (ratio == 1) {  // Each shard goes down once, in fp32, with its norm.
        EXPECT_EQ(first.work["copy to host"].written, 4 * kParameters / 2 + 8 * kUnits);
      }
      // A second pass also brings the earlier shards up, to add them.
      Counts counts = count([&] {
        job.passes(Backward::hands_over);
        job.step();
      });
      for (const char* copy : {"copy to host", "copy to device"}) {
        EXPECT_FALSE(counts.streams[copy].empty()) << copy;
        for (const char* call : {"ncclAllGather", "ncclSendRecv"}) {
          ASSERT_EQ(counts.streams[call].size(), 1) << call;
          const std::size_t stream = *counts.streams[call].begin();
          EXPECT_FALSE(first.streams[copy].contains(stream) ||
                       counts.streams[copy].contains(stream))
              << copy << " is on the stream of " << call << " at ratio " << ratio;
        }
      }
    }
  });
}

}  // namespace
}  // namespace sw::test
