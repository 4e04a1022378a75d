// What only the simulator can see of the engine: the order of its work, and when the host waits.
#include <shardwire/staging.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "cuda/callers_nccl.hpp"
#include "simulator/leaks.hpp"

namespace sw::test {
namespace {

constexpr int kUnits = 5;
constexpr int64_t kElements = 20011;

struct Plan {
  int stage = 3;
  sw_dtype type = SW_BFLOAT16;
  double offload_ratio = 0;
  bool offload_params = false;
};

constexpr std::array kPlans{Plan{3, SW_BFLOAT16}, Plan{3, SW_FLOAT32, 0.5},
                            Plan{3, SW_BFLOAT16, 0.5, true}, Plan{2, SW_BFLOAT16, 1},
                            Plan{1, SW_FLOAT32}};

// Each gradient is the weight itself, read on the caller's stream, and SGD's rate is one half. So a
// step halves every weight exactly, unless some work has run out of order.
class Halving {
 public:
  Halving(const Rank& self, const Plan& plan)
      : comm_(self.comm), type_(plan.type), sink_(self.comm, std::vector<float>(kElements)) {
    sw_model* model = nullptr;
    ok(sw_model_create(SW_AUTO, &model));
    for (int32_t i = 0, id = 0; i < kUnits; ++i) {
      const std::string name = "layer" + std::to_string(i);
      ok(sw_model_add_unit(model, name.c_str(), 0, &id));
      ok(sw_model_add_tensor(model, i, name.c_str(), type_, &kElements, 1, 0, &id));
    }
    sw_optimizer_config config;
    ok(sw_optimizer_config_init(&config, sizeof config));
    config.stage = plan.stage;
    config.algorithm = SW_SGD;
    config.keep_bytes = 0;
    config.bucket_bytes = 1;
    config.offload_ratio = plan.offload_ratio;
    config.offload_params = plan.offload_params ? 1 : 0;
    const sw_status created = sw_optimizer_create(comm_, model, &config, &optimizer_);
    sw_model_destroy(model);
    ok(created);

    sw_group_settings settings;
    ok(sw_group_settings_init(&settings, sizeof settings));
    settings.lr = 0.5;
    ok(sw_optimizer_set_group(optimizer_, 0, &settings));
    ok(sw_optimizer_partition(optimizer_, &partition_));
    ok(sw_stream_create(comm_, &stream_));
    for (int i = 0; i < kUnits; ++i) {
      ok(sw_partition_write(partition_, i, 0, kElements, weights(i).data(), SW_FLOAT32, stream_));
    }
  }
  Halving(const Halving&) = delete;
  Halving& operator=(const Halving&) = delete;
  ~Halving() {
    sw_optimizer_destroy(optimizer_);
    sw_stream_destroy(stream_);
  }

  void forward_and_backward() {
    for (const sw_pass pass : {SW_PASS_FORWARD, SW_PASS_BACKWARD}) {
      ok(sw_optimizer_begin_pass(optimizer_, pass, SW_SYNC_DEFAULT, stream_));
      for (int i = 0; i < kUnits; ++i) {
        const int unit = pass == SW_PASS_FORWARD ? i : kUnits - 1 - i;
        void* whole = nullptr;
        ok(sw_optimizer_enter(optimizer_, unit, stream_));
        ok(sw_partition_data(partition_, unit, &whole));
        ok(pass == SW_PASS_FORWARD
               ? sw_copy(comm_, whole, sink_.data(), kElements * width(), stream_)
               : sw_optimizer_add_gradient(optimizer_, unit, whole, type_, stream_));
        ok(sw_optimizer_leave(optimizer_, unit, stream_));
      }
      ok(sw_optimizer_end_pass(optimizer_, stream_));
    }
  }

  void step() {
    ok(sw_optimizer_step(optimizer_, nullptr, 0, stream_));
    scale_ /= 2;
  }

