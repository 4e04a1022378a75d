// What only the simulator can see of the engine: the order of its work, and when the host waits.
#include <shardwire/staging.h>

#include <algorithm>
#include <cstring>
#include <span>
#include <utility>

#include "cuda/callers_nccl.hpp"
#include "simulator/halving.hpp"
#include "simulator/leaks.hpp"

namespace sw::test {
namespace {

TEST(CudaOrdering, TrainingOnTheCallersStreamIsExactInEveryTier) {
  run_without_leaks(2, [](const Rank& self) {
    for (const Plan& plan : kPlans) {
      Halving job(self, plan);
      job.train(3);
      job.expect_halved();
    }
  });
}

// Each call has a stream of its own, and the caller orders only its reads of the result.
TEST(CudaOrdering, GradientsOnSeveralOfTheCallersStreamsAreAllWaitedFor) {
  static constexpr int64_t kCount = 300;
  const auto body = [](const Rank& self, int32_t overlap) {
    sw_model* model = nullptr;
    int32_t id = 0;
    ok(sw_model_create(SW_AUTO, &model));
    ok(sw_model_add_unit(model, "experts", 0, &id));
    ok(sw_model_add_tensor(model, 0, "shared", SW_FLOAT32, &kCount, 1, 0, &id));
    sw_reducer_config config;
    ok(sw_reducer_config_init(&config, sizeof config));
    config.overlap = overlap;
    sw_reducer* reducer = nullptr;
    ok(sw_reducer_create(self.comm, model, &config, &reducer));
    sw_model_destroy(model);

    std::vector<sw_stream*> streams;
    const auto another = [&] {
      ok(sw_stream_create(self.comm, &streams.emplace_back()));
      return streams.back();
    };
    const DeviceArray<float> gradient(self.comm, std::vector<float>(kCount, 2.0F * self.rank));
    const DeviceArray<float> results(self.comm, std::vector<float>(2));
    for (const int step : {0, 1}) {
      for (const sw_sync sync : {SW_SYNC_DEFER, SW_SYNC_NOW, SW_SYNC_DEFER}) {
        if (step == 1 && sync == SW_SYNC_NOW) ok(sw_reducer_clear(reducer, another()));
        ok(sw_reducer_begin_pass(reducer, SW_PASS_BACKWARD, sync, another()));
        ok(sw_reducer_enter(reducer, 0));
        for (int i = 0; i < 2; ++i) {
          ok(sw_reducer_add_gradient(reducer, 0, gradient.data(), SW_FLOAT32, another()));
        }
        ok(sw_reducer_leave(reducer, 0, another()));
        ok(sw_reducer_end_pass(reducer, another()));
        if (step == 1 && sync == SW_SYNC_NOW) break;
      }
      sw_shard shard{};
      ok(sw_reducer_finish(reducer, another()));
      ok(sw_reducer_shard(reducer, 0, SW_TIER_DEVICE, &shard, nullptr));
      ok(sw_copy(self.comm, shard.data, results.data() + step, sizeof(float), streams.back()));
      ok(sw_reducer_clear(reducer, streams.back()));
    }
    for (sw_stream* stream : streams) ok(sw_stream_synchronize(stream));
    EXPECT_EQ(results.read(), (std::vector<float>{6, 2}));
    sw_reducer_destroy(reducer);
    for (sw_stream* stream : streams) sw_stream_destroy(stream);
  };
  for (const int32_t overlap : {0, 1}) {
    run_without_leaks(2, [&](const Rank& self) { body(self, overlap); });
  }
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

TEST(CudaFaults, OneRankOutOfMemoryFailsCreationOnAllAndTheJobMayTryAgain) {
  run_without_leaks(2, [](const Rank& self) {
    const DeviceArray<float> keeps_a_slab(self.comm, std::vector<float>(Halving::kElements));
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