  void train(int steps) {
    for (int i = 0; i < steps; ++i) {
      forward_and_backward();
      step();
    }
  }

  void destroy_optimizer() { ok(sw_optimizer_destroy(std::exchange(optimizer_, nullptr))); }

  void expect_halved() const {
    for (int unit = 0; unit < kUnits; ++unit) {
      std::vector<std::byte> bytes(kElements * width());
      ok(sw_partition_read(partition_, unit, bytes.data(), stream_));
      std::vector<float> got(kElements);
      for (int64_t i = 0; i < kElements; ++i) {  // A bfloat16 is the high half of a float.
        std::memcpy(reinterpret_cast<char*>(&got[i]) + 4 - width(), &bytes[i * width()], width());
      }
      EXPECT_TRUE(got == weights(unit)) << "unit " << unit;
    }
  }

 private:
  [[nodiscard]] int64_t width() const { return type_ == SW_FLOAT32 ? 4 : 2; }
  [[nodiscard]] std::vector<float> weights(int unit) const {
    std::vector<float> values(kElements);
    for (int i = 0; i < kElements; ++i) values[i] = static_cast<float>(i % 61 + unit + 1) * scale_;
    return values;
  }

  sw_comm* comm_;
  sw_dtype type_;
  DeviceArray<float> sink_;
  float scale_ = 1;
  sw_optimizer* optimizer_ = nullptr;
  sw_partition* partition_ = nullptr;
  sw_stream* stream_ = nullptr;
};

TEST(CudaOrdering, TrainingOnTheCallersStreamIsExactInEveryTier) {
  run_without_leaks(2, [](const Rank& self) {
    for (const Plan& plan : kPlans) {
      Halving job(self, plan);
      job.train(3);
      job.expect_halved();
    }
  });
}

TEST(CudaOrdering, AnOptimizerMayBeDestroyedWhileItsUpdateIsQueued) {
  run_without_leaks(1, [](const Rank& self) {
    // The second one gets the first one's blocks of the pool, and uses them on another stream.
    Halving first(self, {.stage = 3});
    first.train(1);
    first.destroy_optimizer();
    Halving second(self, {.stage = 3});
    second.train(1);
    second.expect_halved();
  });
}

TEST(CudaOrdering, NoStagingChunkIsReusedBeforeItsCopyHasEnded) {
  run_without_leaks(1, [](const Rank& self) {
    constexpr int kBytes = 256 * 7;
    const DeviceArray<std::uint8_t> zeros(self.comm, std::vector<std::uint8_t>(kBytes));
    const DeviceArray<std::uint8_t> data(self.comm, std::vector<std::uint8_t>(kBytes, 99));
    const DeviceArray<std::uint8_t> result(self.comm, std::vector<std::uint8_t>(kBytes));
    const sw_chunk_fn fill = [](void*, void* chunk, int64_t offset, int64_t bytes) {
      return std::memset(chunk, static_cast<int>(offset / 256), bytes), 0;
    };
    const sw_chunk_fn increment = [](void*, void* chunk, int64_t, int64_t bytes) {
      for (std::uint8_t& byte : std::span(static_cast<std::uint8_t*>(chunk), bytes)) ++byte;
      return 0;
    };
    sw_stream* stream = nullptr;
    sw_pipeline* pipeline = nullptr;
    ok(sw_stream_create(self.comm, &stream));
    ok(sw_pipeline_create(self.comm, 256, 2, &pipeline));
    ok(sw_copy(self.comm, zeros.data(), data.data(), kBytes, stream));
    ok(sw_pipeline_run(pipeline, nullptr, data.data(), kBytes, fill, nullptr, stream));
    ok(sw_copy(self.comm, data.data(), result.data(), kBytes, stream));
    ok(sw_pipeline_run(pipeline, result.data(), data.data(), kBytes, increment, nullptr, stream));
    ok(sw_stream_synchronize(stream));
    const std::vector<std::uint8_t> got = data.read();
    for (int i = 0; i < kBytes; ++i) ASSERT_EQ(got[i], i / 256 + 1) << i;
    sw_pipeline_destroy(pipeline);
    sw_stream_destroy(stream);
  });
}

TEST(CudaOrdering, APinnedBlockIsNeitherReusedNorUnmappedBeforeItsCopyHasEnded) {
  run_without_leaks(1, [](const Rank& self) {
    // Unpinning would wait for the copy by itself. With this seed a pageable copy is late too.
    sim::set_seed(0);
    sim::deny_pinning();
    const DeviceArray<std::uint8_t> data(self.comm, {0, 0});
    sw_stream* stream = nullptr;
    sw_pinned_pool* pool = nullptr;
    ok(sw_stream_create(self.comm, &stream));
    ok(sw_pinned_pool_create(self.comm, 4096, &pool));
    for (const int i : {0, 1}) {
      void* block = nullptr;
      ok(sw_pinned_pool_acquire(pool, 1, &block));
      std::memset(block, 7 + i, 1);
      ok(sw_copy(self.comm, block, data.data() + i, 1, stream));
      ok(sw_pinned_pool_release(pool, block, stream));
    }
    ok(sw_pinned_pool_destroy(pool));
    sw_stream_destroy(stream);
    EXPECT_EQ(data.read(), (std::vector<std::uint8_t>{7, 8}));
  });
}

TEST(CudaOrdering, AnEventOrdersStreamsAndTheHost) {
  run_without_leaks(1, [](const Rank& self) {
    const DeviceArray<int> data(self.comm, {5, 0, 0});
    std::array<sw_stream*, 2> streams{};
    sw_event* event = nullptr;
    for (sw_stream*& stream : streams) ok(sw_stream_create(self.comm, &stream));
    ok(sw_event_create(self.comm, &event));
    const auto pass_on = [&](int from, int to, sw_stream* first, sw_stream* second) {
      ok(sw_copy(self.comm, data.data() + from, data.data() + to, sizeof(int), first));
      ok(sw_event_record(event, first));
      ok(sw_stream_wait(second, event));
    };
    pass_on(0, 1, streams[0], streams[1]);
    pass_on(1, 2, streams[1], nullptr);
    EXPECT_EQ(data.read(), (std::vector{5, 5, 5}));
    ok(sw_copy(self.comm, data.data(), data.data() + 1, sizeof(int), streams[0]));
    ok(sw_event_record(event, streams[0]));
    ok(sw_event_synchronize(event));
    EXPECT_EQ(data.read(), (std::vector{5, 5, 5}));
    sw_event_destroy(event);
    for (sw_stream* stream : streams) sw_stream_destroy(stream);
  });
}

std::vector<sim::Activity> all_of(const std::string& what) {
  std::vector<sim::Activity> found = sim::journal();
  std::erase_if(found, [&](const sim::Activity& activity) { return activity.what != what; });
  return found;
}

TEST(CudaEngine, TrainingIsExactUnderManySchedules) {
  for (const int size : {1, 2, 3, 4}) {
    run_without_leaks(size, [](const Rank& self) {
      for (std::size_t i = 0; i < 2 * kPlans.size(); ++i) {
        const std::size_t seed = 100 * self.size + i;
        SCOPED_TRACE("seed " + std::to_string(seed));
        sim::set_seed(seed);
        Halving job(self, kPlans[i % kPlans.size()]);
        job.train(2);
        job.expect_halved();
      }
    });
  }
}

TEST(CudaEngine, ASteadyStepWithoutOffloadWaitsForTheGpuOnceAndAllocatesNothing) {
  run_without_leaks(2, [](const Rank& self) {
    for (const int stage : {1, 2, 3}) {
      Halving job(self, {.stage = stage});
      job.train(2);
      const std::size_t waits = sim::host_waits();
      const std::size_t allocations = sim::calls_of("cudaMalloc");
      job.train(1);
      EXPECT_LE(sim::host_waits() - waits, 1) << "stage " << stage;
      EXPECT_EQ(sim::calls_of("cudaMalloc"), allocations);
    }
  });
}

TEST(CudaEngine, GathersAndReductionsRunBesideTheCallersStream) {
  run_without_leaks(2, [](const Rank& self) {
    Halving job(self, {.stage = 3});
    job.train(1);
    sim::start_journal();
    job.forward_and_backward();
    const sim::Activity compute = all_of("copy on the device").at(0);
    const auto gathers = all_of("ncclAllGather");
    const auto reductions = all_of("ncclReduceScatter");
    EXPECT_LT(gathers.at(1).submitted, compute.submitted) << "the second unit is prefetched";
    EXPECT_LT(reductions.at(0).submitted, all_of("kernel").back().submitted);
    EXPECT_NE(gathers.at(0).stream, compute.stream);
    EXPECT_NE(reductions.at(0).stream, compute.stream);
    EXPECT_NE(reductions.at(0).stream, gathers.at(0).stream);
  });
}

TEST(CudaEngine, BothTiersUpdatesAreInFlightTogether) {
  run_without_leaks(1, [](const Rank& self) {
    sim::set_seed(0);  // Work then ends only when something has to wait for it.
    for (const sw_dtype type : {SW_FLOAT32, SW_BFLOAT16}) {
      Halving job(self, {.stage = 3, .type = type, .offload_ratio = 0.5});
      job.forward_and_backward();
      sim::start_journal();
      const std::size_t before = all_of("copy to device").size();
      job.step();
      // Each of these copies follows the CPU's update of its weights.
      const auto copies = all_of("copy to device");
      const sim::Activity update = all_of("kernel").back();
      EXPECT_LT(update.submitted, copies.at(before).submitted);
      EXPECT_EQ(update.ended, 0);
      job.expect_halved();
    }
  });
}

TEST(CudaEngine, DeniedPinningIsReportedAndTrainingCarriesOn) {
  run_without_leaks(2, [](const Rank& self) {
    if (self.rank == 1) sim::deny_pinning();
    Halving job(self, {.stage = 3, .offload_ratio = 0.5, .offload_params = true});
    job.train(2);
    job.expect_halved();
    EXPECT_EQ(counter_of(self.comm, "pageable_bytes") > 0, self.rank == 1);
    EXPECT_EQ(counter_of(self.comm, "pinned_bytes") > 0, self.rank == 0);
  });
}

std::string error_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return error.what();
  }
  return "no error";
}

TEST(CudaFaults, OneRankOutOfMemoryFailsCreationOnAllAndTheJobMayTryAgain) {
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> keeps_a_slab(self.comm, std::vector<float>(kElements));
    if (self.rank == 1) sim::fail_call("cudaMalloc", cudaErrorMemoryAllocation);
    EXPECT_CONTAINS(error_of([&] { Halving(self, {}); }), "GPU 1 is out of memory");
    Halving job(self, {});
    job.train(1);
    job.expect_halved();
  });
}

TEST(CudaFaults, AFaultInTheMiddleOfTrainingFailsEveryRank) {
  for (const auto& [fault, text] : {std::pair{&sim::break_context, "illegal memory access"},
                                    std::pair{&sim::break_nccl, "network failure"}}) {
    run_without_leaks(2, [&, fault = fault, text = text](const Rank& self) {
      Halving job(self, {.offload_ratio = 0.5, .offload_params = true});
      const auto train = [&] {
        job.train(1);
        job.forward_and_backward();
        if (self.rank == 1) fault();
        job.step();
        job.train(1);
      };
      EXPECT_CONTAINS(error_of(train), text);
    });
  }
}

}  // namespace
}  // namespace sw::test
